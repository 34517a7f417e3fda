"""What today's ComfyUI does inside a transformer's blocks, put into this one."""

import comfy.ops
import pytest
from comfy.ldm.modules import attention
from comfy.ldm.wan.model import WanSelfAttention
from families import family_setup, streams_of
from hosting import error, load_unet, loaded, noise
from torch import nn
from transformer_setups import COMPILED, TOLERANCE, compiled, plain_setup, prepare, with_lora, without_room

if not hasattr(comfy.ops, "linear_input_act"):
    pytest.skip("this ComfyUI is too old to take these changes", allow_module_level=True)

from later import blocks, ops

pytestmark = pytest.mark.usefixtures("todays_fused_layers")
QWEN = "Qwen-Image 2.1"


@pytest.fixture(scope="module", autouse=True)
def _files_and_compiler(models):
    prepare(models)


def assert_same(fast, plain, paths=(COMPILED,), tolerance=TOLERANCE):
    actual, expected = (streams_of(each.sample())[0] for each in (fast, plain))
    assert fast.paths == set(paths) and error(actual, expected) < tolerance, fast.status.line()
    return expected


@pytest.mark.usefixtures("fp16_accumulation")
def test_fp16_accumulation_keeps_the_compiled_blocks():
    plain = family_setup("MiniMax H3")
    fast = compiled(plain)
    assert_same(fast, plain)
    assert all(each.startswith("compiled again for inputs") for each in fast.status.notes), "H3 has a second graph"


@pytest.mark.thorough
def test_the_status_says_when_a_block_is_not_traced_whole(monkeypatch):
    monkeypatch.setattr(loaded("compile.comfyui.weights.formats").Weight, "comfy_force_forward", False)
    plain = family_setup("MiniMax H3")
    fast = compiled(plain, fullgraph=False)
    assert_same(fast, plain)
    assert "a block could not be traced whole" in fast.status.line()


def test_qwen_images_closure_is_traced_with_our_attention_and_replayed(monkeypatch, graphs_on_any_device):
    monkeypatch.setattr(loaded("compile.runtime.cuda_graphs.cache"), "waits_for_python", lambda _: True)
    fastest, key_counts = loaded("compile.ops.attention").FastestAttention, []
    usual = fastest.__call__
    monkeypatch.setattr(fastest, "__call__", lambda *call: key_counts.append(call[2].shape[1]) or usual(*call))
    plain = family_setup(QWEN).but(steps=6)
    fast = compiled(plain)
    first = assert_same(fast, plain)
    assert set(key_counts) == {20 + 8 * 12} and fast.status.piece_replays and not fast.status.notes
    other_prompt = {"positive": [[-plain.positive[0][0][:, :1].repeat(1, 20, 1), plain.positive[0][1]]]}
    assert error(assert_same(fast.but(**other_prompt), plain.but(**other_prompt)), first) > 10 * TOLERANCE
    assert fast.status.piece_replays == 6 * 3 and fast.status.checks == 0


@pytest.mark.parametrize("name", [QWEN, f"{QWEN} without its cache"])
@pytest.mark.parametrize("chooser", ["an override", "the file"])
@pytest.mark.usefixtures("traceable_cpu_attention")
def test_qwen_images_closure_uses_the_attention_that_was_chosen(name, chooser):
    def override(_, *args, **kwargs):
        assert kwargs["transformer_options"]["optimized_attention_override"] is override
        return blocks.lossy_attention(*args, **kwargs)

    plain = family_setup(name)
    before = plain.sample()
    if chooser == "the file":
        plain.model.model.diffusion_model.transformer_blocks[1].choice.function = blocks.lossy_attention
    else:
        plain.model.model_options["transformer_options"]["optimized_attention_override"] = override
    assert error(assert_same(compiled(plain), plain), before) > 10 * TOLERANCE


def test_a_closure_that_a_block_hands_to_an_override_is_never_frozen(monkeypatch):
    def override(project, *args, **options):
        if options:  # The cross-attention's usual call.
            return project(*args, **options)
        tokens, heads = args
        return 5 * attention.attention_pytorch(*project(0, tokens), heads)

    monkeypatch.setattr(WanSelfAttention, "forward", ops.wan_attention_in_chunks)
    plain = plain_setup("wan")
    plain.model.model_options["transformer_options"]["optimized_attention_override"] = override
    fast = compiled(plain)
    assert_same(fast, plain)


@pytest.mark.parametrize("chooser", ["a flag", "a node"])
@pytest.mark.usefixtures("own_traces")
def test_an_attention_that_frees_its_inputs_can(chooser, monkeypatch):
    def override(usual, *args, **kwargs):
        return usual(*args, **kwargs)

    monkeypatch.setattr(WanSelfAttention, "forward", ops.wan_attention)
    monkeypatch.setattr(
        attention,
        "AttentionTensorContainer",
        getattr(attention, "AttentionTensorContainer", blocks.Owned),
        raising=False,
    )
    plain = plain_setup("wan")
    if chooser == "a flag":
        monkeypatch.setattr(attention.args, "use_ck_attention", True, raising=False)
        monkeypatch.setattr(attention, "optimized_attention", ops.rounding_attention)
    else:
        override.container_function = lambda *args, **kwargs: ops.rounding_attention.container_function(*args, **kwargs)
        plain.model.model_options["transformer_options"]["optimized_attention_override"] = override
    fast = compiled(plain)
    assert_same(fast, plain)
    ops.FREED.clear()
    fast.sample()
    assert fast.paths == {COMPILED} and len(ops.FREED) >= 4 and all(ops.FREED)


@pytest.mark.usefixtures("dynamic_vram", "fp8_matmuls", "own_traces")
@pytest.mark.parametrize("file", ["krea2", "krea2.fp8"])
@pytest.mark.thorough
def test_a_linear_layer_that_is_given_keywords_is_the_hosts_own(file, monkeypatch):
    monkeypatch.setattr(loaded("compile.comfyui.models.transformer.keyword_layers"), "_paths", {})
    plain = with_lora(plain_setup("krea2", load_unet(f"small-{file}")))
    feed_forward = plain.model.model.diffusion_model.blocks[0].mlp
    linear = type(feed_forward.down)
    monkeypatch.setattr(linear, "forward", ops.taking_keywords(linear.forward))
    monkeypatch.setattr(type(feed_forward), "forward", ops.normed_feed_forward)
    for seed, each in enumerate(each for each in plain.model.model.modules() if type(each) is type(feed_forward)):
        each.norm = comfy.ops.manual_cast.RMSNorm(each.gate.in_features)
        each.norm.weight = nn.Parameter(1 + noise(each.gate.in_features, seed=seed), requires_grad=False)
    fast, tolerance = compiled(plain), 8e-2 if "." in file else TOLERANCE
    assert_same(without_room(fast), without_room(plain), tolerance=tolerance)
    assert "because a layer is given keywords" in fast.status.line()
    plain.sample()  # Dynamic VRAM rounds a LoRA into the weights only after their first use.
    assert_same(fast, plain, tolerance=tolerance)
    assert not fast.status.notes


def test_a_short_stack_is_compiled_if_a_longer_one_has_its_kind_of_block():
    def stack(length, width):
        return nn.ModuleList(nn.TransformerEncoderLayer(width, 1, 8) for _ in range(length))

    model = nn.ModuleDict({"early": stack(5, 4), "refiner": stack(2, 8), "joint": stack(28, 4)})
    found = loaded("compile.modeling.repeated_blocks").repeated_blocks(model)
    assert list(found) == [*(f"early.{n}" for n in range(5)), *(f"joint.{n}" for n in range(28))]
