"""The report as data. docs/benchmark.md describes each field; a change in meaning needs a new `VERSION`."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

from .comparison import compare_speed
from .difference import latent_error, psnr, ssim
from .records import Measurement, Trial

if TYPE_CHECKING:
    from .samplers import Sampler

FORMAT = "quickstep-benchmark"
VERSION = 1
_SIGNIFICANT_DIGITS = 5

Report = dict[str, Any]


def now() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def job_settings(model: Any, sampler: "Sampler") -> dict[str, Any]:
    settings = sampler.settings()
    return {
        "model": type(model.model.model_config).__name__,
        "dtype": str(model.get_model_object("manual_cast_dtype") or model.model_dtype()).removeprefix("torch."),
        **settings,
        "seed": str(settings["seed"]),  # JavaScript would round a number this long.
    }


def make_report(trials: Sequence[Trial], settings: dict[str, Any], machine: dict[str, Any]) -> Report:
    return {
        "format": FORMAT,
        "version": VERSION,
        "created": now(),
        "machine": machine,
        "settings": settings,
        "results": [_rounded(_result(trial)) for trial in trials],
    }


def _result(trial: Trial) -> dict[str, Any]:
    model, baseline, comparison = trial.model, trial.baseline, None
    if model and baseline:
        comparison = compare_speed(model, baseline, trial.shape.batch, trial.differing_parts) | _difference(
            model, baseline
        )
    return {
        **asdict(trial.shape),
        "error": trial.error,
        "baseline": _side(baseline) if baseline else None,
        "model": _side(model) if model else None,
        "comparison": comparison,
    }


def _side(side: Measurement) -> dict[str, Any]:
    step_ms = _spread([run.step_ms for run in side.timed])
    decodes = [run.vae_seconds for run in side.timed if run.vae_seconds is not None]
    return {
        "path": side.route.path,
        "vae_path": side.route.vae_path,
        "controlnet_path": side.route.controlnet_path,
        "notes": list(dict.fromkeys(side.first_route.notes + side.route.notes)),
        "its_per_second": 1000 / step_ms["median"],
        "step_ms": step_ms,
        "each_step_ms": [statistics.median(step) for step in zip(*(run.steps_ms for run in side.timed), strict=False)],
        "end_to_end_seconds": _spread([run.seconds for run in side.timed]),
        "vae_seconds": _spread(decodes) if decodes else None,
        "peak_gpu_bytes": side.memory.gpu_bytes,
        "peak_ram_bytes": side.memory.ram_bytes,
        "first_run": {
            "seconds": side.first.seconds,
            "warm_up": side.first_route.warm_up,
            "peak_gpu_bytes": side.first_memory.gpu_bytes,
            "peak_ram_bytes": side.first_memory.ram_bytes,
        },
    }


def _difference(model: Measurement, baseline: Measurement) -> dict[str, float | None]:
    figures = {"latent_error": latent_error(model.latent, baseline.latent), "psnr_db": None, "ssim": None}
    ours, theirs = (side.pictures.compared if side.pictures else None for side in (model, baseline))
    if ours is not None and theirs is not None and ours.shape == theirs.shape:
        figures |= {"psnr_db": psnr(ours, theirs), "ssim": ssim(ours, theirs)}
    return figures


def _spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_rounded(each) for each in value]
    return float(f"{value:.{_SIGNIFICANT_DIGITS}g}") if isinstance(value, float) else value
