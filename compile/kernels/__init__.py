"""Triton kernels. Each has a plain-torch twin of the same name and arguments in `reference`."""
