"""CUDA graphs: how they are captured, and when."""
