"""What the Compile nodes say before, during and after a run."""

import comfy.model_management
import nodes
import pytest
import torch
from hosting import (
    ON_GPU,
    Setup,
    compile_part,
    in_prompt,
    load_unet,
    loaded,
    model_file,
    node,
    status_of,
    vae_status,
)
from transformer_setups import compiled, plain_setup, prepare


def shown(status):
    return loaded("compile.status.headline").as_shown(status, False)


def before_the_hosts_call(monkeypatch, work):
    """In each self-check."""
    fast_path = loaded("compile.runtime.fast_path")
    usual = fast_path.compare
    monkeypatch.setattr(fast_path, "compare", lambda ours, host, *rest: usual(ours, lambda: work() or host(), *rest))


def test_a_transformer_claims_no_gain_before_it_is_measured(models):
    prepare(models)
    setup = compiled(plain_setup("wan").but(steps=1, cfg=1.0), build=False)
    assert ("No long build" if ON_GPU else "A build comes first") in setup.status.line()
    setup.sample()
    count = len(setup.model.model.diffusion_model.blocks)
    assert (shown(setup.status)["tone"], shown(setup.status)["headline"]) == ("neutral", "On the fast path")
    assert ("Blocks compiled", f"All {count}") in shown(setup.status)["details"]
    assert compiled(setup, build=False).status.line().startswith("Ready" if ON_GPU else "Ready, though")


FUSED_BLOCKS, NEEDS_A_CARD = ("Fast path ahead", "No long build"), ("Plain speed ahead", "needs an NVIDIA card")


@pytest.mark.parametrize(
    ("name", "settings", "headline", "words"),
    [
        ("small-sd15", {}, "Fast path ahead", "No long build"),
        ("small-sd15", {"backend": "inductor"}, "Fast path ahead", "A build comes first"),
        ("small-flux", {"backend": "fused"}, *(FUSED_BLOCKS if ON_GPU else NEEDS_A_CARD)),
        ("small-sd15.fp8", {}, "Fast path ahead", "No long build"),
    ],
)
def test_the_forecast_comes_with_the_model_and_holds(name, settings, headline, words):
    setup = (plain_setup("flux") if "flux" in name else Setup.of(load_unet(name))).but(steps=1).compiled(**settings)
    assert shown(setup.status)["headline"] == headline and words in shown(setup.status)["remark"]
    if headline.startswith("Plain"):
        setup.sample()
        assert setup.paths == {"host"} and words in setup.status.line()


def test_a_cancel_while_getting_ready_is_told_and_forgotten(monkeypatch):
    setup = Setup.of(load_unet(), size=32, steps=1).compiled()
    with monkeypatch.context() as patch, pytest.raises(comfy.model_management.InterruptProcessingException):
        before_the_hosts_call(patch, comfy.model_management.interrupt_current_processing)
        setup.sample()
    assert shown(setup.status)["headline"] == "Stopped before it was ready"
    setup.sample()
    assert shown(status_of(setup.model))["headline"] == "On the fast path"


def test_a_build_that_was_cancelled_is_shown_and_timed_when_it_begins_again(monkeypatch):
    def cancelled_once(*call, **named):
        activities.append(setup.status.activity)
        if len(activities) == 1:
            raise comfy.model_management.InterruptProcessingException
        return usual(*call, **named)

    setup, activities = Setup.of(load_unet(), size=32, steps=1).compiled(), []
    kind = loaded("compile.comfyui.models.unet").UNetCall
    usual = kind.run_twin
    monkeypatch.setattr(kind, "run_twin", cancelled_once)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        setup.sample()
    setup.sample()
    assert activities[1] == activities[0] != ""


def test_the_status_covers_all_samplers_of_a_job():
    setup = Setup.of(load_unet(), size=32, steps=1).compiled()
    hooked = setup.model.model.diffusion_model.middle_block

    def job():
        with hooked.register_forward_hook(lambda *_: None):
            nodes.KSampler().sample(**vars(setup.but(steps=3)), sampler_name="euler", scheduler="normal")
        nodes.KSampler().sample(**vars(setup), sampler_name="euler", scheduler="normal")

    in_prompt(job)
    assert shown(setup.status)["headline"] == "Partly on the fast path" and "a layer has a hook" in setup.status.line()
    setup.sample()
    assert not setup.status.fallbacks and "hook" not in setup.status.line()


def test_a_cancelled_decode_is_told_too(monkeypatch):
    vae = compile_part("VAE", vae=node("VAELoader", vae_name=model_file("vae/sd15")))
    before_the_hosts_call(monkeypatch, comfy.model_management.interrupt_current_processing)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        node("VAEDecode", vae=vae, samples={"samples": torch.zeros(1, 4, 4, 4)})
    assert shown(vae_status(vae))["headline"] == "Stopped before it was ready"


def test_a_shared_output_reports_to_the_node_that_feeds_the_sampler():
    prompts = loaded("compile.comfyui.ui.prompts")
    prompt = {"1": {"class_type": "Loader"}}
    for use in "23":
        prompt[f"{use}:5"] = {"class_type": "Compile", "inputs": {"model": ["1", 0]}}
        prompt[f"{use}:6"] = {"class_type": "Sampler", "inputs": {"model": [f"{use}:5", 0], "seed": use}}
    signature = prompts.signature_of(prompt, "2:5", {})
    assert prompts.nodes_like(prompt, signature, "3:6") == ["3:5"]
    assert prompts.nodes_like(prompt, signature, "made by another node") == ["2:5", "3:5"]


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (
            r'install: "C:\Users\Jo (work)\python.exe" -m pip install "triton>=3"',
            'install: <path> -m pip install "triton>=3"',
        ),
        ("no file '/home/jo/it's mine.bin' here", "no file <path> here"),
        ("into D:/My ComfyUI (2)/python\nnext: 3 it/s and/or 2 / 3", "into <path>\nnext: 3 it/s and/or 2 / 3"),
        (r"failed (OSError: \\nas\jo\x)", "failed (OSError: <path>"),
    ],
)
def test_a_report_names_no_path(text, told):
    assert loaded("nodes.bug_report").without_paths(text) == told


@pytest.mark.parametrize(
    ("file", "parts"),
    [
        ("checkpoints/small-sd15", ["VAE", "CLIP"]),
        ("controlnet/small-sd15", ["CONTROL_NET"]),
        *(
            pytest.param(f"vae/{name}", ["VAE"], marks=pytest.mark.slow)
            for name in ("wan", "wan22", "hunyuan", "hunyuan15", "ltx")
        ),
    ],
)
def test_a_files_names_tell_which_parts_gain(file, parts):
    name = model_file(file)
    assert set(loaded("nodes.model_files").parts_that_gain([name, "default"])) >= set(parts)


@pytest.mark.parametrize(
    ("keys", "dtype", "parts"),
    [
        (["encoder.block.0.layer.1.DenseReluDense.wo.weight"], torch.float8_e4m3fn, ["CLIP"]),
        (["encoder.block.0.layer.1.DenseReluDense.wo.weight"], torch.float32, []),
        (["model.layers.0.mlp.down_proj.weight"], torch.bfloat16, ["CLIP"]),
        (["model.layers.0.mlp.down_proj.weight"], torch.int8, []),
        (["model.layers.0.mlp.down_proj.weight", "model.layers.0.layer_scalar"], torch.bfloat16, []),
        (["zero_convs.0.0.weight", "lora_controlnet"], torch.float16, ["CONTROL_NET"]),
        (["decoder.transformer_blocks.0.scale1"], torch.float16, ["VAE"]),
        (["decoder.transformer_blocks.0.scale1", "decoder.transformer_blocks.0.ff.w1.weight_scale"], torch.float32, []),
    ],
)
def test_a_text_encoders_type_counts_too(keys, dtype, parts, tmp_path, monkeypatch):
    from safetensors.torch import save_file

    save_file({key: torch.zeros(1, dtype=dtype) for key in keys}, tmp_path / "model.safetensors")
    files = loaded("nodes.model_files")
    monkeypatch.setitem(files.folder_paths.folder_names_and_paths, "vae", ([str(tmp_path)], set()))
    assert files.parts_that_gain(["model.safetensors"]) == parts


def test_files_of_other_kinds_get_no_node(tmp_path, monkeypatch):
    from safetensors.torch import save_file

    keys = ("audio_vae.decoder.up.0.block.0.conv1.conv.weight", "encoder.block.0.layer.0.SelfAttention.q.weight")
    keys += ("vision_model.encoder.layers.0.mlp.fc1.weight",)
    save_file({key: torch.zeros(1) for key in keys}, tmp_path / "other.safetensors")
    (tmp_path / "old.ckpt").write_bytes(b"PK" * 50)
    files = loaded("nodes.model_files")
    monkeypatch.setitem(files.folder_paths.folder_names_and_paths, "vae", ([str(tmp_path)], set()))
    assert files.parts_that_gain(["other.safetensors", "old.ckpt", "absent", "", "a\0b"]) == []
    union = ("controlnet_down_blocks.0.weight", "task_embedding")
    save_file({key: torch.zeros(1) for key in union}, tmp_path / "union.safetensors")
    assert files.parts_that_gain(["union.safetensors"]) == ["CONTROL_NET"]
