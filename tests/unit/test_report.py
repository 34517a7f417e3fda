"""docs/performance.md is what `run.py report` makes of the committed result files."""

import json
import shutil
from pathlib import Path

import pytest
from comfyui_quickstep.bench.places import PACK, CommandError
from comfyui_quickstep.bench.report import section, write_report

DOCS = PACK / "docs"


def race(lanes, card="H200", **more):
    return {"format": 1, "command": "bench", "machine": {"card": card}, "figures": {"sd15 512x512": lanes}, **more}


def test_the_page_is_up_to_date(tmp_path):
    page = Path(shutil.copy(DOCS / "performance.md", tmp_path))
    write_report(sorted(DOCS.glob("results/*.json")), page)
    assert page.read_text("utf-8") == (DOCS / page.name).read_text("utf-8")


def test_both_sides_of_a_figure_are_from_one_race_without_launch_flags():
    def steps(**times):
        return {name: {"step, ms": time} for name, time in times.items()}

    races = {
        "flags.json": race(steps(plain=44.0, quickstep=6.0), flags=["--fast"]),
        "alone.json": race(steps(quickstep=1.0)),
        "both.json": race(steps(plain=40.0, quickstep=5.0)),
    }
    assert section(races).splitlines()[4:] == ["| SD1.5, 512² |  | 40 → 5 |  |  | [both](results/both.json) |"]


def test_figures_from_two_cards_are_refused(tmp_path):
    for card in ("H100", "H200"):
        (tmp_path / f"{card}.json").write_text(json.dumps(race({}, card)))
    with pytest.raises(CommandError, match="one kind of card, not H100, H200"):
        write_report(list(tmp_path.iterdir()), tmp_path / "performance.md")


@pytest.mark.parametrize("content", ["", "[]", json.dumps({"format": 2})])
def test_another_file_gets_a_message(tmp_path, content):
    (tmp_path / "other.json").write_text(content)
    with pytest.raises(CommandError, match="is not a file from"):
        write_report([tmp_path / "other.json"], tmp_path / "performance.md")
