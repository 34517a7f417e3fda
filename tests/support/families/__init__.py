"""Every family of diffusion transformer that ComfyUI loads, tiny and with random weights."""

import importlib

import comfy.nested_tensor
import comfy.supported_models
import torch
from hosting import Setup, noise

from .family import Size
from .images import IMAGES
from .others import OTHERS
from .videos import VIDEOS
from .weights import random_model

FAMILIES = {**IMAGES, **VIDEOS, **OTHERS}

NO_SAMPLER = "it is no diffusion model, and no sampler runs it"
NOT_BUILT = {
    "RT_DETR_v4": NO_SAMPLER,
    "DepthAnything3": NO_SAMPLER,
    "SAM3": NO_SAMPLER,
    "SAM31": NO_SAMPLER,
}


def family_setup(name):
    family = FAMILIES[name]
    home = importlib.import_module("later").qwen_image if family.is_imitated else comfy.supported_models
    kind = getattr(home, family.classes[0])
    model = random_model(kind, family.config)
    return resized(Setup(model, None, None, None, steps=2, cfg=1.0, denoise=family.denoise), name)


def resized(setup, name, **size):
    """`setup` with another prompt length or latent. The keywords are the fields of `Size`."""
    family, size = FAMILIES[name], Size(**size)
    text = [[noise(1, size.tokens, family.text_width, seed=1), {"pooled_output": None} | family.extras(size)]]
    streams = [torch.zeros(1, *shape(size)) for shape in family.latents]
    latent = {"samples": _joined(streams)}
    if family.keeps_first_frame:
        masks = [torch.ones_like(stream) for stream in streams]
        streams[0][:, :, 0], masks[0][:, :, 0] = noise(*streams[0][:, :, 0].shape, seed=2), 0
        latent["noise_mask"] = _joined(masks)
    return setup.but(positive=text, negative=text, latent_image=latent)


def streams_of(latent):
    """A latent's tensors, such as its video and its sound."""
    return latent.unbind() if latent.is_nested else [latent]


def _joined(streams):
    return comfy.nested_tensor.NestedTensor(streams) if len(streams) > 1 else streams[0]
