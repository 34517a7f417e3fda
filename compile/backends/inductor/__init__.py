"""torch.compile, one repeated block at a time."""

from typing import cast

import torch

from ...cache.store import users_own_variables
from ...config.target import Target
from ...ops.attention import Attention
from ...ops.kernels import reference
from ...ops.operations import Operations
from ...ops.operators import tuned_attention
from ...ops.preload import preload
from ...ops.triton_support import require_triton, why_no_triton
from ...status.status import summary
from ...utils.outcome import Route
from ..base import listed
from ..dynamo import TracingBackend
from .platform import require_inductor


class _TracedOperations(Operations):
    def attention(self, usual: Attention, name: str, replaceable: bool) -> Attention:
        if not replaceable:
            return cast(Attention, torch.compiler.disable(usual))
        return tuned_attention if self.target.settings.fusions.attention else reference.attention


class Inductor(TracingBackend):
    route = Route("inductor", "Inductor")
    operations = _TracedOperations
    first_call_activity = "Compiling blocks with Inductor"

    def __init__(self, target: Target) -> None:
        preload(inductor=True).join()
        require_inductor()
        if target.device.type == "cuda":
            require_triton()
        from . import builds  # Imported on use, because Inductor takes seconds to import.

        super().__init__(target, builds.compile_graph)
        self._builds = builds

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
