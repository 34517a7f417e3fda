"""The Runner and its policy. Nothing here knows ComfyUI or diffusers."""
