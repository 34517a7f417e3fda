"""How a family is described, and the shapes and conditioning that many share."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from hosting import noise

TEXT = 64


@dataclass(frozen=True)
class Size:
    """The prompt's length and the latent's sides. Sound and 3D latents take their length from `width`."""

    tokens: int = 20
    frames: int = 3
    height: int = 8
    width: int = 12


@dataclass(frozen=True)
class Family:
    """Some have 9 blocks, so that two refiner blocks of another kind are too few to compile, as in the real model."""

    stands_for: str
    """Classes of `comfy.supported_models`, with spaces between. The first is built."""
    config: dict
    latents: list[Callable[[Size], tuple]]
    """The shape of each stream, without the batch."""
    extras: Callable[[Size], dict] = lambda _: {}
    """The conditioning beside the prompt."""
    text_width: int = TEXT
    keeps_first_frame: bool = False
    """Whether the latent has a denoise mask, as in image-to-video."""
    denoise: float = 1.0
    is_imitated: bool = False
    """Whether it is newer than the pinned hosts, and built from `later`."""

    @property
    def classes(self):
        return self.stands_for.split()

    def but(self, stands_for=None, config=(), **changes):
        return replace(self, stands_for=stands_for or self.classes[0], config=self.config | dict(config), **changes)

    def given(self, more):
        """The same model, with further conditioning."""
        return self.but(extras=lambda size: self.extras(size) | more(size))


def image(channels, scale=1):
    return lambda size: (channels, size.height * scale, size.width * scale)


def still(channels):
    return lambda size: (channels, 1, size.height, size.width)


def video(channels):
    return lambda size: (channels, size.frames, size.height, size.width)


def sequence(channels):
    return lambda size: (channels, 5 * size.width)


def like(shape, size, seed=3):
    return noise(1, *shape(size), seed=seed)


def pooled(_):
    return {"pooled_output": noise(1, TEXT, seed=4)}


def unmasked(size):
    return {"attention_mask": torch.ones(1, size.tokens, dtype=torch.long)}


def padded(size):
    return {"attention_mask": (torch.arange(size.tokens) < size.tokens - 3).long()[None]}


def references(shape, **more):
    """Two reference images: one of the latent's size, and one of another."""
    return lambda size: {"reference_latents": [like(shape, size), like(shape, Size(height=6, width=4))], **more}
