"""docs/performance.md is what `run.py report` makes of the committed result files."""

import json
import shutil

import pytest
from comfyui_quickstep.bench.places import PACK, CommandError
from comfyui_quickstep.bench.report import write_report
from comfyui_quickstep.bench.tables import TABLES

DOCS = PACK / "docs"


def race(folder, name, date="2026-01-01", card="NVIDIA H200", model="sd15 512x512", **lanes):
    lanes = {contestant.replace("_", "-"): figures for contestant, figures in lanes.items()}
    data = {"format": 1, "date": date, "machine": {"card": card, "ComfyUI": "0.33.0"}, "figures": {model: lanes}}
    (file := folder / f"{name}.json").write_text(json.dumps(data))
    return file


def lines_of(table, files, **options):
    (page := files[0].with_name("page.md")).write_text(f"<!-- table: {table} -->old<!-- /table -->")
    write_report(files, page, **options)
    return page.read_text("utf-8").splitlines()[2:-2]


def test_the_page_is_up_to_date_and_the_files_hold_only_what_it_shows(tmp_path):
    docs = shutil.copytree(DOCS, tmp_path / "docs")
    write_report(sorted(docs.glob("results/*.json")), docs / "performance.md", trim=True)
    for file in (DOCS / "performance.md", *DOCS.glob("results/*")):
        assert (docs / file.relative_to(DOCS)).read_text("utf-8") == file.read_text("utf-8")
    assert all(f"<!-- table: {name} -->" in (DOCS / "performance.md").read_text("utf-8") for name in TABLES)


def test_a_row_comes_whole_from_the_newest_race_and_names_its_card(tmp_path):
    old = race(tmp_path, "old", plain={"step, ms": 44.0}, quickstep={"step, ms": 6.0, "GPU time, ms": 5.0})
    new = race(tmp_path, "new", "2026-01-02", "NVIDIA GeForce RTX 3060", quickstep_no_triton={"step, ms": 50.0})
    assert lines_of("steps", [old, new]) == [
        "| Model | Step by the clock, ms | Race |",
        "| --- | --- | --- |",
        "| SD1.5 | ? → 50 | [RTX 3060, 0.33, no Triton](results/new.json) |",
    ]


def test_the_gain_in_bold_leaves_out_the_gain_in_attention(tmp_path):
    def profile(total, attention):
        names = ("GPU time, ms", "profile: attention, ms", "GPU time outside attention and matmuls, ms")
        return dict(zip(names, (total, attention, 1.0), strict=True))

    file = race(tmp_path, "flux", model="flux.fp8 1024x1024", plain=profile(120, 60), quickstep=profile(50, 30))
    assert "| 120 → 50 | **1.50×** |" in lines_of("transformers", [file])[-1]


def test_trimming_keeps_the_figures_that_are_shown_and_happens_only_when_asked(tmp_path):
    old = race(tmp_path, "old", quickstep={"step, ms": 6.0})
    new = race(tmp_path, "new", "2026-01-02", plain={"step, ms": 40.0, "path": ""}, quickstep={"step, ms": 5.0})
    lines = lines_of("steps", [old, new])
    assert old.exists() and "path" in new.read_text()
    assert lines_of("steps", [old, new], trim=True) == lines == lines_of("steps", [new])
    assert not old.exists() and "path" not in new.read_text()


@pytest.mark.parametrize("content", ["", "[]", json.dumps({"format": 2}), json.dumps({"format": 1})])
def test_another_file_gets_a_message(tmp_path, content):
    (tmp_path / "other.json").write_text(content)
    with pytest.raises(CommandError, match="is not a file from"):
        write_report([tmp_path / "other.json"], tmp_path / "performance.md")
