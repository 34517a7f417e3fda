"""Layers and blocks, written over the operations."""
