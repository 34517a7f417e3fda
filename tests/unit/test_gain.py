"""What a node claims, from times whose answer is known."""

import copy
import threading
from collections import Counter
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from comfyui_quickstep.compile.comfyui.ui.status_store import StatusStore
from comfyui_quickstep.compile.status.gain import CallKind, Gain, Source
from comfyui_quickstep.compile.status.headline import as_shown
from comfyui_quickstep.compile.status.status import Status
from comfyui_quickstep.compile.utils.outcome import PLAIN, Route

FAST = Route("fast", "Fast")


class Stopwatch:
    """Reads a clock that the test moves."""

    now = 0.0

    def __init__(self):
        self.began = self.ended = Stopwatch.now

    def stop(self):
        self.ended = Stopwatch.now

    def next(self):
        return Stopwatch()

    def milliseconds(self, wait):
        return self.ended - self.began


class Saving(NamedTuple):
    ms: float | None
    is_rough: bool = False

    def saved_ms(self):
        return self.ms


def run(status, *steps, size=1, outside=0, is_rough=False):
    """Each step lists its calls, as our time and the plain one. The sampler takes `outside` in each step."""
    status.begin()
    for calls in steps:
        for ours, plain in calls:
            status.count(Counter([FAST]))
            status.times.add(CallKind(size, Saving(plain and plain - ours, is_rough)), Stopwatch())
            Stopwatch.now += ours
        Stopwatch.now += outside
        status.end_step(wait=True)
    shown = as_shown(status, False)
    return shown["tone"], shown["headline"]


@pytest.mark.parametrize(
    ("steps", "shown"),
    [
        ([[(92, 131)]] * 3, ("fast", "1.4× as fast (92 ms a step, was 131)")),
        ([[(46, 65.5)] * 2] * 3, ("fast", "1.4× as fast (92 ms a step, was 131)")),
        (
            [[(10, 40)], [], [(900, 930)], [(10, 40)]],
            ("fast", "4.0× as fast (7.5 ms a step, was 30)"),
        ),
        ([[(2000, 31000)]], ("fast", "15.5× as fast (2.0 s a step, was 31)")),
        ([[(100, 103)]], ("fallback", "No clear gain (100 ms a step, was 103)")),
        ([[(100, 80)]], ("fallback", "Slower than plain (100 ms a step, was 80)")),
        ([[(10, 40), (10, None)]], ("neutral", "On the fast path")),
    ],
)
def test_the_headline(steps, shown):
    assert run(Status(unit="step"), *steps) == shown


@pytest.mark.parametrize(
    ("plain", "shown"), [(400, ("fast", "Faster than plain (100 ms a step)")), (120, ("neutral", "On the fast path"))]
)
def test_a_rough_plain_time_gives_no_figure(plain, shown):
    assert run(Status(unit="step"), [(100, plain)], is_rough=True) == shown


def test_the_samplers_own_time_counts_on_both_sides():
    assert run(Status(unit="step"), *[[(10, 40)]] * 3, outside=20)[1] == "2.0× as fast (30 ms a step, was 60)"


def test_a_step_that_got_ready_or_ran_plain_does_not_count():
    status = Status(unit="step")
    run(status, [(10, 40)])
    with status.working("Building"):
        status.times.add(CallKind(1, None), Stopwatch())
    status.end_step()
    status.count(Counter([PLAIN]))
    status.end_step(wait=True)
    assert status.gain.words() == "4.0× as fast (10 ms a step, was 40)"


def test_a_benchmark_holds_for_later_runs_of_its_size_alone():
    status = Status(unit="step")
    run(status, [(10, None)])
    status.set_benchmark(Gain(11, 33, "step", Source.BENCHMARK, 0.03))
    assert run(status, [(10, None)], size=2)[1] == "On the fast path"
    assert run(status, [(10, None)])[1] == "3.0× as fast (11 ms a step, was 33)"
    assert Gain(10, 12, "step", Source.BENCHMARK, 0.3).words().startswith("No clear gain")


def test_a_cancelled_build_says_so_while_it_ends_and_after(monkeypatch):
    monkeypatch.setattr("comfyui_quickstep.compile.status.status.time", SimpleNamespace(perf_counter=lambda: 0.0))
    status = Status()
    with status.working("Building"):
        assert [as_shown(status, each)["headline"] for each in (False, True)] == ["Building… 0 s", "Stopping…"]
    status.stop()
    assert as_shown(status, False)["headline"] == "Stopped before it was ready"


def test_a_cached_node_keeps_its_own_record_and_an_equal_one_shares_it():
    board = StatusStore()
    for job in ("first", "second"):
        for node, signature in (("1:5", "a"), ("2:5", "a"), ("3:5", "a"), ("9", job)):
            board.expect(job, node, signature, "Compile")
        for node in ("1:5", "2:5", "9") if job == "first" else ():
            board.set_status(job, node, {"of": node})
    assert board.state({"first"})["statuses"]["3:5"] == {"of": "1:5"}
    state = board.state({"second", "first", "queued"})
    assert state["started"] == ["first", "second"] and state["statuses"]["9"] is None
    assert state["statuses"]["2:5"] == {"of": "2:5", "is_earlier": True}


def test_a_node_waits_while_its_job_runs_and_what_is_still_ahead_at_the_end_was_not_run():
    board = StatusStore()
    for job, node, status in (("first", "1", Status(routes=Counter([FAST]))), ("second", "2", Status())):
        for each in "12":
            board.expect(job, each, each, "Compile")
        board.set_status(job, node, as_shown(status, False))

    def headlines(running):
        return [each["headline"] for each in board.state({"second"}, running)["statuses"].values()]

    assert headlines(running="second") == ["Waiting for this job", "Fast path ahead"]
    assert headlines(running=None) == ["On the fast path", "Not run"]


def test_a_call_that_follows_a_failed_one_ends_the_stop():
    """As when the host decodes in tiles after memory ran out."""
    shown = []
    status = Status(lambda status: shown.append(as_shown(status, False)["headline"]))
    status.count(Counter([FAST]))
    status.stop()
    status.count(Counter([FAST]))
    assert shown == ["On the fast path", "Stopped before it was ready", "On the fast path"]


def test_a_status_can_be_copied_while_the_device_is_at_work():
    status = Status()
    status.count(Counter([FAST]))
    status.times.add(CallKind(1, None), SimpleNamespace(event=threading.Lock()))
    assert copy.deepcopy(status).line() == "Fast"
