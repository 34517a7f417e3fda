"""The formats in which ComfyUI stores a linear layer's weight."""

from ....config.target import Target
from ...protocols import HostLayer
from .dense import Dense
from .fp8 import FastFp8, ScaledFp8
from .gguf import Gguf
from .int8 import Int8, KitchenInt8
from .opaque import Opaque
from .weight import Weight

__all__ = ["Opaque", "Weight", "weight_for"]

FORMATS: tuple[type[Weight], ...] = (Dense, ScaledFp8, FastFp8, Int8, KitchenInt8, Gguf)


def weight_for(layer: HostLayer, target: Target) -> Weight:
    """What stands in for `layer` in a compiled block. A format that is not listed stays with the host's code."""
    return next((each for each in FORMATS if each.reads(layer) and each.pays(target)), Opaque)(layer, target)
