"""What real workflows do around the node. Each change turns one `Setup` into another."""

from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import comfy.memory_management
import torch
from comfy.ldm.modules.attention import optimized_attention
from hosting import FASTEST, SIZE, conditioning, load_unet, model_file, node, noise, outputs

NO_GRAPH, HOST = "fused", "host"
CHANGES = {}
# Pairs that plain ComfyUI itself cannot run together.
CLASHES = {"sag": {"area_conditioning", "deep_shrink", "cfg_1"}, "inpainting": {"odd_size"}}


@dataclass(frozen=True)
class Change:
    apply: Callable
    paths: frozenset
    """The paths that a run with only this change takes."""


def change(*paths):
    def register(function):
        CHANGES[function.__name__] = Change(function, frozenset(paths))
        return function

    return register


def _with_clone(setup, edit):
    model = setup.model.clone()
    edit(model)
    return setup.but(model=model)


@change(FASTEST)
def lora(setup, strength=1.0, name="small-sd15"):
    return setup.patched("LoraLoaderModelOnly", lora_name=model_file(f"loras/{name}"), strength_model=strength * 4)


@change(FASTEST)
def another_lora(setup):
    return lora(setup, 0.7, "small-sd15@2")


@change(HOST)
def bypass_lora(setup):
    return setup.patched("LoraLoaderBypassModelOnly", lora_name=model_file("loras/small-sd15"), strength_model=4.0)


@change(FASTEST)
def lora_hook_with_keyframes(setup):
    hooks = node("CreateHookLoraModelOnly", lora_name=model_file("loras/small-sd15"), strength_model=4.0)
    keyframes = node("CreateHookKeyframe", strength_mult=1.0, start_percent=0.0)
    keyframes = node("CreateHookKeyframe", strength_mult=-1.0, start_percent=0.3, prev_hook_kf=keyframes)
    hooks = node("SetHookKeyframes", hooks=hooks, hook_kf=keyframes)
    inputs = {"cond_NEW": setup.positive, "strength": 1.0, "set_cond_area": "default", "hooks": hooks}
    return setup.but(positive=node("ConditioningSetProperties", **inputs))


@change(FASTEST)
def merge(setup):
    return setup.but(model=node("ModelMergeSimple", model1=setup.model, model2=load_unet("small-sd15@2"), ratio=0.7))


def apply_control(setup, control_net, strength=0.8, start=0.0, end=1.0, seed=5):
    positive, negative = outputs(
        "ControlNetApplyAdvanced",
        positive=setup.positive,
        negative=setup.negative,
        control_net=control_net,
        image=noise(1, SIZE, SIZE, 3, seed=seed).sigmoid(),
        strength=strength,
        start_percent=start,
        end_percent=end,
    )
    return setup.but(positive=positive, negative=negative)


def load_controlnet(name="small-sd15"):
    return node("ControlNetLoader", control_net_name=model_file(f"controlnet/{name}"))


def union_controlnet():
    """ComfyUI's loader takes these only at full size, so this one is the small ControlNet with the union's layers."""
    from comfy.cldm.cldm import ControlNet
    from comfy.ops import pick_operations

    usual = load_controlnet()
    config = {**load_unet().model.model_config.unet_config, "dtype": usual.control_model.dtype}
    del config["out_channels"]
    operations = pick_operations(config["dtype"], usual.manual_cast_dtype)
    with mock.patch.object(comfy.memory_management, "aimdo_enabled", False):  # Else a new layer has no weights.
        module = ControlNet(hint_channels=3, union_controlnet_num_control_type=6, operations=operations, **config)
        weights = usual.control_model.state_dict()
        for seed, (name, weight) in enumerate(module.state_dict().items()):
            gain = 3 if "task" in name else weight[0].numel() ** -0.5
            weights.setdefault(name, noise(*weight.shape, seed=seed) * gain)
        module.load_state_dict(weights)
    return type(usual)(module, load_device=usual.load_device, manual_cast_dtype=usual.manual_cast_dtype)


@change(FASTEST)
def controlnet(setup):
    return apply_control(setup, load_controlnet())


@change(FASTEST)
def controlnet_for_half_the_steps(setup):
    return apply_control(setup, load_controlnet(), end=0.4)


@change(FASTEST)
def t2i_adapter(setup):
    from comfy.controlnet import T2IAdapter

    class Features(torch.nn.Module):
        """An adapter's network, at the widths of the small UNet. It answers in fp32."""

        input_channels, unshuffle_amount, xl = 3, 8, False

        def forward(self, image):
            return {
                "input": [torch.nn.functional.avg_pool2d(image, 8).mean(1, True).float().repeat(1, 320, 1, 1), None]
            }

    return apply_control(setup, T2IAdapter(Features(), 3, 8, "nearest-exact"))


@change(NO_GRAPH)
def image_adapter(setup, weight=1.0):
    """As IPAdapter: one stateful object on each cross-attention, gated on sigma."""

    def attend(query, key, value, options):
        image = noise(1, 4, query.shape[-1], seed=options["transformer_index"]).to(query).expand(len(query), -1, -1)
        gate = weight * (options["sigmas"][0].item() > 1.0) * (1 + options["activations_shape"][2] % 3)
        heads = options["n_heads"]
        return optimized_attention(query, key, value, heads) + gate * optimized_attention(query, image, image, heads)

    def edit(model):
        model.set_model_attn2_replace(attend, "input", 1)
        model.set_model_attn2_replace(attend, "output", 2, 0)
        model.set_model_attn2_replace(attend, "middle", 0, 0)

    return _with_clone(setup, edit)


@change(NO_GRAPH)
def attention_patches(setup):
    def edit(model):
        model.set_model_attn1_patch(lambda query, key, value, options: (query, key * 1.5, value.flip(1)))
        model.set_model_attn2_patch(lambda query, key, value, options: (query, key[:, :40], value[:, :40] * 2))
        model.set_model_attn1_output_patch(lambda output, options: output * 1.3)
        model.set_model_attn2_output_patch(lambda output, options: output + options["block_index"] + 0.1)
        model.set_model_patch(lambda tokens, options: tokens * 0.8, "middle_patch")

    return _with_clone(setup, edit)


@change(NO_GRAPH)
def attention_override(setup):
    def override(attend, query, *rest, **options):
        return attend(query * 3, *rest, **options)

    return _with_clone(
        setup, lambda model: model.model_options["transformer_options"].update(optimized_attention_override=override)
    )


@change(NO_GRAPH)
def block_patches_that_view_and_mutate(setup):
    def edit(model):
        model.set_model_input_block_patch(lambda image, options: (image.view(len(image), -1) * 0.9).view_as(image))
        model.set_model_input_block_patch_after_skip(lambda image, options: image.mul_(1.2))
        model.set_model_output_block_patch(lambda image, skip, options: (image.view(-1).neg().view_as(image), skip))
        model.set_model_emb_patch(lambda embedding, channels, options: embedding * 2)

    return _with_clone(setup, edit)


@change(NO_GRAPH)
def freeu(setup):
    """The node scales widths that only a full-size UNet has, so it is told of a narrower model."""
    config = setup.model.model.model_config.unet_config
    config["model_channels"] //= 2
    try:
        return setup.patched("FreeU_V2", b1=1.5, b2=1.8, s1=0.5, s2=0.2)
    finally:
        config["model_channels"] *= 2


@change(FASTEST, NO_GRAPH)
def pag(setup):
    return setup.patched("PerturbedAttentionGuidance", scale=3.0)


@change(NO_GRAPH)
def sag(setup):
    return setup.patched("SelfAttentionGuidance", scale=1.5, blur_sigma=2.0)


@change(NO_GRAPH)
def deep_shrink(setup):
    methods = {"downscale_method": "bicubic", "upscale_method": "bicubic", "downscale_after_skip": True}
    return setup.patched(
        "PatchModelAddDownscale", block_number=1, downscale_factor=2.0, start_percent=0.0, end_percent=0.5, **methods
    )


@change(FASTEST)
def easy_cache(setup):
    cached = setup.patched("EasyCache", reuse_threshold=100.0, start_percent=0.0, end_percent=1.0, verbose=False)
    return cached.but(steps=6)


@change(FASTEST)
def area_conditioning(setup):
    half = SIZE // 2
    area = node("ConditioningSetArea", conditioning=conditioning(3), width=half, height=half, x=0, y=0, strength=2.0)
    return setup.but(positive=setup.positive + area)


@change(FASTEST)
def masked_conditioning(setup):
    mask = (noise(1, SIZE, SIZE) > 0).float()
    masked = node("ConditioningSetMask", conditioning=conditioning(4), mask=mask, set_cond_area="default", strength=2.0)
    return setup.but(positive=setup.positive + masked)


@change(FASTEST)
def inpainting(setup):
    samples = noise(*setup.latent_image["samples"].shape)
    return setup.but(latent_image={"samples": samples, "noise_mask": (noise(1, 1, SIZE, SIZE) > 0).float()})


@change(FASTEST)
def cfg_1(setup):
    return setup.but(cfg=1.0)


@change(FASTEST)
def long_prompt(setup):
    return setup.but(positive=[[conditioning(6, tokens=231)[0][0], setup.positive[0][1]], *setup.positive[1:]])


@change(FASTEST)
def odd_size(setup):
    return setup.but(latent_image={"samples": torch.zeros(2, 4, SIZE // 8 + 3, SIZE // 8 + 1)})


@change(HOST)
def replaced_forward(setup):
    block = setup.model.get_model_object("diffusion_model.middle_block.0")
    return _with_clone(
        setup,
        lambda model: model.add_object_patch(
            "diffusion_model.middle_block.0.forward", lambda *inputs: type(block).forward(block, *inputs) * -2
        ),
    )


@change(HOST)
def seamless_tiling(setup):
    return _with_clone(
        setup, lambda model: model.add_object_patch("diffusion_model.input_blocks.0.0.padding_mode", "circular")
    )


@change(FASTEST, HOST)
def forward_hook_on_some_steps(setup):
    def around(apply_model, call):
        layer = apply_model.__self__.diffusion_model.output_blocks[-1][0].out_layers[3]
        hooks = [layer.register_forward_hook(lambda _, __, out: out * -3)] if call["timestep"][0] < 10 else []
        try:
            return apply_model(call["input"], call["timestep"], **call["c"])
        finally:
            for hook in hooks:
                hook.remove()

    return _with_clone(setup, lambda model: model.set_model_unet_function_wrapper(around))


@change(FASTEST)
def weight_swapped_on_some_steps(setup):
    def around(apply_model, call):
        weight = apply_model.__self__.diffusion_model.out[0].weight
        usual = weight.data
        weight.data = usual * -3 if call["timestep"][0] < 10 else usual
        try:
            return apply_model(call["input"], call["timestep"], **call["c"])
        finally:
            weight.data = usual

    return _with_clone(setup, lambda model: model.set_model_unet_function_wrapper(around))


@change(HOST)
def unknown_patch(setup):
    def handler(layer, image, *_):
        return layer(image * 0.2)

    return _with_clone(setup, lambda model: model.set_model_forward_timestep_embed_patch((torch.nn.Conv2d, handler)))


@change(HOST)
def weight_wrapper(setup):
    key = "diffusion_model.middle_block.1.proj_out.weight"
    return _with_clone(setup, lambda model: model.add_weight_wrapper(key, lambda weight: weight * -3))
