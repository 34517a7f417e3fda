"""Trained models from Hugging Face."""

import pytest


def downloaded(model, *files):
    """Their paths. Skips the test where the hub cannot be reached and has left no copy."""
    hub = pytest.importorskip("huggingface_hub")
    try:
        return [hub.hf_hub_download(model, each) for each in files]
    except Exception as problem:  # Each of its HTTP clients has its own errors.
        pytest.skip(f"{model} cannot be downloaded: {type(problem).__name__}")
