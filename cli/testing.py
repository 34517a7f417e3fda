"""Runs pytest for the `test` command."""

import argparse
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from ..bench.places import PACK, CommandError
from ..bench.server import has_gpu
from .environment import NEXFORT_VARIABLE, python_with_nexfort

_TESTS = PACK / "tests"
# Not `-m pytest`: that would let our `nodes` folder hide ComfyUI's module.
_PYTEST = "import sys, pytest; sys.path[:] = filter(None, sys.path); sys.exit(pytest.main())"
_MULTIPLY = (
    "import torch\nmatrix = torch.randn(4096, 4096, device='cuda').half()\nwhile True: (matrix @ matrix).sum().item()"
)
_NO_TEST_WAS_CHOSEN = 5


def run_tests(host: Path, options: argparse.Namespace, extra: list[str]) -> int:
    if not _TESTS.is_dir():
        raise CommandError("The tests come with a clone of the repository, not with the package.")
    if options.busy_gpu and not has_gpu():
        raise CommandError("--busy-gpu needs a GPU, and PyTorch sees none.")
    environment = {**os.environ, "COMFYUI_DIR": str(host)}
    if options.nexfort:
        environment[NEXFORT_VARIABLE] = str(python_with_nexfort(host))
    chosen = [] if any(Path(word.partition("::")[0]).exists() for word in extra) else [str(_TESTS)]
    is_quick = bool(chosen) and not options.thorough and not has_gpu()
    left_out = [] if options.all else ["not slow", "not thorough"] if is_quick else ["not slow"]
    if chosen and importlib.util.find_spec("xdist") and not has_gpu():
        chosen += ["-n", "2", "--dist", "loadfile", "--no-loadscope-reorder"]
        environment.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // 2)))

    def run(marks: list[str], *last: str) -> int:
        tier = " and ".join([*left_out, *marks])
        command = [sys.executable, "-B", "-c", _PYTEST, "-c", str(_TESTS / "pytest.ini"), "-m", tier]
        return subprocess.run([*command, *chosen, *extra, *last], env=environment, check=False).returncode

    with _busy_gpu() if options.busy_gpu else nullcontext():
        if not has_gpu() or not any(word.startswith(("-n", "--numprocesses")) for word in extra):
            return run([])
        codes = {run(["not fills_the_gpu"]), run(["fills_the_gpu"], "-n", "0")}
    return max(codes - {_NO_TEST_WAS_CHOSEN}, key=abs, default=_NO_TEST_WAS_CHOSEN)


@contextmanager
def _busy_gpu() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", _MULTIPLY]) as process:
        try:
            yield
        finally:
            process.kill()
