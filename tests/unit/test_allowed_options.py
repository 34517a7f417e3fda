"""The Inductor options that a workflow may set give the right result at their limits, and end with their build."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from comfyui_quickstep.compile.config.inductor_options import ALLOWED
from torch._inductor import config

SCRIPT = Path(__file__).parents[1] / "support" / "build_with_options.py"
KEPT_OFF = ("freezing", "triton.cudagraphs")


def code_of_builds(folder, *options):
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(folder), "TRITON_INTERPRET": "0"}
    command = [sys.executable, SCRIPT, *map(json.dumps, options)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def at_limit(end):
    listed = {name: each for name, each in ALLOWED.items() if name in config._config and name not in KEPT_OFF}
    return {name: bool(end) if each is bool else each[end] for name, each in listed.items() if type(each) is not set}


@pytest.mark.slow
def test_options_at_their_limits_are_right_and_leave_later_builds_alone(tmp_path):
    (usual,) = code_of_builds(tmp_path / "fresh", {})
    highest, lowest, later = code_of_builds(tmp_path / "used", at_limit(-1), at_limit(0), {})
    assert later == usual and len({highest, lowest, usual}) == 3


def test_the_docs_name_each_one():
    page = (Path(__file__).parents[2] / "docs" / "config.md").read_text("utf-8")
    assert [name for name in ALLOWED if f"`{name}`" not in page] == []
