"""Times the host's own code on the regions that one of our calls has just run. The host's results are thrown away."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from ..utils.nested import fresh_containers
from ..utils.timing import Stopwatch, Timing, timed
from .call import AnyCall
from .guards import ModuleGuards
from .host import Host
from .self_check import CPU, InputBackup, same_noise
from .speedup import Sample
from .trial import SAMPLES_IN_A_STEP, RegionKind, Trial

_MS_OF_BLOCKS = 1000
"""A sample takes about this long, unless one block of each kind takes longer."""
_LONGEST_MODEL_MS = 10_000
_LONGEST_LONE_CALL_MS = 2000
_LEAST_BACKLOG = 0.15
"""The share of a trial that a card still has to do when Python has finished, if the card sets the pace."""


class _TimedRegion(NamedTuple):
    module: nn.Module
    guards: ModuleGuards
    stopwatches: list[Stopwatch]
    """One for the region, or one for each of its pieces."""


_RegionsByKind = dict[RegionKind, list[_TimedRegion]]


class HostTrial(Trial):
    def __init__(self, host: Host, device: torch.device, number: int) -> None:
        """`number` counts the samples before this one."""
        self._host, self._device, self._number = host, device, number
        self._regions: _RegionsByKind = defaultdict(list)
        self._calls: dict[RegionKind, AnyCall] = {}
        """The latest call of each kind, whose inputs serve all regions of that kind."""
        self._latest = Stopwatch(device)
        self._pieces: list[Stopwatch] = []

    def start_region(self) -> None:
        self._latest, self._pieces = Stopwatch(self._device), []

    @contextmanager
    def timing_a_piece(self) -> Iterator[None]:
        """In a model with patches, our time is the sum of our pieces, and the host runs without the patches."""
        self._pieces.append(stopwatch := Stopwatch(self._device))
        yield
        stopwatch.stop()

    def end_region(self, call: AnyCall, kind: RegionKind, guards: ModuleGuards) -> None:
        self._latest.stop()
        self._regions[kind].append(_TimedRegion(call.module, guards, self._pieces or [self._latest]))
        self._calls[kind] = call.without_patches()

    def sample(self, our_call: Stopwatch) -> Sample | None:
        ours = {kind: _total_ms(regions) for kind, regions in self._regions.items()}
        our_ms = sum(ours.values())
        stride = max(SAMPLES_IN_A_STEP, math.ceil(our_ms / _MS_OF_BLOCKS))
        first = self._number * stride // SAMPLES_IN_A_STEP
        chosen = {kind: regions[first % len(regions) :: stride] for kind, regions in self._regions.items()}
        if not all(self._can_repeat(kind, region, our_ms) for kind, regions in chosen.items() for region in regions):
            return None
        hosts, timing = self._time_the_host(chosen)
        host_ms = sum(ours[kind] * _total_ms(hosts[kind]) / _total_ms(chosen[kind]) for kind in chosen)
        between_ms = our_call.until(self._latest).wait() - our_ms
        is_rough = self._device.type == "cuda" and timing.waits_for_python(_LEAST_BACKLOG)
        return Sample(our_call.wait(), our_ms, between_ms, host_ms, is_rough)

    def _can_repeat(self, kind: RegionKind, region: _TimedRegion, our_ms: float) -> bool:
        call = self._calls[kind]
        longest = _LONGEST_MODEL_MS if call.runs_at_each_step else _LONGEST_LONE_CALL_MS
        if our_ms > longest and not call.is_a_block:
            return False
        if call.is_a_block and ModuleGuards(self._host.rules).finds_foreign_code(region.module):
            return False  # The twin has not called that code, but the host's layers might.
        return region.guards.holds(region.module) and call.can_be_timed(kind.is_whole)

    def _time_the_host(self, chosen: _RegionsByKind) -> tuple[_RegionsByKind, Timing]:
        """The regions run one after the other with no wait between them, as in one of the host's own steps."""
        regions = [(kind, region) for kind in chosen for region in chosen[kind]]
        calls = [replace(self._calls[kind], module=region.module) for kind, region in regions]
        inputs = [fresh_containers(call.inputs) for call in calls]
        backup = InputBackup([call.inputs for call in self._calls.values() if call.is_a_block], CPU)

        def run_regions() -> _RegionsByKind:
            hosts: _RegionsByKind = defaultdict(list)
            for (kind, region), call, given in zip(regions, calls, inputs, strict=True):
                self._host.poll_cancel()
                stopwatch = Stopwatch(self._device)
                call.run_reference(given)
                stopwatch.stop()
                hosts[kind].append(region._replace(stopwatches=[stopwatch]))
            return hosts

        try:
            with same_noise():
                return timed(run_regions, self._device)
        finally:
            backup.restore()
            for _, region in regions:  # What the host's own forward leaves on its modules is no change.
                region.guards.accept(region.module)


def _total_ms(regions: list[_TimedRegion]) -> float:
    return sum(each.wait() for region in regions for each in region.stopwatches)
