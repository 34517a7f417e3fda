"""Binds ComfyUI's weights to a twin for one call."""
