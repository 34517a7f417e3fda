"""Outcomes, the status, the cache and small helpers."""
