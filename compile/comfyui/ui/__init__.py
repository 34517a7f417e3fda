"""The status as ComfyUI's page receives it."""
