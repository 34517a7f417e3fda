"""Describes a call of a CLIP's stack of layers."""

from dataclasses import dataclass

from comfy import clip_model
from torch import Tensor, nn

from ....backends import Backend
from ....config.settings import Settings
from ....modeling.pieces import Pieces
from ....modeling.toolkit import Toolkit
from ....runtime.call import Call, Twin
from ...protocols import Patcher
from ...twin import Architecture

Inputs = tuple[tuple[object, ...], dict[str, object]]

_ACTIVATIONS_PER_VALUE = 48
_CLASSES = (clip_model.CLIPEncoder, clip_model.CLIPLayer, clip_model.CLIPAttention, clip_model.CLIPMLP)
_ARCHITECTURE: Architecture[nn.Module] = Architecture(_CLASSES, rewrite=lambda twin, kit: twin)


def is_clip(module: nn.Module) -> bool:
    return isinstance(module, clip_model.CLIPEncoder)


@dataclass(frozen=True, kw_only=True)
class ClipCall(Call[nn.Module, Inputs]):
    @classmethod
    def describe(cls, stack: nn.Module, patcher: Patcher, inputs: Inputs) -> "ClipCall":
        tokens = inputs[0][0]
        assert isinstance(tokens, Tensor)
        working = tokens.nbytes * _ACTIVATIONS_PER_VALUE
        return cls(
            module=stack,
            patcher=patcher,
            dtype=tokens.dtype,
            device=tokens.device,
            working_bytes=working,
            inputs=inputs,
        )

    def backends(self, settings: Settings) -> list[type[Backend]]:
        """At 77 tokens the wait is all Python, which a graph removes. Kernels would never repay a build."""
        return [Backend]

    def build_twin(self, kit: Toolkit) -> Twin[nn.Module]:
        return _ARCHITECTURE.build_twin(self.module, kit)

    def run_twin(self, model: nn.Module, inputs: Inputs, pieces: Pieces) -> object:
        return _on_a_copy(model, inputs)

    def run_reference(self, inputs: Inputs) -> object:
        return _on_a_copy(self.module, inputs)

    def run_host(self) -> object:
        return self.module.forward(*self.inputs[0], **self.inputs[1])


def _on_a_copy(encoder: nn.Module, inputs: Inputs) -> object:
    """The layers add to their input in place."""
    (tokens, *args), kwargs = inputs
    assert isinstance(tokens, Tensor)
    return encoder.forward(tokens.clone(), *args, **kwargs)
