"""The engine behind the Compile nodes. Only `host` knows about ComfyUI."""
