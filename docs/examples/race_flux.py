"""Races full-size Flux in diffusers: plain, under diffusers' regional compilation, and under `compile_pipeline`.

    python docs/examples/race_flux.py

The weights are random and the prompt is encoded already, so nothing is downloaded. It needs a card with 32 GiB.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise

import diffusers
import torch
from comfyui_quickstep import compile_pipeline

STEPS = 8
CONTESTANTS: dict[str, Callable[[diffusers.FluxPipeline, str], object]] = {
    "plain": lambda pipeline, _: None,
    "quickstep": lambda pipeline, cache: compile_pipeline(pipeline, cache_dir=cache),
    "regional": lambda pipeline, _: pipeline.transformer.compile_repeated_blocks(fullgraph=True),
}


def random_flux() -> diffusers.FluxPipeline:
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel().to(torch.bfloat16)
    for name, weight in model.to_empty(device="cuda").requires_grad_(False).named_parameters():
        weight.normal_(float(weight.ndim == 1 and name.endswith("weight")), weight.shape[-1] ** -0.5)
    absent = dict.fromkeys(("vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"))
    pipeline = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), transformer=model.eval(), **absent)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def picture(pipeline: diffusers.FluxPipeline) -> dict[str, float]:
    marks = []

    def after_a_step(*_: object) -> dict[str, object]:
        torch.cuda.synchronize()
        marks.append(time.perf_counter())
        return {}

    began = time.perf_counter()
    pipeline(
        prompt_embeds=torch.randn(1, 512, 4096, device="cuda", dtype=torch.bfloat16),
        pooled_prompt_embeds=torch.randn(1, 768, device="cuda", dtype=torch.bfloat16),
        height=1024,
        width=1024,
        num_inference_steps=STEPS,
        output_type="latent",
        callback_on_step_end=after_a_step,
    )
    step = statistics.median(later - earlier for earlier, later in pairwise(marks))
    return {"step, ms": round(1000 * step, 1), "picture, s": round(time.perf_counter() - began, 2)}


def main() -> None:
    for name, speed_up in CONTESTANTS.items():
        with tempfile.TemporaryDirectory() as cache:
            speed_up(pipeline := random_flux(), cache)
            figures: dict[str, object] = {"first": picture(pipeline), "second": picture(pipeline)}
            if name != "plain":
                pipeline.enable_model_cpu_offload()
                figures["with model offload"] = picture(pipeline)
            figures |= {part: status.line() for part, status in getattr(pipeline, "quickstep", {}).items()}
            print(json.dumps({name: figures}, ensure_ascii=False), flush=True)
            del pipeline


if __name__ == "__main__":
    main()
