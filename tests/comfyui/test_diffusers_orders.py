"""Packing, LoRAs and `compile_pipeline` in every order, and several threads on one pipeline."""

import copy
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from comfyui_quickstep.compile.diffusers import compile_pipeline
from cpu_graphs import replay_through_shared_tensors
from hosting import NO_KERNELS, ON_GPU, error, noise

diffusers = pytest.importorskip("diffusers")
pytest.importorskip("peft")

import small_pipelines as small  # noqa: E402

BEST = "torch" if ON_GPU else "fused"
BLOCKS = {"unet": "mid_block.attentions.0.transformer_blocks.0", "transformer": "transformer_blocks.0"}
LAYERS = {
    "unet": ("attn1.to_q", "attn1.to_v", "attn2.to_k", "attn2.to_v", "attn1.to_out.0"),
    "transformer": ("attn.to_q", "attn.to_v", "attn.add_v_proj", "attn.to_out.0"),
}


def part_of(pipeline):
    return "unet" if hasattr(pipeline, "unet") else "transformer"


def model_of(pipeline):
    return getattr(pipeline, part_of(pipeline))


def load(pipeline):
    part, weights = part_of(pipeline), {}
    for seed, layer in enumerate(f"{BLOCKS[part]}.{name}" for name in LAYERS[part]):
        found = model_of(pipeline).get_submodule(layer)
        weights[f"{part}.{layer}.lora_A.weight"] = noise(4, found.in_features, seed=seed) / 2
        weights[f"{part}.{layer}.lora_B.weight"] = noise(found.out_features, 4, seed=seed + 9) / 2
    pipeline.load_lora_weights(weights)


STEPS = {
    "load": load,
    "fuse": lambda pipeline: pipeline.fuse_lora(),
    "unfuse": lambda pipeline: pipeline.unfuse_lora(),
    "unload": lambda pipeline: pipeline.unload_lora_weights(),
    "pack": lambda pipeline: model_of(pipeline).fuse_qkv_projections(),
    "unpack": lambda pipeline: model_of(pipeline).unfuse_qkv_projections(),
}


def interleavings(*chains):
    """Every order that keeps the steps of each chain in theirs."""
    for turns in sorted(set(itertools.permutations([n for n, chain in enumerate(chains) for _ in chain]))):
        left = list(map(iter, chains))
        yield " ".join(next(left[turn]) for turn in turns)


def follow(order, plain, cache, route):
    """Compares a picture after each step from `compile` on."""
    fast, pictures = copy.deepcopy(plain), []
    for step in order.split():
        if step == "compile":
            compile_pipeline(fast, config=NO_KERNELS, cache_dir=cache)
        else:
            STEPS[step](fast), STEPS[step](plain)
        if hasattr(fast, "quickstep"):
            paths = {part_of(fast): route}
            pictures.append(small.assert_same(fast, plain, paths, output_type="latent", num_inference_steps=1))
    return pictures


def test_a_lora_that_is_fused_after_packing_reaches_only_the_layers_that_diffusers_runs(tmp_path):
    order = "load fuse unload pack compile load fuse unload unpack"
    first, *_, packed, unpacked = follow(order, small.stable_diffusion(tmp_path), tmp_path, BEST)
    assert min(error(packed, first), error(unpacked, packed)) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("lora", ["load fuse unload load fuse unload", "load fuse unfuse unload"])
@pytest.mark.parametrize("kind", ["unet", "transformer"])
def test_every_order(tmp_path, kind, lora):
    plain, route = (small.stable_diffusion(tmp_path), BEST) if kind == "unet" else (small.flux(), "torch")
    packing = ["pack", "unpack"] if "unfuse" in lora else ["pack"]
    for order in interleavings(lora.split(), packing, ["compile"]):
        print(order)
        follow(order, copy.deepcopy(plain), tmp_path, route)


def test_a_packed_vae_stays_fast(tmp_path):
    fast, plain = (small.stable_diffusion(tmp_path) for _ in range(2))
    compile_pipeline(fast, config=NO_KERNELS, cache_dir=tmp_path)
    for pipeline in (fast, plain):
        pipeline.fuse_qkv_projections()
        small.shift_weights(pipeline.vae)
    small.assert_same(fast, plain, {"unet": BEST, "vae.decoder": BEST}, num_inference_steps=1)


def assert_right_in_threads(fast, plain, route, rounds=6, tolerance=1e-4):
    """From the first call on, so that one thread builds while the other wants to run. Each has a stream of its own."""
    together, device = threading.Barrier(2), fast.device

    def picture(pipeline, seed):
        image, text = noise(1, 4, 12, 12, seed=seed).to(device), noise(1, 3, small.WIDTH, seed=seed).to(device)
        with torch.no_grad():
            return pipeline.vae.decode(pipeline.unet(image, 500, text).sample).sample

    def work(thread):
        together.wait()
        with torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
            return [each.cpu() for each in [picture(fast, thread * rounds + turn) for turn in range(rounds)]]

    with ThreadPoolExecutor(2) as pool:
        pictures = [each for some in pool.map(work, range(2)) for each in some]
    assert max(error(each, picture(plain, seed).cpu()) for seed, each in enumerate(pictures)) < tolerance
    assert fast.quickstep["unet"].calls == {route: 2 * rounds}, fast.quickstep["unet"].line()
    assert fast.quickstep["unet"].checks == 1


def test_two_threads_take_turns_at_a_graphs_buffers(tmp_path, monkeypatch):
    fast, plain = (small.stable_diffusion(tmp_path) for _ in range(2))
    with replay_through_shared_tensors(monkeypatch, "comfyui_quickstep"):
        compile_pipeline(fast, config=NO_KERNELS, cache_dir=tmp_path)
        assert_right_in_threads(fast, plain, f"{BEST}+graph")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["onnxruntime", "inductor"])
def test_two_threads_on_the_other_back_ends(tmp_path, backend):
    pytest.importorskip("onnxscript" if backend == "onnxruntime" else "torch")
    fast, plain = (small.stable_diffusion(tmp_path) for _ in range(2))
    assert_right_in_threads(compile_pipeline(fast, backend, cache_dir=tmp_path), plain, backend, rounds=20)


@pytest.mark.gpu
def test_two_threads_with_streams_of_their_own_replay_one_graph(tmp_path):
    fast, plain = (small.stable_diffusion(tmp_path).to("cuda") for _ in range(2))
    assert_right_in_threads(compile_pipeline(fast, cache_dir=tmp_path), plain, "fused+graph", 50, tolerance=6e-3)
