"""Where a prompt gets Compile nodes."""

import nodes
import pytest
from comfyui_quickstep.bench.prompts import CONTESTANTS, MODELS, Job
from hosting import loaded, model_file


@pytest.fixture
def prompt():
    model_file("checkpoints/small-sd15")
    return Job(MODELS["small-sd15"], CONTESTANTS["plain"], 64, 64, lora_strength=1.0).prompt()


def additions(prompt):
    found = loaded("nodes.placement").Placement(prompt).additions()
    return {each.socket: (each.loader, sorted(reader.node for reader in each.readers)) for each in found}


def put_before_the_sampler(prompt, kind):
    inputs = prompt["sampler"]["inputs"]
    inputs["model"] = prompt.add(kind, kind, model=inputs["model"])


def test_each_used_output_of_a_loader_gets_one_node(prompt):
    prompt.add("unused", "VAEDecode", samples=["sampler", 0], vae=["loader", 2])
    prompt.compile("ours, unused", "UNet", ["loader", 0])
    assert additions(prompt) == {"MODEL": ("loader", ["lora"]), "CLIP": ("loader", ["negative", "positive"])}


@pytest.mark.parametrize("kind", ["QuickstepCompileUNet", "TorchCompileModel", "EnhancedCompileModel"])
def test_a_model_that_has_a_compile_node_gets_no_second(prompt, kind):
    put_before_the_sampler(prompt, "FreeU_V2")
    put_before_the_sampler(prompt, kind)
    assert "MODEL" not in additions(prompt)


def test_a_model_that_has_come_through_a_pipe_gets_its_node_before_the_pipe(prompt, monkeypatch):
    monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, "ToPipe", type("ToPipe", (), {"RETURN_TYPES": ("PIPE",)}))
    monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, "FromPipe", type("FromPipe", (), {"RETURN_TYPES": ("MODEL",)}))
    for kind in ("ToPipe", "FromPipe"):
        put_before_the_sampler(prompt, kind)
    found = loaded("nodes.placement").Placement(prompt).additions()
    assert [each.loader for each in found if each.socket == "MODEL"] == ["loader"]


def test_what_leads_to_a_baseline_stays_plain(prompt):
    prompt["sampler"]["class_type"] = "QuickstepBenchmark"
    prompt["sampler"]["inputs"] |= {"model": ["loader", 0], "baseline": ["lora", 0]}
    assert additions(prompt)["MODEL"] == ("loader", ["sampler"])


def test_another_packs_own_kind_of_model_and_a_broken_link_get_nothing(prompt):
    prompt["loader"]["class_type"], prompt["lora"]["class_type"] = "WanVideoModelLoader", "WanVideoSetLoRAs"
    prompt["positive"]["inputs"]["clip"], prompt["negative"]["inputs"]["clip"] = ["absent", 0], ["negative", 9]
    placement = loaded("nodes.placement").Placement(prompt)
    assert not placement.additions() and not placement.has_a_diffusion_model()
