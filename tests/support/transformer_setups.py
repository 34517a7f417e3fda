"""Small transformers, ready to sample."""

import json
import os

import comfy.model_patcher
import comfy.supported_models
import pytest
import torch
from fuser import fuse_on_the_cpu
from hosting import ON_GPU, Setup, conditioning, in_prompt, load_unet, loaded, noise

TOLERANCE = 2e-2 if ON_GPU else 1e-4
FUSES = ON_GPU or bool(os.environ.get("QUICKSTEP_TEST_FUSER"))
"""On a CPU the blocks are only traced, unless that variable has g++ build the fuser's kernels for them."""
COMPILED = "fused" if FUSES else "inductor"
"""The route of compiled blocks."""
COMPILED_LABEL = "Fused kernels" if FUSES else "Inductor"


def from_config(kind, **config):
    """For models that the loader knows only at full width."""

    def build():
        management = comfy.model_management
        dtype = torch.bfloat16 if ON_GPU else torch.float32
        description = kind({**kind.unet_config, **config})
        description.set_inference_dtype(dtype, None)
        model = description.get_model({})
        weights = {
            name: noise(*tensor.shape, seed=seed) * (tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.1)
            + (tensor.ndim == 1 and "weight" in name)
            for seed, (name, tensor) in enumerate(shapes(description).items())
        }
        patcher = comfy.model_patcher.CoreModelPatcher(model, management.get_torch_device(), torch.device("cpu"))
        model.load_model_weights(
            {name: tensor.to(dtype) for name, tensor in weights.items()}, assign=patcher.is_dynamic()
        )
        return patcher

    def shapes(description):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(comfy.memory_management, "aimdo_enabled", False)
            return description.get_model({}).diffusion_model.state_dict()

    return in_prompt(build)


def z_image():
    shape = {"dim": 256, "n_heads": 2, "n_kv_heads": 2, "n_layers": 9, "axes_dims": [32, 48, 48], "cap_feat_dim": 64}
    rest = {"in_channels": 16, "qk_norm": True, "z_image_modulation": True, "pad_tokens_multiple": 32}
    return from_config(comfy.supported_models.ZImage, **shape, **rest)


def qwen_image():
    return from_config(comfy.supported_models.QwenImage, num_layers=2, num_attention_heads=2, joint_attention_dim=64)


MODELS = {
    "flux": (lambda: load_unet("small-flux"), 4096, 768),
    "sd3": (lambda: load_unet("small-sd3"), 4096, 2048),
    "z-image": (z_image, 64, 768),
    "qwen-image": (qwen_image, 64, 768),
    "krea2": (lambda: load_unet("small-krea2"), 12 * 320, 768),
    "wan": (lambda: load_unet("small-wan"), 4096, 768),
}


def sized(setup, name, height=8, width=12, tokens=20):
    _, context, pooled = MODELS[name]
    frames = (2,) if name == "wan" else ()
    text = conditioning(1, tokens, context, pooled)
    return setup.but(positive=text, negative=text, latent_image={"samples": torch.zeros(1, 16, *frames, height, width)})


def plain_setup(name, model=None):
    return sized(Setup(model or MODELS[name][0](), None, None, None, steps=2, cfg=1.0), name)


def with_lora(setup, strength=1.0):
    weights = setup.model.model.state_dict()
    layers = [
        key.removesuffix(".weight")
        for key, each in weights.items()
        if each.ndim == 2 and ".1." in key and key.endswith(".weight") and ".temp." not in key
    ]
    lora = {}
    for seed, layer in enumerate(layers):
        rows, columns = setup.model.get_model_object(f"{layer}.weight").shape
        lora[f"{layer}.lora_up.weight"] = noise(rows, 4, seed=seed) / 2
        lora[f"{layer}.lora_down.weight"] = noise(4, columns, seed=seed) / columns**0.5
    return setup.but(model=in_prompt(lambda: comfy.sd.load_lora_for_models(setup.model, None, lora, strength, 0)[0]))


def without_room(setup):
    """Dynamic VRAM loses all its pages before each call of the model."""

    def evict(executor, *args, **kwargs):
        model._vbar_get().free_memory(2**40)
        return executor(*args, **kwargs)

    model = setup.model.clone()
    model.add_wrapper_with_key("diffusion_model", "test", evict)
    return setup.but(model=model)


# Inductor's C++ takes a CPU a quarter of a minute for each block. Blocks with this option are traced, and left at that.
_TRACE_ONLY = "benchmark_epilogue_fusion"
_builds = loaded("compile.backends.inductor.builds")
_build = _builds.build
_builds.build = lambda graph, *rest: graph.forward if not rest[-1].get(_TRACE_ONLY, True) else _build(graph, *rest)
if FUSES and not ON_GPU:
    fuse_on_the_cpu(pytest.MonkeyPatch(), loaded)


def compiled(setup, build=ON_GPU, fullgraph=True, backend="auto" if FUSES else "inductor", **settings):
    config = {"fullgraph": fullgraph, "options": {} if build or backend != "inductor" else {_TRACE_ONLY: False}}
    return setup.compiled(config=json.dumps(config), backend=backend, **settings)


def prepare(models):
    loaded("compile.ops.preload").preload(inductor=True).join()
    models()
