"""Measures both sides at every size, one side after the other."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from typing import Any

import comfy.model_management as management
import comfy.utils

from ...compile.status.status import summary
from ...compile.utils.outcome import is_out_of_memory
from ...compile.utils.peak_memory import PeakMemory
from ..machine import describe_machine
from .records import Measurement, Memory, Trial, size_in_words
from .report import Report, job_settings, make_report
from .samplers import Latent, Pipeline, Sampler
from .sampling import Output, empty_latent, parts_of, run_once, shape_of
from .sides import baseline_for, begin_records, differing_parts, gains_shown, route_of, tell_the_nodes
from .summary import LABELS
from .sweep import Size

_STEPS_TO_SEE_MEMORY = 4

logger = logging.getLogger(__name__)


def _as_a_run_that_repeats() -> AbstractContextManager[None]:
    try:
        from ...compile.runtime.run import runs_that_repeat
    except Exception:  # As on a PyTorch that is too old. Every Compile node has then passed its model through.
        return nullcontext()
    return runs_that_repeat()


class Session:
    """Call `run` once. Then `latent` is the model's result, and `trials[0]` is for the connected latent."""

    def __init__(
        self,
        pipeline: Pipeline,
        baseline_model: Any,
        sampler: Sampler,
        latent: Latent,
        sweep: Sequence[Size],
        runs: int,
        announce: Callable[[str], None],
    ) -> None:
        baseline = baseline_for(pipeline, baseline_model)
        self._kind = None if baseline is None else "plain" if baseline_model is None else "connected"
        self._sides = {"model": pipeline} if baseline is None else {"baseline": baseline, "model": pipeline}
        self._baseline_model = baseline_model
        self._sampler, self._runs, self._announce = sampler, runs, announce
        self._short = sampler.shortened(_STEPS_TO_SEE_MEMORY)
        self._latents = {shape_of(pipeline.model, latent): latent}
        self.notes: list[str] = []
        for size in sweep:
            empty = empty_latent(pipeline.model, latent, size)
            self._latents.setdefault(shape := shape_of(pipeline.model, empty), empty)
            if size.width and (size.width, size.height) != (shape.width, shape.height):
                rounded = f"{size.width}×{size.height} ran as {shape.width}×{shape.height}"
                self.notes.append(f"{rounded}, since the model has no size between")
        self.trials = [Trial(shape) for shape in self._latents]
        self.latent = latent
        steps = sampler.steps * (1 + runs) + self._short.steps
        self._progress = comfy.utils.ProgressBar(steps * len(self.trials) * len(self._sides))

    def run(self) -> Report:
        for name in self._sides:
            # Each side starts from an empty card. Else the second's peak would hold what the first left.
            management.unload_all_models()
            self._measure(name, self.trials[0])
            main_gains = gains_shown(self._sides["model"])
            for trial in self.trials[1:]:
                try:
                    self._measure(name, trial)
                except management.InterruptProcessingException:
                    raise
                except Exception as error:
                    logger.warning("Quickstep: a size in the sweep failed.", exc_info=error)
                    trial.error = "memory ran out" if is_out_of_memory(error) else summary(error)
        for status, gain in main_gains:  # The Compile nodes go back to the connected latent's size.
            status.show_gain(gain)
        self._progress.update_absolute(self._progress.total)
        model = self._sides["model"].model
        settings = {**job_settings(model, self._sampler), "runs": self._runs, "baseline": self._kind}
        return make_report(self.trials, settings, describe_machine(model.load_device))

    def _measure(self, name: str, trial: Trial) -> None:
        pipeline, latent = self._sides[name], self._latents[trial.shape]
        where = f"{LABELS[self._kind][name]}, {size_in_words(asdict(trial.shape))}"

        def run(what: str, sampler: Sampler) -> Output:
            self._announce(f"{where}: {what}")
            begin_records(pipeline)
            with _as_a_run_that_repeats():
                return run_once(pipeline, sampler, latent, lambda: self._progress.update(1))

        def watched(what: str, sampler: Sampler) -> tuple[Output, Memory]:
            management.soft_empty_cache()
            with PeakMemory(pipeline.model.load_device) as peak:
                output = run(what, sampler)
            return output, Memory(peak.gpu_bytes, peak.ram_bytes)

        output, first_memory = watched("first run", self._sampler)
        first, first_route = output.timing, route_of(pipeline)
        # The watcher's thread would slow a timed run, so memory has a short run of its own.
        _, memory = watched("peak memory", self._short)
        timed = []
        for index in range(self._runs):
            output = run(f"run {index + 1} of {self._runs}", self._sampler)
            timed.append(output.timing)
        parts = [part.cpu() for part in parts_of(output.latent["samples"])]
        route = route_of(pipeline)
        setattr(
            trial, name, Measurement(first, first_memory, first_route, timed, memory, route, parts, output.pictures)
        )
        if name == "model" and trial.baseline is not None:
            trial.differing_parts = differing_parts(pipeline.model, self._baseline_model, route, trial.baseline.route)
            if self._baseline_model is None:
                tell_the_nodes(pipeline, trial)
        if name == "model" and trial is self.trials[0]:
            self.latent = output.latent
