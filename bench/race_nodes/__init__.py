"""Nodes that only the benchmark's own servers load."""

import importlib
import json
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import comfy.model_management as management
import folder_paths
import nodes
import torch
from aiohttp import web
from comfy.ldm.modules.attention import optimized_attention
from comfy.nested_tensor import NestedTensor
from comfy.patcher_extension import WrappersMP
from server import PromptServer
from torch import Tensor

from .expert_recipe import with_expert_recipe

_IMAGE_TOKENS = 4

_profiles: list[torch.profiler.profile] = []


def _inputs(**required: str) -> Any:
    return classmethod(lambda _: {"required": {name: (kind, {}) for name, kind in required.items()}})


class RaceSink:
    """Makes its input run, without the cost of saving it."""

    INPUT_TYPES, RETURN_TYPES, FUNCTION, OUTPUT_NODE = _inputs(anything="*"), (), "run", True

    def run(self, anything: Any) -> tuple[()]:
        return ()


class RaceRandomLatent:
    INPUT_TYPES, RETURN_TYPES, FUNCTION = _inputs(size="INT", seed="INT"), ("LATENT",), "run"

    def run(self, size: int, seed: int) -> tuple[Any]:
        return ({"samples": torch.randn(1, 4, size // 8, size // 8, generator=torch.Generator().manual_seed(seed))},)


class RaceRandomVideoLatent:
    """The latent that `vae` decodes to a square video or picture."""

    INPUT_TYPES = _inputs(vae="VAE", size="INT", frames="INT", seed="INT")
    RETURN_TYPES, FUNCTION = ("LATENT",), "run"

    def run(self, vae: Any, size: int, frames: int, seed: int) -> tuple[Any]:
        length = [vae.downscale_ratio[0](frames)] if vae.latent_dim == 3 else []
        shape = (1, vae.latent_channels, *length, *[size // vae.spacial_compression_encode()] * 2)
        return ({"samples": torch.randn(shape, generator=torch.Generator().manual_seed(seed))},)


class RaceEmptyStreams:
    """The latent of a video with sound."""

    INPUT_TYPES, RETURN_TYPES, FUNCTION = _inputs(shapes="STRING"), ("LATENT",), "run"

    def run(self, shapes: str) -> tuple[Any]:
        return ({"samples": NestedTensor([torch.zeros(shape) for shape in json.loads(shapes)])},)


class RaceFirstStream:
    INPUT_TYPES, RETURN_TYPES, FUNCTION = _inputs(samples="LATENT"), ("LATENT",), "run"

    def run(self, samples: Any) -> tuple[Any]:
        return ({"samples": samples["samples"].unbind()[0]},)


class RaceRandomConditioning:
    INPUT_TYPES, RETURN_TYPES, FUNCTION = _inputs(tokens="INT", width="INT"), ("CONDITIONING",), "run"

    def run(self, tokens: int, width: int) -> tuple[Any]:
        generator = torch.Generator().manual_seed(0)
        context, pooled = torch.randn(1, tokens, width, generator=generator), torch.randn(1, 768, generator=generator)
        return ([[context, {"pooled_output": pooled}]],)


class RaceAfter:
    """Passes `value` on, once `first` has been made."""

    INPUT_TYPES, RETURN_TYPES, FUNCTION = _inputs(value="*", first="*"), ("*",), "run"

    def run(self, value: object, first: object) -> tuple[object]:
        return (value,)


class RaceLoaderBeforeAda(nodes.UNETLoader):  # type: ignore[misc]
    """Loads an fp8 file as on an RTX 30 card, where the host unpacks each weight before its matmul."""

    def load_unet(self, unet_name: str, weight_dtype: str) -> object:
        with mock.patch.object(management, "supports_fp8_compute", return_value=False):
            return super().load_unet(unet_name, weight_dtype)


class RaceAttentionPatch:
    """Does what an IPAdapter does on every cross-attention: reads the sigma, and attends twice."""

    INPUT_TYPES, RETURN_TYPES, FUNCTION = _inputs(model="MODEL"), ("MODEL",), "run"

    def run(self, model: Any) -> tuple[Any]:
        def attend(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Any:
            weight = 0.5 if options["sigmas"][0].item() > 0 else 0.0
            image = optimized_attention(query, key[:, :_IMAGE_TOKENS], value[:, :_IMAGE_TOKENS], options["n_heads"])
            return optimized_attention(query, key, value, options["n_heads"]) + weight * image

        patched = model.clone()
        for stage in ("input", "middle", "output"):
            for number in range(12):
                patched.set_model_attn2_replace(attend, stage, number)
        return (patched,)


class RaceAttentionOverride:
    """Hides the usual attention from Dynamo, as packs do with Sage."""

    INPUT_TYPES, RETURN_TYPES, FUNCTION = _inputs(model="MODEL"), ("MODEL",), "run"

    def run(self, model: Any) -> tuple[Any]:
        patched = model.clone()
        override = torch.compiler.disable(lambda usual, *args, **kwargs: usual(*args, **kwargs))
        patched.model_options["transformer_options"]["optimized_attention_override"] = override
        return (patched,)


def _around_sampler(model: Any, wrapper: Callable[..., Any]) -> tuple[Any]:
    clone = model.clone()
    clone.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, "race", wrapper)
    return (clone,)


def _of_quickstep(module: str) -> ModuleType:
    quickstep = nodes.NODE_CLASS_MAPPINGS["QuickstepBenchmark"].__module__.partition(".")[0]
    return importlib.import_module(f"{quickstep}.{module}")


def _without_timing_the_host() -> AbstractContextManager[None]:
    """A Compile node may run ComfyUI's own blocks between two steps, which takes both time and memory."""
    scope: AbstractContextManager[None] = _of_quickstep("compile.runtime.run").runs_that_repeat()
    return scope


def _save(name: str, figures: Any) -> None:
    Path(folder_paths.get_output_directory(), f"{name}.json").write_text(json.dumps(figures), "utf-8")


def _kernels_in(profile: torch.profiler.profile) -> dict[str, tuple[float, int]]:
    """The milliseconds and the launches of each. `key_averages` would take a minute for a long job."""
    times: dict[str, list[float]] = defaultdict(list)
    assert profile.profiler is not None and profile.profiler.kineto_results is not None
    for event in profile.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            times[event.name()].append(event.duration_ns() / 1e6)
    return {name: (sum(each), len(each)) for name, each in times.items()}


class RaceProfile:
    """Saves the GPU time and the count of each kernel in a sampler's run."""

    INPUT_TYPES, RETURN_TYPES, FUNCTION = _inputs(model="MODEL"), ("MODEL",), "run"

    def run(self, model: Any) -> tuple[Any]:
        def profiled(executor: Any, *args: Any, **kwargs: Any) -> Any:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                result = executor(*args, **kwargs)
                torch.cuda.synchronize()
            _save("RaceProfile", _kernels_in(profile))
            return result

        return _around_sampler(model, profiled)


class RacePeakMemory:
    """Saves the most bytes that torch has held in a sampler's run, over those at its start."""

    INPUT_TYPES, RETURN_TYPES, FUNCTION = _inputs(model="MODEL"), ("MODEL",), "run"

    def run(self, model: Any) -> tuple[Any]:
        def measured(executor: Callable[..., object], *args: object, **kwargs: object) -> object:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            with _without_timing_the_host():
                before, result = torch.cuda.memory_allocated(), executor(*args, **kwargs)
            torch.cuda.synchronize()
            _save("RacePeakMemory", torch.cuda.max_memory_allocated() - before)
            return result

        return _around_sampler(model, measured)


class RaceStepClock:
    """Saves the milliseconds from each step of a sampler's run to the next, by the Benchmark node's clock."""

    INPUT_TYPES, RETURN_TYPES, FUNCTION = _inputs(model="MODEL"), ("MODEL",), "run"

    def run(self, model: Any) -> tuple[Any]:
        def timed(executor: Any, guider: Any, sigmas: Any, extras: Any, callback: Any, *rest: Any) -> Any:
            clock = _of_quickstep("nodes.benchmark.clock").StepClock(guider.model_patcher.load_device)
            with _without_timing_the_host():
                result = executor(guider, sigmas, extras, lambda *step: (clock.mark(), callback(*step)), *rest)
            _save("RaceStepClock", clock.intervals_ms())
            return result

        return _around_sampler(model, timed)


class RaceExpertRecipe:
    INPUT_TYPES, RETURN_TYPES, FUNCTION = _inputs(model="MODEL"), ("MODEL",), "run"

    def run(self, model: Any) -> tuple[Any]:
        return (with_expert_recipe(model),)


@PromptServer.instance.routes.post("/race/empty_cache")  # type: ignore[untyped-decorator]
async def _empty_cache(_: web.Request) -> web.Response:
    """The host does this some seconds after a prompt, when another server may be measuring the card's memory."""
    torch.cuda.empty_cache()
    return web.json_response(None)


@PromptServer.instance.routes.post("/race/profile/start")  # type: ignore[untyped-decorator]
async def _start_profile(_: web.Request) -> web.Response:
    _profiles.append(torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]))
    _profiles[-1].start()
    return web.json_response(None)


@PromptServer.instance.routes.post("/race/profile/stop")  # type: ignore[untyped-decorator]
async def _stop_profile(_: web.Request) -> web.Response:
    torch.cuda.synchronize()
    _profiles[-1].stop()
    return web.json_response(_kernels_in(_profiles.pop()))


NODE_CLASS_MAPPINGS = {name: node for name, node in globals().items() if name.startswith("Race")}
