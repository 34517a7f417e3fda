"""The Benchmark node, in the real ComfyUI."""

import csv
import json
import time
from pathlib import Path
from types import SimpleNamespace

import comfy.model_management
import folder_paths
import nodes
import pytest
import torch
from families import family_setup
from hosting import (
    DEFAULTS,
    ON_GPU,
    QUICK,
    SIZE,
    TOLERANCE,
    Setup,
    conditioning,
    error,
    load_unet,
    loaded,
    model_file,
    node,
    outputs,
)
from PIL import Image
from transformer_setups import COMPILED_LABEL, compiled, prepare
from transformer_setups import TOLERANCE as BLOCK_TOLERANCE

PLAIN, FAST = "Without Quickstep", "Fused kernels" + " + CUDA graph" * ON_GPU


def benchmark(setup, runs=1, sampler_name="euler", **more):
    """The latent, the Markdown and the report."""
    inputs = {name: value for name, value in vars(setup).items() if name != "denoise"}
    latent, text, data = outputs(
        "QuickstepBenchmark", **inputs, sampler_name=sampler_name, scheduler="normal", runs=runs, **more
    )
    return latent["samples"], text, json.loads(data)


def around_each_call(setup, before):
    """As another pack's node would patch the model. `before` gets the input of each call."""

    def wrapper(apply_model, call):
        before(call["input"])
        return apply_model(call["input"], call["timestep"], **call["c"])

    model = setup.model.clone()
    model.set_model_unet_function_wrapper(wrapper)
    return setup.but(model=model)


def without_the_model(setup, seconds=0.0):
    """Takes `seconds` in place of the model, so that the machine's load does not matter."""
    model = setup.model.clone()
    model.set_model_unet_function_wrapper(lambda _, call: time.sleep(seconds) or call["input"] * 0.5)
    return setup.but(model=model, cfg=1.0)


@pytest.fixture(scope="module")
def plain():
    return Setup.of(load_unet())


@pytest.fixture(scope="module")
def vae():
    return node("VAELoader", vae_name=model_file("vae/sd15"))


def test_the_inputs_and_outputs_keep_their_order():
    kind = nodes.NODE_CLASS_MAPPINGS["QuickstepBenchmark"]
    assert [*kind.INPUT_TYPES()["required"], *kind.INPUT_TYPES()["optional"]] == [
        *("model", "positive", "negative", "latent_image", "seed", "steps", "cfg", "sampler_name", "scheduler", "runs"),
        *("vae", "baseline", "sweep", "save_as"),
    ]
    assert list(kind.RETURN_TYPES) == ["LATENT", "STRING", "STRING"]


def test_it_compares_with_the_same_model_and_lora_uncompiled(plain):
    styled = plain.patched("LoraLoaderModelOnly", lora_name=model_file("loras/small-sd15"), strength_model=4.0)
    fast = styled.compiled()
    latent, text, report = benchmark(fast, runs=2)
    (result,) = report["results"]
    assert (result["baseline"]["path"], result["model"]["path"]) == (PLAIN, FAST)
    assert result["comparison"]["latent_error"] == pytest.approx(error(latent, styled.sample()), rel=0.5)
    assert result["comparison"]["latent_error"] < TOLERANCE < error(latent, plain.sample())
    assert error(latent, fast.sample()) < 1e-6
    assert (result["width"], result["height"], result["batch"]) == (SIZE, SIZE, 1)
    assert result["model"]["first_run"]["warm_up"] in ("built", "cached", "warm")
    for side in (result["baseline"], result["model"]):
        assert len(side["each_step_ms"]) == plain.steps - 1
        assert 0 < side["step_ms"]["min"] <= side["step_ms"]["max"] < side["end_to_end_seconds"]["max"] * 1000
        assert side["peak_ram_bytes"] > 10**8
        assert (side["peak_gpu_bytes"] is not None) == ON_GPU
    assert f"| Path | {PLAIN} | {FAST} |" in text


@pytest.mark.thorough
def test_the_baseline_has_the_plain_vae_and_controlnet(plain, vae):
    control = node("ControlNetLoader", control_net_name=model_file("controlnet/small-sd15"))
    positive, negative = outputs(
        "ControlNetApplyAdvanced",
        positive=plain.positive,
        negative=plain.negative,
        control_net=node("QuickstepCompileControlNet", control_net=control, config=QUICK, **DEFAULTS),
        image=torch.rand(1, SIZE, SIZE, 3),
        strength=1.0,
        start_percent=0.0,
        end_percent=1.0,
    )
    fast_vae = node("QuickstepCompileVAE", vae=vae, config=QUICK, **DEFAULTS)
    (result,) = benchmark(plain.but(positive=positive, negative=negative, steps=2), vae=fast_vae)[2]["results"]
    paths = {
        name: [result[name][key] for key in ("path", "controlnet_path", "vae_path")] for name in ("baseline", "model")
    }
    assert paths == {"baseline": [PLAIN, None, None], "model": [PLAIN, FAST, "Fused kernels"]}
    assert 0 < result["comparison"]["latent_error"] < TOLERANCE
    assert result["comparison"]["psnr_db"] > 30 and result["comparison"]["ssim"] > 0.98
    assert 0 < result["model"]["vae_seconds"]["median"] < result["model"]["end_to_end_seconds"]["median"]


def test_a_connected_baseline_with_a_known_delay_is_timed_right(plain):
    _, text, report = benchmark(without_the_model(plain, 0.1), runs=3, baseline=without_the_model(plain, 0.3).model)
    (result,) = report["results"]
    assert 100 <= result["model"]["step_ms"]["median"] < 140
    assert 300 <= result["baseline"]["step_ms"]["median"] < 340
    assert (report["settings"]["baseline"], result["comparison"]["step"]["outcome"]) == ("connected", "faster")
    assert result["comparison"]["latent_error"] == 0
    assert "| Measured | Baseline | Model |" in text


def test_a_model_that_is_not_compiled_is_measured_alone_even_in_one_step(plain):
    latent, text, report = benchmark(plain.but(steps=1))
    (result,) = report["results"]
    assert result["baseline"] is result["comparison"] is report["settings"]["baseline"] is None
    assert result["model"]["its_per_second"] > 0
    assert torch.equal(latent, plain.but(steps=1).sample())
    assert "nothing to compare" in text


def test_a_sweep_samples_each_size_and_outlives_one_that_fails(plain):
    seen = set()

    def look(latent):
        if latent.shape[-1] == 5:
            raise torch.OutOfMemoryError("CUDA out of memory")
        seen.add(tuple(latent.shape))

    setup = around_each_call(plain, look).but(steps=2, cfg=1.0)
    latent, text, report = benchmark(setup, sweep=f"40x40, 50×32 X2\n{SIZE}x{SIZE}")
    sizes = [(each["width"], each["height"], each["batch"], each["error"]) for each in report["results"]]
    assert sizes == [(SIZE, SIZE, 1, None), (40, 40, 1, "memory ran out"), (48, 32, 2, None)]
    assert seen == {tuple(latent.shape), (2, 4, 4, 6)}
    assert "At 40×40: memory ran out" in text


def test_a_video_keeps_its_frames():
    text = conditioning(1, 20, 4096)
    setup = Setup(load_unet("small-wan"), text, text, {"samples": torch.zeros(1, 16, 3, 8, 12)}, steps=2, cfg=1.0)
    latent, _, report = benchmark(setup, baseline=setup.model, sweep="64x32")
    sizes = [(each["width"], each["height"], each["latent_frames"]) for each in report["results"]]
    assert sizes == [(96, 64, 3), (64, 32, 3)]
    assert report["results"][1]["comparison"]["latent_error"] == 0
    assert torch.equal(latent, setup.sample())


def findings(report):
    return [report["results"][0]["comparison"][name]["finding"] for name in ("step", "end_to_end")]


def test_noise_is_not_credited_where_both_sides_ran_the_same_code(plain, vae):
    short = plain.but(steps=2)
    fell_back = without_the_model(short).compiled()
    assert findings(benchmark(fell_back)[2]) == ["same code"] * 2 and fell_back.status.gain is None
    assert findings(benchmark(fell_back, baseline=fell_back.model.parent)[2]) == ["same code"] * 2
    assert findings(benchmark(fell_back, baseline=without_the_model(short).model)[2])[0] != "same code"
    fast_vae = node("QuickstepCompileVAE", vae=vae, config=QUICK, **DEFAULTS)
    step, total = findings(benchmark(without_the_model(short), vae=fast_vae)[2])
    assert step == "same code" != total


@pytest.mark.parametrize("family", ["MiniMax H3", pytest.param("LTX-2", marks=pytest.mark.slow)])
@pytest.mark.thorough
def test_a_guider_with_custom_sigmas_samples_video_and_sound(family, models):
    prepare(models)
    plain = family_setup(family)
    fast, sigmas = compiled(plain, build=False, fullgraph=False), torch.tensor([1.0, 0.7, 0.2, 0.0])
    inputs = {"noise": node("RandomNoise", noise_seed=3), "sampler": node("KSamplerSelect", sampler_name="heun")}
    inputs |= {"sigmas": sigmas, "latent_image": plain.latent_image}
    guiders = [node("BasicGuider", model=each.model, conditioning=plain.positive) for each in (plain, fast)]
    vae = SimpleNamespace(decode=lambda video: video[:, :3].movedim(1, -1).repeat(1, 4, 1, 1, 1).sigmoid())
    vae.first_stage_model = torch.nn.Identity()
    latent, text, data = outputs(
        "QuickstepBenchmarkAdvanced", **inputs, guider=guiders[1], runs=1, vae=vae, sweep="x2" * (family == "LTX-2")
    )
    expected = node("SamplerCustomAdvanced", **inputs, guider=guiders[0])
    for ours, theirs in zip(latent["samples"].unbind(), expected["samples"].unbind(), strict=True):
        assert error(ours, theirs) < BLOCK_TOLERANCE
    report = json.loads(data)
    for result in report["results"]:
        assert (result["baseline"]["path"], result["model"]["path"], result["latent_frames"]) == (
            PLAIN,
            COMPILED_LABEL,
            3,
        )
        assert result["comparison"]["latent_error"] < BLOCK_TOLERANCE and result["comparison"]["ssim"] > 0.99
    assert guiders[1].model_patcher is fast.model and report["settings"]["steps"] == 3
    assert "heun, custom sigmas, Guider\\_Basic, seed 3" in text
    step_ms = report["results"][0]["model"]["step_ms"]["median"]
    assert fast.status.gain.ours_ms == pytest.approx(step_ms, rel=1e-3)


def test_a_video_offers_frames_from_its_first_to_its_last():
    video = torch.arange(81.0).view(1, 81, 1, 1, 1).expand(1, 81, 8, 8, 3) / 255
    pictures = loaded("nodes.benchmark.sampling")._a_few(video)
    frames = loaded("nodes.benchmark.files").keep_frames([pictures, pictures])
    assert [frame["label"] for frame in frames[::3]] == ["Frame 1 of 81", "Frame 41 of 81", "Frame 81 of 81"]
    with Image.open(Path(folder_paths.get_temp_directory(), frames[3]["pictures"][1]["file"])) as kept:
        assert kept.getpixel((0, 0)) == (40, 40, 40)
    assert len(pictures.compared) == 4


def test_no_node_starts_the_profiler(plain):
    """It slows all later work in the process."""
    seen = []
    benchmark(
        around_each_call(plain.but(steps=1), lambda _: seen.append(torch.autograd._profiler_enabled())).compiled()
    )
    assert seen and not any(seen)


def test_reports_are_saved_under_new_numbers(plain):
    reports = [benchmark(plain.but(steps=1), save_as=" my runs\\card ")[2] for _ in range(2)]
    folder = Path(folder_paths.get_output_directory(), "my runs")
    assert [json.loads(file.read_text("utf-8")) for file in sorted(folder.glob("card_*.json"))] == reports
    with (folder / "card_00002.csv").open(newline="", encoding="utf-8") as file:
        (row,) = csv.DictReader(file)
    assert float(row["step_ms_median"]) == reports[1]["results"][0]["model"]["step_ms"]["median"]


def test_a_rounded_size_is_said_and_the_compile_node_ends_with_the_main_sizes_gain(plain):
    fast = plain.but(steps=2).compiled()
    _, text, report = benchmark(fast, sweep="44x44")
    assert "44×44 ran as 40×40" in text
    assert fast.status.gain.ours_ms == pytest.approx(report["results"][0]["model"]["step_ms"]["median"], rel=1e-3)


def test_a_number_of_frames_is_not_taken_for_a_batch_of_videos():
    with pytest.raises(ValueError, match="x81, which is a batch size and not a number of frames"):
        benchmark(family_setup("Wan text-to-video"), sweep="832x480x81")


def test_a_name_may_hold_the_size(plain):
    benchmark(without_the_model(plain), save_as="sized_%width%x%height%")
    assert Path(folder_paths.get_output_directory(), f"sized_{SIZE}x{SIZE}_00001.json").is_file()


def test_a_measurement_outlives_files_that_cannot_be_written(plain, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    for getter in ("get_output_directory", "get_temp_directory"):
        monkeypatch.setattr(folder_paths, getter, lambda: str(tmp_path / "file"))
    vae = SimpleNamespace(decode=lambda _: torch.rand(1, 16, 16, 3))
    _, text, report = benchmark(without_the_model(plain), vae=vae, save_as="r")
    assert report["results"][0]["model"]["its_per_second"] > 0
    assert "The pictures could not be kept: " in text and "The report could not be saved as r: " in text


def test_steps_that_are_reported_in_groups_share_their_time(plain):
    report = benchmark(without_the_model(plain, 0.03).but(steps=6), sampler_name="dpm_fast")[2]
    side = report["results"][0]["model"]
    assert len(side["each_step_ms"]) == 5
    assert 25 < side["step_ms"]["median"] < side["end_to_end_seconds"]["median"] * 1000 / 5


def test_bad_text_is_refused_before_any_sampling(plain):
    calls = []
    validate = nodes.NODE_CLASS_MAPPINGS["QuickstepBenchmark"].validate_inputs
    for name, text, words in (("sweep", "huge", "not a size"), ("save_as", "../report", "inside the output folder")):
        with pytest.raises(ValueError, match=f"^{name}: .*{words}"):
            validate(**{name: text})
    assert validate(sweep=None, save_as=None) is True
    with pytest.raises(ValueError, match="inside the output folder"):
        benchmark(around_each_call(plain, calls.append), save_as="../report")
    assert calls == []


def test_cancel_stops_it_within_a_step_even_in_the_sweep(plain):
    calls = []

    def cancel(latent):
        if latent.shape[-1] == 4:
            calls.append(latent)
            comfy.model_management.interrupt_current_processing()

    with pytest.raises(comfy.model_management.InterruptProcessingException):
        benchmark(around_each_call(plain, cancel).but(steps=2), sweep="32x32, 48x48")
    assert len(calls) == 1
