"""Which measurements count, from times whose answer is known."""

from types import SimpleNamespace

import pytest
import torch
from comfyui_quickstep.compile.cache.store import Cache
from comfyui_quickstep.compile.runtime.memory import Tier
from comfyui_quickstep.compile.runtime.speedup import Sample, Speedup

CARD = torch.device("cuda")


@pytest.fixture
def restart(tmp_path):
    return lambda: Speedup(Cache(tmp_path), "a set-up", CARD)


def best(speedup):
    return max(set(Tier) - speedup.slower_tiers)


def call(speedup, ours, host, between=0.0, is_rough=False, has_captured=True):
    """Returns whether the host was timed after our call."""
    wants = speedup.wants_a_sample and best(speedup) is not Tier.PLAIN
    tier = best(speedup) if has_captured else None
    speedup.add_our_call(SimpleNamespace(milliseconds=lambda wait: ours), tier)
    if wants:
        speedup.add_sample(Sample(ours, ours - between, between, host, is_rough), tier)
    return wants


@pytest.mark.parametrize("busy", [0, 1])
@pytest.mark.parametrize("times", [(100, 300), (300, 150)], ids=["the host's side", "our side"])
def test_one_busy_moment_changes_nothing(restart, busy, times):
    speedup = restart()
    trials = [call(speedup, *(times if number == busy else (100, 150))) for number in range(6)]
    assert sum(trials) == 3 and speedup.saved_ms() == pytest.approx(50) and not speedup.slower_tiers
    assert not speedup.is_rough


def test_a_result_is_remembered_and_renewed_when_our_own_time_changes(restart):
    first = restart()
    assert [call(first, 100, 150) for _ in range(3)] == [True, True, False]
    second = restart()
    assert second.saved_ms() is None and not call(second, 104, 0) and second.saved_ms() == pytest.approx(52)
    assert not call(second, 200, 0) and not call(second, 200, 0) and second.saved_ms() is None
    assert [call(second, 200, 220) for _ in range(3)] == [True, True, False]
    assert second.saved_ms() == pytest.approx(20)


def test_times_that_never_agree_are_measured_once_and_the_worst_counts_as_rough(restart):
    speedup = restart()
    assert sum(call(speedup, 100, 150 * 1.2**number) for number in range(30)) == 3
    again = restart()
    assert not call(again, 115, 0) and again.is_rough and again.saved_ms() == pytest.approx(57.5)


@pytest.mark.parametrize(("hosts", "saved"), [((400, 300), 200), ((150, 150), 50)])
def test_a_host_that_waits_for_python_gives_a_rough_result(restart, hosts, saved):
    speedup = restart()
    assert sum(call(speedup, 100, host, is_rough=True) for host in hosts * 3) == 2
    assert speedup.is_rough and speedup.saved_ms() == pytest.approx(saved)


def test_a_slow_first_call_of_the_host_does_not_keep_a_slower_route(restart):
    speedup = restart()
    for host in (250, *[70] * 8):
        call(speedup, 100, host, is_rough=True)
    assert best(speedup) is Tier.PLAIN


@pytest.mark.parametrize(
    ("before", "after", "left"), [((30, 30), (28,) * 8, Tier.PLAIN), ((30, 40), (25, 8, 8), max(Tier))]
)
def test_a_graph_is_judged_by_its_own_samples(restart, before, after, left):
    speedup = restart()
    for ours in before:
        call(speedup, ours, 20, has_captured=False)
    assert not speedup.slower_tiers
    for ours in after:
        call(speedup, ours, 20)
    assert best(speedup) is left


@pytest.mark.parametrize(
    "hosts", [(88, 84, 88, 99.8, 97, 99, 98), (88, 75, 95) * 4], ids=["a tie after a loss", "scattered losses"]
)
def test_noise_does_not_keep_a_slower_route(restart, hosts):
    speedup = restart()
    for host in hosts:
        call(speedup, 100, host)
    assert best(speedup) is Tier.PLAIN


def test_calls_with_and_without_a_graph_by_turns_stop_costing(restart):
    speedup = restart()
    assert sum(call(speedup, 10, 20, has_captured=number % 2) for number in range(100)) == 17


@pytest.mark.parametrize(("between", "saved"), [(4, 52), (30, None)])
def test_much_work_between_the_blocks_shows_nothing(restart, between, saved):
    speedup = restart()
    for _ in range(2):
        call(speedup, 100, 150, between)
    assert speedup.saved_ms() == (saved and pytest.approx(saved))


@pytest.mark.parametrize(("ours", "host", "left"), [(105, 100, Tier.PLAIN), (102, 100, max(Tier)), (4, 2, max(Tier))])
def test_a_route_that_is_slower_gives_up_tier_after_tier(restart, ours, host, left):
    speedup = restart()
    for _ in range(8):
        call(speedup, ours, host)
    assert best(speedup) is best(restart()) is left


@pytest.mark.parametrize("answer", ["", "GRAPHS", '[["FAST"], null]', '[["GRAPHS"], [1]]', '[[], "abcd"]', "7"])
def test_a_damaged_answer_is_measured_again(restart, tmp_path, answer):
    Cache(tmp_path).remember("a set-up", answer)
    assert restart().wants_a_sample and not restart().slower_tiers
