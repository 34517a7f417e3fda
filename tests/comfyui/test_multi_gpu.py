"""The host's MultiGPU CFG Split node: a copy of the model and a thread for each card.

Without a GPU the second card is the CPU under another name, and all else is the host's own code.
"""

import threading

import comfy.model_management
import pytest
import torch
from changes import controlnet, lora
from hosting import FASTEST, ON_GPU, Setup, assert_matches, load_unet, loaded
from transformer_setups import TOLERANCE, plain_setup

pytestmark = [
    pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two cards, or none"),
]


@pytest.fixture(autouse=True)
def callers(monkeypatch):
    """The Runners that were called, each with its threads."""
    if not ON_GPU:
        cards = [torch.device("cpu"), torch.device("cpu", 1)]
        monkeypatch.setattr(comfy.model_management, "get_all_torch_devices", lambda exclude_current=False: cards[:])
    runner, seen = loaded("compile.runtime.runner").Runner, {}
    step = runner.step

    def watched(self, *inputs, **named):
        seen.setdefault(id(self), set()).add(threading.get_ident())
        return step(self, *inputs, **named)

    monkeypatch.setattr(runner, "step", watched)
    yield seen
    monkeypatch.undo()


def split(setup):
    return setup.patched("MultiGPU_WorkUnits", max_gpus=2)


@pytest.mark.parametrize("split_first", [False, True])
def test_each_card_has_a_runner_of_its_own_and_follows_a_lora(callers, split_first):
    plain = Setup.of(load_unet())
    fast = split(plain).compiled() if split_first else split(plain.compiled())
    assert_matches(fast, plain)
    assert len(callers) == len(set.union(*callers.values())) == 2
    assert fast.status.calls == {FASTEST: 2 * plain.steps} and fast.status.checks == 2
    assert_matches(lora(fast), lora(plain))
    assert len(callers) == 2 and fast.status.checks == 0


def test_a_split_run_and_a_whole_one_take_turns():
    plain = controlnet(Setup.of(load_unet()))
    fast = plain.compiled()
    for setup in (fast, split(fast), fast):
        assert_matches(setup, plain)


@pytest.mark.slow
def test_two_threads_compile_one_transformer(callers):
    plain = plain_setup("flux").but(cfg=2.0)
    fast = split(plain.compiled(backend="inductor", config=""))
    limit = torch._dynamo.config.cache_size_limit
    assert_matches(fast, plain, ["inductor"], TOLERANCE)
    assert len(callers) == 2 and not fast.status.notes
    assert torch._dynamo.config.cache_size_limit == limit
