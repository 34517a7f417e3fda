"""Whether one side is faster than the other, and when that has paid for its warm-up."""

import math
import statistics
from collections.abc import Collection, Sequence
from typing import Any

from .records import Measurement

FASTER, SLOWER, NO_GAIN = "faster", "slower", "no gain"
TOO_NOISY, SAME_CODE = "too noisy", "same code"
_WORTH_KNOWING = 1.10
# Clocks and temperature drift between the two sides by about this much, which repeats do not show.
_LEAST_NOISE = 0.03
_NOISE_OF_ONE_VALUE = 0.10
_SHORTEST_GAUGE_SECONDS = 0.02
_MEDIAN_OVER_MEAN_ERROR = 1.25


def noise(model: Sequence[float], baseline: Sequence[float]) -> float:
    """How far the ratio of the medians may be from 1 by chance, at about 95% confidence."""
    if min(len(model), len(baseline)) < 2:
        return _NOISE_OF_ONE_VALUE
    error = math.sqrt(sum(statistics.variance(map(math.log, times)) / len(times) for times in (model, baseline)))
    student_t = 2 + 4 / (len(model) + len(baseline) - 2)
    return max(_LEAST_NOISE, math.expm1(student_t * _MEDIAN_OVER_MEAN_ERROR * error))


def gain(model: Sequence[float], baseline: Sequence[float], chance: float, differs: bool = True) -> dict[str, Any]:
    speedup = statistics.median(baseline) / statistics.median(model)
    outcome = FASTER if speedup > 1 + chance else SLOWER if 1 / speedup > 1 + chance else NO_GAIN
    may_hide_a_change = outcome == NO_GAIN and max(speedup, 1 / speedup) * (1 + chance) >= _WORTH_KNOWING
    finding = SAME_CODE if not differs else TOO_NOISY if may_hide_a_change else outcome
    return {"speedup": speedup, "noise": chance, "outcome": outcome, "finding": finding}


def compare_speed(
    model: Measurement, baseline: Measurement, batch: int, differing_parts: Collection[str]
) -> dict[str, Any]:
    ours, theirs = ([run.step_ms for run in side.timed] for side in (model, baseline))
    our_seconds, their_seconds = ([run.seconds for run in side.timed] for side in (model, baseline))
    if len(ours) > 1:
        step_noise, total_noise = noise(ours, theirs), noise(our_seconds, their_seconds)
    else:
        step_noise = noise(model.timed[0].steps_ms, baseline.timed[0].steps_ms)
        total_noise = max(step_noise, _NOISE_OF_ONE_VALUE)
    drift = _drift(model, baseline, differing_parts)
    step_noise, total_noise = max(step_noise, drift), max(total_noise, drift)
    total = gain(our_seconds, their_seconds, total_noise, bool(differing_parts))
    saved = statistics.median(their_seconds) - statistics.median(our_seconds)
    cost = _warm_up_cost(model, baseline, saved)
    return {
        "step": gain(ours, theirs, step_noise, any(part != "vae" for part in differing_parts)),
        "end_to_end": total,
        "warm_up_seconds": cost,
        "break_even_images": max(1, math.ceil(cost / saved)) * batch if total["finding"] == FASTER else None,
    }


def _drift(model: Measurement, baseline: Measurement, differing_parts: Collection[str]) -> float:
    """How far the machine's speed has changed between the sides, by a part that ran the same code on both."""
    if "vae" not in differing_parts:
        times = [[run.vae_seconds or 0.0 for run in side.timed] for side in (model, baseline)]
    elif set(differing_parts) == {"vae"}:
        times = [[run.sampling_seconds for run in side.timed] for side in (model, baseline)]
    else:
        return 0.0
    shorter, longer = sorted(map(statistics.median, times))
    return longer / shorter - 1 if shorter >= _SHORTEST_GAUGE_SECONDS else 0.0


def _warm_up_cost(model: Measurement, baseline: Measurement, saved: float) -> float:
    """The baseline runs first and may pay for a cold disk, so Quickstep's own clock sets a floor."""
    by_first_runs = model.first.seconds - baseline.first.seconds + saved
    return max(0.0, by_first_runs, model.first_route.ready_seconds - baseline.first_route.ready_seconds)
