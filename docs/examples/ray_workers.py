"""Spreads prompts over Ray workers, each with a compiled pipeline of its own and all with one build cache.

python docs/examples/ray_workers.py path/to/model "a lighthouse" "a harbour" --workers 2 --cache /shared/quickstep
"""

import argparse
from pathlib import Path
from typing import Any


class Worker:
    def __init__(self, model: str, cache: str, backend: str) -> None:
        import torch
        from comfyui_quickstep import compile_pipeline
        from diffusers import DiffusionPipeline

        device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
        pipeline = DiffusionPipeline.from_pretrained(model, torch_dtype=dtype).to(device)
        self.pipeline = compile_pipeline(pipeline, backend, cache_dir=cache)

    def draw(self, prompt: str, seed: int, steps: int) -> tuple[Any, dict[str, Any]]:
        """The picture, and what each part of the pipeline did for it."""
        import torch

        for status in self.pipeline.quickstep.values():
            status.begin()
        generator = torch.Generator().manual_seed(seed)
        image = self.pipeline(prompt, num_inference_steps=steps, generator=generator).images[0]
        return image, {name: status.as_dict() for name, status in self.pipeline.quickstep.items() if status.calls}


def draw_all(
    model: str, prompts: list[str], cache: Path, workers: int = 2, steps: int = 20, backend: str = "auto"
) -> list[tuple[Any, dict[str, Any]]]:
    """Call `ray.init` first. Every machine must find `model` and `cache` at the same paths."""
    import ray

    remote: Any = ray.remote(num_gpus=int("GPU" in ray.cluster_resources()))(Worker)
    pool = [remote.remote(model, str(cache.absolute()), backend) for _ in range(workers)]
    # The first picture fills the cache. Workers that started together would all build the same code.
    first = ray.get(pool[0].draw.remote(prompts[0], 0, steps))
    rest = [pool[seed % workers].draw.remote(prompts[seed], seed, steps) for seed in range(1, len(prompts))]
    return [first, *ray.get(rest)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a diffusers folder, by its full path, or a hub id")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--cache", type=Path, required=True, help="a folder that all workers share")
    parser.add_argument("--workers", type=int, default=2, help="at most one for each card")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--backend", default="auto")
    options = parser.parse_args()

    import ray

    ray.init(include_dashboard=False)  # It joins the cluster in RAY_ADDRESS, if that is set.
    cards = int(ray.cluster_resources().get("GPU", options.workers))
    if not 1 <= options.workers <= cards:
        parser.error(f"--workers must be at least 1, and at most the number of cards ({cards})")
    for number, (image, parts) in enumerate(draw_all(**vars(options))):
        image.save(f"picture{number}.png")
        for name, status in parts.items():
            print(f"picture{number}.png, {name}: {status['builds']} built, {status['line']}")


if __name__ == "__main__":
    main()
