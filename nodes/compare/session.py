"""Measures plain ComfyUI, then each lever alone, then the best levers together, within a time limit."""

import copy
import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import comfy.model_management as management
import comfy.utils
import torch

from ...compile.comfyui.models.denoiser import compile_model, node_state_of, plain_model
from ...compile.config.settings import parse_settings
from ...compile.runtime.run import NodeState, runs_that_repeat
from ...compile.status import formatting
from ...compile.status.status import Status, summary
from ...compile.utils.outcome import PLAIN, is_out_of_memory
from ...compile.utils.peak_memory import PeakMemory
from ..benchmark.difference import latent_error, psnr
from ..benchmark.records import Memory
from ..benchmark.samplers import GuidedSampler, Latent, Pipeline
from ..benchmark.sampling import Output, parts_of, pictures_of, run_once
from .levers import EXACT, LEVERS, Lever
from .rows import CANCELLED, OUT_OF_TIME, Figures, Outcome, Row, combinations
from .same_inputs import PlainCalls

_STEPS_TO_SEE_MEMORY = 2
_LEAST_GAIN = 0.03

logger = logging.getLogger(__name__)


class _TimeIsUp(BaseException):
    """Not an `Exception`, so that no handler in a sampler swallows it."""


class Session:
    """Call `run` once. However that ends, `rows` holds every set-up, and the first row is plain ComfyUI's."""

    def __init__(
        self,
        pipeline: Pipeline,
        sampler: GuidedSampler,
        latent: Latent,
        minutes: float,
        announce: Callable[[str], None],
    ) -> None:
        compiled = node_state_of(pipeline.model)
        self._settings = compiled.settings if compiled else parse_settings()
        self._pipeline = replace(pipeline, model=plain_model(pipeline.model))
        self._sampler, self._latent, self._announce = sampler, latent, announce
        self._deadline = time.monotonic() + 60 * minutes
        self._plain_calls = PlainCalls()
        self._models: dict[Lever, Any] = {}
        """What each lever that paid has made of the plain model. Quantizing is too slow to repeat."""
        self._pending: list[tuple[Lever, ...]] = []
        self._seconds_for_each = math.inf
        self._progress = comfy.utils.ProgressBar(1)
        self._steps_done = 0
        self.rows: list[Row] = []
        self.noise = _LEAST_GAIN
        """How much faster a set-up must be to count as faster."""
        self.minutes_for_all: int | None = None
        """An estimate for the whole comparison, without builds and decoding."""

    def run(self) -> None:
        unavailable = {lever: why for lever in LEVERS if (why := lever.why_not_for(self._pipeline.model))}
        self._pending = [(), *((lever,) for lever in (EXACT, *LEVERS) if lever not in unavailable)]
        reason = CANCELLED
        try:
            self._measure_plain()
            self._work_through_pending(keeps_time_to_combine=True)
            self._pending = [tuple(each for each in (*LEVERS, EXACT) if each in one) for one in self._combinations()]
            self._work_through_pending(keeps_time_to_combine=False)
        except _TimeIsUp:
            reason = OUT_OF_TIME
        finally:
            self.rows += [Row(levers, Outcome.NOT_TRIED, reason) for levers in self._pending]
            self.rows += [Row((lever,), Outcome.UNAVAILABLE, why) for lever, why in unavailable.items()]

    def _combinations(self) -> list[set[Lever]]:
        return combinations(self.rows, self.noise)

    def _work_through_pending(self, keeps_time_to_combine: bool) -> None:
        while self._pending:
            levers = self._pending[0]
            turns = 2 if keeps_time_to_combine and self._combinations() else 1
            if time.monotonic() + turns * self._seconds_for_each > self._deadline:
                row = Row(levers, Outcome.NOT_TRIED, OUT_OF_TIME)
            else:
                row = self._try(levers)
            self.rows.append(row)
            del self._pending[0]

    def _measure_plain(self) -> None:
        model, name = self._pipeline.model, "Plain ComfyUI"
        management.unload_all_models()
        self._sample(name, model, self._sampler.shortened(1))  # The first use loads the model and rounds LoRAs in.
        memory, short = self._peak_memory(name, model)
        self._plan(short.timing.step_ms / 1000)
        first = self._sample(name, self._plain_calls.recorded(model), self._sampler)
        another_seed = copy.copy(self._sampler.noise)
        another_seed.seed ^= 1
        plain = self._sample(name, model, self._sampler)
        other = self._sample(f"{name} with another seed", model, replace(self._sampler, noise=another_seed))
        shorter, longer = sorted(each.timing.sampling_seconds for each in (plain, other))
        self.noise, self._plain_seconds = max(_LEAST_GAIN, longer / shorter - 1), shorter
        self._change_by_chance = _latent_change(first, plain) or 0.0
        began = time.monotonic()
        self._plain = self._decoded(plain)  # Only now, since the VAE may push the model's weights off the card.
        self._far = _distance(self._decoded(other), self._plain)
        self._seconds_for_each += (time.monotonic() - began) / 2
        figures = Figures(shorter, 1.0, memory, (), 0.0, None, self._plain.pictures)
        self.rows.append(Row((), Outcome.PLAIN, figures=figures, is_exact=True))
        del self._pending[0]

    def _plan(self, seconds_for_a_step: float) -> None:
        """Stops at once if the time would not do for plain's three samplings and one set-up."""
        sampling = seconds_for_a_step * self._sampler.steps
        self._seconds_for_each = 2 * sampling + _STEPS_TO_SEE_MEMORY * seconds_for_a_step
        self.minutes_for_all = math.ceil((sampling + (self._turns_left() + 1) * self._seconds_for_each) / 60)
        if time.monotonic() + 3 * sampling + self._seconds_for_each > self._deadline:
            raise _TimeIsUp

    def _try(self, levers: tuple[Lever, ...]) -> Row:
        """A failure costs only this row."""
        try:
            return self._measure(Row(levers, Outcome.FASTER, is_exact=levers == (EXACT,)))
        except management.InterruptProcessingException:
            raise
        except Exception as error:
            logger.warning("Quickstep: a set-up could not be measured.", exc_info=error)
            return Row(levers, Outcome.FAILED, "memory ran out" if is_out_of_memory(error) else summary(error))

    def _measure(self, row: Row) -> Row:
        self._tell(row.name)
        management.unload_all_models()  # Else this peak would hold what the set-up before has left.
        model, errors = self._model_for(row.levers), list[float]()
        self._sample(row.name, self._plain_calls.repeated(model, errors), self._sampler)
        if why := self._why_inactive(row, model, is_unchanged=bool(errors) and not any(errors)):
            return replace(row, outcome=Outcome.INACTIVE, reason=why)
        memory, _ = self._peak_memory(row.name, model)
        output = self._sample(row.name, model, self._sampler)
        if (change := _latent_change(output, self._plain)) is None or not all(map(math.isfinite, errors)):
            return replace(row, outcome=Outcome.FAILED, reason="its result is not finite")
        if why := self._why_inactive(row, model, is_unchanged=change <= 2 * self._change_by_chance):
            return replace(row, outcome=Outcome.INACTIVE, reason=why)
        row = replace(row, figures=(figures := self._figures(self._decoded(output), memory, errors)))
        if figures.speedup <= 1 + self.noise:
            return replace(row, outcome=Outcome.NO_GAIN)
        if len(row.levers) == 1 and not row.is_exact:
            self._models[row.levers[0]] = model
        return row

    def _model_for(self, levers: tuple[Lever, ...]) -> Any:
        model = self._pipeline.model
        if levers[0] in self._models:
            model, levers = self._models[levers[0]], levers[1:]
        for lever in levers:
            model = compile_model(model, NodeState(self._settings, Status())) if lever is EXACT else lever.apply(model)
        return model

    @staticmethod
    def _why_inactive(row: Row, model: Any, is_unchanged: bool) -> str | None:
        """The exact lever shows in its status. Any other was active only if it has changed the result."""
        compiled = node_state_of(model)
        if compiled is not None and not set(compiled.status.routes) - {PLAIN}:
            return f"Compile UNet ran plain ({'; '.join(compiled.status.notes)})"
        return "it had no effect on this job" if is_unchanged and not row.is_exact else None

    def _figures(self, output: Output, memory: Memory, errors: list[float]) -> Figures:
        seconds, ours, theirs = output.timing.sampling_seconds, output.pictures, self._plain.pictures
        distance = _distance(output, self._plain) / self._far if self._far > 0 else None
        likeness = psnr(ours.compared, theirs.compared) if ours and theirs else None
        return Figures(seconds, self._plain_seconds / seconds, memory, errors, distance, likeness, ours)

    def _peak_memory(self, name: str, model: Any) -> tuple[Memory, Output]:
        """The watcher's thread would slow a timed run, so memory has a short run of its own."""
        management.soft_empty_cache()
        with PeakMemory(model.load_device) as peak:
            output = self._sample(name, model, self._sampler.shortened(_STEPS_TO_SEE_MEMORY))
        return Memory(peak.gpu_bytes, peak.ram_bytes), output

    def _sample(self, name: str, model: Any, sampler: GuidedSampler) -> Output:
        self._tell(name)
        with runs_that_repeat():
            return run_once(replace(self._pipeline, model=model, vae=None), sampler, self._latent, self._after_a_step)

    def _decoded(self, output: Output) -> Output:
        return replace(output, pictures=pictures_of(self._pipeline.vae, output.latent))

    def _after_a_step(self) -> None:
        self._steps_done += 1
        steps_left = self._turns_left() * 2 * self._sampler.steps
        self._progress.update_absolute(self._steps_done, self._steps_done + steps_left)
        if time.monotonic() > self._deadline:
            raise _TimeIsUp

    def _turns_left(self) -> int:
        """With one for the best levers together, until those are known."""
        return len(self._pending) + all(len(levers) < 2 for levers in self._pending)

    def _tell(self, name: str) -> None:
        seconds = max(0.0, min(self._turns_left() * self._seconds_for_each, self._deadline - time.monotonic()))
        left = formatting.counted(math.ceil(seconds / 60), "minute")
        self._announce(f"{name} · {'at most' if math.isinf(self._seconds_for_each) else 'about'} {left} left")


def _latent_change(actual: Output, expected: Output) -> float | None:
    return latent_error(parts_of(actual.latent["samples"]), parts_of(expected.latent["samples"]))


def _distance(actual: Output, expected: Output) -> float:
    """Between the pictures, or without a VAE between the latents."""
    if actual.pictures and expected.pictures:
        return float(torch.dist(actual.pictures.compared.nan_to_num(), expected.pictures.compared.nan_to_num()))
    return _latent_change(actual, expected) or 0.0
