"""Times one call of a whole model for the status, and has the host timed after that call where a sample is due."""

import logging
from collections.abc import Hashable
from typing import NamedTuple

from ..status.gain import CallKind
from ..utils.outcome import Route
from ..utils.timing import Stopwatch
from .call import AnyCall
from .guards import ModuleGuards
from .host import Host
from .host_trial import HostTrial
from .memory import Tier
from .plan import Plan
from .run import NodeState, Run
from .speedup import Speedup
from .speedups import Speedups
from .traced_trial import TracedTrial
from .trial import NO_TRIAL, RegionKind, Trial

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """Of one region's call on a fast path."""

    result: object
    route: Route
    plan: Plan
    is_whole: bool
    """Whether the call was one piece."""
    has_called_foreign_code: bool
    """Between a block's pieces. An attention of the host's own does not count."""
    has_added_work: bool
    """Whether a patch has given our pieces more work than the host would have without that patch."""


class StepTimer:
    """Where foreign code runs, only our pieces are timed. That tells whether we are slower, but not our gain."""

    _speedup: Speedup
    _stopwatch: Stopwatch
    """Both are set at the first region."""

    def __init__(self, node: NodeState, run: Run, host: Host, speedups: Speedups) -> None:
        self._node, self._run, self._host, self._speedups = node, run, host, speedups
        self._untimed_before = node.status.untimed
        self._is_streaming: bool | None = None
        """None before the first region."""
        self.trial = NO_TRIAL
        self._shows_foreign_code = False
        """Whether the first region's inputs hold a patch."""
        self._expects_foreign_code = False
        """Whether the call is measured by its pieces. The call counts only if that turns out to be right."""
        self._has_met_foreign_code = False
        self._size: Hashable = None
        self._regions = 0
        self._tier: Tier | None = None
        """The tier whose speed this call shows."""
        self._is_comparable = True
        self._is_alone = False
        """Whether no further call follows, so that waiting for the device costs nothing."""

    @property
    def slower_tiers(self) -> frozenset[Tier]:
        return self._speedups.slower_tiers(self._speedup)

    def start_region(self, call: AnyCall, is_streaming: bool) -> None:
        if is_streaming != self._is_streaming:  # A model that turns out not to fit is another set-up.
            self._begin(call, is_streaming)
        self.trial.start_region()

    def note_loaded_weights(self, call: AnyCall) -> None:
        """The host would be timed with the weights in place, so our time for loading them must not count."""
        if call.runs_at_each_step:
            self._node.status.spoil_timing()
        else:  # Such a model may load at every call, so no later call would be better.
            self.trial.start_region()

    def end_region(self, call: AnyCall, outcome: Outcome, kind: Hashable, guards: ModuleGuards) -> None:
        self._size = self._size or (call.size, *call.patch_names(), outcome.is_whole)
        self._regions += 1
        if call.is_a_block:
            self._has_met_foreign_code |= outcome.has_called_foreign_code or not call.can_be_timed(outcome.is_whole)
        else:
            self._has_met_foreign_code = self._shows_foreign_code
            self._is_comparable &= not outcome.has_called_foreign_code
        self._is_comparable &= not outcome.has_added_work
        self._is_alone = not call.runs_at_each_step
        is_one_graph = outcome.plan.use_graph and not (call.is_a_block or self._shows_foreign_code)
        if is_one_graph:
            self._speedup.count_graph_call(was_replayed=outcome.route.graph)
        has_yet_to_capture = is_one_graph and self._speedup.has_yet_to_capture
        self._tier = None if has_yet_to_capture else max(outcome.plan.tier, self._tier or Tier.KERNELS)
        self.trial.end_region(call, RegionKind(kind, call.size, outcome.is_whole), guards)

    def finish(self, is_all_fast: bool) -> None:
        status, trial, self.trial = self._node.status, self.trial, NO_TRIAL
        is_typical = self._regions > 0 and self._record(is_all_fast, has_a_trial=trial is not NO_TRIAL)
        if status.unit == "call":
            status.end_step(wait=self._is_alone)
        if trial is not NO_TRIAL and is_typical:
            self._take_a_sample(trial)
        elif trial is not NO_TRIAL:
            self._speedup.count_lost_trial()

    def _begin(self, call: AnyCall, is_streaming: bool) -> None:
        self.trial = NO_TRIAL
        self._shows_foreign_code = not call.can_be_timed(is_whole=True) if call.is_a_block else bool(call.patch_names())
        self._expects_foreign_code = self._shows_foreign_code or self._speedups.has_met_hidden_code
        self._speedup = self._speedups.of(call, self._node.settings, self._expects_foreign_code, is_streaming)
        if self._is_a_sample_due(call):
            self._host.end_recording()  # The trial keeps some of the call's tensors.
            if self._speedup.is_against_the_host:
                self.trial = HostTrial(self._host, call.device, len(self._speedup.samples))
            else:
                self.trial = TracedTrial(call.device)
        self._stopwatch, self._is_streaming = Stopwatch(call.device), is_streaming

    def _is_a_sample_due(self, call: AnyCall) -> bool:
        if self._speedups.looks_for_hidden_code and not self._shows_foreign_code:
            return False
        if self._speedup.has_waited and self._expects_foreign_code:
            return False  # A trial costs time within the call, so it waits for a call that is likely to count.
        if self._speedup.has_waited and call.runs_at_each_step and not call.is_a_block:
            return False  # Python normally works ahead of a whole model's graph, and this call would look slower.
        may_come_again = self._run.expects_its_sizes_again or self._speedup.has_had_a_run
        return may_come_again and not self._run.is_being_timed and self._speedup.wants_a_sample

    def _record(self, is_all_fast: bool, has_a_trial: bool) -> bool:
        """Returns whether the call is typical of its set-up."""
        status, speedup = self._node.status, self._speedup
        self._stopwatch.stop()
        is_comparable = is_all_fast and self._is_comparable and speedup.is_a_full_call(self._regions)
        if is_comparable and not self._shows_foreign_code:
            self._speedups.note_hidden_code(self._has_met_foreign_code)
        is_comparable &= self._has_met_foreign_code == self._expects_foreign_code
        has_a_gain = is_comparable and not self._has_met_foreign_code
        status.times.add(CallKind(self._size, speedup if has_a_gain else None), self._stopwatch)
        is_typical = is_comparable and status.untimed == self._untimed_before
        speedup.has_waited = has_a_trial or not is_typical
        if is_typical:
            speedup.add_our_call(self._stopwatch, self._tier)
        return is_typical

    def _take_a_sample(self, trial: Trial) -> None:
        status, speedup = self._node.status, self._speedup
        try:
            sample = trial.sample(self._stopwatch)
        except Exception as error:  # The host may need more memory than we do.
            logger.debug("Quickstep: the plain code could not be timed.", exc_info=error)
            sample = None
        if sample is None:
            speedup.give_up()
        else:
            speedup.add_sample(sample, self._tier)
        if status.unit == "call":
            status.reckon_gain(wait=False)
        else:
            status.times.spoil_step()
