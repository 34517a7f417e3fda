"""Stands in for a diffusers model's forward, and hands its calls to a Runner."""

import inspect
import logging
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from ..cache.store import Cache
from ..config.settings import Settings
from ..runtime.foreign_code import GuardRules, replacement
from ..runtime.host import Host
from ..runtime.run import NodeState
from ..runtime.runner import Runner
from ..status.status import Status
from ..utils.nested import tensors_in
from ..utils.outcome import Cause, Unsupported
from .hooks import has_only_known_hooks, innermost_forward
from .lora import is_plain_lora
from .parts import ComponentCall, Keywords, TransformerCall
from .video_vae import FRAME_CACHES, VideoDecodeCall, VideoEncodeCall

_OF_HOOKS = ("_hf_hook", "_old_forward", "_diffusers_hook")


class _DiffusersRules(GuardRules):
    def is_bookkeeping(self, module: nn.Module, name: str) -> bool:
        return name in _OF_HOOKS or name in FRAME_CACHES or (name == "scaling" and is_plain_lora(module))

    def knows_the_forward(self, module: nn.Module) -> bool:
        return has_only_known_hooks(module)


_RULES = _DiffusersRules(
    homes=("diffusers.", "peft."),
    models=("diffusers.models.",),
    entries=("forward", VideoDecodeCall.method, VideoEncodeCall.method),
    follows_types=True,
    who_replaces_methods="sequential offloading or a cache",
)

logger = logging.getLogger(__name__)


class Turns:
    """Threads that share a pipeline take turns. While torch traces one model, it changes how all others are called."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Turns, ()


class FastForward:
    def __init__(
        self,
        module: nn.Module,
        owner: nn.Module,
        kind: type[ComponentCall],
        settings: Settings,
        cache: Cache,
        turns: Turns,
    ) -> None:
        """`owner` is the pipeline's component: `module` itself, or the VAE that it is half of."""
        self._module, self._owner, self._kind, self._cache = module, owner, kind, cache
        self._replaced: Callable[..., Any] | None = None
        """Another library's forward, which was there first."""
        self.__signature__ = inspect.signature(kind.own_method(module))
        self.status = Status(host_name="diffusers")
        self._settings, self._turns = settings, turns
        self._runners: dict[torch.device, Runner] = {}
        self._output_classes: list[type] = []

    @classmethod
    def install(cls, module: nn.Module, owner: nn.Module, kind: type[ComponentCall], *details: Any) -> "FastForward":
        """Takes the place of an earlier one. It goes beneath the hooks that bring the model to the card."""
        table, name = innermost_forward(module, cls) if kind.method == "forward" else (vars(module), kind.method)
        earlier = replacement(module, name) if table is vars(module) and name == kind.method else None
        table[name] = forward = cls(module, owner, kind, *details)
        forward._replaced = earlier._replaced if isinstance(earlier, cls) else earlier
        return forward

    def __getstate__(self) -> dict[str, Any]:
        """A copied or saved model gets ready anew."""
        return {**vars(self), "_runners": {}}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        plain = partial(self._replaced or self._kind.own_method(self._module), *args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return plain()
        with self._turns.lock:
            return plain() if torch.compiler.is_compiling() else self._in_turn(plain, args, kwargs)

    def _in_turn(self, plain: Callable[[], object], args: tuple[object, ...], kwargs: Keywords) -> object:
        node, told = NodeState(self._settings, self.status), len(self.status.reasons)
        run = plain
        with node.error_boundary():
            run = partial(self._fast, self._describe(args, kwargs), node)
        result = run()
        for reason in self.status.reasons[told:]:  # A script has no status line in view.
            if reason.cause is not Cause.REMARK:
                logger.warning("Quickstep, %s: %s", type(self._module).__name__, reason.words)
        return result

    def _fast(self, call: ComponentCall, node: NodeState) -> object:
        if call.device not in self._runners:
            self._runners = {call.device: Runner(Host(self._cache, _RULES))}
        with torch.cuda.device(call.device) if call.device.type == "cuda" else nullcontext():
            result = self._runners[call.device].run(call, node)
        wants_an_object = call.as_given.get("return_dict") and type(result) is tuple
        return self._output_classes[0](*result) if wants_an_object else result  # type: ignore[misc]

    def _describe(self, args: tuple[object, ...], kwargs: Keywords) -> ComponentCall:
        module = self._module
        if self._replaced is not None:
            raise Unsupported("another library has replaced the model's forward", Cause.FOREIGN_CODE)
        if self._kind is TransformerCall and self._settings.backend == "onnxruntime":
            self.status.note("the onnxruntime back end is for UNets, so auto runs", Cause.UNSUPPORTED)
        try:
            given = self._by_name(args, kwargs)
            first, inputs = tensors_in(given)[0], self._kind.inputs_for_twin(given)
        except (TypeError, IndexError, ValueError, RuntimeError, AttributeError) as error:
            raise Unsupported("the model is called in a way that only diffusers' own code knows") from error
        return self._kind(
            module=module,
            dtype=first.dtype,
            device=first.device,
            inputs=inputs | ({"return_dict": False} if "return_dict" in given else {}),
            working_bytes=None,
            as_given=given,
            output_classes=self._output_classes,
            is_offloaded="_hf_hook" in vars(self._owner),
        )

    def _by_name(self, args: tuple[object, ...], kwargs: Keywords) -> Keywords:
        bound = self.__signature__.bind(*args, **kwargs)
        bound.apply_defaults()
        inputs = dict(bound.arguments)
        for name, parameter in self.__signature__.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                inputs |= inputs.pop(name)
        return inputs
