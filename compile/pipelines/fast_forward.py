"""Stands in for a diffusers model's forward: the best path that works, down to diffusers' own."""

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..compilers import Backend, BackendError, Target
from ..config.settings import Settings
from ..core.agreement import disagreement
from ..core.cache import Cache
from ..core.nested import fresh_containers, map_tensors, tensors_in
from ..core.outcome import Obstacle
from ..core.replaced import replacement
from ..core.status import HOST, Status, summary
from ..model.toolkit import Toolkit
from ..runtime.engine import Engine
from .families import Family
from .twin import Snapshot, Twin

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

logger = logging.getLogger(__name__)


class _Path:
    """One back end over one twin."""

    def __init__(self, backend: Backend, module: nn.Module, family: Family, status: Status) -> None:
        self.backend, self._module, self._family = backend, module, family
        kit = Toolkit(backend)
        self._twin = twin = Twin(module, kit, family.plain_layers)
        family.rewrite(self._twin.module, kit)
        kit.compile_blocks()
        layers = [layer for _, layer in self._twin.pairs]
        # With no reference to `self`, a dropped path frees its graphs at once.
        self._forward = backend.compile_model(lambda inputs: twin.module.forward(**inputs), layers)
        self._engine = Engine(backend)
        self._output_class: type | None = None
        """What the model returns, once the self-check has passed."""
        backend.build(status)

    def __call__(self, given: dict[str, Any], status: Status, graph: bool) -> Any:
        inputs = self._family.prepare(given)
        wraps = "return_dict" in inputs
        if self._twin.lend_weights():
            self._engine.graphs.clear()
        self.backend.weights_changed(None)
        self._engine.graphs.end_run()
        expected = None
        if self._output_class is None:
            with status.working("Checking against plain diffusers"):
                own = fresh_containers(given) | ({"return_dict": True} if wraps else {})
                expected = type(self._module).forward(self._module, **own)
        inputs |= {"return_dict": False} if wraps else {}
        result, path = self._engine.run(self._forward, inputs, status, graph and self._family.graphs)
        if expected is not None:
            status.checks += 1
            if wrong := disagreement(result, expected.to_tuple() if wraps else expected, self.backend.target.dtype):
                raise BackendError(f"the {self.backend.name} back end gave {wrong} in its self-check, and is off")
            self._output_class = type(expected)
        status.count(path)
        result = map_tensors(Tensor.contiguous, result)
        return self._output_class(*result) if given.get("return_dict") else result  # type: ignore[misc]


class FastForward:
    def __init__(self, module: nn.Module, owner: nn.Module, family: Family, settings: Settings, cache: Cache) -> None:
        """`owner` is the pipeline's component: `module` itself, or the VAE that it is half of."""
        self._module, self._owner, self._family, self._settings, self._cache = module, owner, family, settings, cache
        self._replaced: Callable[..., Any] | None = None
        """Another library's forward, which was there first."""
        self.__signature__ = inspect.signature(type(module).forward.__get__(module))
        self.status = Status(host_name="diffusers")
        self._dropped: dict[str, str] = {}
        self._shortages: Counter[Hashable] = Counter()
        """How often memory ran out for us and not for diffusers, by the shapes of the inputs."""
        self._path: _Path | None = None
        self._snapshot: Snapshot | None = None
        self._purpose: Hashable = None
        self._unsupported: str | None = None

    @classmethod
    def install(cls, module: nn.Module, *details: Any) -> "FastForward":
        """Takes the place of an earlier one."""
        earlier = replacement(vars(module), type(module), "forward")
        vars(module)["forward"] = forward = cls(module, *details)
        forward._replaced = earlier._replaced if isinstance(earlier, cls) else earlier
        return forward

    def __getstate__(self) -> dict[str, Any]:
        """A copied or saved model gets ready anew."""
        return {**vars(self), "_path": None, "_snapshot": None}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        plain = self._replaced or partial(type(self._module).forward, self._module)
        if torch.compiler.is_compiling():
            return plain(*args, **kwargs)
        failed, ran_out = None, False
        shapes = tuple(tensor.shape for tensor in tensors_in((args, kwargs)))
        try:
            return self._fast(args, kwargs, shapes)
        except Obstacle as obstacle:
            note = str(obstacle)
        except torch.OutOfMemoryError:
            note, ran_out, self._path = "memory ran out, so a call ran without the speed-up", True, None
        except Exception as error:
            logger.debug("Quickstep: the fast path failed.", exc_info=error)
            note = (
                str(error) if isinstance(error, BackendError) else f"a fast path failed and is off ({summary(error)})"
            )
            failed, self._path = self._path and self._path.backend.name, None
        result = plain(*args, **kwargs)
        # Had diffusers failed too, the input would be at fault, and nothing would be dropped.
        if failed:
            self._dropped[failed] = note
        if ran_out:
            self._shortages[shapes] += 1
        self._tell(note)
        self.status.count(HOST)
        return result

    def _fast(self, args: Any, kwargs: Any, shapes: Hashable) -> Any:
        bound = self.__signature__.bind(*args, **kwargs)
        bound.apply_defaults()
        inputs = dict(bound.arguments)
        for name, parameter in self.__signature__.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                inputs |= inputs.pop(name)
        first = tensors_in(inputs)[0]
        self._refuse_unusual_modes(first)
        purpose = (first.dtype, first.device, torch.is_inference_mode_enabled())
        if purpose != self._purpose or self._snapshot is None or not self._snapshot.is_current():
            self._path = self._unsupported = None
            self._purpose, self._snapshot = purpose, Snapshot(self._module)
            self._dropped.clear()
            self._shortages.clear()
        if self._shortages[shapes] > 1:
            raise Obstacle("memory ran out twice at this size, so it runs without the speed-up")
        graph = not self._shortages[shapes]
        if not graph and self._family.graphs:
            self._tell("no CUDA graph: memory ran out at this size")
        with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
            return self._ready_path(first)(inputs, self.status, graph)

    def _ready_path(self, first: Tensor) -> _Path:
        if self._path is None and self._unsupported is None:
            target = Target(self._settings, first.dtype, first.device, self._cache, lambda: None)
            try:
                self._path = self._first_that_builds(target)
            except Obstacle as obstacle:
                self._unsupported = str(obstacle)
            except Exception as error:
                self._unsupported = f"this model cannot be sped up ({summary(error)})"
        if self._path is None:
            raise Obstacle(self._unsupported)
        for note in self._dropped.values():
            self._tell(note)
        for note in self._path.backend.notes():
            self.status.note(note)
        return self._path

    def _refuse_unusual_modes(self, first: Tensor) -> None:
        obstacle = None
        if (
            self._replaced is not None
            or vars(self._module).get("forward") is not self
            or hasattr(self._owner, "_hf_hook")
        ):
            obstacle = "another library has replaced the model's forward, as for CPU offloading"
        elif first.device.type not in ("cuda", "cpu") or first.dtype not in _DTYPES:
            obstacle = f"there is no speed-up for {first.dtype} on {first.device.type} devices"
        if obstacle is not None:
            self._path = self._snapshot = None
            raise Obstacle(obstacle)
        if torch.is_grad_enabled() or torch.is_autocast_enabled(first.device.type):
            raise Obstacle("gradients or autocast are on; call the model under torch.no_grad(), without autocast")

    def _first_that_builds(self, target: Target) -> _Path:
        rungs = self._family.backends(target.settings, target.device)
        if not self._family.plain_layers and target.settings.backend in ("fused", "onnxruntime"):
            self._tell(f"the {target.settings.backend} back end is for UNets, so auto runs")
        for backend in (rung for rung in rungs if rung.name not in self._dropped):
            try:
                return _Path(backend(target), self._module, self._family, self.status)
            except BackendError as error:
                self._dropped[backend.name] = str(error)
        raise Obstacle("no back end is left to try")

    def _tell(self, note: str) -> None:
        """A script has no status line in view, so lost speed is logged too, once."""
        if note not in self.status.notes:
            logger.warning("Quickstep, %s: %s", type(self._module).__name__, note)
        self.status.note(note)
