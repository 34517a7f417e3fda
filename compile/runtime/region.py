"""One back end over one twin: its weights, its memory and its proof that it matches the host."""

from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.cli_args

from ..comfyui.loans import Loans
from ..comfyui.memory import Tier, best_tier, spare_bytes
from ..comfyui.pages import Shortage
from ..comfyui.twin import Twin
from ..compilers import Backend, BackendError
from ..core.agreement import disagreement
from ..core.nested import fresh_containers
from ..core.outcome import DOES_NOT_FIT, Obstacle
from ..core.status import Status
from ..model.toolkit import Toolkit
from .call import Call
from .engine import Engine

_MOST_SHORTAGES = 2
"""In one run. Each may cost an upload of all the weights."""
_CAUTION_KEPT = 0.9
_GIVEN_UP = {
    Tier.GRAPHS: "memory is short, so weights are used as they lie",
    Tier.KERNELS: "memory is short, so there is no CUDA graph",
}


class FastPath:
    def __init__(self, backend: Backend, call: Call, status: Status) -> None:
        self.backend = backend
        kit = Toolkit(backend)
        self._buffers, self._pieces = kit.buffers, kit.pieces
        self._twin = Twin(call.module, call.family, kit)
        self._loans = Loans(self._twin.pairs, call.device)
        self._engine = Engine(backend)
        layers = [layer for _, layer in self._twin.pairs]
        self._forward = backend.compile_model(partial(call.on_twin, self._twin.model), layers)
        self._sizes = {derived: kit.buffers.size(derived) for derived in (False, True)}
        self._paged_bytes: int | None = None
        self._graph_bytes = 0
        self._checked: set[tuple[bool, str]] = set()
        self._tiers: dict[float, Tier] = {}
        self._weights_version: Hashable = None
        self._shortages = 0
        self._caution = 1.0
        """Multiplies the estimate of a call's memory. Grows when that proves too low, and fades run by run."""
        backend.build(status)

    @property
    def held_bytes(self) -> int:
        derived = self._buffers.derived
        return (0 if derived is None else self._sizes[derived]) + self._graph_bytes

    def __call__(self, call: Call, status: Status) -> Any:
        while True:
            try:
                return self._call(call, status)
            except Shortage:  # Raised before any patch has run.
                self._shortages += 1
                # The first may be another program's brief need, so memory is only measured again.
                self.ran_short(by_our_estimate=self._shortages == 2)
                if self._shortages > _MOST_SHORTAGES:
                    raise
            finally:
                self._loans.let_go()

    def ran_short(self, by_our_estimate: bool) -> None:
        """Choose the tier anew, and let the weights come back, for us or for the host."""
        self._caution *= 2 if by_our_estimate else 1
        self._tiers.clear()
        self._loans.lift_limit()

    def _call(self, call: Call, status: Status, counted: bool = True) -> Any:
        tier = self._tier(call, status)
        derived = all(each is Tier.DERIVED_WEIGHTS for each in self._tiers.values())
        obstacle = call.graph_obstacle
        if getattr(comfy.cli_args.args, "disable_cuda_graphs", False):
            obstacle = "ComfyUI was started with --disable-cuda-graphs"
        wanted = call.device.type == "cuda" and self.backend.target.settings.cuda_graphs
        if wanted and obstacle:
            status.note(f"no CUDA graph: {obstacle}")
        elif wanted and call.patches:
            status.note(f"no graph of the whole model: patches run on every step ({', '.join(call.patches.names)})")
        graph = wanted and tier >= Tier.GRAPHS and obstacle is None
        if tier < Tier.GRAPHS:
            self._drop_graphs()

        expected, check = None, (derived, call.task)
        if check not in self._checked and call.rehearsal is not None:
            self._call(replace(call, inputs=call.rehearsal(), rehearsal=None), status, counted=False)
        if check not in self._checked:
            with status.working("Checking against plain ComfyUI"):
                expected = call.on_host(fresh_containers(call.inputs))
        self._have_weights(call, derived, status)
        if expected is not None or call.patches is None:
            result, path = self._engine.run(self._forward, call.inputs, status, graph and call.patches is None)
        if expected is not None:
            status.checks += 1
            if wrong := disagreement(result, expected, call.dtype, call.least_magnitude):
                raise BackendError(f"the {self.backend.name} back end gave {wrong} in its self-check, and is off")
            self._checked.add(check)
        if call.patches is not None:
            patched = partial(call.patches.on_twin, self._twin.model)
            with self._pieces.allowed(status) if graph and not self.backend.graph_obstacle() else nullcontext():
                result, path = self._engine.run(patched, call.inputs, status, False)
            if self.backend.whole_model:
                status.note(f"patches cannot run inside {self.backend.name}")
                path = Backend.name
        if path.endswith("+graph") or len(self._pieces.graphs):
            self._graph_bytes = max(self._graph_bytes, int(call.working_bytes))
        status.held_bytes = self.held_bytes
        if counted:
            status.count(path)
        return result

    def give_back(self) -> None:
        self._loans.give_back()

    def end_run(self) -> None:
        self._loans.give_back()
        self._engine.graphs.end_run()
        self._pieces.graphs.end_run()
        self._shortages = 0
        self._caution = max(1.0, self._caution * _CAUTION_KEPT)
        self._tiers.clear()

    def release(self) -> None:
        """Free all GPU memory. The next call takes it again."""
        self._drop_graphs()
        self._loans.forget()
        self._buffers.free()
        self._tiers.clear()

    def _drop_graphs(self) -> None:
        self._engine.graphs.clear()
        self._pieces.graphs.clear()
        self._graph_bytes = 0

    def _tier(self, call: Call, status: Status) -> Tier:
        working = call.working_bytes
        if working not in self._tiers:
            if self._paged_bytes is None:
                self._paged_bytes = self._loans.paged_bytes()
            spare = spare_bytes(call.patcher, self._paged_bytes, call.device) + self.held_bytes
            self._tiers[working] = best_tier(spare, working * self._caution, self._sizes[False], self._sizes[True])
        tier = self._tiers[working]
        if tier is Tier.HOST:
            raise Obstacle(DOES_NOT_FIT)
        if tier in _GIVEN_UP:
            status.note(_GIVEN_UP[tier])
        return tier

    def _have_weights(self, call: Call, derived: bool, status: Status) -> None:
        if self._buffers.derived != derived:
            self._drop_graphs()
            self._loans.forget()
            self._buffers.allocate(derived)
        patcher = call.patcher
        version = (patcher.model.current_weight_patches_uuid, patcher.model.model_loaded_weight_memory)
        # Hooks rewrite weights in place, even between the two halves of a step, and leave no trace.
        hooked = bool(patcher.hook_patches or patcher.hook_backup)
        try:
            changed = self._loans.hold(refresh=hooked or version != self._weights_version)
            self._buffers.refresh(changed)
        except BaseException:
            self._loans.forget()
            raise
        self._weights_version = version
        if changed:
            self.backend.weights_changed(None if hooked else version[0])
        if self._loans.moved and len(self._engine.graphs) + len(self._pieces.graphs):
            status.note("captured again because ComfyUI moved the weights")
            self._drop_graphs()
        self._loans.moved = False
