"""Pipelines as services run them: offloaded, with weights in fp8, and with LoRAs that come and go unfused."""

import copy
from itertools import pairwise

import pytest
import torch
from hosting import NO_KERNELS, ON_GPU, TOLERANCE, error, loaded, noise, with_times

diffusers = pytest.importorskip("diffusers")
pytest.importorskip("peft")

import small_pipelines as small  # noqa: E402
from accelerate.hooks import attach_execution_device_hook  # noqa: E402

DEVICE = torch.device("cuda" if ON_GPU else "cpu")
LORA_SIZE = {"unet": 0.25, "transformer": 1.0}
LORA_LAYERS = {
    "unet": (
        "mid_block.attentions.0.transformer_blocks.0.attn1.to_v",
        "mid_block.attentions.0.transformer_blocks.0.ff.net.0.proj",
        "mid_block.resnets.0.conv1",
    ),
    "transformer": tuple(f"single_transformer_blocks.{number}.attn.to_v" for number in range(4)),
}


class Pair:
    """A pipeline that is sped up, and a plain one to which the same is done."""

    def __init__(self, part, folder):
        self.part, self._folder = part, folder
        self.plain = small.flux() if part == "transformer" else small.stable_diffusion(folder)
        self.fast = copy.deepcopy(self.plain.to(DEVICE))

    def compile(self, **settings):
        loaded("compile.diffusers").compile_pipeline(
            self.fast, config="" if ON_GPU else NO_KERNELS, cache_dir=self._folder, **settings
        )

    def change(self, edit):
        for pipeline in (self.fast, self.plain):
            edit(pipeline, getattr(pipeline, self.part))

    def picture(self, route="fused", scale=None):
        name = "cross_attention_kwargs" if self.part == "unet" else "joint_attention_kwargs"
        more = {} if scale is None else {name: {"scale": scale}}
        return small.assert_same(self.fast, self.plain, {self.part: route}, TOLERANCE, output_type="latent", **more)

    @property
    def status(self):
        return self.fast.quickstep[self.part]

    def load(self, name, seed):
        def edit(pipeline, model):
            weights = {}
            for path in LORA_LAYERS[self.part]:
                outputs, *inputs = model.get_submodule(path).weight.shape
                ones = [1] * (len(inputs) - 1)
                weights[f"{self.part}.{path}.lora_A.weight"] = noise(4, *inputs, seed=seed) * LORA_SIZE[self.part]
                weights[f"{self.part}.{path}.lora_B.weight"] = noise(outputs, 4, *ones, seed=seed + 1)
            pipeline.load_lora_weights(weights, adapter_name=name)

        self.change(edit)


@pytest.fixture(params=["unet", "transformer"])
def pair(request, tmp_path, fuser_on_any_device):
    return Pair(request.param, tmp_path)


def test_strengths_and_loras_of_one_rank_build_nothing(pair):
    pair.compile(cuda_graphs=False)
    pictures = [pair.picture()]
    pair.load("first", 1)
    pictures.append(pair.picture())
    for weight, scale, checks in ((0.4, None, 0), (0.4, -0.5, 1), (0.9, -1.0, 0)):
        pair.change(lambda pipeline, _: pipeline.set_adapters(["first"], [weight]))  # noqa: B023
        pictures.append(pair.picture(scale=scale))
        assert (pair.status.builds, pair.status.cache_loads, pair.status.checks) == (0, 0, checks)
    pair.change(lambda pipeline, _: pipeline.unload_lora_weights())
    pair.load("second", 5)
    pictures.append(pair.picture())
    assert (pair.status.builds, pair.status.cache_loads) == (0, 0)
    pair.load("third", 9)
    pair.change(lambda pipeline, _: pipeline.set_adapters(["second", "third"], [0.5, 1.0]))
    pictures.append(pair.picture())
    pair.change(lambda pipeline, _: pipeline.disable_lora())
    pictures.append(pair.picture())
    assert min(error(*two) for two in pairwise(pictures)) > 10 * TOLERANCE


@pytest.mark.usefixtures("graphs_on_any_device")
def test_a_graph_follows_a_new_strength(tmp_path):
    pair = Pair("unet", tmp_path)
    pair.load("first", 1)
    pair.compile()
    before = pair.picture("fused+graph")
    pair.change(lambda pipeline, _: pipeline.set_adapters(["first"], [0.3]))
    assert error(pair.picture("fused+graph"), before) > 10 * TOLERANCE and not pair.status.captures


@pytest.mark.usefixtures("timing_the_host")
def test_the_speed_is_measured_against_diffusers(pair, monkeypatch):
    with_times(monkeypatch, lambda _: (100.0, 200.0))
    pair.compile(cuda_graphs=False)
    small.picture(pair.fast, num_inference_steps=8, output_type="latent")
    assert pair.status.gain.is_faster


def test_a_script_gives_a_layer_a_new_table_of_strengths(pair):
    def edit(_, model):
        model.get_submodule(LORA_LAYERS[pair.part][0]).scaling = {"first": -4.0}

    pair.load("first", 1)
    pair.compile(cuda_graphs=False)
    before = pair.picture()
    pair.change(edit)
    assert error(pair.picture(), before) > 10 * TOLERANCE


def test_a_scale_of_zero_is_left_to_diffusers(pair):
    pair.load("first", 1)
    pair.change(lambda pipeline, _: pipeline.set_adapters(["first"], [0.3]))
    pair.compile(cuda_graphs=False)
    pair.picture("host", scale=0.0)
    pair.picture()


def group_offload(pipeline, model):
    model.enable_group_offload(DEVICE, offload_type="block_level", num_blocks_per_group=1)


def cast_layerwise(pipeline, model):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


SET_UPS = {
    "model offload": [lambda pipeline, _: pipeline.enable_model_cpu_offload(device=DEVICE)],
    "group offload": [group_offload],
    "layerwise casting": [cast_layerwise],
    "casting, then group offload": [cast_layerwise, group_offload],
}


@pytest.mark.parametrize(
    ("name", "compiles_first"),
    [
        ("model offload", False),
        ("model offload", True),
        ("group offload", False),
        ("layerwise casting", False),
        ("casting, then group offload", True),
    ],
)
def test_a_set_up_that_saves_memory_keeps_the_fast_path(pair, name, compiles_first):
    pair.load("first", 1)
    if compiles_first:
        pair.compile(cuda_graphs=False)
        pair.picture()
    for edit in SET_UPS[name]:
        pair.change(edit)
        if compiles_first:
            pair.picture()
    if not compiles_first:
        pair.compile(cuda_graphs=False)
        pair.picture()
    pair.picture()
    assert not pair.status.checks and not pair.status.notes


def test_an_offloaded_block_is_read_only_while_its_hook_has_it_on_the_card(pair, monkeypatch):
    """A CPU has nowhere to move a weight to, so here an offloaded weight holds NaN."""

    def offload(group):
        for weight in (each for module in group.modules for each in module.parameters()):
            kept.setdefault(weight, weight.data)
            weight.data = torch.full_like(weight, torch.nan)

    def onload(group):
        for weight in (each for module in group.modules for each in module.parameters()):
            weight.data = kept[weight]

    kept, groups = {}, diffusers.hooks.group_offloading.ModuleGroup
    monkeypatch.setattr(groups, "offload_", offload)
    monkeypatch.setattr(groups, "onload_", onload)
    pair.compile()
    pair.change(group_offload)
    pair.picture()


@pytest.mark.usefixtures("graphs_on_any_device")
def test_an_offloaded_model_keeps_no_graph(tmp_path):
    pair = Pair("unet", tmp_path)
    pair.change(*SET_UPS["model offload"])
    pair.compile()
    small.assert_same(pair.fast, pair.plain, {"unet": "fused", "vae.decoder": "fused"}, TOLERANCE)
    assert "the model is offloaded" in pair.status.line()


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda _, model: model.enable_group_offload(DEVICE, offload_type="leaf_level"), 'only "block_level"'),
        (lambda _, model: attach_execution_device_hook(model, DEVICE), "as by sequential offloading"),
    ],
    ids=["leaf level", "sequential"],
)
def test_offloading_layer_by_layer_stays_plain(pair, edit, words):
    pair.compile()
    pair.change(edit)
    pair.picture("host")
    assert words in pair.status.line()


def test_another_librarys_forward_around_a_known_hook_is_noticed(pair):
    def negate(_, model):
        layer = model.get_submodule(LORA_LAYERS[pair.part][0])
        hooked = layer.forward
        layer.forward = lambda *inputs: -hooked(*inputs)

    pair.change(cast_layerwise)
    pair.compile(cuda_graphs=False)
    pair.picture()
    pair.change(negate)
    pair.picture("host")
