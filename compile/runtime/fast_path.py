"""One compiler over one twin: fit, borrow, check and run."""

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ..compilers import Compiler
from ..core.nested import fresh_containers, layout_of, tensors_in
from ..core.outcome import BackendError, Cause, DoesNotFit, Reason, Route, Shortage
from ..model.toolkit import Toolkit
from .call import Call, Host
from .engine import Engine
from .graphs import can_replay, math_settings
from .memory import Budget, Tier
from .pieces import Pieces
from .run import Step
from .self_check import SavedInputs, SelfCheck
from .watch import Watch

_MOST_SHORTAGES = 2
"""In one run. Each may cost an upload of all the weights."""
_MOST_REMEMBERED = 256
_GIVEN_UP = {
    Tier.GRAPHS: "memory is short, so weights are used as they lie",
    Tier.KERNELS: "memory is short, so there is no CUDA graph",
}


@dataclass
class Record:
    """What is known of one kind of region."""

    checked: set[Hashable] = field(default_factory=set)
    sizes: set[Hashable] = field(default_factory=set)
    """Those that have run, and will compile nothing."""
    dropped: dict[Route, Reason] = field(default_factory=dict)
    pieces: Pieces | None = None
    """Those of all its blocks, which share their buffers and their memory pool."""


class FastPath:
    def __init__(
        self, compiler: Compiler, call: Call, host: Host, watch: Watch, records: Callable[[Hashable], Record]
    ) -> None:
        self.compiler, self._host, self._watch = compiler, host, watch
        self.kit = kit = Toolkit(compiler.operations(compiler.target))
        self._twin = twin = call.part.twin(call, kit)
        self.lender, self.record = twin.lender, records(twin.kind)
        self._engine, self._pieces = Engine(compiler), Pieces(call.device, call.dtype)
        if twin.block is not None:
            self._pieces = self.record.pieces = self.record.pieces or self._pieces
        kit.run_piece = self._pieces.between_patches
        self._place: Hashable = object()
        """Stands for where the weights now lie."""
        repeats = Counter(block.kind for block in kit.blocks)
        for block in kit.blocks:
            block.compiled = compiler.compile(block, repeats[block.kind])
        self._exported = (
            compiler.compile_model(partial(call.on_twin, twin.model), twin.layers) if compiler.whole_model else None
        )
        self._budget = Budget(kit.buffers.size(derived=False), kit.buffers.size(derived=True))
        self._graph_bytes = self._shortages = 0

    @property
    def held_bytes(self) -> int:
        derived = self.kit.buffers.derived
        return (0 if derived is None else self._budget.sizes[derived]) + self._graph_bytes

    def __call__(self, call: Call, step: Step) -> tuple[Any, Route]:
        while True:
            try:
                return self._call(call, step)
            except Shortage:  # Raised before any patch has run.
                self._shortages += 1
                # The first may be another program's brief need, so memory is only measured again.
                self.ran_short(call, by_our_estimate=self._shortages == 2)
                if self._shortages > _MOST_SHORTAGES:
                    raise
            finally:
                self.lender.let_go()

    def ran_short(self, call: Call, by_our_estimate: bool) -> None:
        """Choose the tier anew, and let the weights come back, for us or for the host."""
        self._budget.ran_short(call, by_our_estimate)
        self.lender.lift_limit()

    def end_run(self) -> None:
        self.lender.give_back()
        self._engine.graphs.end_run()
        self._pieces.end_run()
        self._budget.end_run()
        self._shortages = 0

    def release(self) -> None:
        """Free all GPU memory. The next call takes it again."""
        self._drop_graphs()
        self.lender.forget()
        self.kit.buffers.free()
        self._budget.tiers.clear()

    def _call(self, call: Call, step: Step) -> tuple[Any, Route]:
        status, compiler = step.status, self.compiler
        task = call.admit(self._twin.model)
        derived, graph = self._fit(call, step)
        proof, check = (compiler.route, derived, task), None
        if proof not in self.record.checked and call.rehearsal is not None:
            self._call(replace(call, inputs=call.rehearsal(), rehearsal=None), step)
        if proof not in self.record.checked:
            self._borrow(call, derived, step)
            self.lender.settle(call)
            self.lender.let_go()
            with status.working(f"Checking against plain {status.host_name}"):
                check = SelfCheck(call)
            self._watch.has_changed(call.module)  # What the host's own forward leaves on its modules is no change.
        self._borrow(call, derived, step)
        if call.part.in_place:
            saved = check.inputs if check else None if step.repeatable else SavedInputs(call.inputs)
            step.restore_inputs = saved.restore if saved else None
        if check is not None or call.patches is None:
            forward = self._exported or partial(call.on_twin, self._twin.model)
            result, route = self._run(forward, call, task, step, graph and call.patches is None)
        if check is not None:
            status.checks += 1
            if wrong := check.fault_in(result, self._twin.tolerance):
                raise BackendError(f"the {compiler.route.name} back end gave {wrong} in its self-check, and is off")
            _remember(self.record.checked, proof)
        if call.patches is not None:
            with self._pieces.allowed(status) if graph and not compiler.graph_obstacle() else nullcontext():
                result, route = self._run(partial(call.patches.on_twin, self._twin.model), call, task, step, False)
            if compiler.whole_model:
                status.note(f"patches cannot run inside {route.name}")
                route = Compiler.route
        if route.graph or len(self._pieces.graphs):
            working = self._graph_bytes or _block_share(call) if call.part.in_place else int(call.working_bytes or 0)
            self._graph_bytes = max(self._graph_bytes, working)
        return result, route

    def _fit(self, call: Call, step: Step) -> tuple[bool, bool]:
        """Whether to keep derived weights, and whether to use graphs."""
        tier = self._budget.tier(call, lambda: self.lender.spare_bytes(call) + self.held_bytes)
        if tier is Tier.PLAIN:
            raise DoesNotFit
        if tier in _GIVEN_UP:
            step.status.note(_GIVEN_UP[tier], Cause.MEMORY)
        if tier < Tier.GRAPHS:
            self._drop_graphs()
        graph = call.part.replays and step.settings.cuda_graphs and can_replay(call.device)
        if graph and (obstacle := self._host.graph_obstacle() or call.graph_obstacle):
            if not call.part.in_place:  # Blocks seldom want one.
                step.status.note(f"no CUDA graph: {obstacle}")
            graph = False
        elif graph and call.patches:
            step.status.note(
                f"no graph of the whole model: patches run on every step ({', '.join(call.patches.names)})"
            )
        derived = min(self._budget.tiers.values(), default=Tier.GRAPHS) is Tier.DERIVED_WEIGHTS
        return derived, graph and tier >= Tier.GRAPHS

    def _borrow(self, call: Call, derived: bool, step: Step) -> None:
        lender, buffers = self.lender, self.kit.buffers
        if buffers.derived != derived:
            if buffers.derived is not None:
                self._drop_graphs()
            lender.forget()
            buffers.allocate(derived)
        try:
            if changed := lender.hold(call):
                buffers.refresh(changed)
                self.compiler.weights_changed(lender.version)
        except BaseException:
            lender.forget()
            raise
        if lender.moved and self._twin.block is not None:
            self._place = object()  # Its old graphs are never used again. The other blocks' stay.
        elif lender.moved and len(self._engine.graphs) + len(self._pieces.graphs):
            step.status.note(f"captured again because {step.status.host_name} moved the weights")
            self._drop_graphs()
        lender.moved = False

    def _run(
        self, function: Callable[[Any], Any], call: Call, task: Hashable, step: Step, graph: bool
    ) -> tuple[Any, Route]:
        if graph and not call.part.in_place and (replayed := self._engine.run(function, call.inputs, step)):
            return replayed
        step.enter(self.compiler)
        route = self.compiler.route
        inputs = call.inputs if call.part.in_place else fresh_containers(call.inputs)
        size = (route, task, *(() if call.part.in_place else (each.shape for each in tensors_in(inputs))))
        if size in self.record.sizes:
            return self._as_a_piece(function, call, task, step) if graph and call.part.in_place else function(
                inputs
            ), route
        step.is_new_size |= bool(self.record.sizes)
        _remember(self.record.sizes, size)
        with step.status.working(self.compiler.first_call_activity):
            return function(inputs), route

    def _as_a_piece(self, function: Callable[[Any], Any], call: Call, task: Hashable, step: Step) -> Any:
        """A replay skips the compiler's guards. So in each step the first block of a kind runs under them, for all."""
        block, kind = self._twin.block, (id(self.record), task)
        if block is None or not step.repeatable or not self.lender.is_steady:
            return function(call.inputs)
        if kind not in step.builds:
            result = function(call.inputs)
            step.builds[kind] = block.build and (block.build, math_settings())
            return result
        try:
            code = (step.builds[kind], self._place, layout_of(call.constants))
        except TypeError:
            return function(call.inputs)
        if step.builds[kind] is None or tensors_in(call.constants):
            return function(call.inputs)
        return self._pieces.run(id(self), function, call.inputs, code, step.status, in_place=True)

    def _drop_graphs(self) -> None:
        self._engine.graphs.clear()
        self._pieces.graphs.clear()
        self._graph_bytes = 0


def _block_share(call: Call) -> int:
    """Roughly one block's part of the buffers and the pool that it shares with some dozens of others."""
    return max(each.nbytes for each in tensors_in(call.inputs)) // 2


def _remember(known: set[Hashable], new: Hashable) -> None:
    if len(known) >= _MOST_REMEMBERED:
        known.clear()
    known.add(new)
