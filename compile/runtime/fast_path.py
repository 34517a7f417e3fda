"""One back end over one twin. Each call is planned, checked if it is the first of its sort, and run."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Generic

from ..backends import Backend
from ..modeling.pieces import Pieces
from ..modeling.toolkit import Toolkit
from ..utils.nested import fresh_containers, tensors_in
from ..utils.outcome import TORCH, BackendError, NotWhole, Route, Unchecked
from .attempt import Attempt, Built, WholeAttempt
from .call import Call, Inputs, Model
from .cuda_graphs.cache import ModelGraphs
from .cuda_graphs.graphs import can_replay
from .guards import ModuleGuards
from .host import Host
from .kind import SharedKindState
from .memory import Budget, Tier
from .plan import Facts, Plan, choose_plan
from .recovery import Progress
from .run import logging_errors
from .self_check import CPU, InputBackup, compare
from .step import Step
from .step_timer import Outcome
from .weights import TwinWeights


class FastPath(Generic[Model, Inputs]):
    def __init__(
        self,
        backend: Backend,
        call: Call[Model, Inputs],
        host: Host,
        guards: ModuleGuards,
        kinds: Mapping[Hashable, SharedKindState],
    ) -> None:
        self.backend, self._host = backend, host
        self.kit = kit = Toolkit(backend.operations(backend.target))
        self.twin = twin = call.build_twin(kit)
        self.kind = kinds[twin.kind]
        self.weights = TwinWeights(kit.buffers, backend, twin.binder, twin.streaming_binder)
        self._built = Built(twin, kit, self.weights, self.kind, host, guards)
        repeats = Counter(block.kind for block in kit.blocks)
        for block in kit.blocks:
            block.compiled = backend.compile(block, repeats[block.kind])
        self._budget = Budget(kit.buffers.size(derived=False), kit.buffers.size(derived=True))
        self._graphs = ModelGraphs(call.device, call.dtype, host)
        self._graph_bytes = 0
        self._identity = object()
        self._addresses: Hashable = None
        """Those of the weights, when the graphs were captured."""
        self._attempt: Attempt[Model, Inputs] | None = None

    @property
    def held_bytes(self) -> int:
        return self.weights.held_bytes + self._graph_bytes

    @property
    def can_stream(self) -> bool:
        """Not where a compiler follows the blocks' Python, which then cannot load a weight."""
        return self.weights.can_stream and not (self.backend.traces or self.backend.whole_model)

    def run(self, call: Call[Model, Inputs], step: Step) -> Outcome:
        """Plans the call, makes the self-check if one is due, and runs the twin. Call `finish` or `undo` next."""
        self._attempt = None
        task = call.check_key(self.twin.model)
        step.enter(self.backend)
        if not call.is_a_block:  # A whole model keeps buffers and graphs.
            self._host.end_recording()
        plan = self._plan(call, step)
        key = (self.backend.route, plan.derived, task)
        if key not in self.kind.checked:
            try:
                self._check(call, plan, key, step)
            finally:
                self.weights.binder.unbind()
            self._built.guards.accept(call.module)  # What the host's own forward leaves on its modules is no change.
        try:
            result, route = self._bind_and_run(call, plan, key, step)
        finally:
            with logging_errors():
                self.weights.binder.unbind()
        for note in self.kit.notes:
            step.status.note(note)
        attempt = self._attempt
        assert attempt is not None
        is_whole = attempt.progress is not Progress.FOREIGN_CODE_RAN
        if is_whole and self.kind.checked.get(key) is False:  # The foreign code is gone, so the next call is checked.
            del self.kind.checked[key]
        route = TORCH if attempt.has_failed else route
        return Outcome(result, route, plan, is_whole, attempt.has_called_foreign_code, attempt.has_added_work)

    def finish(self) -> Exception | None:
        """After `run` has returned. Gives the failure of a piece, if the call has got over one."""
        attempt, self._attempt = self._attempt, None
        return None if attempt is None else attempt.error

    def undo(self) -> Progress:
        """After `run` has raised. Puts back what can be put back, and tells what the call has left behind."""
        attempt, self._attempt = self._attempt, None
        if attempt is None:
            return Progress.NOTHING
        attempt.undo()
        return attempt.progress

    def ran_short(self, call: Call[Model, Inputs], by_our_estimate: bool) -> None:
        """Choose the tier anew, and let the weights come back, for us or for the host."""
        self._budget.ran_short(call.working_bytes, call.size, by_our_estimate)
        self.weights.binder.prioritize()

    def start_streaming(self) -> None:
        self._drop_graphs()
        self.weights.start_streaming()

    def end_run(self) -> None:
        self._attempt = None
        self.weights.end_run()
        self._graphs.end_run()
        self.kind.graphs.end_run()
        self._budget.end_run()

    def release(self) -> None:
        """Free all GPU memory. The next call takes it again."""
        self._drop_graphs()
        self.weights.free()
        self._budget.measure_again()

    def _drop_graphs(self) -> None:
        self._graphs.clear()
        self.kind.graphs.clear()
        self._graph_bytes = 0

    def _plan(self, call: Call[Model, Inputs], step: Step) -> Plan:
        binder, is_streaming = self.weights.binder, self.weights.is_streaming
        fits = self._budget.tier(call.working_bytes, call.size, lambda: binder.spare_bytes(call) + self.held_bytes)
        plan = choose_plan(
            Facts(
                fits=fits,
                fits_all_sizes=self._budget.lowest_tier,
                slower=step.timer.slower_tiers,
                is_streaming=is_streaming,
                wants_graph=call.wants_graph() and step.settings.cuda_graphs and can_replay(call.device),
                why_no_graph=self._host.why_no_graph() or call.why_no_graph(),
                names=(self.backend.route.label, step.status.host_name),
            )
        )
        for note in plan.notes:
            step.status.note(*note)
        if plan.tier < Tier.GRAPHS:
            self._drop_graphs()
        return plan

    def _check(self, call: Call[Model, Inputs], plan: Plan, key: Hashable, step: Step) -> None:
        """Sets the twin against the host's own forward. Raises `BackendError` if they differ."""
        sample, binder = call.sample_for_check(), self.weights.binder
        self._host.end_recording()
        self.weights.bind(call, plan.derived)
        binder.preload(call)
        binder.unbind()
        backup = InputBackup(sample.inputs if sample.is_a_block else (), CPU)
        try:
            self._compare(sample, backup, plan, key, step)
        except NotWhole:  # Each piece will be set against its own traced graph, which has our layers in it.
            self._compare(call.layers_for_check(self.twin.model), InputBackup(()), plan, key, step)
            self.kind.checked[key] = False
            return
        self.kind.checked[key] = True

    def _compare(self, sample: Call[Model, Inputs], backup: InputBackup, plan: Plan, key: Hashable, step: Step) -> None:
        status = step.status

        def ours() -> object:
            self.weights.bind(sample, plan.derived)
            try:
                with WholeAttempt(self._built, sample, step) as attempt:
                    return self._launch(sample, key, attempt if sample.is_a_block else Pieces(), step, sample.inputs)
            finally:
                self.weights.binder.unbind()

        def reference() -> object:
            with status.working(f"Checking against plain {status.host_name}"):
                return sample.run_reference(fresh_containers(sample.inputs))

        with sample.without_coarse_rounding(self.twin.model):
            tolerance = max(self.twin.tolerance, sample.tolerance())
            verdict = compare(ours, reference, backup, sample.dtype, tolerance, sample.least_magnitude)
        if verdict.is_blind:
            raise Unchecked
        status.checks += 1
        if verdict.fault:
            name = self.backend.route.name
            raise BackendError(f"the {name} back end gave {verdict.fault} in its self-check, and is off")

    def _bind_and_run(self, call: Call[Model, Inputs], plan: Plan, key: Hashable, step: Step) -> tuple[object, Route]:
        binding = self.weights.bind(call, plan.derived)
        if binding.has_loaded:
            step.timer.note_loaded_weights(call)
        self._follow_addresses(call, step)
        why_no_graph = plan.why_no_graph
        if plan.use_graph:
            why_no_graph = binding.why_no_graph or (None if self.backend.whole_model else self.backend.why_no_graph())
        if why_no_graph and not call.is_a_block:  # Most cards need no graphs for blocks.
            step.status.note(f"no CUDA graph: {why_no_graph}")
        return self._run(call, key, step, plan.use_graph and not why_no_graph)

    def _follow_addresses(self, call: Call[Model, Inputs], step: Step) -> None:
        """A block's old graphs are merely never found again, since the other blocks' graphs stay valid."""
        before, self._addresses = self._addresses, self.weights.addresses
        if before != self._addresses and not call.is_a_block:
            if len(self._graphs) + len(self.kind.graphs):
                step.status.note(f"captured again because {step.status.host_name} moved the weights")
            self._drop_graphs()

    def _run(self, call: Call[Model, Inputs], key: Hashable, step: Step, use_graph: bool) -> tuple[object, Route]:
        backend, patches, is_replay = self.backend, call.patch_names(), False
        graph_name = (self._identity, self._addresses) if use_graph and not backend.whole_model else None
        with Attempt(self._built, call, step, graph_name) as attempt:
            self._attempt, launch = attempt, partial(self._launch, call, key, attempt, step)
            if patches and use_graph:
                step.status.note(f"no graph of the whole model: patches run on every step ({', '.join(patches)})")
            if patches and backend.whole_model:
                step.status.note(f"patches cannot run inside {backend.route.name}")
                return launch(call.inputs), TORCH
            if not use_graph or patches or call.is_a_block:
                result = launch(call.inputs)
            elif backend.whole_model:
                result, is_replay = launch(call.inputs, own_graphs=True), backend.has_replayed
            else:
                result, is_replay = self._graphs.run(None, launch, call.inputs, step)
        if is_replay or (len(self.kind.graphs) and not (call.is_a_block and self._graph_bytes)):
            self._graph_bytes = max(self._graph_bytes, _graph_bytes(call))
        return result, backend.route._replace(graph=is_replay)

    def _launch(
        self,
        call: Call[Model, Inputs],
        key: Hashable,
        pieces: Pieces,
        step: Step,
        inputs: Inputs,
        own_graphs: bool = False,
    ) -> object:
        """One call of the twin, without our graph of the whole model. `own_graphs` lets the back end record one."""
        forward = partial(call.run_twin, self.twin.model, pieces=pieces)
        with self._preparing((key, call.size, type(pieces) is WholeAttempt), step):
            if call.is_a_block:
                return forward(inputs)
            if call.patch_names():
                return forward(fresh_containers(inputs))
            return self.backend.run_model(forward, self.twin.layers, fresh_containers(inputs), own_graphs)

    @contextmanager
    def _preparing(self, size: Hashable, step: Step) -> Iterator[None]:
        """A size counts as ready only once a call has ended, since a cancelled build begins again."""
        if self.kind.has_run_at(size):
            yield
            return
        self._host.end_recording()
        with step.status.working(self.backend.first_call_activity):
            yield
        if self.kind.add_size(size, step.number):
            step.note_new_size()


def _graph_bytes(call: Call[Model, Inputs]) -> int:
    """For a block, roughly its share of the buffers and the pool."""
    if call.is_a_block:
        return max(each.nbytes for each in tensors_in(call.inputs)) // 2
    return int(call.working_bytes or 0)
