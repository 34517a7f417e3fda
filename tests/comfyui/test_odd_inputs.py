"""Workflows that plain ComfyUI runs, and that must not be lost or refused because of our nodes."""

import json

import pytest
from hosting import DEFAULTS, FASTEST, NO_KERNELS, Setup, assert_matches, load_unet, node
from server import PromptServer


@pytest.mark.parametrize(
    ("part", "socket"),
    [
        ("UNet", "model"),
        ("CLIP", "clip"),
        ("VAE", "vae"),
        ("ControlNet", "control_net"),
        ("UpscaleModel", "upscale_model"),
    ],
)
def test_a_part_that_the_loaders_file_lacks_is_passed_on(part, socket, monkeypatch):
    events = []
    monkeypatch.setattr(PromptServer.instance, "send_sync", lambda kind, data, *_: events.append((kind, data)))
    assert node(f"QuickstepCompile{part}", **{socket: None}, config="", **DEFAULTS) is None
    assert "nothing to speed up" in [data for kind, data in events if kind == "quickstep.status"][-1]["line"]


def test_an_option_beyond_its_range_runs_and_is_named():
    plain = Setup.of(load_unet(), steps=2)
    config = json.loads(NO_KERNELS) | {"options": {"max_fusion_size": 512}, "prefer_fused": True}
    fast = plain.compiled(config=json.dumps(config))
    assert_matches(fast, plain, [FASTEST])
    assert "out of range: max_fusion_size is now 256" in fast.status.notes
