"""The command line. Until it is inside the right environment it uses the standard library only."""

import argparse
import importlib.util
import io
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from ..bench.places import COMMAND, PACK, CommandError, work_folder
from .arguments import parse
from .environment import find_host, python_for, python_to_measure, python_with_nexfort

if TYPE_CHECKING:
    from ..bench.prompts import Model


def _pins(*pins: str) -> tuple[str, ...]:
    """These releases need Python 3.11. On 3.10, pip picks the last that fit."""
    return pins if sys.version_info >= (3, 11) else tuple(pin.partition("==")[0] for pin in pins)


_DIFFUSERS = _pins("diffusers==0.43.0", "accelerate==1.16.0", "peft==0.22.0")
_ONNX = _pins("onnx==1.24.0", "onnxscript==0.7.2", "onnxruntime==1.32.0")
_ONNX_GPU = _pins(*_ONNX[:2], "onnxruntime-gpu==1.32.0")
_PACKAGING = ("build==1.6.1", "hatchling==1.33.0")
_TESTING = ("gguf==0.19.0", "pytest==9.2.0", "pytest-xdist==3.8.0", "hypothesis==6.177.3", "playwright==1.66.1")
_TRITON = ("triton-windows==3.8.0.post29",) * (sys.platform == "win32")  # Its interpreter runs the kernels' tests.
_PHOTOGRAPH = _pins("scikit-image==0.26.0")
_TOOLS = {"test": (*_TESTING, *_PHOTOGRAPH, *_TRITON, *_PACKAGING, *_DIFFUSERS, *_ONNX), "types": ("mypy==2.5.0",)}


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    options, extra = parse()
    try:
        return _run(options, extra) or 0
    except CommandError as error:
        print(error, file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        print(f"This Python lacks {error.name}. Use ComfyUI's, or leave out --current-python.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _run(options: argparse.Namespace, extra: list[str]) -> int | None:
    without_host = {"install": _install, "doctor": _doctor, "report": _report}
    if options.command in without_host:
        return without_host[options.command](options)
    if getattr(options, "model", None):
        return _text_to_image(options)
    if getattr(options, "checkpoint", None) and not options.checkpoint.is_file():
        raise CommandError(f"There is no file {options.checkpoint}.")
    host = find_host(options.host, options.host_version)
    if not options.current_python:
        choose = python_to_measure if options.command in ("demo", "bench") else python_for
        return _again(choose(host, _TOOLS.get(options.command, ())), host)
    with_host = {"demo": _demo, "test": _test, "types": _types, "bench": _bench, "models": _models, "kernels": _kernels}
    return with_host[options.command](host, options, extra)  # type: ignore[operator]


def _again(python: Path, host: Path) -> int:
    """The same command, inside an environment of ours."""
    again = [*sys.argv[1:2], "--current-python", "--host", str(host), *sys.argv[2:]]
    return subprocess.run([str(python), *COMMAND[1:], *again], check=False).returncode


def _install(options: argparse.Namespace) -> None:
    from .install import install

    install(options.folder)


def _doctor(options: argparse.Namespace) -> None:
    from .doctor import doctor

    doctor(options.host)


def _report(options: argparse.Namespace) -> None:
    from ..bench.report import write_report

    page = PACK / "docs" / "performance.md"
    if not page.is_file():
        raise CommandError("The docs come with a clone of the repository, not with the package.")
    write_report(options.files or sorted(page.with_name("results").glob("*.json")), page, options.trim)


def _text_to_image(options: argparse.Namespace) -> int:
    """A Python that has all that is needed is used as it is, and then no ComfyUI is fetched."""
    needed = ["torch", "diffusers", "transformers", "psutil", *{options.compiler} & {"nexfort", "onnxruntime"}]
    if options.current_python or all(map(importlib.util.find_spec, needed)):
        from ..bench.text_to_image import text_to_image

        return text_to_image(options)
    host = find_host(options.host, options.host_version)
    if options.compiler == "nexfort":
        return _again(python_with_nexfort(host), host)
    onnx = () if options.compiler != "onnxruntime" else _ONNX_GPU if shutil.which("nvidia-smi") else _ONNX
    return _again(python_to_measure(host, (*_DIFFUSERS, *onnx)), host)


def _known(what: str, names: Iterable[str], valid: Collection[str]) -> list[str]:
    for name in names:
        if name not in valid:
            raise CommandError(f'Unknown {what} "{name}". Valid: {", ".join(valid)}.')
    return list(names)


def _on_models(what: str, words: Iterable[str], valid: Collection[str], models: Collection[str]) -> dict[str, set[str]]:
    """NAME holds for all `models`, and NAME:MODEL+MODEL for those alone."""
    chosen: dict[str, set[str]] = {}
    for name, _, only in (word.partition(":") for word in words):
        _known(what, [name], valid)
        chosen.setdefault(name, set()).update(_known("model", only.split("+"), models) if only else models)
    return chosen


def _users_model(file: Path) -> "Model":
    from ..bench.prompts import Model

    return Model(file.stem, 512, file=file)


def _demo(host: Path, options: argparse.Namespace, _: list[str]) -> None:
    from ..bench.prompts import MODELS
    from .demo import demo

    demo(host, _users_model(options.checkpoint) if options.checkpoint else MODELS["small-sd15"], options.ui)


def _test(host: Path, options: argparse.Namespace, extra: list[str]) -> int:
    from .testing import run_tests

    return run_tests(host, options, extra)


def _types(*_: object) -> int:
    """On a copy, because mypy needs a folder whose name could be imported."""
    from .install import copy_package

    if not (PACK / "run.py").is_file():
        raise CommandError("Types are checked in a clone of the repository, not in the package.")
    with tempfile.TemporaryDirectory() as scratch:
        copy_package(Path(scratch, "comfyui_quickstep"))
        shutil.copy(PACK / "run.py", scratch)
        mypy = [sys.executable, "-m", "mypy", "--config-file", str(PACK / "pyproject.toml")]
        return subprocess.run(
            [*mypy, "--cache-dir", str(work_folder() / "mypy"), "."], cwd=scratch, check=False
        ).returncode


def _bench(host: Path, options: argparse.Namespace, _: list[str]) -> int:
    from ..bench.prompts import CONTESTANTS, MODELS, Job
    from ..bench.race import Race
    from ..bench.results import Results, markdown
    from ..bench.scenarios import SCENARIOS

    named = [MODELS[name] for name in _known("model", options.models, MODELS)]
    models = {model.name: model for model in ([_users_model(options.checkpoint)] if options.checkpoint else named)}
    contestants = _on_models("contestant", options.contestants, CONTESTANTS, models)
    scenarios = _on_models("scenario", options.scenarios + ["ablation"] * options.ablation, SCENARIOS, models)
    jobs = [
        Job(
            model,
            CONTESTANTS[name],
            width,
            options.height or (not options.width and model.height) or width,
            steps=options.steps,
        )
        for model in models.values()
        for width in [options.width or options.height or model.size]
        for name, entered in contestants.items()
        if model.name in entered
    ]
    if options.output and not options.output.parent.is_dir():
        raise CommandError(f"There is no folder {options.output.parent}.")
    results = Results(_portable_command(), options.flags, options.output)
    Race(host, jobs, scenarios, results, options.flags, options.together, options.pack).run()
    print(f"\n{markdown(results.data)}")
    return int(results.failed)


def _portable_command() -> str:
    """The command as typed, without the arguments that only say where things are on this machine."""
    words, local = iter(sys.argv[1:]), ("--host", "--output", "--pack")
    kept = []
    for word in words:
        if word in local:
            next(words, None)
        elif word != "--current-python" and word.partition("=")[0] not in local:
            kept.append(word)
    return shlex.join(["python", "run.py", *kept])


def _kernels(*_: object) -> None:
    from .prebuild import write_kernels

    write_kernels()


def _models(host: Path, options: argparse.Namespace, _: list[str]) -> None:
    from ..bench.random_weights import write_models

    write_models(host, options.names)
