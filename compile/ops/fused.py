"""The operations that run our own Triton kernels, and the table of those kernels."""

import functools
import importlib
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from ..config.target import Target
from ..status.status import Status
from ..utils.outcome import BackendError
from .attention import Attention, attention_kind
from .builds import Build, Builds, Sample
from .kernels import Samples, prebuilt
from .operations import Operations
from .triton_support import interpreting, why_no_triton
from .tuning import Autotuner, Candidate, size_class


class Card(NamedTuple):
    is_nvidia: bool
    generation: int
    """The major part of the compute capability."""

    def has_fast_matmuls(self) -> bool:
        """Before Ampere, Triton multiplies matrices without the tensor cores."""
        return self.generation >= 8

    def has_tf32(self) -> bool:
        return self.is_nvidia and self.generation >= 8

    def has_large_tma_tiles(self) -> bool:
        """GeForce cards with TMA lack the shared memory."""
        return self.is_nvidia and self.generation in (9, 10)


@functools.cache
def card_of(device: torch.device) -> Card:
    return Card(torch.version.hip is None, torch.cuda.get_device_capability(device)[0])


class Entry(NamedTuple):
    module: str
    operation: str
    switches: tuple[str, ...]
    """All must be on."""
    runs_on: Callable[[Card], bool] = lambda card: True


DIRECT = (
    Entry("group_norm", "group_norm", ("group_norm", "channels_last")),
    Entry("layer_norm", "layer_norm", ("layer_norm",)),
    Entry("rms_norm", "rms_norm", ("layer_norm",)),
    Entry("geglu", "geglu", ("geglu",)),
    Entry("bias_residual", "bias_residual", ("bias_residual",)),
    Entry("interleave_upsample", "interleave_upsample", ("bias_residual", "folded_upsample", "channels_last")),
    Entry("conv_epilogue", "conv_epilogue", ("bias_residual", "channels_last")),
)
"""The kernels that always replace torch's."""
AUTOTUNED = (
    Entry("small_group_norm", "group_norm", ("small_group_norm", "group_norm", "channels_last")),
    Entry("unfolded_conv", "convolve", ("unfolded_conv", "channels_last")),
    Entry("joined_conv", "convolve_joined", ("skip_concat", "bias_residual", "channels_last"), Card.has_tf32),
    Entry("linear_geglu", "linear_geglu", ("geglu_epilogue", "geglu"), Card.has_fast_matmuls),
    Entry("linear_geglu_tma", "linear_geglu", ("geglu_epilogue", "geglu"), Card.has_large_tma_tiles),
    Entry("attention", "attention", ("short_attention", "attention"), Card.has_fast_matmuls),
)
"""The kernels that run where they have built, fit the inputs and are faster."""
_KINDS: dict[str, Callable[..., Hashable]] = {
    "group_norm": lambda image, *_: (image.shape[1], size_class(len(image)), size_class(image.numel())),
    "convolve": lambda image, weight, stride, *_: (*weight.shape, weight.stride(), stride, size_class(image.numel())),
    "convolve_joined": lambda weight, parts, _: (*weight.shape, len(parts), size_class(parts[0].numel())),
    "linear_geglu": lambda tokens, weight, _: (*weight.shape, size_class(tokens.numel())),
    "attention": attention_kind,
}
"""For each autotuned operation: the inputs that share one timing."""


@functools.cache
def kernels(module: str) -> ModuleType:
    """Imported on use, because they import Triton."""
    return importlib.import_module(f".kernels.{module}", __package__)


def why_no_kernels(device: torch.device) -> str | None:
    """Why none of our kernels can run on `device`."""
    return None if prebuilt.architecture_of(device) else why_no_triton()


def _or_else(kernel: Candidate, usual: Candidate) -> Candidate:
    not_built = kernels("launch").NotBuilt

    def run(*inputs: object, **named: object) -> Tensor:
        try:
            return kernel(*inputs, **named)
        except not_built:
            return usual(*inputs, **named)

    return kernel if why_no_triton() is None else run


class FusedOperations(Operations):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        if reason := why_no_kernels(target.device):
            raise BackendError(reason)
        self._on = {name for name, on in vars(target.settings.fusions).items() if on}
        self._on |= {"channels_last"} if target.settings.channels_last else set()
        self._direct = [entry for entry in DIRECT if self._on.issuperset(entry.switches)]
        for entry in self._direct:
            kernel = getattr(kernels(entry.module), entry.operation)
            setattr(self, entry.operation, _or_else(kernel, getattr(self, entry.operation)))
        self._built: dict[str, set[Hashable]] = {}
        """The variants of each autotuned kernel that run on this card."""
        for operation in _KINDS.keys() - {"attention"}:
            setattr(self, operation, self._autotuned(operation, getattr(self, operation)))

    def _for_short_keys(self, usual: Attention, name: str) -> Attention:
        return self._autotuned("attention", usual, name)

    def _autotuned(self, operation: str, usual: Candidate, usual_name: str = "usual") -> Candidate:
        built, cache = self._built, self.target.cache
        modules = [entry.module for entry in AUTOTUNED if entry.operation == operation]

        @functools.cache
        def tuner_for(fitting: tuple[str, ...]) -> Autotuner:
            candidates = {module: getattr(kernels(module), operation) for module in fitting}
            return Autotuner(operation, {usual_name: usual, **candidates}, cache)

        def run(*inputs: object, **named: object) -> Tensor:
            ready = (name for name in modules if name in built)
            fitting = tuple(name for name in ready if kernels(name).variant(*inputs, **named) in built[name])
            if not fitting:
                return usual(*inputs, **named)
            return tuner_for(fitting)(_KINDS[operation](*inputs), *inputs, **named)

        return run

    def build(self, status: Status) -> None:
        if interpreting():
            return
        card = card_of(self.target.device)
        wanted = [each for each in AUTOTUNED if self._on.issuperset(each.switches) and each.runs_on(card)]
        needed = [sample for entry in self._direct for sample in self._samples(entry)]
        optional: dict[Build, Sample] = {}
        for entry in wanted:
            for sample in self._samples(entry):
                if (variant := kernels(entry.module).variant(*sample.args)) is not None:
                    optional[entry.module, variant] = sample
        for module, variant in Builds(self.target, status, needed, optional).run():
            self._built.setdefault(module, set()).add(variant)

    def _samples(self, entry: Entry) -> Samples:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=self.target.dtype, device=self.target.device)

        samples: Samples = kernels(entry.module).samples(self.shapes, zeros)
        return samples
