"""What the Benchmark node measures and reports.

Only `session`, `sides`, `sampling`, `machine` and `files` need ComfyUI.
"""
