"""Compare Speed-ups, in the real ComfyUI. Times come from a table, so that no test depends on the clock."""

import csv
import json
from dataclasses import replace
from types import SimpleNamespace

import comfy.model_management as management
import nodes
import pytest
import torch
from families import family_setup
from hosting import TOLERANCE, Setup, error, fp32_vae, in_prompt, load_unet, loaded, node, noise, outputs
from transformer_setups import plain_setup, prepare


class Scaling:
    """A lever that scales what the model predicts, and takes `share` of the time."""

    FUNCTION = "apply"

    def apply(self, model, gain=1.0, share=1.0, error=None):
        def wrapper(executor, *args, **kwargs):
            if error is not None:
                raise error
            return executor(*args, **kwargs) * gain

        clone = model.clone()
        clone.add_wrapper_with_key("diffusion_model", f"test {gain}", wrapper)
        clone.model_options["share"] = clone.model_options.get("share", 1.0) * share
        return (clone,)


@pytest.fixture
def session(monkeypatch):
    """The session's module. A plain run takes 10 s by its clock, and Compile UNet takes 0.8 of any time."""

    def run_once(pipeline, sampler, *rest):
        output = usual(pipeline, sampler, *rest)
        share = pipeline.model.model_options.get("share", 1.0) * (
            0.8 if pipeline.model.get_attachment("quickstep") else 1
        )
        module.time.now += (seconds := 10 * share * sampler.steps / 4)
        return replace(output, timing=replace(output.timing, sampling_seconds=seconds, steps_ms=[2500 * share]))

    module = loaded("nodes.compare.session")
    usual, clock = module.run_once, SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(module, "run_once", run_once)
    monkeypatch.setattr(module, "time", clock)
    return module


@pytest.fixture
def with_levers(session, monkeypatch):
    def use(**levers):
        """Levers whose names begin alike have one node."""
        for name in levers:
            monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, name[:4], Scaling)
        monkeypatch.setattr(session, "LEVERS", [session.Lever(name, name[:4], each) for name, each in levers.items()])

    return use


@pytest.fixture(scope="module")
def unet():
    return Setup.of(load_unet(), size=32, steps=4, cfg=1.0).compiled()


def compare(setup, minutes=60.0, **more):
    inputs = {name: value for name, value in vars(setup).items() if name != "denoise"}
    sampler = {"sampler_name": "euler", "scheduler": "normal", **more}
    text, data = outputs("QuickstepCompareSpeedups", **inputs, **sampler, minutes=minutes)
    return text, json.loads(data)


def outcomes(report):
    return {each["name"]: each["outcome"] for each in report["setups"]}


def by_name(report):
    return {each["name"]: each for each in report["setups"]}


def marked(report):
    return [report["setups"][place]["name"] for place in report["marks"].values()]


def test_each_lever_is_tried_and_the_best_are_combined(unet, with_levers, models):
    with_levers(
        mild={"gain": 1.01, "share": 0.9},
        mild_and_faster={"gain": 1.02, "share": 0.7},
        wild={"gain": -1.0, "share": 0.5},
        slow={"gain": 1.01, "share": 1.2},
        idle={"share": 0.1},
        large={"error": torch.OutOfMemoryError()},
        broken={"error": KeyError("its own")},
        nans={"gain": float("nan")},
    )
    with pytest.MonkeyPatch.context() as patch:  # An error is no setting that a report could hold.
        patch.setattr(loaded("nodes.compare.levers").Lever, "widgets", lambda _: {})
        text, report = compare(unet, vae=fp32_vae(models))
    fastest, close = "mild_and_faster + wild + Compile UNet", "mild_and_faster + Compile UNet"
    assert outcomes(report) == {
        "Plain ComfyUI": "plain",
        **dict.fromkeys(("Compile UNet", "mild", "mild_and_faster", "wild", fastest, close), "faster"),
        **{"slow": "no gain", "idle": "inactive", "large": "failed", "broken": "failed", "nans": "failed"},
    }
    rows = by_name(report)
    assert marked(report) == ["Compile UNet", close, fastest]
    assert rows[fastest]["speedup"] == pytest.approx(1 / (0.7 * 0.5 * 0.8))
    assert rows["Compile UNet"]["distance"] < 0.01 and rows["mild"]["distance"] < 0.25 < rows["wild"]["distance"]
    assert rows["large"]["reason"] == "memory ran out" and rows["idle"]["speedup"] is None
    assert (
        text.startswith("**Up to 3.57× as fast** with mild\\_and\\_faster + wild") and "difference, not quality" in text
    )


@pytest.mark.parametrize("sampler_name", ["euler", "dpmpp_2m", "euler_ancestral", "euler_cfg_pp", "heun"])
def test_the_error_of_a_call_is_free_of_drift(unet, with_levers, sampler_name):
    """The model predicts noise, so a gain of 1.1 is an error of 10% at every step, however far the picture drifts."""
    with_levers(tenth={"gain": 1.1, "share": 0.5})
    row = by_name(compare(unet, sampler_name=sampler_name)[1])["tenth"]
    assert (row["mean_call_error"], row["worst_call_error"]) == pytest.approx((0.1, 0.1), rel=2e-2)


def test_the_time_limit_holds_and_leaves_time_to_combine(unet, with_levers, session, monkeypatch):
    told = []
    monkeypatch.setattr(loaded("nodes.compare.node"), "announce", lambda _, phase: told.append(phase))
    with_levers(first={"gain": 1.01, "share": 0.9}, second={"gain": 1.02, "share": 0.5})
    report = compare(unet, minutes=2.0)[1]
    assert session.time.now <= 120 and outcomes(report)["second"] == "not tried"
    assert outcomes(report)["first + Compile UNet"] == "faster"
    assert told[0] == "Plain ComfyUI · at most 2 minutes left" and told[2] == "Plain ComfyUI · about 2 minutes left"
    assert report["settings"]["minutes_for_all"] == 3


def test_a_job_that_is_too_long_for_the_limit_is_told_at_once_and_goes_on(unet, with_levers, session):
    with_levers(first={"gain": 1.01, "share": 0.9})
    text, report = compare(unet.but(steps=40), minutes=5.0)
    assert text.startswith("**Nothing was compared** trying all needs about 19 minutes") and session.time.now < 10
    assert set(outcomes(report).values()) == {"not tried"}


@pytest.mark.parametrize(
    ("inputs", "steps"),
    [({"denoise": 0.5}, 4), ({"end_at_step": 3}, 3), ({"start_at_step": 2, "add_noise": "disable"}, 2)],
)
def test_a_part_of_the_schedule_is_sampled_as_the_hosts_sampler_does(
    unet, with_levers, session, monkeypatch, inputs, steps
):
    def keep(pipeline, *rest):
        latents.append((output := usual(pipeline, *rest)).latent["samples"])
        return output

    usual, latents, setup = session.run_once, [], unet.but(latent_image={"samples": noise(1, 4, 4, 4)})
    monkeypatch.setattr(session, "run_once", keep)
    with_levers(tenth={"gain": 1.1, "share": 0.5})
    text, report = compare(setup, **inputs)
    if "denoise" in inputs:
        expected = setup.but(**inputs).sample()
    else:
        named = {
            name: getattr(setup, name) for name in ("model", "positive", "negative", "latent_image", "steps", "cfg")
        }
        more = {"add_noise": "enable", "start_at_step": 0, "end_at_step": 99, "return_with_leftover_noise": "disable"}
        sampler = {"noise_seed": 1, "sampler_name": "euler", "scheduler": "normal"}
        expected = node("KSamplerAdvanced", **named, **sampler, **more | inputs)["samples"]
    assert report["settings"]["steps"] == steps and error(latents[3], expected) < TOLERANCE
    assert (
        ("distances have no scale" in text) == ("add_noise" in inputs) == (by_name(report)["tenth"]["distance"] is None)
    )


def test_cancel_keeps_what_was_measured(unet, with_levers, monkeypatch):
    kept = []
    monkeypatch.setattr(loaded("nodes.compare.node"), "publish", lambda _, result: kept.append(result))
    with_levers(first={"gain": 1.01, "share": 0.9}, second={"gain": 1.02})
    usual = Scaling.apply

    def cancelling(self, model, gain, **more):
        management.interrupt_current_processing(gain == 1.02)
        return usual(self, model, gain, **more)

    monkeypatch.setattr(Scaling, "apply", cancelling)
    with pytest.raises(management.InterruptProcessingException):
        compare(unet)
    (result,) = kept
    assert list(outcomes(result["report"]).values()) == ["plain", "faster", "faster", "not tried"]
    assert "Not tried: second, since the job was cancelled" in result["summary"]["notes"]
    assert result["summary"]["rest"].endswith("cancelled before all were tried")
    heading, *rows = csv.reader(loaded("nodes.benchmark.exports").csv_text(result["csv"]).splitlines())
    assert [row[heading.index("nodes")] for row in rows[1:3]] == ["QuickstepCompileUNet", "firs (gain 1.01, share 0.9)"]


@pytest.mark.usefixtures("session")
def test_the_real_levers_on_a_transformer(models):
    prepare(models)
    plain = plain_setup("flux").but(steps=4)
    before = plain.sample()
    rows = by_name(compare(plain)[1])
    assert 0.002 < rows["int8 weights"]["mean_call_error"] < 0.05 and 0 < rows["int8 weights"]["distance"] < 0.25
    assert rows["fp16 accumulation"]["outcome"] == "unavailable"
    if plain.model.load_device.type == "cpu":
        assert rows["Compile UNet"]["outcome"] == "inactive" and "on a CPU" in rows["Compile UNet"]["reason"]
    assert torch.equal(plain.sample(), before)


@pytest.mark.usefixtures("session")
def test_easy_cache_is_active_only_where_it_skips_a_step(unet):
    text, report = compare(unet.but(steps=8))
    row = by_name(report)["EasyCache 0.4"]
    assert row["worst_call_error"] > row["mean_call_error"] > 0
    assert "EasyCache (reuse\\_threshold 0.4, start\\_percent 0.15, end\\_percent 0.95, verbose False)" in text
    assert outcomes(compare(unet.but(steps=2))[1])["EasyCache 0.4"] == "inactive"


def test_a_lever_that_is_on_already_is_not_tried(unet, session):
    cached = unet.patched("EasyCache", reuse_threshold=0.2, start_percent=0.15, end_percent=0.95, verbose=False)
    rows = by_name(compare(cached)[1])
    assert (
        "a step cache already" in rows["EasyCache 0.2"]["reason"]
        and rows["int8 weights"]["reason"] == "the model is a UNet"
    )


@pytest.mark.usefixtures("traceable_cpu_attention")
def test_the_advanced_node_with_video_and_sound(with_levers):
    setup = family_setup("MiniMax H3")
    with_levers()
    loaded("nodes.compare.session").LEVERS.append(loaded("nodes.compare.levers").LEVERS[0])
    inputs = {
        "noise": node("RandomNoise", noise_seed=1),
        "guider": node("BasicGuider", model=setup.model, conditioning=setup.positive),
        "sampler": node("KSamplerSelect", sampler_name="euler"),
        "sigmas": torch.tensor([1.0, 0.6, 0.0]),
    }
    _, data = outputs("QuickstepCompareSpeedupsAdvanced", **inputs, latent_image=setup.latent_image, minutes=60.0)
    row = by_name(json.loads(data))["int8 weights"]
    assert 0 < row["mean_call_error"] < 0.1 and 0 < row["distance"] < 0.25 and inputs["noise"].seed == 1


def test_a_choice_with_inputs_of_its_own_is_named_as_on_the_page():
    (sparse,) = (each for each in loaded("nodes.compare.levers").LEVERS if each.node == "BlockSparseAttention")
    assert sparse.widgets().items() >= {"selection": "sol-attn", "selection.tau": 1.3, "start_percent": 0.2}.items()


def test_fp16_accumulation_is_on_only_during_the_models_call(unet):
    def watch(executor, *args, **kwargs):
        seen.append(torch.backends.cuda.matmul.allow_fp16_accumulation)
        return executor(*args, **kwargs)

    summing, seen = unet.but(steps=1).patched("QuickstepFp16Accumulation"), []
    summing.model.add_wrapper_with_key("diffusion_model", "test", watch)
    summing.sample()
    assert seen == [True] and not in_prompt(lambda: torch.backends.cuda.matmul.allow_fp16_accumulation)
