"""Stacks of transformer blocks in which patches touch some blocks and not others."""

import pytest
from changes import lora
from comfy.ldm.modules.attention import optimized_attention
from hosting import ON_GPU, TOLERANCE, Setup, assert_matches, error, load_unet, loaded


def patched(setup, blocks, gain=3.0, kept=None):
    """`blocks` names the attention to replace in the first and in the second block of each stack."""

    def attend(query, key, value, options):
        return optimized_attention(query, key, value * gain, options["n_heads"]) * (options["sigmas"][0].item() > 0)

    def keep(query, key, value, options):
        kept.append((query, query.clone()))
        return query, key, value

    model = setup.model.clone()
    if kept is not None:
        model.set_model_attn2_patch(keep)
    for stage in ("input", "middle", "output"):
        for number in range(9):
            for index, name in enumerate(blocks):
                if name is not None:
                    model.set_model_patch_replace(attend, name, stage, number, index)
    return setup.but(model=model)


@pytest.fixture(scope="module")
def plain():
    return Setup.of(load_unet("small-sdxl"), 2048, steps=3 if ON_GPU else 1)


@pytest.mark.parametrize("blocks", [("attn2", "attn2"), ("attn2", None), (None, "attn2"), ("attn2", "attn1")], ids=str)
def test_any_mix_of_blocks(plain, blocks):
    result = assert_matches(patched(plain.compiled(), blocks), patched(plain, blocks), ["fused"])
    assert error(result, plain.sample()) > 2 * TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("python_is_the_wait", [True, False])
def test_graphs_replay_between_the_patches_where_that_pays(monkeypatch, python_is_the_wait):
    monkeypatch.setattr(loaded("compile.runtime.cuda_graphs.cache"), "waits_for_python", lambda *_: python_is_the_wait)
    plain, both, kept = Setup.of(load_unet("small-sdxl"), 2048), ("attn2", "attn2"), []
    fast = plain.compiled()
    for gain, strength in ((3.0, 0.0), (-2.0, 0.0), (3.0, 1.0)):
        ours, theirs = (lora(setup, strength, "small-sdxl") for setup in (fast, plain))
        assert_matches(patched(ours, both, gain, kept), patched(theirs, both, gain), ["fused"])
        assert bool(fast.status.piece_replays) == python_is_the_wait, fast.status.line()
    assert all(query.equal(copy) for query, copy in kept), "a replay overwrote what a patch had kept"
