"""Outcomes, comparing results, and small helpers."""
