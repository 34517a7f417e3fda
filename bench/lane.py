"""One contestant, with one model, in its own server: the measurements that scenarios are made of."""

import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..compile.utils.peak_memory import GIB, PeakMemory, gpu_bytes_in_use
from .client import Outcome, run_prompt
from .prompts import CONTESTANTS, Job, Prompt
from .server import Server

_MOST_REPEATS = 5
_SECONDS_OF_REPEATS = 1.5
_SHORT_STEPS = 3
_STEPS_OF_A_TURN = 4
_FEWEST_MORE_STEPS = 8
_SECONDS_BETWEEN_SHORT_AND_LONG = 0.6
_CONTEXT_BYTES = GIB // 2
_SECONDS_TO_NOTICE = 2.0  # Dynamic VRAM reads the card's free memory no more often.

Kernels = dict[str, list[float]]
"""The milliseconds and the launches of each."""


def gpu_ms(kernels: Kernels) -> float:
    return sum(ms for name, (ms, _) in kernels.items() if not name.startswith(("Memcpy HtoD", "Memcpy DtoH")))


class Lane:
    def __init__(self, job: Job, server: Server, restarted: Server | None = None) -> None:
        """`restarted` is a second server with the same caches, which has run nothing yet."""
        self.job = job
        self.server = server
        self.restarted = restarted
        self.figures: dict[str, Any] = {}
        self.latents: dict[str, torch.Tensor] = {}
        self.path = ""
        """What Quickstep said that it ran in the latest prompt."""
        self._device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
        self._idle_bytes: int | None = None
        self._seeds = itertools.count(1)

    def send(self, prompt: Prompt, server: Server | None = None) -> Outcome:
        if self._idle_bytes is None:
            self._idle_bytes = gpu_bytes_in_use(self._device)
        outcome = run_prompt(server or self.server, prompt)
        self.path = "; ".join(status["line"] for status in outcome.statuses.values())
        return outcome

    def run(self, **changes: Any) -> Outcome:
        """The job with `changes`. A new seed keeps the sampler's result from being cached."""
        return self.send(replace(self.job, **{"seed": self.new_seed(), **changes}).prompt())

    def new_seed(self) -> int:
        return next(self._seeds)

    def warm_seconds(self, run: Callable[[], Outcome], known: Sequence[float] = ()) -> float:
        """The median of several runs: up to five, and fewer of those that take seconds."""
        times = list(known)
        while len(times) < _MOST_REPEATS and sum(times) < _SECONDS_OF_REPEATS:
            times.append(run().seconds)
        return statistics.median(times)

    def step_ms(self, **changes: Any) -> float:
        """The slope between a short and a long prompt, which leaves out all that happens once."""
        self.run(**changes, steps=2)
        short = self.warm_seconds(lambda: self.run(**changes, steps=_SHORT_STEPS))
        more = _FEWEST_MORE_STEPS
        probes = [self.run(**changes, steps=_SHORT_STEPS + more).seconds]
        if probes[0] - short < _SECONDS_BETWEEN_SHORT_AND_LONG:
            # Noise can make the difference look like nothing, but a step is hardly under a 16th of `short`.
            step = max((probes.pop() - short) / more, short / 16, 0.004)
            more = max(more, round(_SECONDS_BETWEEN_SHORT_AND_LONG / step))
        long = self.warm_seconds(lambda: self.run(**changes, steps=_SHORT_STEPS + more), probes)
        return (long - short) / more * 1000

    def probe(self, node: str, **changes: Any) -> Any:
        """What the race node `node` saves about one prompt."""
        self.run(probe=node, **changes)
        return json.loads((self.server.base / "output" / f"{node}.json").read_text("utf-8"))

    @contextmanager
    def profiled(self) -> Iterator[Kernels]:
        """Fills in, at its end, all that the server has launched meanwhile. It slows that server's later launches."""
        kernels: Kernels = {}
        self.server.request("/race/profile/start", {})
        try:
            yield kernels
        finally:
            kernels.update(self.server.request("/race/profile/stop", {}))

    def clocked_step_ms(self, steps: int, **changes: Any) -> float:
        """The median step within one prompt, for where whole prompts take too long to repeat."""
        return float(statistics.median(self.probe("RaceStepClock", steps=steps, **changes)))

    def share_of_plain(self, rounds: int, **changes: Any) -> float:
        """The step over plain ComfyUI's, by turns in this server, for steps that drift with the CPU's speed."""
        step = partial(self.clocked_step_ms, _STEPS_OF_A_TURN, **changes)
        return statistics.median(step() / step(contestant=CONTESTANTS["plain"]) for _ in range(rounds))

    def peak_gib(self, work: Callable[[], object]) -> float | None:
        """The most GPU memory in use during `work`, over that when the server last had nothing loaded."""
        if self._idle_bytes is None:
            self._idle_bytes = gpu_bytes_in_use(self._device)
        with PeakMemory(self._device) as peak:
            work()
        return None if peak.gpu_bytes is None else (peak.gpu_bytes - (self._idle_bytes or 0)) / GIB

    @contextmanager
    def on_a_card_of(self, gib: float) -> Iterator[None]:
        """This process holds the rest of the card. Half a GiB stands for the CUDA context."""
        self.unload()
        rest = torch.cuda.mem_get_info()[0] - gib * GIB + _CONTEXT_BYTES
        ballast = [torch.empty(max(0, int(rest)), dtype=torch.uint8, device="cuda")]
        try:
            time.sleep(_SECONDS_TO_NOTICE)
            self.run(steps=1)
            yield
        finally:
            ballast.clear()
            torch.cuda.empty_cache()

    def empty_cache(self) -> None:
        self.server.request("/race/empty_cache", {})

    def unload(self) -> None:
        """The server unloads between prompts, so a prompt that samples nothing shows when it has."""
        self.server.request("/free", {"unload_models": True})
        prompt = self.job.prompt()
        del prompt["latent"]
        prompt.add("sink", "RaceSink", anything=self.new_seed())
        self.send(prompt)
        time.sleep(0.5)
        self._idle_bytes = None
