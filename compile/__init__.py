"""The engine behind the Compile nodes. Only `comfyui` knows ComfyUI, and only `pipelines` knows diffusers."""
