"""An unchanged model is not set up again, and any change to it is."""

import comfyui_version
import pytest
import torch
from changes import lora
from hosting import TOLERANCE, Setup, assert_matches, error, in_prompt, load_unet, loaded, unload_models

reloading = loaded("compile.comfyui.reloading")


def test_the_pinned_hosts_load_is_known_and_an_older_one_is_not():
    assert reloading.knows_the_hosts_load() == (comfyui_version.__version__ in ("0.30.0", "0.33.0"))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model[0], "weight", torch.nn.Parameter(model[0].weight.clone())),
        lambda model: setattr(model[0], "bias", None),
        lambda model: setattr(model[1], "running_mean", torch.zeros(2)),
        lambda model: model.__setitem__(0, torch.nn.Linear(2, 2)),
        lambda model: model.append(torch.nn.SiLU()),
        lambda model: setattr(model[0], "weight_function", [torch.neg]),
    ],
    ids=["weight", "bias", "buffer", "swapped layer", "added layer", "weight function"],
)
def test_a_snapshot_notices(change):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    snapshot = reloading.Snapshot(model)
    assert snapshot.still_holds()
    change(model)
    assert not snapshot.still_holds()


@pytest.mark.gpu
def test_only_a_repeated_run_skips_the_set_up():
    plain = Setup.of(load_unet())
    if not (plain.model.is_dynamic() and reloading.knows_the_hosts_load()):
        pytest.skip("needs the Dynamic VRAM of ComfyUI 0.30 or 0.33")
    fast, other = lora(plain.compiled()), lora(plain, 0.5)
    expected = assert_matches(fast, lora(plain))

    def sets_up():
        before = list(fast.model.backup.values())
        assert error(fast.sample(), expected) < TOLERANCE and fast.paths == {"fused+graph"}
        return not before or before[0] is not next(iter(fast.model.backup.values()))

    assert sets_up() and not sets_up()
    for between in (other.sample, plain.sample, other.compiled().sample, unload_models):
        between()
        assert sets_up() and not sets_up()
    Setup.of(load_unet("small-sd15@2")).compiled().sample()
    in_prompt(lambda: fast.model._vbar_get().free_memory(2**40))
    assert not sets_up()
    assert type(loaded("compile.comfyui.parts.denoiser").plain_model(fast.model)) is type(plain.model)
