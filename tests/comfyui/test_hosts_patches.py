"""ComfyUI's own nodes that patch a transformer's blocks. They keep the fast path, and few builds serve them."""

from types import SimpleNamespace
from unittest import mock

import comfy.model_management as management
import comfy.model_patcher
import comfy.ops
import pytest
import torch
from comfy.ldm.anima import lllite
from families import FAMILIES, family_setup, resized, streams_of
from hosting import error, in_prompt, noise
from transformer_setups import COMPILED, TOLERANCE, compiled, prepare

pytestmark = [
    pytest.mark.usefixtures("traceable_cpu_attention"),
    pytest.mark.skipif(torch.__version__ < "2.11", reason="an older Dynamo cannot resume a loop"),
]


@pytest.fixture(scope="module", autouse=True)
def _files_and_compiler(models):
    prepare(models)
    torch._dynamo.reset()


def graphs_for(fast, plain):
    """Samples both, and returns how many graphs were made for that."""
    actual, expected = (streams_of(each.sample())[0] for each in (fast, plain))
    assert fast.paths == {COMPILED} and error(actual, expected) < TOLERANCE, fast.status.line()
    return fast.status.builds + fast.status.cache_loads


def random_lllite(blocks):
    def build():
        width = blocks[0].self_attn.q_proj.in_features
        targets = ("self_attn_q_proj", "self_attn_v_proj", "cross_attn_q_proj", "mlp_layer1")
        names = [f"lllite_dit_blocks_{number}_{target}" for number in range(len(blocks)) for target in targets]
        shapes = {f"lllite_conditioning1.{name}.weight": (16, 3) for name in ("conv1", "conv3", "proj")}
        shapes |= {f"{name}.{layer}.weight": each for name in names for layer, each in layers(width).items()}
        state = {name: SimpleNamespace(shape=shape) for name, shape in shapes.items()}
        with mock.patch.object(comfy.memory_management, "aimdo_enabled", False):  # Else layers come without weights.
            model = lllite.AnimaLLLite(state, {}, dtype=torch.float32, operations=comfy.ops.manual_cast)
        for seed, each in enumerate(model.parameters()):
            each.data = noise(*each.shape, seed=seed) * 2 / each[0].numel() ** 0.5
        return comfy.model_patcher.ModelPatcher(model, management.get_torch_device(), torch.device("cpu"))

    def layers(width):
        return {"down": (8, width), "cond_to_film": (16, 16)}

    return in_prompt(build)


@pytest.mark.thorough
def test_anima_lllite():
    def steered(setup, strength=1.0, end_percent=1.0):
        inputs = {"model_patch": patch, "image": noise(1, 64, 96, 3).sigmoid(), "start_percent": 0.0}
        return setup.patched("AnimaLLLiteApply", **inputs, strength=strength, end_percent=end_percent)

    plain = family_setup("Anima").but(steps=4)
    fast, patch = compiled(plain), random_lllite(plain.model.model.diffusion_model.blocks)
    assert error(steered(plain).sample(), plain.sample()) > 10 * TOLERANCE
    assert graphs_for(*(steered(each, end_percent=0.4) for each in (fast, plain)))
    assert not graphs_for(*(steered(each, strength=0.5) for each in (fast, plain)))
    assert not graphs_for(*(steered(resized(each, "Anima", height=12, width=6)) for each in (fast, plain)))


@pytest.mark.slow
def test_flux_kv_cache_at_other_sizes_and_batches(monkeypatch):
    def cached(setup, batch, **size):
        setup = resized(setup, name, **size).patched("FluxKVCache")
        return setup.but(latent_image={"samples": setup.latent_image["samples"].repeat(batch, 1, 1, 1)})

    name = "Flux.2 Klein"
    monkeypatch.setitem(FAMILIES, name, FAMILIES["Flux.2 with references"].but(config={"guidance_embed": False}))
    plain = family_setup(name).but(steps=3)
    fast, sizes = compiled(plain), ({}, {"height": 10, "width": 6}, {"height": 14, "width": 14, "tokens": 31})
    jobs = [(1, sizes[0]), (1, sizes[1]), (2, sizes[0]), (2, sizes[1]), (3, sizes[2])]
    graphs = [graphs_for(*(cached(each, batch, **size) for each in (fast, plain))) for batch, size in jobs]
    assert graphs[0] and graphs[1] == graphs[3] == graphs[4] == 0, graphs
