"""All that Quickstep knows of ComfyUI's internals."""
