"""One compiler over one twin: fit, borrow, check and run."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ..backends import Backend
from ..modeling.toolkit import Toolkit
from ..utils.nested import fresh_containers, tensors_in
from ..utils.outcome import BackendError, Cause, Diverged, DoesNotFit, PageFaultRefused, Reason, Route, Unsupported
from .call import Call, Host
from .graphs import can_replay
from .guards import ModuleGuards
from .journal import Script
from .memory import Budget, Tier
from .pieces import Pieces
from .replays import BlockReplays, Function, ModelReplays
from .run import Step
from .self_check import SavedInputs, SelfCheck
from .slowdown import SlowdownCheck, size_of, timed

_MOST_SHORTAGES = 2
"""In one run. Each may cost an upload of all the weights."""
_MOST_REMEMBERED = 256
_GIVEN_UP = {
    Tier.GRAPHS: "weights are used as they lie",
    Tier.KERNELS: "there is no CUDA graph",
}


@dataclass
class SharedKindState:
    """What is known of one kind of region."""

    checked: dict[Hashable, Script] = field(default_factory=dict)
    """What has passed a self-check, with the calls out that it made."""
    sizes: dict[Hashable, None] = field(default_factory=dict)
    """Those that have run, and will compile nothing."""
    dropped: dict[Route, Reason] = field(default_factory=dict)
    paces: dict[Route, SlowdownCheck] = field(default_factory=dict)
    plain_seconds: dict[Hashable, float | None] = field(default_factory=dict)
    """The host's warm time at the sizes of the self-checks."""
    pieces: Pieces | None = None
    """The small graphs of all its regions, which share their buffers and their memory pool."""


class FastPath:
    def __init__(
        self,
        compiler: Backend,
        call: Call,
        host: Host,
        watch: ModuleGuards,
        records: Callable[[Hashable], SharedKindState],
    ) -> None:
        self.compiler, self._host, self._watch = compiler, host, watch
        self.kit = kit = Toolkit(compiler.operations(compiler.target))
        self._twin = twin = call.part.twin(call, kit)
        self.binder, self.record = twin.binder, records(twin.kind)
        pieces = self.record.pieces = self.record.pieces or Pieces(call.device, call.dtype, host)
        kit.run_piece = pieces.between_patches
        self._replays = BlockReplays(compiler, pieces, twin) if call.part.in_place else ModelReplays(compiler, pieces)
        repeats = Counter(block.kind for block in kit.blocks)
        for block in kit.blocks:
            block.compiled = compiler.compile(block, repeats[block.kind])
        self._exported = (
            compiler.compile_model(partial(call.on_twin, twin.model), twin.layers) if compiler.whole_model else None
        )
        self._budget = Budget(kit.buffers.size(derived=False), kit.buffers.size(derived=True))
        self._tier = Tier.KERNELS
        self._shortages = 0
        self._pager = None if compiler.traces or compiler.whole_model else twin.pager
        self._must_page = False
        """For the rest of this run."""

    @property
    def held_bytes(self) -> int:
        derived = self.kit.buffers.derived
        return (0 if derived is None else self._budget.sizes[derived]) + self._replays.held_bytes

    @property
    def _pace(self) -> SlowdownCheck:
        return self.record.paces[self.compiler.route]

    def __call__(self, call: Call, step: Step) -> tuple[Any, Route]:
        while True:
            try:
                return self._call(call, step)
            except PageFaultRefused:  # Raised before any patch has run.
                self._shortages += 1
                # The first may be another program's brief need, so memory is only measured again.
                self.ran_short(call, by_our_estimate=self._shortages == 2)
                if self._shortages > _MOST_SHORTAGES and not self._page_from_now_on():
                    raise
            except DoesNotFit:
                if not self._page_from_now_on():
                    raise
            except Diverged:  # The next block learns what the patch returns now.
                self.record.checked = {proof: script for proof, script in self.record.checked.items() if not script}
                raise
            finally:
                self.binder.unbind()

    def ran_short(self, call: Call, by_our_estimate: bool) -> None:
        """Choose the tier anew, and let the weights come back, for us or for the host."""
        self._budget.ran_short(call, by_our_estimate)
        self.binder.prioritize()

    def end_run(self) -> None:
        self.binder.release_weights()
        self._replays.end_run()
        self._budget.end_run()
        self._shortages, self._must_page = 0, False
        if self.binder is self._pager:
            self.release()
            self.binder = self._twin.binder

    def release(self) -> None:
        """Free all GPU memory. The next call takes it again."""
        self._replays.clear()
        self.binder.reset()
        self.kit.buffers.free()
        self._budget.tiers.clear()

    def _page_from_now_on(self) -> bool:
        if self._pager is None or self._must_page:
            return False
        self.release()
        self.binder, self._must_page = self._pager, True
        return True

    def _call(self, call: Call, step: Step) -> tuple[Any, Route]:
        call.task = call.admit(self._twin.model)
        journal = call.journal
        step.repeatable &= journal is None
        if self.compiler.route not in self.record.paces or (self._pace.is_of_a_call_out and journal is None):
            self.record.paces[self.compiler.route] = SlowdownCheck(self._host.cache, self.compiler.route.name, call)
        if not call.part.in_place:  # A whole model keeps buffers and graphs.
            self._host.recording.end_early()
        derived, graph = self._fit(call, step)
        proof, check = (self.compiler.route, derived, call.task), None
        if proof not in self.record.checked and call.rehearsal is not None:
            self._call(replace(call, inputs=call.rehearsal(), rehearsal=None), step)
        size = call.task if call.part.in_place else size_of(call)
        can_time = call.rehearsal is None and not self._must_page and journal is None
        is_paced = can_time and self._pace.wants_the_hosts_time(call)
        if proof not in self.record.checked or is_paced:
            check = self._plain_reference(call, derived, can_time, step)
            if is_paced:
                self._pace.set_the_hosts_time(check.seconds)
            if can_time:
                _remember(self.record.plain_seconds, size, check.warm_seconds)
        if journal is not None:
            journal.script = journal.learn() if check else self.record.checked[proof]
        self._borrow(call, derived, step)
        if graph and self.binder.why_no_graph:
            self._replays.refuse(self.binder.why_no_graph, step)
            graph = False
        if call.part.in_place:
            saved = check.inputs if check else None if step.repeatable else SavedInputs(call.inputs)
            step.restore_inputs = saved.restore if saved else None
        if check is not None or call.patches is None:
            forward = self._exported or partial(call.on_twin, self._twin.model)
            result, route = self._run(forward, call, step, graph and call.patches is None)
        if check is not None:
            step.status.checks += 1
            if wrong := (None if journal is None else journal.fault()) or check.fault_in(result, self._twin.tolerance):
                raise BackendError(f"the {route.name} back end gave {wrong} in its self-check, and is off")
            _remember(self.record.checked, proof, () if journal is None else journal.script)
        if call.patches is not None:
            result, route = self._run(partial(call.patches.on_twin, self._twin.model), call, step, graph)
            if self.compiler.whole_model:
                step.status.note(f"patches cannot run inside {route.name}")
                route = Backend.route
        if self._twin.block is not None and self._twin.block.has_graph_breaks:
            step.status.note("a block could not be traced whole, so it gains less and has no CUDA graph")
        for note in self.kit.notes:
            step.status.note(note)
        is_like_the_check = can_time and call.patches is None
        step.add_region(call, size, self.record.plain_seconds.get(size) if is_like_the_check else None)
        return result, route

    def _fit(self, call: Call, step: Step) -> tuple[bool, bool]:
        """Whether to keep derived weights, and whether to use graphs."""
        best, self._tier = self._pace.best, Tier.KERNELS
        if best is Tier.PLAIN:
            raise Unsupported(
                f"{self.compiler.route.label} measured slower than plain {step.status.host_name} on this card"
            )
        if self._must_page:
            step.status.note(
                "the model does not fit in free memory, so its layers are loaded as they run", Cause.MEMORY
            )
            return False, False
        tier = self._budget.tier(call, lambda: self.binder.spare_bytes(call) + self.held_bytes)
        if tier is Tier.PLAIN:
            raise DoesNotFit
        if best < tier:
            step.status.note(f"{_GIVEN_UP[best]}, since more measured slower on this card")
        elif tier in _GIVEN_UP:
            step.status.note(f"memory is short, so {_GIVEN_UP[tier]}", Cause.MEMORY)
        self._tier = tier = min(tier, best)
        if tier < Tier.GRAPHS:
            self._replays.clear()
        graph = call.part.replays and step.settings.cuda_graphs and can_replay(call.device)
        if graph and (obstacle := self._host.why_no_graph() or call.why_no_graph):
            self._replays.refuse(obstacle, step)
            graph = False
        derived = min(self._budget.tiers.values(), default=Tier.GRAPHS) is best is Tier.DERIVED_WEIGHTS
        return derived, graph and tier >= Tier.GRAPHS

    def _plain_reference(self, call: Call, derived: bool, is_timed: bool, step: Step) -> SelfCheck:
        self._host.recording.end_early()
        self._borrow(call, derived, step)
        self.binder.preload(call)
        self.binder.unbind()
        with step.status.working(f"Checking against plain {step.status.host_name}"):
            check = SelfCheck(call, is_timed)
        self._watch.has_changed(call.module)  # What the host's own forward leaves on its modules is no change.
        return check

    def _borrow(self, call: Call, derived: bool, step: Step) -> None:
        binder, buffers = self.binder, self.kit.buffers
        if buffers.derived != derived:
            if buffers.derived is not None:
                self._replays.clear()
            binder.reset()
            buffers.allocate(derived)
        try:
            if changed := binder.bind(call):
                buffers.refresh(changed)
                self.compiler.weights_changed(binder.version)
        except BaseException:
            binder.reset()
            raise
        if binder.moved:
            self._replays.weights_moved(step)
        binder.moved = False

    def _run(self, function: Function, call: Call, step: Step, graph: bool) -> tuple[Any, Route]:
        """The weights are present by now, as they were when the host was timed."""
        run = partial(self._replay_or_launch, function, call, step, graph)
        if self._must_page or not self._pace.wants_our_time(call):
            return run()
        preparing = step.status.seconds
        (result, route), seconds = timed(run, call.device)
        if step.status.seconds == preparing:
            self._pace.add_our_time(seconds, self._tier)
        return result, route

    def _replay_or_launch(self, function: Function, call: Call, step: Step, graph: bool) -> tuple[Any, Route]:
        launch = partial(self._launch, function, call, step)
        return self._replays.run(function, launch, call, step) if graph else (launch(), self.compiler.route)

    def _launch(self, function: Function, call: Call, step: Step) -> Any:
        step.enter(self.compiler)
        inputs = call.inputs if call.part.in_place else fresh_containers(call.inputs)
        size = (self.compiler.route, call.task, *(each.shape for each in tensors_in(inputs)))
        if size in self.record.sizes:
            return function(inputs)
        self._host.recording.end_early()
        if not self.record.sizes:
            step.first_run.add(id(self.record))
        step.is_new_size |= id(self.record) not in step.first_run
        _remember(self.record.sizes, size, None)
        with step.status.working(self.compiler.first_call_activity):
            return function(inputs)


def _remember(known: dict[Hashable, Any], new: Hashable, value: Any) -> None:
    if len(known) >= _MOST_REMEMBERED:
        known.clear()
    known[new] = value
