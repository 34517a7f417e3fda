"""Races contestants against each other, each in a real server of its own."""

import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from .lane import Lane
from .places import PACK, CommandError
from .prompts import Job
from .random_weights import ensure_models, models_folder
from .results import FIRST_IMAGE, Results
from .scenarios import SCENARIOS, first_image
from .server import Server

RACE_NODES = PACK / "bench" / "race_nodes"


@dataclass
class Race:
    host: Path
    jobs: Sequence[Job]
    scenarios: Mapping[str, Collection[str]]
    """Each scenario's name, and the models that it is run on."""
    results: Results
    flags: Sequence[str] = ()
    together: bool = False
    """Start all servers at once, and let them do at the same time what waits on the CPU."""
    packs: Sequence[Path] = ()
    """Other packs' folders."""

    def run(self) -> None:
        wanted = [name for job in self.jobs for name in job.model.random_weights]
        wanted += [file for job in self.jobs for file in self._files_for(job)]
        self._references: dict[str, dict[str, Tensor]] = {}
        jobs = sorted(self.jobs, key=lambda job: job.contestant.node is not None)
        with tempfile.TemporaryDirectory(prefix="qs", ignore_cleanup_errors=True) as scratch:
            for heat in [jobs] if self.together else [[job] for job in jobs]:
                with ExitStack() as servers:
                    lanes = [self._lane(job, Path(tempfile.mkdtemp(dir=scratch)), servers) for job in heat]
                    ensure_models(self.host, wanted)
                    self._run_heat(lanes)

    def _files_for(self, job: Job) -> list[str]:
        return [file for name in self._scenarios_for(job) for file in SCENARIOS[name].files_for(job.model)]

    def _scenarios_for(self, job: Job) -> list[str]:
        return [
            name
            for name, scenario in SCENARIOS.items()
            if job.model.name in self.scenarios.get(name, ())
            and (scenario.for_slow_builders or not job.contestant.slow_to_build)
            and (scenario.for_transformers or job.model.context_shape is None)
            and not (scenario.needs and job.model.file)
            and (scenario.files_by_model is None or job.model.name in scenario.files_by_model)
        ]

    def _lane(self, job: Job, folder: Path, servers: ExitStack) -> Lane:
        caches = {"TRITON_CACHE_DIR": str(folder / "t"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "i")}

        def start(name: str) -> Server:
            server = Server(
                self.host,
                folder / name,
                models_folder(),
                flags=[*job.contestant.flags, *self.flags],
                files=[job.model.file] if job.model.file else [],
                packs=[RACE_NODES, *self.packs],
                environment={**caches, **job.contestant.environment},
            )
            servers.callback(server.stop)
            return server

        return Lane(job, start("first"), start("second") if "restart" in self._scenarios_for(job) else None)

    def _run_heat(self, lanes: list[Lane]) -> None:
        for lane in lanes:
            lane.server.wait_until_ready()
            if lane.restarted is not None:
                lane.restarted.wait_until_ready()
        slow = [lane for lane in lanes if lane.job.contestant.slow_to_build]
        self._each([lane for lane in lanes if lane not in slow], self._build, at_once=False)
        self._each(slow, self._build, at_once=True)
        for name, scenario in SCENARIOS.items():
            entered = [lane for lane in lanes if name in self._scenarios_for(lane.job)]
            self._each(entered, partial(self._attempt, name=name, measure=scenario.measure), scenario.waits_on_the_cpu)
            for lane in entered:
                self._compare(lane)

    def _each(self, lanes: list[Lane], work: Callable[[Lane], None], at_once: bool) -> None:
        if at_once and len(lanes) > 1:
            with ThreadPoolExecutor(len(lanes)) as pool:
                list(pool.map(work, lanes))
        else:
            for lane in lanes:
                work(lane)

    def _build(self, lane: Lane) -> None:
        self._attempt(lane, "first image", _cold_start)
        self._compare(lane)
        if lane.job.contestant.slow_to_build and "batch" in self._scenarios_for(lane.job):
            self._attempt(lane, "batch", lambda lane: lane.run(batch=8, steps=1))

    def _compare(self, lane: Lane) -> None:
        """Plain ComfyUI's lanes come first, so their latents are there for the others."""
        if lane.job.contestant.node is None:
            self._references[lane.job.model.name] = lane.latents
        reference = self._references.get(lane.job.model.name, {})
        if "first" in reference and "first" in lane.latents and lane.job.contestant.node is not None:
            lane.figures["latent error against plain"] = relative_error(lane.latents["first"], reference["first"])
        if "fp32" in reference and "short" in lane.latents:
            lane.figures["latent error against fp32"] = relative_error(lane.latents["short"], reference["fp32"])
        self.results.record(lane.job, lane.figures)

    def _attempt(self, lane: Lane, name: str, measure: Callable[[Lane], Any]) -> None:
        """A failure is reported with the figures, and the race goes on."""
        print(f"{lane.job.model.name}, {lane.job.contestant.name}: {name}\n", end="", flush=True)
        try:
            self.results.describe_machine(lane.server)
            measure(lane)
            if lane.server.process.poll() is None:
                lane.empty_cache()
        except (CommandError, OSError) as error:
            lane.figures[f"failed: {name}"] = str(error)[:300]
            print(f"  failed: {error}\n{lane.server.log_tail()}", flush=True)
        self.results.record(lane.job, lane.figures)


def _cold_start(lane: Lane) -> None:
    lane.figures[FIRST_IMAGE] = first_image(lane)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm())
