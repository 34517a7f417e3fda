"""docs/performance.md is what `run.py report` makes of the committed result file."""

import json
import shutil

import pytest
from comfyui_quickstep.bench.places import PACK, CommandError
from comfyui_quickstep.bench.report import CHART, section, write_report

DOCS = PACK / "docs"


def race(lanes, card="H200", **more):
    return {"format": 1, "command": "bench", "machine": {"card": card}, "figures": {"sd15 512x512": lanes}, **more}


def test_the_page_and_its_chart_are_up_to_date(tmp_path):
    page = tmp_path / "performance.md"
    shutil.copy(DOCS / page.name, page)
    write_report(sorted(DOCS.glob("results/*.json")), page)
    for name in (page.name, CHART):
        assert (tmp_path / name).read_text("utf-8") == (DOCS / name).read_text("utf-8")


def test_a_target_is_met_missed_or_left_out():
    memory = "peak GPU memory while sampling, GiB"
    lanes = {"plain": {memory: 2.0}, "quickstep": {memory: 3.0, "step, ms": 8.0, "first image after a restart, s": 1.0}}
    text = section([race(lanes)])
    assert f"| {memory}, over plain | sd15 512x512 | 1 | 1.3 | met |" in text
    assert "| step, ms | sd15 512x512 | 8 | 5.3 | **missed** |" in text
    assert "restart, s, over plain" not in text and "| 8 |  | 25% |" in text


def test_races_are_merged_and_launch_flags_kept_apart():
    batch = "step at batch 8, ms"
    ours = {"step, ms": 5.0, batch: 30.0, "ladder at batch 1: + geglu, ms": 7.0, "ladder at batch 8: + geglu, GiB": 3.5}
    flagged = race({"plain": {"step, ms": 44.0}, "quickstep": {"step, ms": 6.0}}, flags=["--fast"])
    text = section([flagged, race({"quickstep": ours}), race({"expert": {batch: 40.0}, "quickstep": {batch: 1.0}})])
    assert "| sd15 512x512 | quickstep | 5 |  | 40% |" in text and "| `--fast` | sd15 512x512 | 44 | 6 |" in text
    assert f"| {batch}, as a share of expert | sd15 512x512 | 0.75 | 0.909 | met |" in text
    assert "| + geglu | 7 | 3.5 |" in text and "ladder at" not in text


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
