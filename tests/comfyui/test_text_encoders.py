"""Compile CLIP gives plain ComfyUI's results for T5 and language models."""

import functools
import gc
import json
import weakref
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.supported_models_base
import comfy.text_encoders.flux
import comfy.text_encoders.llama
import pytest
import text_encoders
import torch
from hosting import ON_GPU, compile_part, error, forget_results, in_prompt, loaded, node, noise, unload_models
from hub import downloaded
from safetensors.torch import load_file
from text_encoders import KINDS, as_tokens, in_int8, quantised, random_weights, tokens

EXACT = 1e-4
"""Rounding each layer's input to 16 bits would exceed it."""
FP8 = torch.float8_e4m3fn
PROMPT = "A photograph of an old lighthouse on a cliff at dusk, with 3 gulls and a red door."


@dataclass(frozen=True)
class Pair:
    kind: Any
    plain: Any
    fast: Any

    @classmethod
    def of(cls, name, dtype=torch.bfloat16, change=lambda weights: weights):
        kind = KINDS[name]
        return cls.holding(kind, change(random_weights(kind, dtype, kind.small)), kind.small)

    @classmethod
    def holding(cls, kind, weights, config):
        plain = in_prompt(lambda: text_encoders.load(kind, weights, config))
        return cls(kind, plain, compile_part("CLIP", clip=plain))

    @property
    def status(self):
        return self.fast.quickstep.node.status

    @property
    def stack(self):
        transformer = getattr(self.plain.cond_stage_model, self.kind.name).transformer
        return getattr(transformer, "encoder", None) or transformer.model

    def both(self, change):
        return replace(self, plain=change(self.plain), fast=change(self.fast))

    def with_lora(self, layer, strength=1.0):
        height, width = self.stack.get_submodule(layer.partition(".")[2]).weight.shape
        key = f"text_encoders.{self.kind.name}.transformer.{layer}"
        lora = {f"{key}.lora_up.weight": noise(height, 4) / 4, f"{key}.lora_down.weight": noise(4, width) / 8}
        return self.both(
            lambda clip: in_prompt(lambda: comfy.sd.load_lora_for_models(None, clip, lora, 0, strength)[1])
        )

    def assert_same(self, prompt=None, route="torch", tolerance=EXACT):
        prompt = prompt or tokens(self.kind, 12)
        # Each goes twice, because Dynamic VRAM rounds a LoRA into the weights only after their first use.
        _, theirs, _, ours = (encode(clip, prompt) for clip in (self.plain, self.plain, self.fast, self.fast))
        assert self.status.calls == {route: 1}, self.status.line()
        assert error(ours, theirs) < tolerance
        return ours


def encode(clip, prompt):
    return in_prompt(lambda: clip.encode_from_tokens(prompt))


def narrow_matmul():
    return loaded("compile.ops.narrow_matmul")


@pytest.fixture
def by_terms(monkeypatch):
    """Every narrow weight is multiplied as on a card where that wins. Lists the weights' types."""
    types, mm = [], torch.mm

    def choose(self, tokens, weight):
        types.append(weight.dtype)
        return narrow_matmul().by_terms

    monkeypatch.setattr(narrow_matmul().NarrowMatmul, "_choose", choose)
    if not ON_GPU:  # torch has this for GPUs only.
        monkeypatch.setattr(torch, "mm", lambda *sides, out_dtype=None: mm(*(each.to(out_dtype) for each in sides)))
    return types


@pytest.fixture
def lending(monkeypatch):
    """Lists for each call of a twin whether it had been lent all its weights."""
    twin, seen = loaded("compile.comfyui.models.text.twin").StackTwin, []
    usual = twin.forward
    monkeypatch.setattr(
        twin, "forward", lambda self, **given: seen.append(self.binder.binds_all) or usual(self, **given)
    )
    return seen


def unscaled_fp8(weights):
    return {key: each.to(FP8) for key, each in weights.items()}


def partly_int8(weights):
    return quantised(weights, lambda layer: "int8_tensorwise" if layer.endswith("q_proj") else "float8_e4m3fn")


@pytest.mark.parametrize(
    ("name", "dtype", "change", "multiplied"),
    [
        ("qwen3", torch.bfloat16, in_int8, {torch.int8}),
        ("t5", torch.float16, dict, {torch.float16}),
        ("t5", torch.float16, unscaled_fp8, {FP8}),
        ("umt5", torch.float16, quantised, {FP8}),
        ("umt5", torch.float16, in_int8, {torch.int8}),
        ("qwen3", torch.bfloat16, dict, {torch.bfloat16}),
        ("qwen3", torch.bfloat16, partly_int8, {FP8, torch.int8}),
        ("gemma2", torch.float16, dict, {torch.float16}),
    ],
)
def test_each_kind_and_format_at_any_length_with_one_check(name, dtype, change, multiplied, by_terms, lending):
    pair = Pair.of(name, dtype, change)
    encode(pair.fast, tokens(pair.kind, 9))
    assert pair.status.checks == 1
    for length in (2, 31):
        pair.assert_same(tokens(pair.kind, length, seed=length))
        assert not pair.status.checks and not pair.status.held_bytes
    assert set(by_terms) == multiplied and lending[-1]


def test_biases_are_added(by_terms, monkeypatch):
    monkeypatch.setattr(comfy.text_encoders.llama.Qwen3_4BConfig, "qkv_bias", True)  # As in Qwen2.5.
    for change in (dict, quantised, in_int8):
        pair = Pair.of("qwen3", change=change)
        assert pair.stack.layers[0].self_attn.v_proj.bias.any()
        pair.assert_same()


def test_the_way_that_this_device_picks_is_right(monkeypatch):
    monkeypatch.setattr(narrow_matmul(), "_SLAB_ELEMENTS", 10_000)
    pair = Pair.of("qwen3")
    pair.assert_same()
    assert ON_GPU or not pair.status.notes
    monkeypatch.setattr(narrow_matmul().NarrowMatmul, "_choose", lambda *_: narrow_matmul().by_copy)
    pair.assert_same()
    assert "no faster way to multiply" in pair.status.line()


def test_layers_share_the_terms_of_one_input_and_the_tuner_times_the_splitting(by_terms, tmp_path):
    module, device = narrow_matmul(), comfy.model_management.get_torch_device()
    inputs = noise(1, 5, 256).to(device), noise(64, 256, seed=1).to(device, torch.bfloat16)
    matmul = module.NarrowMatmul(loaded("compile.cache.store").Cache(tmp_path))
    for multiply, splits in ((matmul, 1), (matmul._fastest._candidates["terms"], 2)):
        with mock.patch.object(module, "split", wraps=module.split) as split:
            assert torch.equal(multiply(*inputs), multiply(*inputs))
        assert split.call_count == splits


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_terms_keep_rows_of_any_size(dtype, by_terms):
    rows = noise(1, 5, 256) * torch.tensor([1e-12, 1.0, 1e9, 1.0, 0.0])[:, None]
    rows[0, 3, 0] = 1e6
    weight = noise(64, 256, seed=1).to(dtype)
    weight[:, 0] = 0
    device = comfy.model_management.get_torch_device()
    product = narrow_matmul().by_terms(rows.to(device), weight.to(device)).cpu()
    expected = rows.double() @ weight.double().T
    assert all(error(product[0, row], expected[0, row]) < 1e-5 for row in range(4)) and not product[0, 4].any()


@pytest.mark.parametrize("change", [dict, quantised, in_int8])
def test_loras_come_and_go(change, by_terms):
    pair = Pair.of("qwen3", change=change)
    bare = pair.assert_same()
    for strength in (1.0, -1.0):
        assert error(pair.with_lora("model.layers.0.mlp.up_proj", strength).assert_same(), bare) > 100 * EXACT
    unload_models()
    assert torch.equal(pair.assert_same(), bare)


def test_clip_skip_and_prompt_weights():
    pair = Pair.of("t5")
    usual = pair.assert_same()
    weighted = tokens(pair.kind, 12)
    weighted["t5xxl"][0][3] = (weighted["t5xxl"][0][3][0], 1.5)
    skipped = pair.both(lambda clip: node("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=-2))
    assert min(error(pair.assert_same(weighted), usual), error(skipped.assert_same(), usual)) > 100 * EXACT


def test_padding_is_left_out_only_where_it_is_zeroed(monkeypatch):
    matmul, lengths = narrow_matmul().NarrowMatmul, set()
    usual = matmul.__call__
    monkeypatch.setattr(matmul, "__call__", lambda *given: lengths.add(given[1].shape[1]) or usual(*given))
    pair = Pair.of("umt5")
    prompt = tokens(pair.kind, 12, padding=20)
    prompt["umt5xxl"][0][3] = (7, 1.5)  # This adds an empty prompt to the batch.
    assert not pair.assert_same(prompt)[:, 12:].any() and lengths == {12}
    lengths.clear()
    owner = pair.plain.cond_stage_model.umt5xxl
    with owner.transformer.register_forward_hook(lambda _, __, result: (result[0].flip(1), None)):
        pair.assert_same(prompt)
    owner.zero_out_masked = False
    assert pair.assert_same(prompt)[:, 12:].any() and lengths == {32}


@pytest.mark.parametrize("change", [dict, quantised, in_int8])
def test_an_encoder_that_the_static_loader_offloads_with_a_lora(change, monkeypatch, by_terms, lending):
    def offloading(clip):
        def load_model(tokens):
            type(clip).load_model(clip, tokens)
            clip.patcher.partially_unload(clip.patcher.offload_device, clip.patcher.model_size())

        monkeypatch.setattr(clip, "load_model", load_model)
        return clip

    monkeypatch.setattr(comfy.model_patcher, "CoreModelPatcher", comfy.model_patcher.ModelPatcher)
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", False)
    pair = Pair.of("qwen3", change=change)
    bare = pair.assert_same()
    patched = pair.with_lora("model.layers.0.mlp.up_proj").both(offloading).assert_same()
    assert error(patched, bare) > 100 * EXACT and not lending[-1]
    unload_models()
    assert torch.equal(pair.assert_same(), bare) and lending[-1]


@pytest.mark.usefixtures("dynamic_vram")
@pytest.mark.parametrize("change", [dict, quantised, in_int8])
@pytest.mark.parametrize("has_room", [True, False])
def test_an_encoder_whose_pages_were_taken(change, has_room, monkeypatch, by_terms, lending):
    def evicted(clip):
        def load_model(tokens):
            type(clip).load_model(clip, tokens)
            clip.patcher._vbar_get().free_memory(2**40)
            if has_room:
                clip.patcher._vbar_get().prioritize()

        patch.setattr(clip, "load_model", load_model)
        return clip

    monkeypatch.setattr("cpu_paging.PAGE", 2**25)  # As on a card
    pair = Pair.of("qwen3", change=change).with_lora("model.layers.0.mlp.up_proj")
    settled = pair.assert_same()
    with monkeypatch.context() as patch:
        pair = pair.both(evicted)
        if has_room:  # The embedding brings back this model's only page, and lending rounds the LoRA into it.
            assert error(encode(pair.fast, tokens(pair.kind, 12)), settled) < EXACT
            assert pair.status.calls == {"torch": 1} and lending[-1]
        else:
            pair.assert_same()
            assert not lending[-1]
    pair.assert_same()
    assert lending[-1]


@pytest.mark.gpu
@pytest.mark.usefixtures("fp16_accumulation")
def test_fp16_accumulation_leaves_out_all_but_the_padding():
    pair = Pair.of("umt5", torch.float16)
    pair.assert_same(tokens(pair.kind, 12, padding=20))
    pair.assert_same(route="host")
    assert "fp16_accumulation is on, so the text encoder would gain under 10%" in pair.status.line()


@pytest.mark.skipif(ON_GPU, reason="is about CPUs")
def test_a_long_prompt_on_a_cpu_is_left_out():
    pair = Pair.of("t5")
    pair.assert_same(tokens(pair.kind, 257), route="host")
    assert "would gain under 10%" in pair.status.line()
    pair.assert_same()


def test_fp32_weights_are_left_out(monkeypatch):
    part, said = loaded("compile.runtime.run").NodeState, []
    monkeypatch.setattr(part, "stay_plain", lambda _, words: said.append(words))
    pair = Pair.of("t5", torch.float32)
    assert pair.fast.cond_stage_model is pair.plain.cond_stage_model and "not 16-bit, fp8 or int8" in said[0]


def test_a_hook_or_a_wrong_product_sends_the_call_to_the_host(monkeypatch):
    pair = Pair.of("qwen3")
    with pair.stack.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, result: result * 2):
        pair.assert_same(route="host")
    wrong = lambda tokens, weight: narrow_matmul().by_copy(tokens, weight) * 1.05  # noqa: E731
    monkeypatch.setattr(narrow_matmul().NarrowMatmul, "_choose", lambda *_: wrong)
    pair.assert_same(route="host")
    assert "self-check" in pair.status.line()


def test_text_is_generated_as_usual(monkeypatch):
    pair = Pair.of("qwen3")
    prompt = tokens(pair.kind, 6)
    pair.assert_same(prompt)
    ours, theirs = (
        in_prompt(functools.partial(clip.generate, prompt, do_sample=False, max_length=4))
        for clip in (pair.fast, pair.plain)
    )
    assert ours == theirs and len(ours) == 4

    def generating(self, prompt):
        """As ACE-Step's encoder does."""
        embeds = self.qwen3_4b.process_tokens([[each for each, _ in prompt["qwen3_4b"][0]]], device)[0]
        return self.qwen3_4b.transformer.generate(embeds, do_sample=False, max_length=4), None

    device = pair.plain.patcher.load_device
    monkeypatch.setattr(type(pair.plain.cond_stage_model), "encode_token_weights", generating)
    assert encode(pair.fast, prompt) == theirs
    assert pair.status.calls == {"host": 4} and "text is generated" in pair.status.line()


def test_clip_beside_t5_through_the_text_node():
    kind = KINDS["t5"]
    config = {**kind.small, "vocab_size": 32128}
    small = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}

    def load():
        flux = comfy.text_encoders.flux
        target = comfy.supported_models_base.ClipTarget(flux.FluxTokenizer, flux.flux_clip(torch.float16))
        clip_l = random_weights(text_encoders.CLIP_L, torch.float16, small)
        options = {"t5xxl_model_config": config, "clip_l_model_config": small}
        weights = [clip_l, random_weights(kind, torch.float16, config)]
        return comfy.sd.CLIP(target, state_dict=weights, model_options=options)

    plain = in_prompt(load)
    fast = compile_part("CLIP", clip=plain)
    (ours, our_extras), (theirs, their_extras) = (
        node("CLIPTextEncode", clip=clip, text=PROMPT)[0] for clip in (fast, plain)
    )
    status = fast.quickstep.node.status
    assert status.calls == ({"torch": 1, "torch+graph": 1} if ON_GPU else {"torch": 2}), status.line()
    assert error(ours, theirs) < EXACT and error(our_extras["pooled_output"], their_extras["pooled_output"]) < EXACT


def test_a_dropped_encoder_is_not_kept_alive():
    pair = Pair.of("qwen3")
    pair.assert_same()
    layer = weakref.ref(pair.stack.layers[0].mlp.up_proj)
    del pair
    forget_results()
    for _ in range(2):
        in_prompt(gc.collect)
    assert layer() is None


def from_the_hub(name):
    """A model's weights and settings, and the prompt as its tokens."""
    tokenizers = pytest.importorskip("tokenizers")
    files = downloaded(name, "config.json", "tokenizer.json", "model.safetensors")
    ids = tokenizers.Tokenizer.from_file(files[1]).encode(PROMPT).ids
    return load_file(files[2]), json.loads(Path(files[0]).read_text()), ids


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "change"),
    [
        ("google-t5/t5-small", torch.bfloat16, dict),
        ("google/flan-t5-small", torch.float16, dict),
        ("google/flan-t5-small", torch.float16, quantised),
    ],
)
def test_a_real_t5(name, dtype, change, by_terms):
    weights, settings, ids = from_the_hub(name)
    weights = {key: each.to(dtype) for key, each in weights.items() if key.startswith(("encoder.", "shared."))}
    config = {key: settings[key] for key in (*KINDS["t5"].small, "model_type")}
    config |= {} if "feed_forward_proj" in settings else {"is_gated_act": False, "dense_act_fn": "relu"}
    pair = Pair.holding(KINDS["umt5"], change(weights), config)
    pair.assert_same(as_tokens(pair.kind, [*ids, *[0] * (512 - len(ids))]))
    assert by_terms


@pytest.mark.slow
def test_a_real_language_model(by_terms, monkeypatch):
    weights, settings, ids = from_the_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, value in {"head_dim": 64, "q_norm": None, "k_norm": None}.items():  # This makes it a Llama.
        monkeypatch.setattr(comfy.text_encoders.llama.Qwen3_4BConfig, name, value)
    kind = KINDS["qwen3"]
    pair = Pair.holding(kind, weights, {key: settings[key] for key in (*kind.small, "rms_norm_eps", "rope_theta")})
    prompt = as_tokens(kind, ids)
    ours, theirs = pair.assert_same(prompt), encode(pair.plain, prompt)
    # The first token is far larger than the others, and would hide their errors.
    assert by_terms and error(ours[:, 1:], theirs[:, 1:]) < EXACT
