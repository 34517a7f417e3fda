"""A tuning result on disk holds only for the kernels that were timed."""

import shutil

import pytest
import torch
from comfyui_quickstep.compile.cache.store import Cache
from comfyui_quickstep.compile.ops import tuning


class OnACard(torch.Tensor):
    is_cuda = True


def ramp(values):
    return torch.arange(float(len(values)))


def test_a_winner_is_timed_again_after_a_kernel_has_changed(tmp_path, monkeypatch):
    source, timings = shutil.copytree(tuning._SOURCE, tmp_path / "ops"), []
    monkeypatch.setattr(tuning, "_SOURCE", source)
    monkeypatch.setattr(tuning, "_milliseconds", lambda candidate: timings.append(candidate) or 1.0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a card")

    def timings_after_a_restart():
        timings.clear()
        tuning._source_digest.cache_clear()
        tuner = tuning.Autotuner("ramp", dict.fromkeys(("usual", "other"), ramp), Cache(tmp_path / "cache"))
        tuner("any", torch.ones(8).as_subclass(OnACard))
        return len(timings)

    assert [timings_after_a_restart(), timings_after_a_restart()] == [4, 0]
    with (source / "kernels" / "int8_matmul.py").open("a") as kernel:
        kernel.write("CHANGED = True\n")
    assert timings_after_a_restart() == 4


@pytest.mark.parametrize("busy", range(4))
def test_one_busy_moment_does_not_change_the_winner(tmp_path, monkeypatch, busy):
    candidates, timings = {"usual": ramp, "faster": lambda values: ramp(values)}, []

    def milliseconds(call):
        timings.append(call)
        return (20 if call.func is ramp else 10) * (5 if len(timings) == busy + 1 else 1)

    monkeypatch.setattr(tuning, "_milliseconds", milliseconds)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a card")
    tuner = tuning.Autotuner("ramp", candidates, Cache(tmp_path))
    assert tuner.winner("any", torch.ones(8).as_subclass(OnACard)) is candidates["faster"]
