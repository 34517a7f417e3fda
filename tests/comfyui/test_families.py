"""Every family of transformer gives plain ComfyUI's latent, by the path that the docs give for it."""

import os
import re
from pathlib import Path

import comfy.supported_models
import pytest
import torch
from comfyui_version import __version__ as host_version
from families import FAMILIES, NOT_BUILT, family_setup, resized, streams_of
from hosting import error, loaded, noise
from transformer_setups import TOLERANCE, compiled

QUICK = ("MiniMax H3", "LTX-2", "Flux.2", "Qwen-Image 2.1", "Z-Image with references")
# The families that stay plain, and words of the status's reason.
PLAIN = {"SeedVR2": "a block is given a Cache"}
# Their experts are picked by the values, where Dynamo must break the graph.
ROUTED = ("Hunyuan3D 2.1",)
# The number of each expert's tokens depends on the values, and the fuser needs all sizes beforehand.
NOT_FUSED = ("HiDream-I1",)
# The graphs beyond one for each kind of block, at the first size and at the two later ones.
FURTHER_GRAPHS = {
    "Qwen-Image 2.1": (2, 0, 0),  # The pass over the prompt, in a piece on each side of the closure that caches.
    "HiDream-O1": (1, 1, 0),  # The pass over the prompt.
    "MiniMax H3": (1, 0, 0),  # Its first step has a single timestep, and Dynamo builds apart for a size of 1.
    # Its blocks sort lists of numbers, so the numbers must be fixed. Torch 2.11 needs that for its refiner's too.
    "Z-Image with references": (1, 1, 2 if torch.__version__ < "2.14" else 1),
    # The first block's inputs have other strides.
    **dict.fromkeys(("SD3.5 Medium", "CogVideoX", "Cosmos 1"), (1, 0, 0)),
    "Stable Cascade B": (18, 0, 12),  # Each block has a class of its own.
    "Stable Cascade C": (13, 0, 16),
}
LATER_SIZES = ({"tokens": 37}, {"tokens": 70, "frames": 5, "height": 16, "width": 20})
DOC = Path(__file__).resolve().parents[2] / "docs" / "compatibility.md"


def differences(actual, expected):
    return [error(*pair) for pair in zip(streams_of(actual), streams_of(expected), strict=True)]


def with_other_blocks(setup):
    """`setup` with new random matrices in the blocks that are compiled."""
    model = setup.model.clone()
    root = model.model.diffusion_model
    blocks = tuple(f"{path}." for path in loaded("compile.modeling.repeated_blocks").repeated_blocks(root))
    patches = {
        f"diffusion_model.{name}": (noise(*weight.shape, seed=10**6 + seed) / weight.shape[1] ** 0.5,)
        for seed, (name, weight) in enumerate(root.named_parameters())
        if name.startswith(blocks) and name.endswith("weight") and weight.ndim == 2
    }
    assert model.add_patches(patches, strength_patch=1.0, strength_model=0.0), "no blocks were found"
    return setup.but(model=model)


def graphs_made(setup):
    return setup.status.builds + setup.status.cache_loads


def failed_guards():
    return "\n".join(
        str(each).partition("\n")[0]
        for failures in torch._dynamo.utils.guard_failures.values()
        for each in failures[:4]
    )


def kinds_of_block(setup):
    (runner,) = loaded("compile.comfyui.host")._runners[setup.model.model.diffusion_model].values()
    return len({region.path.twin.kind for region in runner._regions.values()})


def is_a_unet(kind):
    return "use_temporal_attention" in kind.unet_config


@pytest.mark.skipif(host_version != "0.30.0", reason="the tables are of ComfyUI 0.30.0")
def test_every_model_of_the_host_is_listed():
    built = {name for family in FAMILIES.values() if not family.is_imitated for name in family.classes}
    assert built | NOT_BUILT.keys() == {kind.__name__ for kind in comfy.supported_models.models if not is_a_unet(kind)}
    assert not built & NOT_BUILT.keys()
    assert PLAIN.keys() <= FAMILIES.keys()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]
)
@pytest.mark.usefixtures("todays_fused_layers", "traceable_cpu_attention", "fuser_on_any_device", "own_traces")
def test_a_family_matches_by_its_path(name):
    plain = family_setup(name)
    expected = plain.sample()
    if name not in PLAIN:
        assert all(each > 10 * TOLERANCE for each in differences(with_other_blocks(plain).sample(), expected))
    fast = compiled(plain, fullgraph=name not in ROUTED, backend="auto")
    actual, line = fast.sample(), fast.status.line()
    if name in PLAIN:
        assert fast.paths == {"host"} and PLAIN[name] in line, line
    else:
        assert fast.paths == {"fused"} and not fast.status.plain_blocks, line
        assert ("could not be fused" in line) == (name in NOT_FUSED), line
    assert all(each < TOLERANCE for each in differences(actual, expected))
    if name in PLAIN or name in ROUTED:
        return
    graphs = [graphs_made(fast)]
    for size in LATER_SIZES:
        actual, expected = (resized(each, name, **size).sample() for each in (fast, plain))
        assert fast.paths == {"fused"} and all(each < TOLERANCE for each in differences(actual, expected))
        graphs.append(graphs_made(fast))
    first, *later = FURTHER_GRAPHS.get(name, (0, 0, 0))
    assert 0 < graphs[0] <= kinds_of_block(fast) + first and graphs[1:] == later, failed_guards()


def table():
    rows = {"Compiled": [name for name in FAMILIES if name not in PLAIN]}
    for name, reason in PLAIN.items():
        rows.setdefault(f"Plain ComfyUI: {reason}", []).append(name)
    for name, reason in NOT_BUILT.items():
        rows.setdefault(f"Not tested: {reason}", []).append(f"`{name}`")
    lines = [f"| {outcome} | {', '.join(sorted(names, key=str.lower))} |" for outcome, names in rows.items()]
    return "\n".join(["| Outcome | Families |", "|---|---|", *lines])


def test_the_docs_list_the_families():
    """Set QUICKSTEP_WRITE_DOCS to write the table."""
    text = DOC.read_text(encoding="utf-8")
    found = re.search(r"<!-- families -->\n(.*?)<!-- /families -->", text, re.DOTALL)
    assert found, f"{DOC.name} has no markers for the table"
    if os.environ.get("QUICKSTEP_WRITE_DOCS"):
        DOC.write_text(f"{text[: found.start(1)]}\n{table()}\n\n{text[found.end(1) :]}", encoding="utf-8")
    else:
        assert found[1].strip() == table(), "run this test with QUICKSTEP_WRITE_DOCS=1"
