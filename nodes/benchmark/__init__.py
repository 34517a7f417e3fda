"""The Benchmark node, and what it measures and reports.

Only `node`, `session`, `sides`, `sampling`, `machine` and `files` need ComfyUI.
"""
