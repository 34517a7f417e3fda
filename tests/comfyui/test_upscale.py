"""Compile Upscale Model gives plain ComfyUI's picture, for models that the real loader has read."""

import gc
import weakref
from collections import Counter
from pathlib import Path
from unittest import mock

import folder_paths
import pytest
import torch
import torch.nn.functional as F
from hosting import (
    DEFAULTS,
    ON_GPU,
    QUICK,
    TOLERANCE,
    error,
    forget_results,
    in_prompt,
    loaded,
    node,
    noise,
    unload_models,
    with_times,
)
from safetensors.torch import save_file
from spandrel.architectures import ESRGAN, SPAN, Compact, SwinIR
from torch import nn

DEVICE = "cuda" if ON_GPU else "cpu"
ARCHITECTURES = {
    "esrgan": lambda: ESRGAN.ESRGAN(num_filters=32, num_blocks=1, scale=2),
    "esrgan-plus": lambda: ESRGAN.ESRGAN(num_filters=16, num_blocks=1, scale=2, plus=True),
    "esrgan-unshuffled": lambda: ESRGAN.ESRGAN(in_nc=12, num_filters=16, num_blocks=1, scale=4, shuffle_factor=2),
    "compact": lambda: Compact.Compact(num_feat=16, num_conv=2, upscale=4),
    "compact-full": lambda: Compact.Compact(num_conv=32),
    "esrgan-6-blocks": lambda: ESRGAN.ESRGAN(num_blocks=6),
    "span": lambda: SPAN.SPAN(num_in_ch=3, num_out_ch=3, feature_channels=16, upscale=4, norm=False),
    "swinir": lambda: SwinIR.SwinIR(
        embed_dim=24, depths=[2, 2], num_heads=[2, 2], window_size=8, upscale=2, upsampler="pixelshuffledirect"
    ),
}


def load(name):
    """Its layers pass their input on at full strength, so that a fault in any of them shows in the picture."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = ARCHITECTURES[name]()
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
            elif isinstance(layer, nn.PReLU):
                nn.init.uniform_(layer.weight)
    folder = Path(folder_paths.get_temp_directory()) / "upscale_models"
    folder.mkdir(parents=True, exist_ok=True)
    folder_paths.add_model_folder_path("upscale_models", str(folder))
    if not (file := folder / f"small-{name}.safetensors").exists():
        save_file({key: value.clone() for key, value in model.state_dict().items()}, file)
    return node("UpscaleModelLoader", model_name=file.name)


def compiled(model, config=QUICK, **settings):
    return node("QuickstepCompileUpscaleModel", upscale_model=model, config=config, **DEFAULTS | settings)


def picture(height=12, width=10, pictures=1):
    return noise(pictures, height, width, 3).sigmoid()


def upscale(model, image):
    return node("ImageUpscaleWithModel", upscale_model=model, image=image)


def routes_but_for_graphs(status):
    return Counter(name.removesuffix("+graph") for name in status.calls.elements())


def assert_matches(fast, plain, image, calls):
    actual, status = upscale(fast, image), fast.quickstep.status
    assert routes_but_for_graphs(status) == calls, status.line()
    expected = upscale(plain, image)
    assert ((expected > 0) & (expected < 1)).float().mean() > 0.2
    assert error(actual, expected) < TOLERANCE
    return status


def with_full_tiles(monkeypatch, free_bytes):
    """No tile counts as a small one, and `free_bytes()` gives the card's free memory."""
    module = loaded("compile.comfyui.models.upscale")
    management = mock.Mock(wraps=module.management, get_free_memory=lambda _: free_bytes())
    monkeypatch.setattr(module, "_MOST_PIXELS_FOR_A_GRAPH", 1)
    monkeypatch.setattr(module, "management", management)


@pytest.fixture(autouse=True)
def small_models_count(monkeypatch):
    monkeypatch.setattr(loaded("compile.comfyui.models.upscale"), "_FEWEST_WEIGHTS", 0)


@pytest.fixture
def convolutions(monkeypatch):
    """Lists how many parts each deferred convolution has read, and its epilogue."""
    operations, seen = loaded("compile.ops.operations").Operations, []
    convolve = operations.convolve_joined

    def noted(self, weight, parts, steps):
        seen.append((len(parts), steps))
        return convolve(self, weight, parts, steps)

    monkeypatch.setattr(operations, "convolve_joined", noted)
    return seen


@pytest.mark.parametrize("name", ["esrgan", "esrgan-plus", "esrgan-unshuffled", "compact", "span"])
def test_the_picture_is_plain_comfyuis(name):
    plain = load(name)
    fast = compiled(plain, config="")
    assert_matches(fast, plain, picture(7, 6), {"fused": 1})
    status = assert_matches(compiled(plain), plain, picture(pictures=2), {"fused": 2})
    assert status.fallbacks == 0


def test_a_model_that_writes_to_its_input_gets_the_same_one_at_each_attempt():
    plain = load("compact")
    usual = plain._call_fn
    plain._call_fn = lambda model, tile: usual(model, tile.mul_(0.5))
    fast = compiled(plain)
    assert error(upscale(fast, picture()), upscale(plain, picture())) < TOLERANCE
    assert fast.quickstep.status.calls == {"fused": 1}


def test_edge_tiles_and_a_plain_branch_cost_no_second_check():
    plain = load("span")
    fast = compiled(plain)
    assert assert_matches(fast, plain, picture(520, 6), {"fused": 2}).checks == 1
    status = assert_matches(fast, plain, picture(5, 9), {"fused": 1})
    assert (status.checks, status.builds) == (0, 0) and all("CUDA graph" in note for note in status.notes)


@pytest.mark.usefixtures("graphs_on_any_device")
@pytest.mark.parametrize(
    ("free_bytes", "limit"), [(24e9, "_MOST_PIXELS_FOR_A_GRAPH"), (80e9, "_MOST_PIXELS_ON_A_LARGE_CARD")]
)
def test_a_tile_that_suits_the_card_is_replayed_and_follows_the_model(monkeypatch, free_bytes, limit):
    with_full_tiles(monkeypatch, lambda: free_bytes)
    monkeypatch.setattr(loaded("compile.comfyui.models.upscale"), limit, 12 * 10)
    plain = load("compact")
    fast, convolution = compiled(plain), plain.model.body[2]
    assert assert_matches(fast, plain, picture(pictures=3), {"fused": 3}).calls == {"fused": 1, "fused+graph": 2}
    assert not assert_matches(fast, plain, picture(13, 10, pictures=3), {"fused": 3}).replays
    convolution.weight.data = -convolution.weight.data
    status = assert_matches(fast, plain, picture(pictures=2), {"fused": 2})
    assert status.replays == 2 and not status.captures
    plain.model.body[2].padding_mode = "reflect"
    assert not assert_matches(fast, plain, picture(pictures=2), {"fused": 2}).replays


@pytest.mark.usefixtures("graphs_on_any_device", "no_speed_is_known", "judged")
def test_a_slow_tile_whose_graph_never_comes_is_given_up(monkeypatch):
    monkeypatch.setattr(loaded("compile.runtime.cuda_graphs.cache"), "CALLS_THAT_REPAY_A_CAPTURE", 100)
    monkeypatch.setattr(loaded("compile.runtime.speedup"), "_MOST_CALLS_BEFORE_A_GRAPH", 8)
    with_times(monkeypatch, lambda _: (200.0, 100.0))
    fast = compiled(load("compact"))
    upscale(fast, picture(pictures=24))
    status = fast.quickstep.status
    assert status.calls["fused"] > 8 and status.calls["host"] and "measured slower" in status.line()


@pytest.mark.usefixtures("graphs_on_any_device", "no_speed_is_known", "judged")
def test_a_tile_that_was_slower_without_room_for_its_graph_is_fast_again_with_room(monkeypatch):
    free_bytes = 24e9
    with_full_tiles(monkeypatch, lambda: free_bytes)
    with_times(monkeypatch, lambda _: (200.0 if free_bytes < 40e9 else 50.0, 100.0))
    plain = load("compact")
    fast = compiled(plain)
    upscale(fast, picture(pictures=24))
    assert "measured slower" in assert_matches(fast, plain, picture(), {"host": 1}).line()
    free_bytes = 80e9
    assert assert_matches(fast, plain, picture(pictures=4), {"fused": 4}).replays


@pytest.mark.usefixtures("graphs_on_any_device", "dynamic_vram")
def test_a_graph_waits_until_it_repays_and_outlasts_the_hosts_uploads(monkeypatch):
    monkeypatch.setattr(loaded("compile.runtime.cuda_graphs.cache"), "CALLS_THAT_REPAY_A_CAPTURE", 3)
    plain = load("compact")
    fast, counts, weights, addresses = compiled(plain), [], [], []
    operations = loaded("compile.ops.operations").Operations
    convolve = operations.convolve_joined
    monkeypatch.setattr(
        operations, "convolve_joined", lambda *given: addresses[-1].add(given[1].data_ptr()) or convolve(*given)
    )
    for _ in range(6):
        addresses.append(set())
        status = assert_matches(fast, plain, picture(), {"fused": 1})
        counts.append((status.captures, status.replays))
        weights.append(plain.model.body[0].weight)
    assert len(set(map(id, weights))) == 6, "the host should upload the weights for each job"
    assert addresses[1] and all(each == addresses[1] for each in addresses[1:] if each)
    assert addresses[1].isdisjoint(each.data_ptr() for each in plain.model.parameters())
    assert counts == [(0, 0)] * 3 + [(1, 1), (0, 1), (0, 1)]


@pytest.mark.usefixtures("graphs_on_any_device")
def test_a_buffer_that_moves_for_each_job_ends_its_graph_and_gets_no_other(monkeypatch):
    def upload():
        kept.append(plain.model.marker)
        plain.model.marker = plain.model.marker.clone()

    monkeypatch.setattr(loaded("compile.runtime.cuda_graphs.cache"), "CALLS_THAT_REPAY_A_CAPTURE", 3)
    plain, kept = load("compact"), []
    plain.model.register_buffer("marker", torch.zeros(1))
    fast = compiled(plain)
    assert assert_matches(fast, plain, picture(pictures=4), {"fused": 4}).replays == 1
    for _ in range(5):
        in_prompt(upload)
        assert not assert_matches(fast, plain, picture(), {"fused": 1}).replays


@pytest.mark.skipif(ON_GPU, reason="Dynamic VRAM restores the weights for each job")
@pytest.mark.usefixtures("graphs_on_any_device")
def test_a_model_that_prepares_a_weight_in_its_first_call_keeps_that_weight(monkeypatch):
    plain = load("compact")
    first, usual = plain.model.body[0].weight.clone(), loaded("compile.comfyui.models.upscale").run_deferred

    def preparing(*given):
        if not seen:
            seen.append(None)
            plain.model.body[0].weight.data = -plain.model.body[0].weight.data
        return usual(*given)

    seen = []
    monkeypatch.setattr(loaded("compile.comfyui.models.upscale"), "run_deferred", preparing)
    assert_matches(compiled(plain), plain, picture(), {"fused": 1})
    assert torch.equal(plain.model.body[0].weight.cpu(), -first)


def test_a_weight_of_another_shape_is_followed():
    plain = load("compact")
    fast = compiled(plain)
    upscale(fast, picture())
    unload_models()
    plain.model.body[1].weight = nn.Parameter(torch.full((1,), 0.5))
    assert "rebuilt" in assert_matches(fast, plain, picture(), {"fused": 1}).line()


def test_a_dense_block_is_five_passes(convolutions):
    plain = load("esrgan")
    assert_matches(compiled(plain, config='{"fusions": {"bias_residual": false}}'), plain, picture(), {"fused": 1})
    dense = convolutions[1:16]
    assert [parts for parts, _ in dense] == [1, 2, 3, 4, 5] * 3
    assert [steps.slope for _, steps in dense] == [0.2, 0.2, 0.2, 0.2, 1] * 3
    assert [len(steps.residuals) for _, steps in dense[4::5]] == [1, 1, 2]


def read_before_and_after_an_activation(conv, x):
    y = conv(x)
    return F.relu(y) * 2 + y


def changes_an_input_afterwards(conv, x):
    x = x.clone()
    y, joined = conv(x) + x, torch.cat([x, x], dim=1)
    x.mul_(3)
    return y + joined[:, 8:24] + x


def changes_a_weight_afterwards(conv, x):
    y, before = conv(x), conv.weight.data
    conv.weight.data = before * 2
    z = conv(x)
    conv.weight.data = before
    return y + z


def keeps_a_second_name(conv, x):
    y = alias = conv(x)
    y *= 0.5
    y += x
    F.leaky_relu(y, 0.1, inplace=True)
    return alias


def adds_what_is_not_a_residual(conv, x):
    y = conv(x)
    return (conv(x) + x[:, :, :1]) * (y + y) + torch.add(conv(x), x, alpha=2) + (conv(x) + 1) + conv(x) * x


def adds_many(conv, x):
    return (F.silu(conv(x)) + x + conv(x) + x) * 3 + x


def joins_otherwise(conv, x):
    first, second = x.chunk(2, 1)
    return conv(torch.cat((second, first), 1)) + conv(torch.cat((x[:, :, 2:], x[:, :, :2]), 2))


@pytest.mark.parametrize(
    "forward",
    [
        read_before_and_after_an_activation,
        changes_an_input_afterwards,
        changes_a_weight_afterwards,
        keeps_a_second_name,
        adds_what_is_not_a_residual,
        adds_many,
        joins_otherwise,
    ],
)
def test_putting_off_changes_no_meaning(forward, convolutions):
    conv, x = nn.Conv2d(16, 16, 3, padding=1).double(), noise(2, 16, 5, 4).double()
    ops = loaded("compile.ops.operations").Operations(None)
    with torch.inference_mode():
        actual = loaded("compile.modeling.deferred").run_deferred(ops, lambda x: forward(conv, x), x)
        torch.testing.assert_close(actual, forward(conv, x))
    assert len(convolutions) == 1 if forward is read_before_and_after_an_activation else convolutions


@pytest.mark.parametrize("runs_short", ["both", "ours"])
def test_running_out_of_memory(runs_short):
    """Where the host runs out too, it halves its tiles, and those are fast again."""
    plain, image = load("compact"), picture(300, 6)
    usual = plain._call_fn

    def within_memory(model, tile):
        is_ours = torch.overrides.has_torch_function((tile,))
        if tile.shape[2] > 256 and (is_ours or runs_short == "both"):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return usual(model, tile)

    plain._call_fn = within_memory
    assert_matches(compiled(plain), plain, image, {"fused": 2} if runs_short == "both" else {"host": 1})


def test_other_packs_can_use_it_and_the_input_is_unchanged():
    plain = load("compact")
    before = dict(vars(plain)), [dict(vars(layer)) for layer in plain.model.modules()]
    fast = compiled(compiled(plain))
    assert type(fast) is type(plain) and fast.model is plain.model and fast.scale == 4
    assert getattr(fast, "patcher", None) is getattr(plain, "patcher", None)
    tile = picture().movedim(-1, 1).contiguous().to(DEVICE)
    for dtype in (torch.float32, torch.float16):
        actual, expected = in_prompt(lambda d=dtype: [each.to(DEVICE, d)(tile.to(d)) for each in (fast, plain)])
        assert fast.quickstep.status.calls == {"fused": 1}, fast.quickstep.status.line()
        assert actual.is_contiguous() and error(actual, expected) < 6e-3
    assert (vars(plain), [vars(layer) for layer in plain.model.modules()]) == before


def test_weights_may_change_and_move_between_calls():
    plain = load("compact")
    fast = compiled(plain)
    first = upscale(fast, picture())
    unload_models()
    in_prompt(lambda: plain.model.body[2].weight.data.neg_())
    assert_matches(fast, plain, picture(), {"fused": 1})
    assert error(upscale(fast, picture()), first) > 10 * TOLERANCE


def test_a_hook_sees_the_hosts_own_tensors():
    plain, shapes = load("compact"), []
    fast = compiled(plain)
    hook = plain.model.body[2].register_forward_hook(lambda _, inputs, output: shapes.append(output.shape))
    assert "hook" in assert_matches(fast, plain, picture(), {"host": 1}).line()
    assert shapes == [(1, 16, 12, 10)] * 2
    hook.remove()
    assert_matches(fast, plain, picture(), {"fused": 1})


def test_an_error_in_describing_a_tile_costs_no_job(monkeypatch):
    monkeypatch.setattr(loaded("compile.comfyui.models.upscale"), "_graph_bytes", lambda *_: 1 / 0)
    plain = load("compact")
    assert "ZeroDivisionError" in assert_matches(compiled(plain), plain, picture(), {"host": 1}).line()


def test_a_wrong_kernel_is_caught(monkeypatch):
    operations = loaded("compile.ops.operations").Operations
    convolve = operations.convolve_joined
    monkeypatch.setattr(operations, "convolve_joined", lambda *inputs: convolve(*inputs) * 1.1)
    plain = load("compact")
    fast = compiled(plain, config='{"fusions": {"bias_residual": false}}')
    assert "self-check" in assert_matches(fast, plain, picture(), {"host": 1}).line()


@pytest.mark.parametrize(("name", "settings"), [("swinir", {}), ("compact", {"channels_last": False})])
def test_what_cannot_gain_is_passed_on(name, settings):
    plain = load(name)
    assert compiled(plain, **settings) is plain


def test_only_a_model_as_large_as_the_smallest_real_esrgan_is_taken(monkeypatch):
    monkeypatch.undo()
    small, large = load("compact-full"), load("esrgan-6-blocks")
    assert compiled(small) is small
    assert compiled(large).quickstep_source is large


def test_the_model_is_freed_with_its_loaders_output():
    fast = compiled(load("compact"))
    upscale(fast, picture())
    model = weakref.ref(fast.model)
    del fast
    unload_models()
    forget_results()
    in_prompt(gc.collect)
    assert model() is None
