"""Writes the tables and the chart of docs/performance.md from the result files of races on one kind of card."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from .places import CommandError
from .results import FORMAT_VERSION, Figures, cell, markdown, table
from .targets import FLOOR_MS, GPU_TIME, OURS, STEP, against_targets

BEGIN, END = "<!-- Written by `python run.py report`. -->", "<!-- End of the written part. -->"
CHART = "images/steps.svg"
_RUNG = re.compile(r"ladder (?P<column>.+?): (?P<rung>.+), (?P<unit>ms|GiB)")

Race = Mapping[str, Any]


def write_report(files: Sequence[Path], page: Path) -> None:
    """Replaces the marked part of `page`, and its chart."""
    races = [_read(file) for file in files]
    if len(cards := {str(race["machine"].get("card")) for race in races}) != 1:
        raise CommandError(
            f"A report takes result files from one kind of card, not {', '.join(sorted(cards)) or 'none'}."
        )
    before, _, rest = page.read_text("utf-8").partition(BEGIN)
    page.write_text(f"{before}{BEGIN}\n\n{section(races)}\n\n{END}{rest.partition(END)[2]}", "utf-8")
    (page.parent / CHART).parent.mkdir(exist_ok=True)
    (page.parent / CHART).write_text(chart(_merged(races)), "utf-8")


def _read(file: Path) -> Race:
    try:
        race: Race = json.loads(file.read_text("utf-8-sig"))
        if race["format"] != FORMAT_VERSION:
            raise ValueError(f"its format is {race['format']}")
        section([race])
        return race
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CommandError(f"{file} is not a file from `bench --output`: {error}") from error


def _is_variation(race: Race, model: str, races: Sequence[Race]) -> bool:
    """Whether it repeats under launch flags a model that also ran without any."""
    return bool(race.get("flags")) and any(model in other["figures"] and not other.get("flags") for other in races)


def _merged(races: Sequence[Race]) -> Figures:
    """Where two races have the same figure, the earlier one's stands."""
    figures: dict[str, dict[str, dict[str, Any]]] = {}
    for race in races:
        for model, lanes in race["figures"].items():
            for name, lane in () if _is_variation(race, model, races) else lanes.items():
                known = figures.setdefault(model, {}).setdefault(name, {})
                known.update({figure: value for figure, value in lane.items() if figure not in known})
    return figures


def section(races: Sequence[Race]) -> str:
    figures = _merged(races)
    steps = [
        (
            model,
            name,
            lane[STEP],
            lane.get(GPU_TIME),
            f"{FLOOR_MS[model] / lane[STEP]:.0%}" if model in FLOOR_MS else None,
        )
        for model, lanes in figures.items()
        for name, lane in lanes.items()
        if STEP in lane
    ]
    variations = [
        (f"`{' '.join(race['flags'])}`", model, *(lanes.get(name, {}).get(STEP) for name in ("plain", OURS)))
        for race in races
        for model, lanes in race["figures"].items()
        if _is_variation(race, model, races)
    ]
    ladders = list(_ladders(figures))
    others = {
        model: {name: {key: lane[key] for key in lane if not _RUNG.fullmatch(key)} for name, lane in lanes.items()}
        for model, lanes in figures.items()
    }
    commands = "\n".join(dict.fromkeys(race["command"] for race in races))
    parts = (
        f"![Milliseconds a step, for each model and contestant]({CHART})",
        table(("Model", "Contestant", "ms a step", "GPU time, ms", "Share of the floor"), steps),
        "## Against the targets",
        table(("Figure", "Model", "Measured", "At most", ""), against_targets(figures)),
        *(("## The ladder", *ladders) if ladders else ()),
        *(
            ("## Launch flags", table(("Flags", "Model", "Plain, ms", "Quickstep, ms"), variations))
            if variations
            else ()
        ),
        "## All figures",
        f"```sh\n{commands}\n```",
        markdown({"machine": races[0]["machine"], "figures": others}),
    )
    return "\n\n".join(parts)


def _ladders(figures: Figures) -> Iterator[str]:
    for model, lanes in figures.items():
        rungs: dict[str, dict[str, Any]] = {}
        for name, value in (item for lane in lanes.values() for item in lane.items()):
            if found := _RUNG.fullmatch(name):
                rungs.setdefault(found["rung"], {})[f"{found['unit']} {found['column']}"] = value
        if rungs:
            columns = sorted(rungs.values(), key=len)[-1]
            yield table((model, *columns), ((rung, *map(row.get, columns)) for rung, row in rungs.items()))


def chart(figures: Figures) -> str:
    """Bars of the step time. Each model has its own scale."""
    shapes, top = [], 10
    for model, lanes in figures.items():
        steps = {name: lane[STEP] for name, lane in lanes.items() if STEP in lane}
        if steps:
            shapes.append(f'<text x="12" y="{top + 14}" font-weight="bold">{escape(model)}</text>')
            top += 22
        for name, step in steps.items():
            length, colour = 400 * step / max(steps.values()), "#2f81f7" if name.startswith(OURS) else "#9198a1"
            shapes += (
                f'<text x="150" y="{top + 13}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="160" y="{top}" width="{length:.1f}" height="17" rx="2" fill="{colour}"/>',
                f'<text x="{166 + length:.1f}" y="{top + 13}">{cell(step)} ms</text>',
            )
            top += 22
        top += 8
    frame = f'xmlns="http://www.w3.org/2000/svg" width="640" height="{top}" font-family="sans-serif" font-size="13"'
    return "\n".join((f"<svg {frame}>", '<rect width="100%" height="100%" fill="#fff"/>', *shapes, "</svg>\n"))
