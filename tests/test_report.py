"""docs/performance.md is what `run.py report` makes of the committed result file."""

import json
import shutil

import pytest
from comfyui_quickstep.bench.places import PACK, CommandError
from comfyui_quickstep.bench.report import CHART, section, write_report

DOCS = PACK / "docs"


def test_the_page_and_its_chart_are_up_to_date(tmp_path):
    page = tmp_path / "performance.md"
    shutil.copy(DOCS / page.name, page)
    write_report(DOCS / "results.json", page)
    for name in (page.name, CHART):
        assert (tmp_path / name).read_text("utf-8") == (DOCS / name).read_text("utf-8")


def test_a_target_is_met_missed_or_left_out():
    memory = "peak GPU memory while sampling, GiB"
    lanes = {"plain": {memory: 2.0}, "quickstep": {memory: 3.0, "step, ms": 8.0, "first image after a restart, s": 1.0}}
    text = section({"command": "", "machine": {}, "figures": {"sd15 512x512": lanes}})
    assert f"| {memory}, over plain | sd15 512x512 | 1 | 1.3 | met |" in text
    assert "| step, ms | sd15 512x512 | 8 | 5.3 | **missed** |" in text
    assert "restart, s, over plain" not in text and "| 8 | 25% |" in text


@pytest.mark.parametrize("content", ["", "[]", json.dumps({"format": 2})])
def test_another_file_gets_a_message(tmp_path, content):
    (tmp_path / "other.json").write_text(content)
    with pytest.raises(CommandError, match="is not a file from"):
        write_report(tmp_path / "other.json", tmp_path / "performance.md")
