"""Checks that `test_nexfort` runs in nexfort's own environment: `python nexfort_checks.py CHECK FOLDER`."""

import importlib.util
import logging
import sys
from pathlib import Path

import torch

PACKAGE = importlib.util.spec_from_file_location("comfyui_quickstep", Path(__file__).parents[2] / "__init__.py")
sys.modules[PACKAGE.name] = importlib.util.module_from_spec(PACKAGE)
PACKAGE.loader.exec_module(sys.modules[PACKAGE.name])

from comfyui_quickstep import compile_pipeline  # noqa: E402
from comfyui_quickstep.compile.backends import Nexfort  # noqa: E402
from comfyui_quickstep.compile.cache.store import Cache  # noqa: E402
from comfyui_quickstep.compile.config.settings import parse_settings  # noqa: E402
from comfyui_quickstep.compile.config.target import Target  # noqa: E402
from comfyui_quickstep.compile.status.status import Status  # noqa: E402

EPILOGUE = "inductor.optimize_linear_epilogue"


def options_and_retry(folder):
    """cuBLAS needs a GPU, so an operator raises its error, a set number of times."""
    failures, given, logger_class = [], [], logging.getLoggerClass()

    @torch.library.custom_op("checks::linear", mutates_args=())
    def linear(tokens: torch.Tensor) -> torch.Tensor:
        if failures:
            raise RuntimeError(failures.pop())
        return tokens * 2

    linear.register_fake(torch.empty_like)
    options = {EPILOGUE: True, "inductor.options": {"epilogue_fusion": False}}
    config = {"mode": "Cache-All:benchmark", "memory_format": "channels_last", "dynamic": False, "options": options}
    settings = parse_settings("nexfort", config=repr(config))
    backend = Nexfort(Target(settings, torch.float32, torch.device("cpu"), Cache(folder), lambda: None))
    assert logging.getLoggerClass() is logger_class
    onediffs = backend._compile
    backend._compile = lambda function, **named: given.append(named["options"]) or onediffs(function, **named)

    def usual(tokens):
        return linear(tokens) + 1

    usual.kind = "kind"
    block, status = backend.compile(usual, 1), Status()

    failures.append("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED")
    with torch.no_grad(), backend.running(status):
        assert block(torch.ones(3)).tolist() == [3, 3, 3]
    first = {"mode": "cache-all:benchmark", "options": options, "dynamic": False, "fullgraph": False}
    assert given == [first, {**first, "options": {**options, EPILOGUE: False}}], given
    assert f"{EPILOGUE} is off" in status.line()

    failures.extend(["CUDA error: CUBLAS_STATUS_NOT_SUPPORTED"] * 2)
    try:
        with torch.no_grad(), backend.running(status):
            block(torch.ones(3))
    except RuntimeError:
        failures.pop()
    assert failures == [], "it retries only once"


def pipeline(folder):
    import small_pipelines as small

    plain, fast = small.stable_diffusion(folder), small.stable_diffusion(folder)
    compile_pipeline(fast, "nexfort", config={"mode": "cache-all:freezing:inductor-freezing"}, cache_dir=folder)
    pictures = []
    for _ in range(2):
        pictures.append(small.assert_same(fast, plain, {"unet": "nexfort", "vae.decoder": "nexfort"}, 2e-3))
        for each in (fast, plain):
            small.shift_weights(each.unet)
    assert (pictures[0] - pictures[1]).norm() / pictures[0].norm() > 2e-2


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
