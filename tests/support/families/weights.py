"""Builds a model from its description, with random weights."""

import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import pytest
import torch
from hosting import ON_GPU, in_prompt, noise

DTYPE = torch.bfloat16 if ON_GPU else torch.float32


def random_model(kind, config):
    def build():
        description = kind(kind.unet_config | config)
        description.unet_config.update(config)  # Some classes put their full widths back.
        description.set_inference_dtype(DTYPE, None)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(comfy.memory_management, "aimdo_enabled", False)
            beside = _beside_the_model(description)
            blanks = description.get_model(dict(beside)).diffusion_model.state_dict()
        weights = {name: _random(name, blank, seed) for seed, (name, blank) in enumerate(blanks.items())}
        model = description.get_model(beside)
        devices = comfy.model_management.get_torch_device(), comfy.model_management.unet_offload_device()
        patcher = comfy.model_patcher.CoreModelPatcher(model, *devices)
        model.diffusion_model.load_state_dict(weights, assign=patcher.is_dynamic())
        return patcher

    return in_prompt(build)


def _random(name, blank, seed):
    if not blank.is_floating_point():
        return blank
    if name.endswith(("inv_freq", "freqs")) and blank.ndim == 1:
        return torch.logspace(0, -4, len(blank)).to(blank.dtype)
    values = noise(blank.shape, seed=seed)
    if blank.ndim > 1:
        return (values * blank[0].numel() ** -0.5).to(blank.dtype)
    return (values * 0.1 + name.endswith(("weight", "gamma", "_scale"))).to(blank.dtype)


def _beside_the_model(description):
    """Stable Audio's checkpoint also holds the embedders of a clip's start and length."""
    if description.unet_config.get("audio_model") != "dit1.0":
        return {}
    from comfy.ldm.audio.embedders import NumberConditioner

    features = description.unet_config.get("timestep_features_type")
    blanks = NumberConditioner(768, **({"fourier_features_type": features} if features else {})).state_dict()
    return {
        f"conditioner.conditioners.seconds_{which}.{name}": _random(name, blank, seed)
        for which in ("start", "total")
        for seed, (name, blank) in enumerate(blanks.items())
    }
