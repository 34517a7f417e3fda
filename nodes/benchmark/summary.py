"""A report in words. The panel and the Markdown both show this, so they cannot disagree."""

from collections.abc import Callable, Sequence
from typing import Any

from ...compile.status import formatting
from ...compile.status.formatting import NONE
from .records import size_in_words
from .report import Report
from .verdict import break_even, gain_in_words, verdict

LABELS = {
    "plain": {"baseline": "Plain", "model": "Quickstep"},
    "connected": {"baseline": "Baseline", "model": "Model"},
    None: {"model": "Model"},
}
_WARM_UPS = {"built": ", built", "cached": ", loaded from cache", "warm": ", already warm", None: ""}
_VERSIONS = {"comfyui": "ComfyUI", "quickstep": "Quickstep", "torch": "PyTorch", "triton": "Triton", "python": "Python"}

Side = dict[str, Any]
Table = list[list[str]]
"""The first row is the heading."""


def summarise(report: Report) -> dict[str, Any]:
    settings, results = report["settings"], report["results"]
    main, labels = results[0], LABELS[settings["baseline"]]
    sides = [main[name] for name in labels]
    job = [
        settings["model"],
        size_in_words(main),
        formatting.counted(settings["steps"], "step"),
        report["machine"]["device"],
    ]
    return {
        **verdict(main),
        "job": " · ".join(job),
        "labels": labels,
        "bars": _bars(sides),
        "likeness": _likeness(main["comparison"]),
        "sweep": _sweep_table(results, labels) if len(results) > 1 else None,
        "tables": [_sides_table(sides, list(labels.values())), *_comparison_tables(main), _setup_table(report)],
        "notes": [*_differences(settings.get("only_on_one_side"), labels), *_notes(results, labels)],
    }


def _bars(sides: Sequence[Side]) -> list[dict[str, Any]]:
    on_gpu = all(side["peak_gpu_bytes"] is not None for side in sides)
    memory = ("Peak GPU memory", "peak_gpu_bytes") if on_gpu else ("Peak RAM", "peak_ram_bytes")
    charts: list[tuple[str, list[Any], Callable[[Any], str]]] = [
        ("Speed", [side["its_per_second"] for side in sides], lambda value: f"{formatting.number(value)} it/s"),
        ("End to end", [side["end_to_end_seconds"]["median"] for side in sides], formatting.seconds),
        (memory[0], [side[memory[1]] for side in sides], formatting.gibibytes),
    ]
    return [{"title": title, "values": values, "texts": list(map(text, values))} for title, values, text in charts]


def _likeness(comparison: dict[str, Any] | None) -> str | None:
    if comparison is None:
        return None
    if comparison["latent_error"] is None:
        return "The latents differ in shape, or are not finite"
    parts = [f"Latent error {formatting.percent(comparison['latent_error'])}"]
    if comparison["psnr_db"] is not None:
        parts += [f"PSNR {comparison['psnr_db']:.1f} dB", f"SSIM {comparison['ssim']:.4f}"]
    elif comparison["ssim"] is not None:
        parts.append("identical pictures")
    return " · ".join(parts)


def _spread(figure: dict[str, float] | None, text: Callable[[float], str]) -> str:
    if figure is None:
        return NONE
    low, middle, high = (text(figure[name]) for name in ("min", "median", "max"))
    return middle if low == high else f"{middle} ({low} to {high})"


def _sides_table(sides: Sequence[Side], labels: list[str]) -> Table:
    cells: dict[str, Callable[[Side], str]] = {
        "Path": lambda side: side["path"],
        "ControlNet path": lambda side: side["controlnet_path"] or NONE,
        "VAE path": lambda side: side["vae_path"] or NONE,
        "it/s": lambda side: formatting.number(side["its_per_second"]),
        "ms per step": lambda side: _spread(side["step_ms"], formatting.number),
        "End to end": lambda side: _spread(side["end_to_end_seconds"], formatting.seconds),
        "VAE decode": lambda side: _spread(side["vae_seconds"], formatting.seconds),
        "First run": lambda side: (
            formatting.seconds(side["first_run"]["seconds"]) + _WARM_UPS[side["first_run"]["warm_up"]]
        ),
        "GPU memory, first run": lambda side: formatting.gibibytes(side["first_run"]["peak_gpu_bytes"]),
        "GPU memory, later runs": lambda side: formatting.gibibytes(side["peak_gpu_bytes"]),
        "RAM, first run": lambda side: formatting.gibibytes(side["first_run"]["peak_ram_bytes"]),
        "RAM, later runs": lambda side: formatting.gibibytes(side["peak_ram_bytes"]),
    }
    rows = [[name, *map(cell, sides)] for name, cell in cells.items()]
    return [["Measured", *labels], *(row for row in rows if set(row[1:]) != {NONE})]


def _comparison_tables(result: dict[str, Any]) -> list[Table]:
    comparison = result["comparison"]
    if comparison is None:
        return []
    gains = [
        [name, f"{gain_in_words(comparison[key])} (noise ±{formatting.percent(comparison[key]['noise'])})"]
        for name, key in (("Per step", "step"), ("End to end", "end_to_end"))
    ]
    warm_up = f"{formatting.seconds(comparison['warm_up_seconds'])} more; {break_even(result)}"
    return [[["Compared", ""], *gains, ["Warm-up", warm_up], ["Difference", _likeness(comparison) or NONE]]]


def _sweep_table(results: Sequence[dict[str, Any]], labels: dict[str, str]) -> Table:
    compared = "baseline" in labels
    table = [
        ["Size", *(f"{label}, ms per step" for label in labels.values()), *["Per step", "Latent error"] * compared]
    ]
    for result in results:
        steps = [formatting.number(result[name]["step_ms"]["median"]) if result[name] else "failed" for name in labels]
        versus = [NONE, NONE] * compared
        if comparison := result["comparison"]:
            error = comparison["latent_error"]
            versus = [gain_in_words(comparison["step"]), NONE if error is None else formatting.percent(error)]
        table.append([size_in_words(result), *steps, *versus])
    return table


def _setup_table(report: Report) -> Table:
    settings, machine = report["settings"], report["machine"]
    memory = f", {formatting.gibibytes(machine['gpu_bytes'])}" if machine["gpu_bytes"] else ""
    guidance = settings["guider"] if settings["cfg"] is None else f"cfg {settings['cfg']:g}"
    sampler = [settings["sampler_name"], settings["scheduler"] or "custom sigmas", guidance]
    return [
        ["Setup", ""],
        ["Model", f"{settings['model']}, {settings['dtype']}"],
        ["Sampler", ", ".join([*sampler, f"seed {settings['seed']}"])],
        ["Timed", f"{formatting.counted(settings['runs'], 'run')} of {formatting.counted(settings['steps'], 'step')}"],
        ["Device", f"{machine['device']}{memory}, {machine['system']}"],
        ["Versions", ", ".join(f"{name} {machine[key]}" for key, name in _VERSIONS.items() if machine[key])],
        ["Date", report["created"].replace("T", " ").replace("Z", " UTC")],
    ]


def _differences(names: dict[str, list[str]] | None, labels: dict[str, str]) -> list[str]:
    """Another pack's speed-up on one side is part of the gain, and no path names it."""
    return [f"Only {labels[side]} has: {', '.join(each)}" for side, each in (names or {}).items() if each]


def _notes(results: Sequence[dict[str, Any]], labels: dict[str, str]) -> list[str]:
    notes = [f"{label}: {note}" for name, label in labels.items() for note in results[0][name]["notes"]]
    for result in results[1:]:
        where = f"At {size_in_words(result)}"
        if result["error"]:
            notes.append(f"{where}: {result['error']}")
        for name, label in labels.items():
            if (side := result[name]) and side["path"] != results[0][name]["path"]:
                notes.append(f"{where}, {label} ran as {'; '.join([side['path'], *side['notes']])}")
    return notes
