"""Attaches Quickstep to a CLIP. Only the stacks of layers are ours: tokens and weights stay the host's."""

from contextlib import AbstractContextManager
from functools import partial

from comfy.sd import CLIP
from torch import nn

from ....runtime.call import AnyCall
from ....runtime.run import NodeState
from ....utils.scoped import Interceptor
from ...entry import Entry, with_entry, without_entry
from ...host import make_call
from ...ui.forecast import forecast
from .clip import ClipCall, is_clip
from .language_model import STACKS, LanguageModelCall, why_never_fast


def compile_clip(clip: CLIP, node: NodeState) -> CLIP:
    clone = without_entry(clip.clone())
    stacks = list(_stacks(clone.cond_stage_model).values())
    reasons = [None if is_clip(stack) else why_never_fast(stack) for stack in stacks]
    if not stacks:
        node.stay_plain("only CLIP, T5 and language models like Llama gain; this text encoder has none of them")
        return clone
    if all(reasons):
        node.stay_plain(str(reasons[0]))
        return clone
    first = stacks[reasons.index(None)]
    node.expect(forecast(node.settings, clone.patcher.load_device, first, has_back_ends=False))
    return with_entry(clone, _ClipEntry(node))


def _stacks(model: object) -> dict[str, nn.Module]:
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    return {path: module for path, module in modules if is_clip(module) or type(module) in STACKS}


class _ClipEntry(Entry):
    methods = ("encode",)
    why_unreached = "another node runs the text encoder in its own way"

    def interceptors(self, owner: CLIP, method: str) -> list[AbstractContextManager[object]]:
        stacks = _stacks(owner.cond_stage_model).items()
        return [Interceptor(stack, "forward", partial(self._run, owner, path, stack)) for path, stack in stacks]

    def _run(self, clip: CLIP, path: str, stack: nn.Module, /, *args: object, **kwargs: object) -> object:
        call: AnyCall | None = None
        with self.node.error_boundary():
            if is_clip(stack):
                call = ClipCall.describe(stack, clip.patcher, (args, kwargs))
            else:
                call = LanguageModelCall.describe(clip, path, stack, self.node.status, args, kwargs)
        return stack.forward(*args, **kwargs) if call is None else make_call(call, self.node)
