"""Runs nodes in the ComfyUI that `conftest` started, each as a real prompt on its worker thread."""

import importlib
import itertools
import sys
import time
import uuid
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from types import FunctionType, ModuleType
from typing import Any

import comfy.model_management
import comfy.sd
import nodes
import torch
from comfy_api.latest import io
from comfyui_quickstep.bench.random_weights import FORMATS, ensure_models, file_name
from comfyui_quickstep.cli.environment import find_host
from safetensors.torch import load_file
from server import PromptServer

ON_GPU = torch.cuda.is_available()
TOLERANCE = 6e-3 if ON_GPU else 1e-4
SIZE = 256 if ON_GPU else 64
# On the CPU, Triton's interpreter is slow. Tests of other things run the same blocks without it.
NO_KERNELS = '{"fusions": {"group_norm": false, "layer_norm": false, "geglu": false, "bias_residual": false}}'
QUICK = "" if ON_GPU else NO_KERNELS
REPLAYED = "fused+graph"
FASTEST = "fused+graph" if ON_GPU else "fused"
# Written together, since starting the writer takes longer than writing.
COMMON_MODELS = (
    *(f"diffusion_models/small-{name}" for name in ("sd15", "sd15@2", "sd15-inpaint", "sd21", "sdxl")),
    *(f"diffusion_models/small-{name}" for name in ("sd15.fp8", "sd3", "wan", "wan.fp8")),
    *(f"diffusion_models/small-{name}" for name in ("krea2", "krea2.fp8", "krea2.int8", "flux", "flux.int8@2")),
    *(f"diffusion_models/small-flux.{name}" for name in FORMATS if name),
    *("loras/small-sd15", "loras/small-sd15@2", "controlnet/small-sd15", "vae/sd", "vae/sd15", "vae/small-wan"),
)
DEFAULTS = {"backend": "auto", "mode": "default", "channels_last": True, "cuda_graphs": True, "dynamic": "auto"}


# Dynamic VRAM is not thread-safe, so models must be freed on the worker thread, not by a test's return.
RESULTS = []
_homes = itertools.count()


def forget_results():
    in_prompt(RESULTS.clear)


def loaded(name):
    """A module of the pack as ComfyUI loaded it, such as "compile.host.runner"."""
    root = nodes.NODE_CLASS_MAPPINGS["QuickstepCompileUNet"].__module__.partition(".")[0]
    return importlib.import_module(f"{root}.{name}")


def not_foreign(function):
    """A copy of a test's `function` that does not count as foreign code."""
    home = ModuleType(f"torch.test_{next(_homes)}")
    vars(home).update({name: each for name, each in function.__globals__.items() if name != "__name__"})
    sys.modules[home.__name__] = home
    return FunctionType(function.__code__, vars(home), None, function.__defaults__, function.__closure__)


def after_each_piece(monkeypatch, work):
    """Calls `work(attempt)` when a piece has done its work on the fast path, as if it were the piece's last part."""
    kind = loaded("compile.runtime.attempt").Attempt
    run, run_built = kind.run, kind._run_built

    def then(attempt, result):
        if type(attempt) is kind and not attempt.has_failed:  # Not in a self-check, nor in the fallback.
            work(attempt)
        return result

    def run_then(attempt, piece, *details, **named):
        return run(attempt, lambda inputs: then(attempt, piece(inputs)), *details, **named)

    monkeypatch.setattr(kind, "run", run_then)
    monkeypatch.setattr(kind, "_run_built", lambda attempt, *call: then(attempt, run_built(attempt, *call)))


def with_times(monkeypatch, times):
    """The host still runs in each trial, but `times(tier)` gives our milliseconds and the host's."""
    speedup = loaded("compile.runtime.speedup")
    usual = speedup.Speedup.add_sample

    def add_sample(self, _, tier):
        ours, host = times(tier)
        usual(self, speedup.Sample(ours, ours, 0.0, host), tier)

    monkeypatch.setattr(speedup.Speedup, "add_sample", add_sample)
    monkeypatch.setattr(speedup.Speedup, "_still_holds", lambda self, _: self._recent_ms.append(1.0) or True)


def fail_after_piece(monkeypatch, number, error=None):
    """The piece of that number, from 1, runs out of memory or raises `error` once it has written its results."""
    counted = itertools.count(1)

    def fail(_):
        if next(counted) == number:
            raise error or torch.OutOfMemoryError("out of memory")

    after_each_piece(monkeypatch, fail)


def in_prompt(function):
    """`function()`, run as the only node of a prompt."""
    future, key, queue = Future(), uuid.uuid4().hex, PromptServer.instance.prompt_queue

    def job():
        try:
            RESULTS.append(function())
            future.set_result(RESULTS[-1])
        except BaseException as error:
            future.set_exception(error)

    sys.modules[nodes.NODE_CLASS_MAPPINGS["RunTestJob"].__module__].JOBS[key] = job
    queue.put((0, key, {"1": {"class_type": "RunTestJob", "inputs": {"job": key}}}, {}, ["1"], {}))
    while not queue.get_history(key):
        wait([future], timeout=0.2)  # Each waking takes the GIL from the job.
        time.sleep(0.001)
    queue.delete_history_item(key)
    try:
        return future.result(0)
    finally:
        future = None


def outputs(node_id, **inputs):
    def call():
        kind = nodes.NODE_CLASS_MAPPINGS[node_id]
        if not issubclass(kind, io.ComfyNode):
            return getattr(kind(), kind.FUNCTION)(**inputs)
        return kind.PREPARE_CLASS_CLONE({"hidden_inputs": {io.Hidden.unique_id: "7"}}).execute(**inputs).args

    return in_prompt(call)


def node(node_id, **inputs):
    """The node's first output."""
    return outputs(node_id, **inputs)[0]


def model_file(name):
    """Makes the random-weight model `name`, and returns what a loader calls it."""
    ensure_models(find_host(None, None), [name, *COMMON_MODELS])
    return file_name(name)


def load_unet(name="small-sd15", weight_dtype="default"):
    return node("UNETLoader", unet_name=model_file(f"diffusion_models/{name}"), weight_dtype=weight_dtype)


def compile_unet(model, config=QUICK, **settings):
    return node("QuickstepCompileUNet", model=model, config=config, **{**DEFAULTS, **settings})


def status_of(model):
    return loaded("compile.comfyui.models.denoiser").node_state_of(model).status


def unload_models():
    in_prompt(comfy.model_management.unload_all_models)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def conditioning(seed, tokens=77, width=768, pooled=1280):
    return [[noise(1, tokens, width, seed=seed), {"pooled_output": noise(1, pooled, seed=seed)}]]


def error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


@dataclass(frozen=True)
class Setup:
    """The inputs of a KSampler."""

    model: Any
    positive: Any
    negative: Any
    latent_image: Any
    seed: int = 1
    steps: int = 3
    cfg: float = 2.0
    denoise: float = 1.0

    @classmethod
    def of(cls, model, width=768, size=SIZE, **more):
        latent = {"samples": torch.zeros(1, 4, size // 8, size // 8)}
        return cls(model, conditioning(1, width=width), conditioning(2, width=width), latent, **more)

    def but(self, **changes):
        return replace(self, **changes)

    def compiled(self, **settings):
        return self.but(model=compile_unet(self.model, **settings))

    def patched(self, node_id, **inputs):
        return self.but(model=node(node_id, model=self.model, **inputs))

    def sample(self):
        return node("KSampler", **vars(self), sampler_name="euler", scheduler="normal")["samples"]

    def sample_repeatably(self):
        """The host works out a model's first sigmas on the CPU, and later ones on the GPU."""
        if ON_GPU:
            self.sample()
        return self.sample()

    @property
    def status(self):
        return status_of(self.model)

    @property
    def paths(self):
        return set(self.status.calls)


def assert_matches(fast, plain, paths=(FASTEST,), tolerance=TOLERANCE):
    """`fast` must give `plain`'s latent, and take exactly `paths` to it."""
    actual = fast.sample()
    assert fast.paths == set(paths), fast.status.line()
    difference = error(actual, plain.sample())
    assert difference < tolerance, difference
    return actual


def compile_part(part, config=QUICK, **source):
    return node(f"QuickstepCompile{part}", **source, config=config, **DEFAULTS)


def fp32_vae(models, name="sd"):
    weights = load_file(models(f"vae/{name}") / f"vae/{name}.safetensors")
    return in_prompt(lambda: comfy.sd.VAE(weights, dtype=torch.float32))


def vae_status(vae):
    return vae.quickstep.node.status
