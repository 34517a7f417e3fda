"""`compile_pipeline` on small pipelines, and diffusers as an oracle for our kernels in ComfyUI."""

import copy
import importlib.util
import io

import pytest
import torch
from comfyui_quickstep.bench.random_weights import models_folder
from comfyui_quickstep.compile.diffusers import compile_pipeline
from comfyui_quickstep.compile.runtime.fast_path import FastPath
from hosting import FASTEST, NO_KERNELS, ON_GPU, TOLERANCE, Setup, error, load_unet, noise
from safetensors.torch import load_file

diffusers = pytest.importorskip("diffusers")

import small_pipelines as small  # noqa: E402
from small_pipelines import assert_same  # noqa: E402

# These pipelines stay on the CPU, where our kernels run only in Triton's interpreter.
BEST = "torch" if ON_GPU else "fused"
BOTH = {"unet": BEST, "vae.decoder": BEST}
UNET_FALLS_BACK = {**BOTH, "unet": "host"}


@pytest.fixture
def speed_up(tmp_path):
    return lambda pipeline, config=NO_KERNELS, **more: compile_pipeline(
        pipeline, config=config, cache_dir=tmp_path, **more
    )


@pytest.fixture
def plain(tmp_path):
    return small.stable_diffusion(tmp_path)


@pytest.fixture
def fast(tmp_path, speed_up):
    return speed_up(small.stable_diffusion(tmp_path))


def call_unet(pipeline, side=4):
    """The path that one call takes."""
    status = pipeline.quickstep["unet"]
    status.begin()
    with torch.no_grad():
        pipeline.unet(noise(1, 4, side, side), 500, noise(1, 3, small.WIDTH))
    return next(iter(status.calls))


def test_a_pipeline_runs_on_our_kernels(fast, plain, speed_up):
    speed_up(fast, config="")
    assert_same(fast, plain, BOTH, height=8, width=8, num_inference_steps=1, guidance_scale=1.0)
    assert fast.quickstep["unet"].checks == 1


def test_an_unconditional_pipeline_runs_on_our_kernels(speed_up):
    def pipeline():
        torch.manual_seed(0)
        blocks = {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        }
        unet = diffusers.UNet2DModel(8, block_out_channels=(32, 32), layers_per_block=1, norm_num_groups=8, **blocks)
        return diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler())

    fast = speed_up(pipeline(), config="")
    actual, expected = (
        torch.from_numpy(each(num_inference_steps=2, generator=torch.manual_seed(1), output_type="np").images)
        for each in (fast, pipeline())
    )
    assert fast.quickstep["unet"].calls == {BEST: 2} and error(actual, expected) < 1e-4


def test_sdxl_at_two_sizes(speed_up):
    fast, plain = speed_up(small.sdxl()), small.sdxl()
    assert_same(fast, plain, BOTH)
    assert_same(fast, plain, BOTH, height=24, width=40, num_images_per_prompt=2)
    assert not any(status.checks for status in fast.quickstep.values()), "nothing is rebuilt"


def test_weights_that_change_in_place_or_move_are_followed(fast, plain):
    before = assert_same(fast, plain, BOTH)
    for pipeline in (fast, plain):
        small.shift_weights(pipeline.unet)
    assert error(assert_same(fast, plain, BOTH), before) > 1e-2
    for pipeline in (fast, plain):
        pipeline.unet.conv_in.weight = torch.nn.Parameter(pipeline.unet.conv_in.weight * 2)
        pipeline.vae.to(torch.float16).to(torch.float32)
    assert_same(fast, plain, BOTH)


def test_a_lora_is_fast_unfused_and_fused(fast, plain):
    pytest.importorskip("peft")
    layer = "unet.mid_block.attentions.0.transformer_blocks.0.attn1.to_v"
    weights = {f"{layer}.lora_A.weight": noise(4, 64), f"{layer}.lora_B.weight": noise(64, 4, seed=1)}
    before = assert_same(fast, plain, BOTH)
    steps = (
        lambda pipeline: pipeline.load_lora_weights(dict(weights)),
        lambda pipeline: pipeline.fuse_lora(),
        lambda pipeline: pipeline.unfuse_lora(),
        lambda pipeline: (pipeline.fuse_lora(), pipeline.unload_lora_weights()),
    )
    for step in steps:
        step(fast), step(plain)
        assert error(assert_same(fast, plain, BOTH), before) > 1e-3


def test_later_changes_to_the_model_are_noticed(fast, plain):
    before = assert_same(fast, plain, BOTH)
    for pipeline in (fast, plain):
        pipeline.enable_freeu(s1=0.9, s2=0.2, b1=1.5, b2=1.6)
    assert error(assert_same(fast, plain, BOTH), before) > 1e-3
    hooks = [each.unet.conv_in.register_forward_hook(lambda _, __, image: image * 2) for each in (fast, plain)]
    assert_same(fast, plain, UNET_FALLS_BACK)
    assert fast.quickstep["unet"].line().startswith("Plain diffusers · a layer has a hook")
    for hook in hooks:
        hook.remove()
    assert_same(fast, plain, BOTH)
    for pipeline in (fast, plain):
        pipeline.enable_attention_slicing(1)
    assert_same(fast, plain, UNET_FALLS_BACK)


def test_direct_calls_with_residuals_masks_gradients_and_bad_input(fast, plain):
    inputs = noise(2, 4, 5, 7), 500, noise(2, 3, small.WIDTH)
    shapes = (2, 32, 5, 7), (2, 32, 5, 7), (2, 32, 3, 4), (2, 64, 3, 4)
    control = {"down_block_additional_residuals": [noise(*shape) for shape in shapes]}
    control["mid_block_additional_residual"] = noise(*shapes[-1])
    mask = {"encoder_attention_mask": torch.tensor([[1, 1, 0]] * 2)}
    with torch.no_grad():
        for extra in (control, mask):
            assert error(fast.unet(*inputs, **extra).sample, plain.unet(*inputs, **extra).sample) < 1e-5
        with pytest.raises(RuntimeError, match="channels"):
            fast.unet(noise(2, 5, 4, 4), *inputs[1:])
        fast.unet(*inputs)
        assert error(*(each.vae.encode(noise(1, 3, 8, 8)).latent_dist.mean for each in (fast, plain))) < 1e-5
    assert fast.unet(*inputs).sample.requires_grad
    assert fast.quickstep["unet"].calls == {BEST: 2, "host": 2} and fast.quickstep["vae.encoder"].calls == {BEST: 1}


def test_a_compiled_pipeline_can_be_copied_and_saved(fast, plain, tmp_path):
    assert_same(fast, plain, BOTH)
    fast.save_pretrained(tmp_path / "saved")
    duplicate = copy.deepcopy(fast)
    small.shift_weights(fast.unet)
    assert_same(duplicate, plain, BOTH)
    assert_same(duplicate, diffusers.DiffusionPipeline.from_pretrained(tmp_path / "saved"), BOTH)


def test_a_model_that_has_run_can_be_pickled(fast):
    call_unet(fast)
    file = io.BytesIO()
    torch.save((fast.unet, fast.quickstep), file)
    fast.unet, vars(fast)["quickstep"] = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert call_unet(fast) == BEST


def test_a_size_that_runs_out_of_memory_loses_its_graph_and_then_stays_plain(fast, monkeypatch):
    graphs = []

    def run_out(path, function, call, step, graph):
        graphs.append(graph)
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr("comfyui_quickstep.compile.runtime.fast_path.can_replay", lambda _: True)
        patch.setattr(FastPath, "_run", run_out)
        assert [call_unet(fast) for _ in range(3)] == ["host"] * 3
    assert graphs == [True, False] and "does not fit" in fast.quickstep["unet"].line()
    assert call_unet(fast, side=6) == BEST


def test_a_back_end_that_failed_is_tried_again_when_the_model_changes(fast, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(FastPath, "_run", lambda *_: 1 / 0)
        assert call_unet(fast) == "host"
    fast.enable_freeu(s1=0.9, s2=0.2, b1=1.5, b2=1.6)
    assert call_unet(fast) == BEST and "failed" not in fast.quickstep["unet"].line()


def test_a_method_counts_as_replaced_until_it_is_put_back(plain, speed_up):
    conv = plain.unet.conv_in
    own = conv._conv_forward
    conv._conv_forward = lambda *inputs: own(*inputs)
    plain.unet.forward, conv.forward = plain.unet.forward, conv.forward  # As a removed hook leaves them.
    assert call_unet(speed_up(plain)) == "host"
    conv._conv_forward = own
    assert call_unet(plain) == BEST


def test_weights_of_mixed_types_are_named_before_any_build(fast):
    fast.unet.conv_out.double()
    with pytest.raises(RuntimeError):
        call_unet(fast)
    assert "torch.float64 weights" in fast.quickstep["unet"].line() and not fast.quickstep["unet"].checks
    fast.unet.float()
    assert call_unet(fast) == BEST


def test_a_transformers_own_processor_runs_once_a_step_even_if_set_later(speed_up):
    fast, calls = speed_up(small.flux()), []
    small.picture(fast, num_inference_steps=1, output_type="latent")
    attention = fast.transformer.single_transformer_blocks[0].attn

    class Counting(type(attention.processor)):
        def __call__(self, attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb):
            calls.append(attn)
            return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask, image_rotary_emb)

    attention.set_processor(Counting())
    assert_same(fast, small.flux(), {"transformer": "host"}, output_type="latent")
    assert calls == [attention] * 2 and "of its own (Counting)" in fast.quickstep["transformer"].line()


def test_mistakes_are_named(plain):
    with pytest.raises(ValueError, match='Did you mean "cudagraphs"'):
        compile_pipeline(plain, config={"mode": "cudagraph"})
    with pytest.raises(TypeError, match="pass the whole pipeline"):
        compile_pipeline(plain.unet)


@pytest.mark.slow
def test_a_transformer_is_compiled_block_by_block(speed_up):
    fast, plain = speed_up(small.flux(), backend="inductor"), small.flux()
    assert_same(fast, plain, {"transformer": "inductor"}, output_type="latent")
    status = fast.quickstep["transformer"]
    assert 0 < status.builds + status.cache_loads < 4, "the four blocks share their builds"
    for pipeline in (fast, plain):
        small.shift_weights(pipeline.transformer)
    assert_same(fast, plain, {"transformer": "inductor"}, output_type="latent")
    assert status.builds + status.cache_loads + status.checks == 0


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["inductor", "onnxruntime"])
def test_the_other_back_ends(fast, plain, speed_up, backend):
    if backend == "onnxruntime" and importlib.util.find_spec(backend) is None:
        pytest.skip("needs the onnxruntime extra")
    speed_up(fast, backend=backend)
    paths = dict.fromkeys(BOTH, backend)
    assert_same(fast, plain, paths, height=24, width=24)
    for pipeline in (fast, plain):
        small.shift_weights(pipeline.unet)
    assert_same(fast, plain, paths, height=24, width=40)
    with torch.no_grad():
        odd = noise(1, 4, 9, 11), 3, noise(1, 3, small.WIDTH)
        assert error(fast.unet(*odd).sample, plain.unet(*odd).sample) < 1e-4
    assert list(fast.quickstep["unet"].calls) == [backend]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("index", "dtype"),
    [(0, torch.float32), (0, torch.float16), (1, torch.float16)],
    ids=["fp32", "fp16", "second card"],
)
def test_on_a_gpu_the_unet_is_replayed_and_the_vae_is_fused(fast, plain, speed_up, index, dtype):
    if index >= torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    speed_up(fast.to(f"cuda:{index}", dtype), config="")
    plain.to(f"cuda:{index}", dtype)
    for captures in (1, 0):
        assert_same(fast, plain, {"unet": "fused+graph", "vae.decoder": "fused"}, TOLERANCE, num_inference_steps=3)
        assert (fast.quickstep["unet"].captures, fast.quickstep["unet"].replays) == (captures, 3)
        for pipeline in (fast, plain):
            small.shift_weights(pipeline.unet)


def test_diffusers_unet_agrees_with_our_fused_path_in_comfyui():
    """diffusers converts the weights and runs them, with no code of ComfyUI's or ours."""
    from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint

    fast = Setup.of(load_unet(), size=32, steps=1, cfg=1.0).compiled(config="")
    seen = {}

    def record(executor, *inputs, **named):
        seen["inputs"] = [tensor.float().cpu() for tensor in inputs[:3]]
        seen["output"] = executor(*inputs, **named)
        return seen["output"]

    fast.model.add_wrapper_with_key("diffusion_model", "record", record)
    fast.sample()
    assert fast.paths == {FASTEST}

    oracle = small.unet(
        block_out_channels=(320, 320), cross_attention_dim=768, attention_head_dim=8, norm_num_groups=32
    )
    weights = load_file(models_folder() / "diffusion_models" / "small-sd15.safetensors")
    checkpoint = {f"model.diffusion_model.{name}": weight.float() for name, weight in weights.items()}
    oracle.load_state_dict(convert_ldm_unet_checkpoint(checkpoint, oracle.config))
    with torch.no_grad():
        assert error(seen["output"].cpu(), oracle(*seen["inputs"]).sample) < TOLERANCE
