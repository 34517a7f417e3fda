"""torch.compile, one repeated block at a time."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import cast

import torch

from ...cache.store import users_own_variables
from ...config.target import Target
from ...modeling.pieces import Pieces
from ...modeling.repeated_blocks import BlockArguments, TracingRules, WholeBlock
from ...modeling.toolkit import Block
from ...ops.attention import Attention
from ...ops.kernels import reference
from ...ops.operations import Operations
from ...ops.operators import timings_in, tuned_attention
from ...ops.preload import preload
from ...ops.triton_support import require_triton, why_no_triton
from ...status.status import Status, summary
from ...utils.outcome import Route
from ..base import Backend, Forward, listed
from .cache_use import counting_builds
from .platform import require_inductor
from .sizes import open_image_sizes


class _TracedOperations(Operations):
    def attention(self, usual: Attention, name: str, replaceable: bool) -> Attention:
        if not replaceable:
            return cast(Attention, torch.compiler.disable(usual))
        return tuned_attention if self.target.settings.fusions.attention else reference.attention


class Inductor(Backend):
    route = Route("inductor", "Inductor")
    operations = _TracedOperations
    first_call_activity = "Compiling blocks with Inductor"
    traces = True

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        preload(inductor=True).join()
        require_inductor()
        if target.device.type == "cuda" and target.fuses:
            require_triton()
        from . import builds  # Imported on use, because Inductor takes seconds to import.

        self._builds = builds

    def compile(self, block: Block, repeats: int) -> Forward:
        if isinstance(block, WholeBlock):
            return partial(self._run_whole_block, block)
        return block if repeats < 2 else partial(self._run_block, block)

    def _run_whole_block(self, block: WholeBlock, call: BlockArguments) -> object:
        target = self.target
        kind = (block.kind, target.dtype, target.device, call.rules.key)
        key = self._builds.BuildKey(kind, target.settings, target.fuses)
        return self._builds.compiled_whole_block(key)(block, call)

    def _run_block(self, block: Block, *inputs: object) -> object:
        target = self.target
        target.poll_cancel()
        key = self._builds.BuildKey((block.kind, target.dtype, target.device), target.settings, target.fuses)
        with open_image_sizes(inputs) if target.settings.dynamic == "on" else nullcontext():
            return self._builds.Trace(TracingRules(), Pieces()).run(self._builds.compiled_block(key), block, *inputs)

    @contextmanager
    def running(self, status: Status) -> Iterator[None]:
        with super().running(status), counting_builds(self.target, status), timings_in(self.target.cache):
            yield

    def explain(self, error: Exception) -> str | None:
        text = str(error)
        if not isinstance(error, torch._dynamo.exc.TorchDynamoException):
            return None
        if "C++ compiler" in text or "Compiler: cl" in text:
            return "Inductor needs a C++ compiler; install one, or set backend to auto and mode to default"
        if "triton" in text.lower() and "install" in text.lower():
            return why_no_triton() or "Inductor needs Triton; reinstall the one that matches your PyTorch"
        settings, cause = self.target.settings, summary(getattr(error, "inner_exception", error))
        is_tuned = settings.changed("mode", "options", "fullgraph")
        remedy = "try without mode, options and fullgraph" if is_tuned else "the console has details"
        if own := users_own_variables():
            remedy += f"; if a build in your own {' or '.join(own)} is damaged, empty that folder"
        return f"Inductor failed ({cause}); {remedy}"

    def notes(self) -> list[str]:
        ignored = [name for name, value in self.target.settings.options if name in self._builds.FIXED_OPTIONS and value]
        return listed("ignored", ignored) + self.foreign_notes()


class Traced(Inductor):
    """Dynamo alone, which needs nothing installed. The traced graphs can be replayed as CUDA graphs."""

    route = Route("traced", "Traced blocks")
    first_call_activity = "Tracing blocks"

    def __init__(self, target: Target) -> None:
        super().__init__(replace(target, fuses=False))
