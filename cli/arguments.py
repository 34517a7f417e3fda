"""The commands and their flags. Uses the standard library only."""

import argparse
import contextlib
import shlex
from typing import Any

from ..bench.places import PACK, typed_path
from ..compile.utils.version import own_version
from .environment import PINNED_HOSTS

COMPILERS = {
    **{name: (name, "default") for name in ("none", "auto", "fused", "inductor", "nexfort", "onnxruntime")},
    "recipe": ("recipe", "reduce-overhead"),
    "compile": ("inductor", "default"),
    "compile-max-autotune": ("inductor", "max-autotune"),
    "oneflow": ("auto", "default"),
}
"""The back end and mode that each `--compiler` means. The last three are OneDiff's names."""
_ONLY_IN_A_CLONE = ("test", "types", "report")
_RACE_FLAGS = ("models", "checkpoint", "contestants", "scenarios", "ablation", "flags", "together", "pack", "output")
_PIPELINE_FLAGS = (
    *("variant", "scheduler", "prompt", "seed", "compiler", "compiler_config", "output_image", "print_output"),
    "run_multiple_resolutions",
)


def parse() -> tuple[argparse.Namespace, list[str]]:
    """The options, and the words that are left for pytest."""
    parser = _parser()
    options, extra = parser.parse_known_args()
    if extra and options.command != "test":
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    if options.command == "bench":
        defaults = parser.parse_args(["bench"])
        for name in _RACE_FLAGS if options.model else _PIPELINE_FLAGS:
            if getattr(options, name) != getattr(defaults, name):
                belongs = "the race in ComfyUI; leave out --model" if options.model else "diffusers; add --model"
                parser.error(f"--{name.replace('_', '-')} is for {belongs}")
    return options, extra


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--host", metavar="DIR", help="the ComfyUI to use; it is never changed")
    shared.add_argument("--host-version", choices=PINNED_HOSTS, help="get and use this pinned ComfyUI")
    shared.add_argument("--current-python", action="store_true", help="make no environment and install nothing")
    parser = argparse.ArgumentParser(prog="quickstep", description="Try, test and measure Quickstep.")
    parser.add_argument("--version", action="version", version=f"Quickstep {own_version()}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, help: str) -> argparse.ArgumentParser:
        is_listed = name not in _ONLY_IN_A_CLONE or (PACK / "run.py").is_file()
        listing: dict[str, Any] = {"help": help} if is_listed else {}
        return commands.add_parser(name, parents=[shared], description=help, allow_abbrev=False, **listing)

    demo = command("demo", "sample with and without Compile UNet, and print the difference")
    demo.add_argument("--checkpoint", type=typed_path, metavar="FILE", help="your own, in place of random weights")
    demo.add_argument("--ui", action="store_true", help="leave the server up afterwards")

    test = command("test", "run the tests; other arguments go to pytest")
    test.add_argument("--thorough", action="store_true", help="include every case of each test, as CI does")
    test.add_argument("--all", action="store_true", help="include the slow tests too")
    test.add_argument("--busy-gpu", action="store_true", help="keep the card busy from another process meanwhile")
    test.add_argument("--nexfort", action="store_true", help="make nexfort's environment (6 GB), and test it too")

    command("types", "check the source's types with mypy")

    bench = command("bench", "race plain ComfyUI, the built-in compile node and Quickstep, or time a diffusers model")
    bench.add_argument("--width", type=_positive, help="default: the model's own")
    bench.add_argument("--height", type=_positive, help="default: the width")
    bench.add_argument("--steps", type=_positive, default=20)
    _add_race_flags(bench.add_argument_group("the race in ComfyUI"))
    _add_pipeline_flags(bench.add_argument_group("a diffusers pipeline, with the flags of OneDiff's benchmark"))

    report = command("report", "write the tables of docs/performance.md")
    source = report.add_mutually_exclusive_group()
    source.add_argument(
        "files", type=typed_path, nargs="*", default=[], help="from bench --output; default: docs/results/*.json"
    )
    source.add_argument("--trim", action="store_true", help="then cut docs/results to the figures that are shown")

    models = command("models", "write random-weight model files")
    models.add_argument("names", nargs="+", metavar="FOLDER/NAME", help="such as checkpoints/sd15")

    command("kernels", "build the kernels that ship as PTX, after a change to their source")

    install = command("install", "copy the nodes into a ComfyUI's custom_nodes")
    install.add_argument("folder", type=typed_path, metavar="COMFYUI_DIR")

    command("doctor", "say what works with this Python, and how to get the rest")
    return parser


def _add_race_flags(race: argparse._ArgumentGroup) -> None:
    race.add_argument("--models", type=_words, default="sd15,sdxl", help="see docs/commands.md")
    race.add_argument("--checkpoint", type=typed_path, metavar="FILE", help="your own, in place of --models")
    race.add_argument("--contestants", type=_words, default="plain,built-in,quickstep", help="see docs/commands.md")
    race.add_argument("--scenarios", type=_words, default="speed,changes,accuracy,restart", help="see docs/commands.md")
    race.add_argument("--ablation", action="store_true", help="add the ladder of switches")
    race.add_argument("--flags", type=shlex.split, default="", help='launch flags for all servers, as --flags="--fast"')
    race.add_argument("--together", action="store_true", help="start and build at the same time, on a large machine")
    race.add_argument(
        "--pack", type=typed_path, action="append", default=[], metavar="DIR", help="another pack for all servers"
    )
    race.add_argument("--output", type=typed_path, metavar="FILE", help="also save the figures as JSON")


def _add_pipeline_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--model", type=_model, metavar="FOLDER_OR_ID", help="a diffusers folder or hub id")
    add("--variant", type=_unless_none, help="such as fp16")
    add("--scheduler", type=_unless_none, help="a diffusers class; none, the default, keeps the model's own")
    add("--prompt", default="a lighthouse on a cliff at dusk")
    add("--seed", type=_seed, default=333)
    add("--compiler", type=lambda text: text.strip().lower(), choices=COMPILERS, default="auto")
    add("--compiler-config", "--compiler_config", default="", metavar="JSON", help="see docs/config.md")
    add("--output-image", "--output_image", type=typed_path, metavar="FILE")
    add("--print-output", "--print_output", action="store_true", help="draw the picture in the terminal")
    sizes = ("--run_multiple_resolutions", "--run-multiple-resolutions")
    add(*sizes, type=_yes, nargs="?", const=True, default=False, metavar="1", help="also time 16 sizes")
    add("--warm-up-into", type=typed_path, help=argparse.SUPPRESS)  # How the command starts its first, cold process.


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(text.lower().replace(",", " ").split()))


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _model(text: str) -> str:
    if not (name := text.strip().strip('"').strip()):
        raise argparse.ArgumentTypeError("it is empty; give a diffusers folder or hub id")
    return name


def _seed(text: str) -> int:
    with contextlib.suppress(ValueError):
        if -(2**63) <= int(text) < 2**64:
            return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number that fits in 64 bits")


def _unless_none(text: str) -> str | None:
    return None if text.strip().lower() in ("", "none") else text.strip()


def _yes(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("1", "true", "yes", "0", "false", "no"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither 1 nor 0")
    return word in ("1", "true", "yes")
