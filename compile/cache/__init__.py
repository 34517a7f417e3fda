"""Builds and tuning results on disk."""
