"""Stands in for a diffusers model's forward, and hands its calls to a Runner."""

import inspect
import logging
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..cache.store import Cache
from ..config.settings import Settings
from ..runtime.call import Call, Host
from ..runtime.guards import GuardRules, replacement
from ..runtime.run import NodeState
from ..runtime.runner import Runner
from ..status.status import Status
from ..utils.nested import fresh_containers, map_tensors, tensors_in
from ..utils.outcome import Cause, Unsupported
from .parts import TRANSFORMER, Component

_RULES = GuardRules(homes=("diffusers.", "peft."), around_root=True, follows_types=True)

logger = logging.getLogger(__name__)


class Turns:
    """Threads that share a pipeline take turns. While torch traces one model, it changes how all others are called."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Turns, ()


class FastForward:
    def __init__(
        self, module: nn.Module, owner: nn.Module, kind: Component, settings: Settings, cache: Cache, turns: Turns
    ) -> None:
        """`owner` is the pipeline's component: `module` itself, or the VAE that it is half of."""
        self._module, self._owner, self._kind, self._cache = module, owner, kind, cache
        self._replaced: Callable[..., Any] | None = None
        """Another library's forward, which was there first."""
        self.__signature__ = inspect.signature(type(module).forward.__get__(module))
        self.status = Status(host_name="diffusers")
        self._settings, self._turns = settings, turns
        self._runners: dict[torch.device, Runner] = {}
        self._output_class: Any = None

    @classmethod
    def install(cls, module: nn.Module, *details: Any) -> "FastForward":
        """Takes the place of an earlier one."""
        earlier = replacement(vars(module), type(module), "forward")
        vars(module)["forward"] = forward = cls(module, *details)
        forward._replaced = earlier._replaced if isinstance(earlier, cls) else earlier
        return forward

    def __getstate__(self) -> dict[str, Any]:
        """A copied or saved model gets ready anew."""
        return {**vars(self), "_runners": {}}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        plain = partial(self._replaced or partial(type(self._module).forward, self._module), *args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return plain()
        with self._turns.lock:
            return plain() if torch.compiler.is_compiling() else self._in_turn(plain, args, kwargs)

    def _in_turn(self, plain: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        node, told = NodeState(self._settings, self.status), len(self.status.reasons)
        try:
            call, wraps = self._describe(plain, args, kwargs)
        except Unsupported as obstacle:
            node.stay_plain(*obstacle.reason)
        else:
            plain = partial(self._fast, call, node, wraps)
        result = plain()
        for reason in self.status.reasons[told:]:  # A script has no status line in view.
            if reason.cause is not Cause.REMARK:
                logger.warning("Quickstep, %s: %s", type(self._module).__name__, reason.words)
        return result

    def _fast(self, call: Call, node: NodeState, wraps: bool) -> Any:
        if call.device not in self._runners:
            self._runners = {call.device: Runner(Host(self._cache, _RULES))}
        with torch.cuda.device(call.device) if call.device.type == "cuda" else nullcontext():
            result = self._runners[call.device](call, node)
        return self._output_class(*result) if wraps and type(result) is tuple else result

    def _describe(self, plain: Callable[[], Any], args: Any, kwargs: Any) -> tuple[Call, bool]:
        """The call, and whether its caller wants one of diffusers' output objects."""
        module = self._module
        if self._replaced is not None or vars(module).get("forward") is not self or hasattr(self._owner, "_hf_hook"):
            self._runners = {}
            raise Unsupported(
                "another library has replaced the model's forward, as for CPU offloading", Cause.FOREIGN_CODE
            )
        if self._kind.part.compilers is TRANSFORMER.part.compilers and self._settings.backend in (
            "fused",
            "onnxruntime",
        ):
            self.status.note(f"the {self._settings.backend} back end is for UNets, so auto runs", Cause.UNSUPPORTED)
        try:
            given = self._by_name(args, kwargs)
            first, inputs = tensors_in(given)[0], self._kind.prepare(given)
        except (TypeError, IndexError, ValueError, RuntimeError, AttributeError) as error:
            raise Unsupported("the model is called in a way that only diffusers' own code knows") from error

        def on_plain(_: Any) -> Any:
            if "return_dict" not in given:
                return type(module).forward(module, **fresh_containers(given))
            result = type(module).forward(module, **fresh_containers(given) | {"return_dict": True})
            self._output_class = type(result)
            return result.to_tuple()

        inputs |= {"return_dict": False} if "return_dict" in given else {}
        call = Call(
            module, self._kind.part, first.dtype, first.device, inputs, on_plain, _on_twin, plain, working_bytes=None
        )
        return call, bool(given.get("return_dict"))

    def _by_name(self, args: Any, kwargs: Any) -> dict[str, Any]:
        bound = self.__signature__.bind(*args, **kwargs)
        bound.apply_defaults()
        inputs = dict(bound.arguments)
        for name, parameter in self.__signature__.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                inputs |= inputs.pop(name)
        return inputs


def _on_twin(twin: Any, inputs: dict[str, Any]) -> Any:
    return map_tensors(Tensor.contiguous, twin.forward(**inputs))
