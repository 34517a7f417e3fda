"""The command line. Until it is inside the right environment it uses the standard library only."""

import argparse
import io
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from .environment import PINNED_HOSTS, find_host, python_for
from .places import COMMAND, PACK, CommandError, work_folder

if TYPE_CHECKING:
    from .prompts import Model

_TOOLS = {"test": ("pytest==9.2.0", "hypothesis==6.177.3", "playwright==1.66.1"), "types": ("mypy==2.5.0",)}


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    parser = _parser()
    options, extra = parser.parse_known_args()
    if extra and options.command != "test":
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    try:
        if getattr(options, "checkpoint", None) and not options.checkpoint.is_file():
            raise CommandError(f"There is no file {options.checkpoint}.")
        host = find_host(options.host, options.host_version)
        if not options.current_python:
            python = python_for(host, _TOOLS.get(options.command, ()))
            again = [*sys.argv[1:2], "--current-python", "--host", str(host), *sys.argv[2:]]
            return subprocess.run([str(python), *COMMAND[1:], *again], check=False).returncode
        return int(options.run(host, options, extra) or 0)
    except CommandError as error:
        print(error, file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        print(f"This Python lacks {error.name}. Use ComfyUI's, or leave out --current-python.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--host", metavar="DIR", help="the ComfyUI to use; it is never changed")
    shared.add_argument("--host-version", choices=PINNED_HOSTS, help="get and use this pinned ComfyUI")
    shared.add_argument("--current-python", action="store_true", help="make no environment and install nothing")
    parser = argparse.ArgumentParser(prog="quickstep", description="Try, test and measure Quickstep.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: object, help: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, parents=[shared], help=help, description=help, allow_abbrev=False)
        added.set_defaults(run=run)
        return added

    demo = command("demo", _demo, "sample with and without Compile UNet, and print the difference")
    demo.add_argument("--checkpoint", type=_path, metavar="FILE", help="your own, in place of random weights")
    demo.add_argument("--ui", action="store_true", help="leave the server up afterwards")

    test = command("test", _test, "run the tests; other arguments go to pytest")
    test.add_argument("--all", action="store_true", help="include the slow tier")

    command("types", _types, "check the source's types with mypy")

    bench = command("bench", _bench, "race plain ComfyUI, the built-in compile node and Quickstep")
    bench.add_argument(
        "--models", type=_words, default="sd15,sdxl", help="of sd15, sd21, sdxl, flux, z-image, small-sd15"
    )
    bench.add_argument("--checkpoint", type=_path, metavar="FILE", help="your own, in place of --models")
    bench.add_argument(
        "--contestants", type=_words, default="plain,built-in,quickstep", help="also expert, quickstep-inductor"
    )
    bench.add_argument(
        "--scenarios", type=_words, default="speed,changes,accuracy,restart", help="see docs/performance.md"
    )
    bench.add_argument("--ablation", action="store_true", help="add the ladder of switches")
    bench.add_argument("--width", type=_positive, help="default: the model's own")
    bench.add_argument("--height", type=_positive, help="default: the width")
    bench.add_argument("--steps", type=_positive, default=20)
    bench.add_argument(
        "--flags", type=shlex.split, default="", help='launch flags for all servers, as --flags="--fast"'
    )
    bench.add_argument("--together", action="store_true", help="start and build at the same time, on a large machine")
    bench.add_argument("--output", type=_path, metavar="FILE", help="also save the figures as JSON")

    models = command("models", _models, "write random-weight model files")
    models.add_argument("names", nargs="+", metavar="FOLDER/NAME", help="such as checkpoints/sd15")
    return parser


def _path(text: str) -> Path:
    return Path(text.strip().strip('"')).expanduser().absolute()


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(text.lower().replace(",", " ").split()))


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _known(what: str, names: Iterable[str], valid: Collection[str]) -> list[str]:
    for name in names:
        if name not in valid:
            raise CommandError(f'Unknown {what} "{name}". Valid: {", ".join(valid)}.')
    return list(names)


def _users_model(file: Path) -> "Model":
    from .prompts import Model

    return Model(file.stem, 512, file=file)


def _demo(host: Path, options: argparse.Namespace, _: list[str]) -> None:
    from .demo import demo
    from .prompts import MODELS

    demo(host, _users_model(options.checkpoint) if options.checkpoint else MODELS["small-sd15"], options.ui)


def _test(host: Path, options: argparse.Namespace, extra: list[str]) -> int:
    tests = PACK / "tests"
    if not tests.is_dir():
        raise CommandError("The tests come with a clone of the repository, not with the package.")
    chosen = [] if any(Path(word.partition("::")[0]).exists() for word in extra) else [str(tests)]
    tier = [] if options.all else ["-m", "not slow"]
    # Not `-m pytest`: that would let our `nodes` folder hide ComfyUI's module.
    start = "import sys, pytest; del sys.path[0]; sys.exit(pytest.main())"
    command = [sys.executable, "-B", "-c", start, "-c", str(tests / "pytest.ini"), *tier, *chosen, *extra]
    return subprocess.run(command, env={**os.environ, "COMFYUI_DIR": str(host)}, check=False).returncode


def _types(*_: object) -> int:
    """On a copy, because mypy needs a folder whose name could be imported."""
    from .server import copy_pack

    with tempfile.TemporaryDirectory() as scratch:
        copy_pack(Path(scratch, "comfyui_quickstep"))
        shutil.copy(PACK / "run.py", scratch)
        mypy = [sys.executable, "-m", "mypy", "--config-file", str(PACK / "pyproject.toml")]
        return subprocess.run(
            [*mypy, "--cache-dir", str(work_folder() / "mypy"), "."], cwd=scratch, check=False
        ).returncode


def _bench(host: Path, options: argparse.Namespace, _: list[str]) -> int:
    from .prompts import CONTESTANTS, MODELS, Job
    from .race import Race
    from .results import Results
    from .scenarios import SCENARIOS

    named = [MODELS[name] for name in _known("model", options.models, MODELS)]
    jobs = [
        Job(model, CONTESTANTS[name], width, options.height or width, steps=options.steps)
        for model in ([_users_model(options.checkpoint)] if options.checkpoint else named)
        for width in [options.width or options.height or model.size]
        for name in _known("contestant", options.contestants, CONTESTANTS)
    ]
    scenarios = _known("scenario", options.scenarios, SCENARIOS) + ["ablation"] * options.ablation
    if options.output and not options.output.parent.is_dir():
        raise CommandError(f"There is no folder {options.output.parent}.")
    results = Results(_portable_command(), options.output)
    Race(host, jobs, scenarios, results, options.flags, options.together).run()
    print(f"\n{results.markdown()}")
    return int(results.failed)


def _portable_command() -> str:
    """The command as typed, without the arguments that only say where things are on this machine."""
    words, local = iter(sys.argv[1:]), ("--host", "--output")
    kept = []
    for word in words:
        if word in local:
            next(words, None)
        elif word != "--current-python" and word.partition("=")[0] not in local:
            kept.append(word)
    return shlex.join(["python", "run.py", *kept])


def _models(host: Path, options: argparse.Namespace, _: list[str]) -> None:
    from .random_weights import write_models

    write_models(host, options.names)
