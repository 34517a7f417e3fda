"""A comparison as data, as words and as CSV. docs/compare.md has the fields; a new meaning needs a new version."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ...compile.status import formatting
from ..benchmark.records import size_in_words
from ..benchmark.report import Report, now
from .rows import CANCELLED, OUT_OF_TIME, VERY_CLOSE, Figures, Row, marks

FORMAT = "quickstep-comparison"
VERSION = 1
_FIGURES = (
    *("seconds", "speedup", "peak_gpu_bytes", "peak_ram_bytes"),
    *("mean_call_error", "worst_call_error", "distance", "psnr_db"),
)
_MACHINE, _SETTINGS = (
    ("device", "comfyui", "quickstep", "torch"),
    ("model", "dtype", "steps", "cfg", "sampler_name", "scheduler"),
)
_SHAPE = ("width", "height", "latent_frames", "batch")


def make_report(rows: Sequence[Row], settings: dict[str, Any], machine: dict[str, Any]) -> Report:
    header = {"format": FORMAT, "version": VERSION, "created": now(), "machine": machine, "settings": settings}
    return {**header, "setups": list(map(_setup, rows)), "marks": marks(rows)}


def _setup(row: Row) -> dict[str, Any]:
    chain = [{"type": lever.node, "widgets": lever.widgets()} for lever in row.levers]
    figures = _figures(row.figures) if row.figures else (None,) * len(_FIGURES)
    described = {"name": row.name, "nodes": chain, "outcome": row.outcome.value, "reason": row.reason}
    return described | dict(zip(_FIGURES, figures, strict=True))


def _figures(figures: Figures) -> tuple[float | None, ...]:
    errors, memory = figures.call_errors, figures.memory
    calls = (statistics.fmean(errors), max(errors)) if errors else (None, None)
    return (
        figures.seconds,
        figures.speedup,
        memory.gpu_bytes,
        memory.ram_bytes,
        *calls,
        figures.distance,
        figures.psnr_db,
    )


def summarise(report: Report) -> dict[str, Any]:
    """In the form of a Benchmark's summary, so that the same code writes both as Markdown."""
    setups, settings, machine = report["setups"], report["settings"], report["machine"]
    measured = [each for each in setups if each["seconds"] is not None]
    job = (settings["model"], size_in_words(settings), formatting.counted(settings["steps"], "step"), machine["device"])
    heading = ["Set-up", "Speed", "Sampling", "Peak memory", "Error of a call", "Distance"]
    wishes = [[wish, setups[place]["name"]] for wish, place in report["marks"].items()]
    chains = [[each["name"], in_full(each)] for each in measured[1:]]
    tables = [[heading, *map(_cells, measured)], [["For", "Use"], *wishes], [["Set-up", "Its nodes"], *chains]]
    headline, rest = _verdict(report, has_compared=bool(chains))
    return {
        "headline": headline,
        "rest": rest,
        "job": " · ".join([*job, f"ComfyUI {machine['comfyui']}"]),
        "sweep": None,
        "tables": tables if chains else [],
        "notes": [*_reasons(setups), *(_explanations(settings, measured) if chains else ())],
    }


def _verdict(report: Report, has_compared: bool) -> tuple[str, str]:
    setups, minutes = report["setups"], report["settings"]["minutes_for_all"]
    reasons, parts = {each["reason"] for each in setups}, []
    if not has_compared:
        headline = "Nothing was compared"
    elif (fastest := setups[report["marks"]["Fastest"]])["nodes"]:
        headline, parts = f"Up to {formatting.times(fastest['speedup'])} as fast", [f"with {fastest['name']}"]
    else:
        headline, parts = "No gain", ["from any set-up that was tried"]
    if CANCELLED in reasons:
        parts.append("cancelled before all were tried")
    elif OUT_OF_TIME in reasons:
        parts.append(f"trying all needs about {formatting.counted(minutes, 'minute')}" if minutes else OUT_OF_TIME)
    return headline, " · ".join(parts)


def _reasons(setups: Sequence[dict[str, Any]]) -> list[str]:
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for each in setups:
        if each["reason"]:
            names[each["outcome"], each["reason"]].append(each["name"])
    return [f"{outcome.capitalize()}: {', '.join(each)}, since {reason}" for (outcome, reason), each in names.items()]


def _explanations(settings: dict[str, Any], measured: Sequence[dict[str, Any]]) -> list[str]:
    compared = "picture" if settings["compares_pictures"] else "latent"
    scale = f"Distance is from plain's {compared}, and another seed's is 100%. Up to {VERY_CLOSE:.0%} is very close."
    if any(each["distance"] is None for each in measured):
        scale = "The seed changes nothing in this sampling, so distances have no scale."
    sound = " Sound is not compared." if settings["has_sound"] and settings["compares_pictures"] else ""
    return [
        f"{scale} It measures difference, not quality.{sound}",
        "The error of a call is how far one step's prediction is from plain's, on the same input.",
        f"A gain under {formatting.percent(settings['noise'])} counts as none.",
    ]


def _cells(setup: dict[str, Any]) -> list[str]:
    memory = formatting.gibibytes(setup["peak_gpu_bytes"] or setup["peak_ram_bytes"])
    shares = (setup[name] for name in ("mean_call_error", "distance"))
    changes = [formatting.NONE if each is None else formatting.percent(each) for each in shares]
    return [setup["name"], formatting.times(setup["speedup"]), formatting.seconds(setup["seconds"]), memory, *changes]


def in_full(setup: dict[str, Any]) -> str:
    """The set-up's nodes with their settings, from which anyone can build it."""

    def node(kind: str, widgets: dict[str, object]) -> str:
        return f"{kind} ({', '.join(f'{name} {value}' for name, value in widgets.items())})" if widgets else kind

    return " → ".join(node(each["type"], each["widgets"]) for each in setup["nodes"])


def csv_rows(report: Report) -> list[list[str]]:
    """A heading, then a row for each set-up."""
    common = {"format_version": report["version"], "created": report["created"]}
    common |= {name: report["machine"][name] for name in _MACHINE}
    common |= {name: report["settings"][name] for name in (*_SETTINGS, *_SHAPE)}
    rows = [{**common, **each, "nodes": in_full(each)} for each in report["setups"]]
    return [list(rows[0]), *(["" if value is None else str(value) for value in row.values()] for row in rows)]
