"""What a trial of traced pieces concludes, on a clock that only the pieces and the test move."""

from types import SimpleNamespace

import pytest
import torch
from comfyui_quickstep.compile.modeling.pieces import TracedPiece
from comfyui_quickstep.compile.runtime.traced_trial import TracedTrial
from comfyui_quickstep.compile.utils import timing

CPU = torch.device("cpu")


@pytest.fixture
def spend(monkeypatch):
    spent = [0.0]
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(spent) / 1000))
    return spent.append


@pytest.mark.parametrize("blocks", [1, 12])
@pytest.mark.parametrize(("other_ms", "is_slower"), [(10, True), (1000, False)])
def test_the_pieces_loss_is_set_against_the_whole_call(spend, blocks, other_ms, is_slower):
    piece = TracedPiece(lambda _: spend(10), lambda _: spend(20), (), True)
    trial, call = TracedTrial(CPU), timing.Stopwatch(CPU)
    for _ in range(blocks):
        trial.run_traced(piece, [torch.ones(2)], lambda piece, inputs: piece.built(*inputs))
        spend(other_ms)
    call.stop()
    sample = trial.sample(call)
    assert (sample.call, sample.host) == pytest.approx((blocks * (other_ms + 20), blocks * (other_ms + 10)))
    assert sample.takes_longer_than(1.03) == is_slower
