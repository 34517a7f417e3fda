"""Dynamic VRAM evicts inside any allocation, and waits for the GPU first. In a capture that would abort the process."""

import time

import pytest
import torch
from hosting import REPLAYED, TOLERANCE, Setup, error, load_unet, loaded

pytestmark = [pytest.mark.gpu, pytest.mark.fills_the_gpu]


def test_no_weight_is_evicted_during_a_capture(monkeypatch):
    def forward(kit, *inputs):
        if torch.cuda.is_current_stream_capturing() and not asked:
            time.sleep(2.1)  # The pager looks at the card's free memory no more often.
            asked.append(torch.empty(torch.cuda.mem_get_info()[0] - 2**28, dtype=torch.uint8, device="cuda").shape)
            time.sleep(0.1)
        return usual(kit, *inputs)

    other, plain, asked = Setup.of(load_unet("small-sd15@2")), Setup.of(load_unet()), []
    if not plain.model.is_dynamic():
        pytest.skip("needs Dynamic VRAM")
    expected, toolkit = plain.sample(), loaded("compile.modeling.toolkit").Toolkit
    other.sample()
    usual = toolkit.add_branch
    monkeypatch.setattr(toolkit, "add_branch", forward)
    fast = plain.compiled()
    assert error(fast.sample(), expected) < TOLERANCE and asked
    assert fast.paths == {REPLAYED} or "memory ran out" in fast.status.line(), fast.status.line()
