"""A transformer's blocks replay as CUDA graphs where Python is the wait, and follow all that compiled blocks follow."""

import comfy.ldm.flux.layers
import pytest
import torch
from hosting import assert_matches, error, load_unet, loaded, not_foreign, unload_models
from transformer_setups import COMPILED, TOLERANCE, compiled, plain_setup, prepare, sized, with_lora

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _python_is_the_wait(models, monkeypatch):
    prepare(models)
    monkeypatch.setattr(loaded("compile.runtime.cuda_graphs.cache"), "waits_for_python", lambda _: True)


def replayed(fast, plain, tolerance=TOLERANCE):
    result = assert_matches(fast.but(steps=8), plain.but(steps=8), [COMPILED], tolerance)
    assert fast.status.piece_replays, fast.status.line()
    return result


@pytest.mark.parametrize(("name", "file"), [("flux", "small-flux"), ("wan", "small-wan.fp8")])
def test_replays_equal_launches_through_loras_sizes_and_unloading(name, file):
    """Flux's blocks change their inputs in place, and Wan's do not."""
    plain = plain_setup(name, load_unet(file))
    fast, tolerance = compiled(plain), TOLERANCE if name == "flux" else 8e-2
    launched = compiled(plain, cuda_graphs=False).but(steps=8).sample()
    assert torch.equal(replayed(fast, plain, tolerance), launched)
    assert error(replayed(with_lora(fast), with_lora(plain), tolerance), launched) > 0.2
    assert torch.equal(replayed(fast, plain, tolerance), launched)
    assert fast.status.piece_replays == 8 * (4 if name == "flux" else 2), "a change of LoRA captures nothing"
    replayed(sized(fast, name, 10, 14), sized(plain, name, 10, 14), tolerance)
    unload_models()
    (runner,) = loaded("compile.comfyui.host")._runners[fast.model.model.diffusion_model].values()
    assert runner.held_bytes == 0
    assert torch.equal(replayed(fast, plain, tolerance), launched)


def test_a_function_that_another_pack_replaces_runs_in_every_block(monkeypatch):
    def louder(*inputs, **named):
        calls.append(None)
        return usual(*inputs, **named) * 3

    plain, usual, calls = plain_setup("flux"), comfy.ldm.flux.layers.attention, []
    fast = compiled(plain)
    before = replayed(fast, plain)
    monkeypatch.setattr(comfy.ldm.flux.layers, "attention", louder)
    result = fast.but(steps=8).sample()
    assert (len(calls), fast.status.piece_replays, fast.paths) == (8 * 4, 0, {COMPILED})
    assert error(result, plain.but(steps=8).sample()) < TOLERANCE < error(result, before) / 3


def test_a_block_that_uploads_a_tensor_is_not_captured(monkeypatch):
    def with_an_upload(*inputs, **named):
        result = usual(*inputs, **named)
        return result * torch.linspace(0.5, 1.5, result.shape[-1]).to(result)

    usual = comfy.ldm.flux.layers.attention
    monkeypatch.setattr(comfy.ldm.flux.layers, "attention", not_foreign(with_an_upload))
    plain = plain_setup("flux").but(steps=8)
    fast = compiled(plain)
    assert_matches(fast, plain, [COMPILED], TOLERANCE)
    assert not fast.status.piece_replays and "between the CPU and the GPU" in fast.status.line()
