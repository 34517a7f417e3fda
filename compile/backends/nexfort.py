"""nexfort, through onediff's `compile`, one block at a time.

A block's weights are inputs of its compiled code. So one build serves all blocks of a kind, and a
LoRA is never missed, even with `freezing`.
"""

import contextlib
import importlib
import logging
import time
from collections.abc import Callable, Hashable, Iterator
from typing import ClassVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cache.store import Cache
from ..config.onediff import INDUCTOR_OPTIONS, LINEAR_EPILOGUE
from ..config.target import Target
from ..modeling.toolkit import Block
from ..ops.attention import Attention
from ..ops.kernels import reference
from ..ops.operations import Operations
from ..status.status import Status, summary
from ..utils.nested import map_tensors
from ..utils.outcome import BackendError, Route
from .base import MOST_SHAPES, Backend, Forward, listed, with_own_code
from .dynamo.cache_use import counting_builds

INSTALL = "pip install torch==2.4.0 torchvision==0.19.0 nexfort==0.1.dev275 onediff==1.2.0"
_CUBLAS_ERROR = "CUBLAS_STATUS_NOT_SUPPORTED"
_FREEZING = ("freezing", "inductor-freezing", "common.freezing", "jit.freezing")
_OWN_GRAPHS = ("cudagraphs", "inductor-cudagraphs", "triton.cudagraphs")


def require_nexfort() -> Callable[..., Forward]:
    """onediff's `compile`. Raises `BackendError`."""
    logger_class = logging.getLoggerClass()
    try:
        # The newest wheel imports, and lacks this part.
        for name in ("nexfort.compilers", "nexfort.inductor.codegen"):
            importlib.import_module(name)
        return cast(Callable[..., Forward], importlib.import_module("onediff.infer_compiler").compile)
    except Exception as error:  # Beside another torch, nexfort raises a plain Exception.
        absent = isinstance(error, ModuleNotFoundError) and error.name in ("nexfort", "onediff")
        state = "is not installed" if absent else f"does not load ({summary(error)})"
        raise BackendError(f"nexfort {state}; it needs an environment of its own with: {INSTALL}") from error
    finally:
        logging.setLoggerClass(logger_class)  # nexfort replaces it for the whole process.


class _NexfortOperations(Operations):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        if target.device.type == "cpu":
            self.group_norm = _group_norm_for_cpu

    def attention(self, usual: Attention, name: str, replaceable: bool) -> Attention:
        """nexfort looks for torch's attention, and puts its own in place."""
        return reference.attention if replaceable else cast(Attention, torch.compiler.disable(usual))


class Nexfort(Backend):
    route = Route("nexfort", "nexfort")
    operations = _NexfortOperations
    traces = True
    first_call_activity = "Compiling blocks with nexfort"
    _compiled: ClassVar[dict[Hashable, Forward]] = {}

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._compile = require_nexfort()
        self._without_epilogue = False
        self._cache: Cache | None = None
        """The one that the first call has checked. It is a stand-in if the target's cannot be written."""
        spelt = target.settings.onediff
        self._switched_on = [*spelt.tokens, *(name for name, on in spelt.options + spelt.inductor_options if on)]
        self._records_graphs = any(name in _OWN_GRAPHS for name in self._switched_on)

    def compile(self, block: Block, repeats: int) -> Forward:
        def attempt(inputs: tuple[object, ...]) -> object:
            result = self._compiled_call(block.kind)(block, *inputs)
            # The next block of this kind replays the same graph, over the same memory.
            return map_tensors(torch.clone, result) if self._records_graphs else result

        def run(*inputs: object) -> object:
            self.target.poll_cancel()
            try:
                return attempt(inputs)
            except Exception as error:
                if self._without_epilogue or _CUBLAS_ERROR not in str(error):
                    raise
            self._without_epilogue = True
            return attempt(inputs)

        return run

    def compile_options(self) -> dict[str, object]:
        """What onediff's `compile` is given. The memory format is ours to apply."""
        settings = self.target.settings
        options: dict[str, object] = dict(settings.onediff.options)
        if settings.onediff.inductor_options:
            options[INDUCTOR_OPTIONS] = dict(settings.onediff.inductor_options)
        if self._without_epilogue:
            options[LINEAR_EPILOGUE] = False
        mode = {"mode": ":".join(settings.onediff.tokens)} if settings.onediff.tokens else {}
        # TorchScript cannot trace changing sizes, and blocks of one kind meet several in a single forward.
        traces = "jit" in self._switched_on or options.get("jit.disable") is False
        dynamic = {"auto": False if traces else None, "on": True, "off": False}[settings.dynamic]
        return {**mode, "options": options, "dynamic": dynamic, "fullgraph": settings.fullgraph}

    def _compiled_call(self, kind: Hashable) -> Forward:
        target = self.target
        key = (kind, target.settings, target.dtype, target.device, self._without_epilogue)
        if key not in self._compiled:
            function = with_own_code(_call, f"nexfort_block_{len(self._compiled)}")
            self._compiled[key] = self._compile(function, backend="nexfort", options=self.compile_options())
        return self._compiled[key]

    @contextlib.contextmanager
    def running(self, status: Status) -> Iterator[None]:
        # Without inlining, this torch would take a layer's weights for constants.
        dynamo = torch._dynamo.config.patch(inline_inbuilt_nn_modules=True, cache_size_limit=MOST_SHAPES)
        # nexfort gives no notice of a build.
        began, builds = time.time(), status.builds
        with contextlib.ExitStack() as checked:
            cache = self._cache = self._cache or checked.enter_context(self.target.cache.checked(status))
            with super().running(status), counting_builds(self.target, status), cache.in_use(), dynamo:
                yield
        if status.builds > builds:
            cache.record(began)
        for note in self.notes():
            status.note(note)

    def explain(self, error: Exception) -> str | None:
        if not isinstance(error, torch._dynamo.exc.TorchDynamoException):
            return None
        return (
            f"nexfort failed ({summary(getattr(error, 'inner_exception', error))}); try another mode, or backend auto"
        )

    def notes(self) -> list[str]:
        frozen = [name for name in self._switched_on if name in _FREEZING]
        retried = [f"{LINEAR_EPILOGUE} is off after {_CUBLAS_ERROR}"] * self._without_epilogue
        return retried + listed("weights stay changeable, for LoRAs, in spite of", frozen) + self.foreign_notes()

    def _nexfort_notes(self) -> list[str]:
        return []

    def why_no_graph(self) -> str | None:
        if self._records_graphs:
            return "nexfort records its own"
        if torch.cuda.get_allocator_backend() == "cudaMallocAsync":
            return "nexfort's kernels cannot be captured under this allocator; start with --disable-cuda-malloc"
        return None


def _call(block: Block, /, *inputs: object) -> object:
    return block.__call__(*inputs)  # Where an object is called, this Dynamo compiles for that one object alone.


def _group_norm_for_cpu(
    image: Tensor,
    groups: int,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    *,
    silu: bool = False,
    conv_bias: Tensor | None = None,
    shift: Tensor | None = None,
) -> Tensor:
    """Without torch's variance, for which this torch writes C++ that does not compile at dynamic sizes."""
    for offset in (conv_bias, shift):
        image = image if offset is None else image + offset[..., None, None]
    grouped = image.float().unflatten(1, (groups, -1))
    centred = grouped - grouped.mean((2, 3, 4), keepdim=True)
    scaled = centred * (centred.square().mean((2, 3, 4), keepdim=True) + eps).rsqrt()
    normed = scaled.flatten(1, 2).to(image.dtype) * weight[:, None, None] + bias[:, None, None]
    return F.silu(normed) if silu else normed
