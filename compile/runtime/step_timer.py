"""Times one call of a whole model for the status, and has the host timed after that call where a sample is due."""

import logging
from collections.abc import Hashable
from typing import Any, NamedTuple

from ..status.gain import CallKind
from ..utils.outcome import Route
from ..utils.timing import Stopwatch
from .call import Call
from .guards import ModuleGuards
from .host import Host
from .host_trial import HostTrial
from .memory import Tier
from .plan import Plan
from .run import NodeState, Run
from .speedup import Speedup
from .speedups import Speedups

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """Of one region's call on a fast path."""

    result: object
    route: Route
    size: Hashable
    plan: Plan
    is_whole: bool
    """Whether no foreign code ran."""


class StepTimer:
    def __init__(self, node: NodeState, run: Run, host: Host, speedups: Speedups) -> None:
        self._node, self._run, self._host, self._speedups = node, run, host, speedups
        self._untimed_before = node.status.untimed
        self._begun: tuple[Speedup, Stopwatch] | None = None
        self._trial: HostTrial | None = None
        self._size: Hashable = None
        self._streams = False
        self._is_alone = False
        """Whether no further call follows, so that waiting for the device costs nothing."""

    @property
    def fastest(self) -> Tier:
        """The best tier that has not measured slower than the host."""
        return max(Tier) if self._begun is None else self._begun[0].best

    def start_region(self, call: Call[Any, Any]) -> None:
        if self._begun is None:
            speedup = self._speedups.of(call, self._node.settings)
            if self._is_a_sample_due(speedup, call):
                self._host.end_recording()  # The trial keeps some of the call's tensors.
                self._trial = HostTrial(self._host, call.device)
            self._begun = speedup, Stopwatch(call.device)
        if self._trial is not None:
            self._trial.start_region()

    def leave_out_loading(self, call: Call[Any, Any]) -> None:
        """The host would be timed with the weights in place. A model that runs once in a job may load at every call."""
        if call.runs_at_each_step:
            self._node.status.spoil_timing()
        elif self._trial is not None:
            self._trial.start_region()

    def end_region(self, call: Call[Any, Any], outcome: Outcome, kind: Hashable, guards: ModuleGuards) -> None:
        self._size = self._size or (outcome.size, *call.patch_names(), outcome.is_whole)
        self._streams |= outcome.plan.streams
        self._is_alone = not call.runs_at_each_step
        if self._trial is not None:
            self._trial.end_region(call, (kind, outcome.size), guards, outcome.is_whole, outcome.plan.tier)

    def finish(self, is_all_fast: bool) -> None:
        status, trial, self._trial = self._node.status, self._trial, None
        is_comparable = is_all_fast and not self._streams
        is_typical = is_comparable and status.untimed == self._untimed_before
        if self._begun is not None and self._size is not None:
            speedup, stopwatch = self._begun
            stopwatch.stop()
            status.times.add(CallKind(self._size, speedup if is_comparable else None), stopwatch)
            speedup.has_waited = not is_typical or trial is not None
            if is_typical:
                speedup.add_our_call(stopwatch)
        if status.unit == "call":
            status.end_step(wait=self._is_alone)
        if is_typical and trial is not None and self._begun is not None:
            self._take_a_sample(trial, *self._begun)

    def _is_a_sample_due(self, speedup: Speedup, call: Call[Any, Any]) -> bool:
        if speedup.has_waited and call.runs_at_each_step and not call.is_a_block:
            return False  # Python normally works ahead of a whole model's graph, and this call would look slower.
        may_come_again = self._run.expects_its_sizes_again or speedup.has_had_a_run
        return may_come_again and not self._run.is_being_timed and speedup.wants_a_sample

    def _take_a_sample(self, trial: HostTrial, speedup: Speedup, stopwatch: Stopwatch) -> None:
        try:
            sample = trial.sample(stopwatch, len(speedup.samples))
        except Exception as error:  # The host may need more memory than we do.
            logger.debug("Quickstep: the plain code could not be timed.", exc_info=error)
            sample = None
        if sample is None:
            speedup.give_up()
        else:
            speedup.add_sample(sample, trial.tier)
        status = self._node.status
        if status.unit == "call":
            status.reckon_gain(wait=False)
        else:
            status.times.spoil_step()
