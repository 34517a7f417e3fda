"""A route that is slower than the host's on this card is given up, tier by tier."""

import shutil
import time

import folder_paths
import pytest
from hosting import (
    TOLERANCE,
    Setup,
    after_each_piece,
    assert_matches,
    error,
    load_unet,
    loaded,
    take_for_the_hosts_time,
)
from transformer_setups import COMPILED, compiled, plain_setup, prepare
from transformer_setups import TOLERANCE as BLOCK_TOLERANCE


@pytest.fixture(autouse=True)
def _judged(monkeypatch):
    pace = loaded("compile.runtime.slowdown")
    monkeypatch.setattr(pace, "is_judged", lambda _: True)
    monkeypatch.setattr(pace, "SHORTEST_JUDGED_SECONDS", 0)
    yield
    shutil.rmtree(f"{folder_paths.get_system_user_directory('quickstep')}/qs-cache/tuning", ignore_errors=True)


def with_times(monkeypatch, ours):
    """The host takes a second, and `ours` is given our path."""

    def timed(work, device):
        result, timing = usual(work, device)
        return result, timing._replace(
            queueing=0, waiting=ours(work.func.__self__)
        ) if work.func.__name__ == "_run" else timing

    fast_path = loaded("compile.runtime.fast_path")
    usual = fast_path.timed
    take_for_the_hosts_time(monkeypatch, 1.0)
    monkeypatch.setattr(fast_path, "timed", timed)


def test_copies_that_spill_are_given_up_and_that_is_remembered(monkeypatch):
    with_times(monkeypatch, lambda path: 3.0 if path.kit.buffers.derived else 0.5)
    for steps in (12, 1):
        plain = Setup.of(load_unet(), size=32, steps=steps)
        fast = plain.compiled(cuda_graphs=False)
        assert_matches(fast, plain, ["fused"], 3 * TOLERANCE)
        assert "weights are used as they lie, since more measured slower" in fast.status.line()
    assert fast.status.checks == 1


def test_one_slow_spell_gives_up_nothing(monkeypatch):
    times = iter([3.0, 3.0, 3.0, 3.0, 0.5])
    with_times(monkeypatch, lambda _: next(times))
    plain = Setup.of(load_unet(), size=32, steps=8)
    fast = plain.compiled(cuda_graphs=False)
    assert_matches(fast, plain, ["fused"], 3 * TOLERANCE)
    assert fast.status.checks == 2 and not fast.status.notes


def test_blocks_that_really_take_longer_end_on_the_host(models, monkeypatch):
    prepare(models)
    after_each_piece(monkeypatch, lambda _: time.sleep(0.08))
    take_for_the_hosts_time(monkeypatch, 0.04)
    plain = plain_setup("wan").but(steps=16)
    fast = compiled(plain, build=False, cuda_graphs=False)
    assert error(fast.sample(), plain.sample()) < 2 * BLOCK_TOLERANCE and fast.paths == {COMPILED, "host"}
    assert_matches(fast.but(steps=1), plain.but(steps=1), ["host"], 1e-6)
    assert "measured slower than plain ComfyUI on this card" in fast.status.line()
