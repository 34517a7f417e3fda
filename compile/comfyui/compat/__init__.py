"""All that rests on private details of ComfyUI."""
