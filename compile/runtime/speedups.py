"""Finds the `Speedup` of a call's set-up."""

import datetime

import torch

from ..config.settings import Settings
from ..ops.tuning import size_class
from ..utils.nested import tensors_in
from ..utils.recent import Recent
from .call import AnyCall
from .cuda_graphs.graphs import math_settings
from .host import Host
from .memory import Tier
from .speedup import Speedup

_SIZE_CLASSES_IN_A_DOUBLING = 4
"""A new prompt changes a transformer's inputs a little, and must not cost a new measurement."""


class Speedups:
    """Serves one model on one device."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._known: Recent[Speedup] = Recent()
        self._in_this_run: set[Speedup] = set()
        self.has_met_hidden_code = False
        """Whether the latest call met foreign code that its inputs did not show, such as a hook."""
        self.looks_for_hidden_code = False
        """Whether the next call takes the fast path only to see if that code is gone. That call gets no trial."""

    def of(self, first: AnyCall, settings: Settings, counts_pieces: bool, is_streaming: bool) -> Speedup:
        """`first` is the call of the model's first region."""
        elements = sum(each.numel() for each in tensors_in(first.inputs))
        size = size_class(elements, _SIZE_CLASSES_IN_A_DOUBLING)
        model = (type(first.module).__name__, first.dtype, self._host.describe_weights(first.patcher))
        setup = (*model, size, *first.variant(), counts_pieces, is_streaming, settings, math_settings())
        if setup not in self._known:
            card = torch.cuda.get_device_name(first.device) if first.device.type == "cuda" else "CPU"
            week = datetime.date.today().isocalendar()[:2]  # A new driver or host changes the answer.
            key = repr(("speed-up", card, torch.__version__, week, setup))
            is_against_the_host = not (counts_pieces and first.is_a_block)
            self._known[setup] = Speedup(self._host.cache, key, first.device, is_against_the_host)
        self._in_this_run.add(self._known[setup])
        return self._known[setup]

    def slower_tiers(self, speedup: Speedup) -> frozenset[Tier]:
        """All sizes in a run share the derived weights and the graphs, so what one size gives up, all give up."""
        sharing = (each.slower_tiers for each in self._in_this_run if Tier.KERNELS not in each.slower_tiers)
        return speedup.slower_tiers.union(*sharing)

    def note_hidden_code(self, was_met: bool) -> None:
        self.has_met_hidden_code, self.looks_for_hidden_code = was_met, False

    def end_run(self) -> None:
        if self.has_met_hidden_code and any(Tier.KERNELS in each.slower_tiers for each in self._in_this_run):
            self.has_met_hidden_code, self.looks_for_hidden_code = False, True
        while self._in_this_run:
            self._in_this_run.pop().has_had_a_run = True
