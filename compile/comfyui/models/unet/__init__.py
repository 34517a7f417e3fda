"""Describes a call of ComfyUI's UNet."""

import inspect
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from comfy.ldm.modules.diffusionmodules import openaimodel
from torch import Tensor

from ....backends import Backend
from ....config.settings import Settings
from ....modeling.copying import copy_attribute
from ....modeling.pieces import Pieces
from ....modeling.toolkit import Toolkit
from ....runtime.call import Call, Twin
from ....runtime.guards import Setting
from ....runtime.run import NodeState
from ....utils.nested import fresh_containers
from ....utils.outcome import Cause, StaleTwin, Unsupported
from ...attention import why_attention_cannot_replay
from ...host import make_call
from ...protocols import BaseModel, Executor, Options
from ...weights.gguf import without_gguf_types
from ...weights.quantised_linear import is_quantised_to_bytes
from .options import NotingOptions, patches_in, unknown_options, with_attention_left_out, with_stand_ins
from .twin import ARCHITECTURE, UNetTwin

Keywords = dict[str, Any]

_ARGUMENTS = inspect.getfullargspec(openaimodel.UNetModel._forward).args[1:]


def is_unet(module: object) -> bool:
    return type(module) is openaimodel.UNetModel


def run_unet(node: NodeState, base_model: BaseModel, executor: Executor, /, *args: object, **kwargs: object) -> object:
    """A DIFFUSION_MODEL wrapper."""
    call, unet = None, executor.class_obj
    with node.error_boundary():
        if executor.idx + 1 < len(executor.wrappers) or not is_unet(unet):
            raise Unsupported("another node wraps the model's forward on every step", Cause.FOREIGN_CODE)
        if len(args) > len(_ARGUMENTS):
            raise Unsupported("this ComfyUI calls the UNet in a new way; update Quickstep")
        inputs: Keywords = {**dict(zip(_ARGUMENTS, args, strict=False)), **kwargs}
        options = inputs.pop("transformer_options", {})
        inputs = without_gguf_types(inputs)
        image = inputs["x"]
        if type(inputs.get("context")) is not Tensor or type(image) is not Tensor or image.ndim != 4:
            raise Unsupported("the model is called without the usual image and prompt")
        patches_in(options)
        left = _residuals_left(unet, inputs.get("control"))
        options["original_shape"] = list(image.shape)  # As the host's forward leaves it for the wrappers around it.
        call = UNetCall(
            module=unet,
            dtype=image.dtype,
            device=image.device,
            inputs=fresh_containers(inputs),
            patcher=base_model.current_patcher,
            working_bytes=base_model.memory_required(image.shape),
            options=options,
            executor=executor,
            as_given=(args, kwargs),
        )
    if call is None:
        return executor(*args, **kwargs)
    result = make_call(call, node)
    for residuals, count in left:
        del residuals[count:]
    return result


def _residuals_left(unet: Any, control: dict[str, list[Tensor]] | None) -> list[tuple[list[Tensor], int]]:
    """The host's forward takes a ControlNet's residuals off their lists, and our twin is given copies of the lists."""
    taken = {"input": len(unet.input_blocks), "middle": 1, "output": len(unet.output_blocks)}
    return [(each, max(0, len(each) - taken[name])) for name, each in (control or {}).items() if name in taken]


@dataclass(frozen=True, kw_only=True)
class UNetCall(Call[UNetTwin, Keywords]):
    module: Any
    options: Options
    executor: Executor
    as_given: tuple[tuple[object, ...], dict[str, object]]
    stands_in_for: Options | None = None
    """In a call with stand-ins for the patches, the real call's options."""

    def backends(self, settings: Settings) -> list[type[Backend]]:
        """No compiler can follow the host's quantised layers."""
        is_quantised = any(map(is_quantised_to_bytes, self.module.modules()))
        return [each for each in super().backends(settings) if not (is_quantised and (each.traces or each.whole_model))]

    def build_twin(self, kit: Toolkit) -> Twin[UNetTwin]:
        twin, settings = ARCHITECTURE.build_twin(self.module, kit), kit.ops.target.settings
        if self.backends(settings) != super().backends(settings):
            kit.notes["the back end that was asked for cannot run a quantised UNet, so auto runs"] = None
        twin.model.note_attribute_reads()
        return twin

    def patch_names(self) -> Sequence[str]:
        return patches_in(self.options)

    def check_key(self, model: UNetTwin) -> Hashable:
        return tuple(self.patch_names())

    def sample_for_check(self) -> "UNetCall":
        if not self.patch_names():
            return self
        return replace(self, options=with_stand_ins(self.options), stands_in_for=self.options)

    def can_be_timed(self, is_whole: bool) -> bool:
        return self.stands_in_for is not None or not self.patch_names()

    def without_patches(self) -> "UNetCall":
        if not self.patch_names():
            return self
        return replace(self, options=with_attention_left_out(self.options), stands_in_for=self.options)

    def run_twin(self, model: UNetTwin, inputs: Keywords, pieces: Pieces) -> object:
        if patches := self.patch_names():
            pieces.before_foreign_code()
        with model.one_forward(pieces, patches):
            return model.forward(**inputs, transformer_options=self.options if patches else model.plain_options())

    def run_reference(self, inputs: Keywords) -> object:
        real = self.stands_in_for or self.options
        known, options = unknown_options(real), NotingOptions(self.options if self.stands_in_for else {})
        result = without_gguf_types(self.module._forward(**inputs, transformer_options=options))
        if unknown_options(real) != known:
            raise StaleTwin("this ComfyUI's UNet reads an option that is new to Quickstep")
        return result

    def run_host(self) -> object:
        args, kwargs = self.as_given
        return self.executor(*args, **kwargs)

    def why_no_graph(self) -> str | None:
        return why_attention_cannot_replay()

    def follow(self, model: UNetTwin, settings: Sequence[Setting]) -> bool:
        """Packs keep their own state on the model. That is no change unless the model's code has read it."""
        if any(module is not self.module or name in model.attributes_read for module, name in settings):
            return False
        for module, name in settings:
            copy_attribute(module, model.module, name)
        return True

    def without_compiling(self, model: UNetTwin) -> AbstractContextManager[None]:
        return model.on_the_hosts_attention()
