"""Ways in which other packs change a model that no patch table shows. The picture is always plain ComfyUI's."""

import pytest
import torch
from comfy.ldm.modules.attention import BasicTransformerBlock
from hosting import FASTEST, ON_GPU, TOLERANCE, Setup, assert_matches, compile_part, error, in_prompt, load_unet, loaded
from transformer_setups import COMPILED, COMPILED_LABEL, compiled, plain_setup, prepare
from transformer_setups import TOLERANCE as BLOCK_TOLERANCE


@pytest.fixture(scope="module", autouse=True)
def _files_and_compiler(models):
    prepare(models)


def edited(setup, edit):
    model = setup.model.clone()
    edit(model)
    return setup.but(model=model)


def assert_follows(change, fast, plain, paths, usual_paths, tolerance):
    """With the change and after it, on a model that has run fast before."""
    before = assert_matches(fast, plain, usual_paths, tolerance)
    strict = min(tolerance, TOLERANCE) if paths == ["host"] else tolerance
    assert error(assert_matches(change(fast), change(plain), paths, strict), before) > 10 * strict
    line = fast.status.line()
    assert_matches(fast, plain, usual_paths, tolerance)
    assert not fast.status.checks, "nothing is rebuilt"
    return line


def swapping_classes(wrapper, blocks_of, method, base=lambda block: block.__class__):
    def subclass(kind):
        def louder(self, *args, **kwargs):
            result = getattr(kind, method)(self, *args, **kwargs)
            return (
                result.flip(1) * -2 if isinstance(result, torch.Tensor) else tuple(each.flip(1) * -2 for each in result)
            )

        return type("Louder", (kind,), {method: louder})

    def change(setup):
        def around(executor, *args, **kwargs):
            root = executor.class_obj if wrapper == "diffusion_model" else setup.model.model.diffusion_model
            usual = {block: block.__class__ for block in blocks_of(root)}
            for block in usual:
                block.__class__ = subclass(base(block))
            try:
                return executor(*args, **kwargs)
            finally:
                for block, kind in usual.items():
                    block.__class__ = kind

        return edited(setup, lambda model: model.add_wrapper_with_key(wrapper, "test", around))

    return change


@pytest.mark.parametrize("wrapper", ["sampler_sample", "apply_model", "diffusion_model"])
def test_a_unets_blocks_get_another_class_for_a_while(wrapper):
    def blocks(unet):
        return [each for each in unet.modules() if isinstance(each, BasicTransformerBlock)]

    plain = Setup.of(load_unet())
    change = swapping_classes(wrapper, blocks, "forward")
    assert "Louder" in assert_follows(change, plain.compiled(), plain, ["host"], [FASTEST], TOLERANCE)


@pytest.mark.parametrize("wrapper", ["sampler_sample", "diffusion_model"])
@pytest.mark.parametrize("method", ["forward", "_apply_gate"])
@pytest.mark.parametrize("derives_from", ["its class", "the stock class"])
def test_a_transformers_blocks_get_another_class_for_a_while(wrapper, method, derives_from):
    plain = plain_setup("qwen-image")
    stock = type(plain.model.model.diffusion_model.transformer_blocks[0])
    base = type if derives_from == "its class" else lambda _: stock
    change = swapping_classes(wrapper, lambda model: model.transformer_blocks, method, base)
    fast = compiled(plain)
    before = assert_matches(fast, plain, [COMPILED], BLOCK_TOLERANCE)
    strict = BLOCK_TOLERANCE / (2 if ON_GPU else 1)
    assert error(assert_matches(change(fast), change(plain), [COMPILED], strict), before) > 10 * strict
    assert "only their attention and feed-forward parts" in fast.status.line()
    assert_matches(fast, plain, [COMPILED], BLOCK_TOLERANCE)
    assert not fast.status.checks and not fast.status.notes


def test_an_object_patch_on_a_blocks_helper():
    def change(setup):
        def edit(model):
            for index in range(3):
                path = f"diffusion_model.joint_blocks.{index}.x_block"
                block = model.get_model_object(path)
                model.add_object_patch(
                    f"{path}.post_attention", lambda *inputs, block=block: -type(block).post_attention(block, *inputs)
                )

        return edited(setup, edit)

    plain = plain_setup("sd3")
    line = assert_follows(change, compiled(plain), plain, ["host"], [COMPILED], BLOCK_TOLERANCE)
    assert "post_attention is replaced" in line


def test_an_attention_patch_that_calls_the_whole_model():
    def change(setup):
        def around(apply_model, call):
            calls[:] = [lambda: apply_model(call["input"] * 0.5, call["timestep"], **call["c"])]
            return apply_model(call["input"], call["timestep"], **call["c"])

        def patch(output, options):
            return output * 3 + (calls.pop()().mean() if calls else 0)

        def edit(model):
            model.set_model_unet_function_wrapper(around)
            model.set_model_attn1_output_patch(patch)

        calls = []
        return edited(setup, edit)

    plain = Setup.of(load_unet())
    line = assert_follows(change, plain.compiled(), plain, ["fused", "host"], [FASTEST], TOLERANCE)
    assert "called again while it runs" in line


def test_a_model_that_is_no_module_passes_through():
    class Engine:
        """As a TensorRT loader's."""

        dtype = torch.float32

        def __call__(self, image, timestep, **_):
            return image.flip(-1)

    def replace():
        del plain.model.model.diffusion_model
        plain.model.model.diffusion_model = Engine()

    plain = Setup.of(load_unet())
    in_prompt(replace)
    for backend in ("auto", "inductor"):
        fast = plain.compiled(backend=backend)
        assert_matches(fast, plain, ["host"], 1e-6)
        assert "the model is a Engine" in fast.status.line()


def test_a_text_encoder_that_is_no_module_passes_through():
    class Clip:
        cond_stage_model = print

        def clone(self):
            return self

    assert compile_part("CLIP", clip=Clip()).cond_stage_model is print


def test_the_status_counts_the_blocks_that_ran_plain_and_each_is_refused_once(monkeypatch):
    plain, watch = plain_setup("krea2").but(steps=4), loaded("compile.runtime.guards")
    for block in plain.model.model.diffusion_model.blocks[2:]:
        block.attn.extra_repr = lambda: "another pack's"
    fast = compiled(plain)
    assert_matches(fast, plain, ["host", COMPILED], BLOCK_TOLERANCE)
    assert fast.status.path() == f"Plain ComfyUI, partly {COMPILED_LABEL}"
    assert fast.status.notes[0] == "7 of 9 blocks plain" and "extra_repr is replaced" in fast.status.notes[1]
    assert (fast.status.as_dict()["fallbacks"], fast.status.as_dict()["plain_blocks"]) == (4, 7)
    fast.sample()
    monkeypatch.setattr(watch, "_Snapshot", None)
    assert_matches(fast, plain, ["host", COMPILED], BLOCK_TOLERANCE)


def test_state_that_a_pack_keeps_on_the_model_rebuilds_nothing():
    def around(apply_model, call):
        unet.last_sigma, unet._steps_seen = call["timestep"].clone(), getattr(unet, "_steps_seen", 0) + 1
        return apply_model(call["input"], call["timestep"], **call["c"])

    plain = Setup.of(load_unet(), steps=6)
    unet, fast = plain.model.model.diffusion_model, plain.compiled()
    fast.model.set_model_unet_function_wrapper(around)
    assert_matches(fast, plain)
    assert fast.status.checks == 1


def test_a_wrapper_puts_a_module_of_its_own_around_a_block():
    class Louder(torch.nn.Module):
        def __init__(self, block):
            super().__init__()
            self.block = block

        def forward(self, *args, **kwargs):
            return self.block(*args, **kwargs) * -2

    def around(executor, *args, **kwargs):
        blocks = executor.class_obj.single_blocks
        usual, blocks[0] = blocks[0], Louder(blocks[0])
        try:
            return executor(*args, **kwargs)
        finally:
            blocks[0] = usual

    def change(setup):
        return edited(setup, lambda model: model.add_wrapper_with_key("diffusion_model", "test", around))

    plain = plain_setup("flux")
    block = plain.model.model.diffusion_model.single_blocks[0]
    assert_follows(change, compiled(plain), plain, [COMPILED], [COMPILED], BLOCK_TOLERANCE)
    assert plain.model.model.diffusion_model.single_blocks[0] is block
