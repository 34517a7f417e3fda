"""Describes a call of a ControlNet."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from comfy.cldm.cldm import ControlNet
from torch import Tensor, nn

from ....modeling.pieces import Pieces
from ....modeling.toolkit import Toolkit
from ....runtime.call import Call, Twin
from ....runtime.guards import ModuleGuards
from ....utils.scoped import attributes
from ...attention import why_attention_cannot_replay
from ...host import RULES
from ..unet import twin as unet
from ..unet.twin import UNetTwin

Keywords = dict[str, Any]

_SAME_AT_EVERY_STEP = (
    "input_hint_block",
    *("task_embedding", "transformer_layes", "spatial_ch_projs", "control_add_embedding"),  # A union ControlNet's
)
ARCHITECTURE = replace(
    unet.ARCHITECTURE,
    classes=(ControlNet, *unet.ARCHITECTURE.classes),
    left_to_host=_SAME_AT_EVERY_STEP,
    takes_quantised=False,
)


@dataclass(frozen=True, kw_only=True)
class ControlNetCall(Call[UNetTwin, Keywords]):
    """Its inputs hold the hint as `encode_hint` gives it."""

    running: Any
    """The module that the host calls."""
    as_given: Keywords

    def build_twin(self, kit: Toolkit) -> Twin[UNetTwin]:
        return ARCHITECTURE.build_twin(self.module, kit)

    def check_key(self, model: UNetTwin) -> Hashable:
        return bool(self.as_given.get("control_type"))

    def run_twin(self, model: UNetTwin, inputs: Keywords, pieces: Pieces) -> object:
        union = {"control_add_embedding": lambda *_: inputs["type_embedding"]} if "type_embedding" in inputs else {}
        with model.one_forward(pieces) as module, attributes(module, **union):
            return module.forward(**inputs)

    def run_reference(self, inputs: Keywords) -> object:
        return self.running.forward(**self.as_given)

    def run_host(self) -> object:
        return self.running(**self.as_given)

    def why_no_graph(self) -> str | None:
        return why_attention_cannot_replay()


def encode_hint(module: Any, hint: Tensor, types: list[int], image: Tensor) -> Keywords:
    """The twin's inputs that depend on the hint and its type alone. No graph could replay a union's work on them."""
    for child in (getattr(module, name, None) for name in _SAME_AT_EVERY_STEP):
        if isinstance(child, nn.Module):
            ModuleGuards(RULES).changes_in(child)  # Raises if foreign code would run, which the host will run again.
    if types:
        encoded = module.union_controlnet_merge(hint if hint.ndim == 5 else hint[None], types, None, None)
    else:
        encoded = module.input_hint_block(hint, None, None)
    if module.control_add_embedding is None:
        return {"hint": _for_each(image, encoded)}
    embedding = module.control_add_embedding(types, image.dtype, image.device)
    return {"hint": _for_each(image, encoded), "control_type": (), "type_embedding": _for_each(image, embedding)}


def _for_each(batch: Tensor, shared: Tensor) -> Tensor:
    """An ONNX export has one batch size for all its inputs."""
    return shared.expand(len(batch), *shared.shape[1:]).contiguous()
