"""The Benchmark's arithmetic and words, on timings whose answer is known."""

import csv
import io
import json
import math
import random
import time

import pytest
import torch
from comfyui_quickstep.bench.places import PACK
from comfyui_quickstep.compile.status import formatting
from comfyui_quickstep.nodes.benchmark.comparison import gain, noise
from comfyui_quickstep.nodes.benchmark.difference import latent_error, psnr, ssim
from comfyui_quickstep.nodes.benchmark.exports import csv_rows, csv_text, markdown
from comfyui_quickstep.nodes.benchmark.files import SaveNameError, save_name
from comfyui_quickstep.nodes.benchmark.records import Measurement, Memory, Route, Shape, Timing, Trial
from comfyui_quickstep.nodes.benchmark.report import make_report
from comfyui_quickstep.nodes.benchmark.summary import summarise
from comfyui_quickstep.nodes.benchmark.sweep import Size, SweepError, parse_sweep
from comfyui_quickstep.nodes.machine import describe_machine
from hosting import noise as random_tensor
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

CLEAN = [Size(768, 768), Size(512, 768, 4)]
SETTINGS = {"model": "SD15", "dtype": "float16", "seed": "1", "steps": 20, "cfg": 7.0, "runs": 3, "baseline": "plain"}


def side(*step_ms, first=None, ready=0.0, vae=None, latent=1.0, notes=()):
    timed = [Timing([ms] * 19, ms / 50, vae) for ms in step_ms]
    route, memory = Route("Fused kernels", None, None, "built", ready, list(notes)), Memory(2**31, 2**30)
    first = timed[0] if first is None else Timing([1.0], first)
    return Measurement(first, memory, route, timed, memory, route, [torch.full((4,), latent)])


def report_of(model, baseline, batch=1, differing=("model",)):
    chosen = {**SETTINGS, "sampler_name": "euler", "scheduler": "normal"}
    trial = Trial(Shape(512, 512, None, batch), model, baseline, differing_parts=frozenset(differing))
    return make_report([trial], chosen, describe_machine(torch.device("cpu")))


def line(model, baseline, batch=1):
    return "{headline} {rest}".format(**summarise(report_of(model, baseline, batch)))


@pytest.mark.parametrize(
    "text",
    [
        "768x768, 512x768 x4",
        "768x768, 512×768 x4",
        "  768 X 768 ;\t512 * 768 X 4 , ",
        "768x768\r\n\r\n512x768x4\n",
        "768x768 512x768 ×4",
        "768, 512 by 768 batch 4",
        "768px x 768px, 512x768 Batch Size: 4",
        "\ufeff７６８ｘ７６８，512\u00a0x\u200b768\u2009x4",
        "768х768, 512x768 x4, 768x768",
    ],
)
def test_a_sweep_is_read_as_people_type_it(text):
    assert parse_sweep(text) == CLEAN


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("1,280², 512x512 x4,768**2", [(1280, 1280), (512, 512, 4), (768, 768)]),
        ("512², 768^2 x4, 1,024²", [(512, 512), (768, 768, 4), (1024, 1024)]),
        ("1920x1,080", [(1920, 1080)]),
        ("1,024x1,280, 2,560 x 1,440 x2", [(1024, 1280), (2560, 1440, 2)]),
        ("512x512, batch 4", [(512, 512, 4)]),
        ("512x512, batch 2, 4, 768x768, Batch size: 8", [(512, 512, 2), (512, 512, 4), (768, 768, 8)]),
        ("512x512\nbatch 4", [(512, 512), (None, None, 4)]),
        ("512x512x2,768x768,64,128", [(512, 512, 2), (768, 768), (64, 64), (128, 128)]),
        ("768x2,512x512 batch 4,640", [(768, 768, 2), (512, 512, 4), (640, 640)]),
    ],
)
def test_a_sweep_gets_its_plain_meaning(text, sizes):
    assert parse_sweep(text) == [Size(*size) for size in sizes]


SIDES = st.integers(100, 9999)


@settings(database=None, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(SIDES, SIDES, st.none() | st.integers(1, 64)), max_size=8),
    st.sampled_from(["{}x{}", "{} × {}", "{}px by {}px", "{:,}x{:,}", "{:,} * {:,}"]),
    st.sampled_from([" x{}", "x{}", " batch {}", ", batch {}", " Batch size: {}"]),
    st.sampled_from([", ", "; ", "\n", "\r\n"]),
)
def test_any_spelling_of_a_sweep_gives_its_sizes_or_a_message(sizes, size, batch, between):
    text = between.join(size.format(*each) + (batch.format(each[2]) if each[2] else "") for each in sizes)
    try:
        assert parse_sweep(text) == list(dict.fromkeys(Size(*each) for each in sizes))
    except SweepError as error:
        assert "one number or two" in str(error) or "after several sizes" in str(error)
        assert "," in size + batch


def test_a_sweep_may_leave_things_out():
    assert parse_sweep(None) == parse_sweep(" ,\n") == []
    assert parse_sweep("x4, batch 2, 768 x4") == [Size(batch=4), Size(batch=2), Size(768, 768, 4)]


def test_a_batch_size_is_not_taken_for_pixels():
    assert parse_sweep("768 x16, 64x32, 512 x768") == [Size(768, 768, 16), Size(64, 32), Size(512, 768)]
    assert parse_sweep("batch 16, 32, 768") == [Size(batch=16), Size(batch=32), Size(768, 768)]
    assert parse_sweep("512x768 x2, 4") == [Size(512, 768, 2), Size(512, 768, 4)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("512x512, large", '"large", which is not a size'),
        ("512x", "not a size"),
        ("-512x512", "not a size"),
        ("512.5x512", "not a size"),
        ("16x512x512", "the batch size comes last"),
        ("81 x 832 x 480", "the batch size comes last"),
        ("512³", "not part of a size"),
        ("512x512²", "both an x and a ²"),
        ("512x512½", "not part of a size"),
        ("1920x1 080", "starts with 0"),
        ("1440x2,560", "may be one number or two"),
        ("512x512, 768x768, batch 4", "after several sizes"),
        ("512x99999", "height must be from 16 to 16384"),
        ("512x512 x0", "batch size must be from 1 to 4096"),
        pytest.param("9" * 1000, "width must be", id="long"),
        pytest.param("512x512, " * 10**6, "2000 is the most", id="endless"),
        pytest.param(",".join(str(64 + 8 * n) for n in range(40)), "40 sizes, and 32 is the most", id="many"),
    ],
)
def test_a_bad_sweep_names_its_cause(text, cause):
    with pytest.raises(SweepError, match=cause):
        parse_sweep(text)


@settings(database=None, deadline=None, derandomize=True)
@given(st.text() | st.text("0123456789x× ,²\nbatch"))
def test_any_sweep_gives_valid_sizes_or_a_message(text):
    try:
        sizes = parse_sweep(text)
    except SweepError as error:
        assert str(error).startswith("The sweep")
    else:
        assert all(size.batch or min(size.width, size.height) >= 16 for size in sizes)


@pytest.mark.parametrize(
    ("text", "name"),
    [("  ", ""), (' "runs\\my card.JSON" ', "runs/my card"), ("runs//a", "runs/a"), ("runs/", "runs/benchmark")],
)
def test_a_name_to_save_as_is_tidied(text, name):
    assert save_name(text) == save_name(f"\ufeff“{text}”") == save_name(f"'{text}'") == name


@pytest.mark.parametrize("text", ["../up", "a/../../up", "/tmp/x", "C:\\x", "what?", "a\nb", "é" * 150])
def test_a_name_that_cannot_be_saved_is_refused(text):
    with pytest.raises(SaveNameError):
        save_name(text)


def test_the_verdict_gives_the_gain_and_when_it_has_paid():
    # A run takes 1 s against 0.2 s, and the first 9 s more: (9 + 0.8) / 0.8 = 12.25 runs.
    plain, fast = side(50, 50.2, 49.8), side(10, 10.1, 9.9, first=10.0)
    assert line(fast, plain) == "5.00× as fast per step, 5.00× as fast end to end · pays off after 13 images"
    assert line(fast, plain, batch=4).endswith("after 52 images")
    assert line(side(10, 10, 10), plain).endswith("pays off at once")
    assert line(plain, side(10, 10, 10)) == "5.00× as slow per step, 5.00× as slow end to end"


def test_a_cold_baseline_does_not_hide_the_warm_up():
    assert line(side(10, 10, first=6.0, ready=5.0), side(50, 50, first=20.0)).endswith("after 7 images")


def test_a_difference_within_the_noise_is_no_gain():
    assert line(side(49, 49, 49), side(50, 50, 50)) == "No gain within the noise of ±3%"
    assert line(side(45, 45, 45), side(50, 50, 50)).startswith("1.11× as fast")


def test_noise_that_could_hide_a_gain_is_told_apart():
    ours, theirs = side(38, 45, 55), side(42, 50, 60)
    assert line(ours, theirs).startswith("Too noisy to tell with noise of")
    step = report_of(ours, theirs)["results"][0]["comparison"]["step"]
    assert (step["outcome"], step["finding"]) == ("no gain", "too noisy")


def test_a_noisy_result_makes_no_claim_about_its_warm_up():
    tables = summarise(report_of(side(38, 45, 55), side(42, 50, 60)))["tables"]
    assert "never" not in str(tables) and "do not show whether" in str(tables)


def test_the_same_decode_on_both_sides_shows_how_far_the_machine_has_drifted():
    ours, theirs = side(10, 10, 10, vae=1.0), side(10.2, 10.2, 10.2, vae=1.7)
    assert line(ours, theirs).startswith("Too noisy to tell")
    assert "as fast" in summarise(report_of(ours, theirs, differing=("model", "vae")))["headline"]


def test_a_name_may_hold_the_date(monkeypatch):
    monkeypatch.setattr(time, "localtime", lambda: (2027, 3, 9, 14, 5, 0))
    assert save_name("%date:yyyy-MM-dd%/day %date:d.M.yy hhmm%") == "2027-03-09/day 9.3.27 1405"


def test_a_difference_between_two_runs_of_the_same_code_is_not_credited():
    ours, theirs = side(40, 40, 40), side(50, 50, 50)
    report = report_of(ours, theirs, differing=())
    step = report["results"][0]["comparison"]["step"]
    assert (step["outcome"], step["finding"]) == ("faster", "same code")
    assert (
        "{headline} {rest}".format(**summarise(report)) == "The same code ran on both sides, so any difference is noise"
    )
    ours, theirs = side(40, 40, 40, vae=0.5), side(50, 50, 50, vae=2.0)
    assert summarise(report_of(ours, theirs, differing=["vae"]))["rest"].startswith(
        "end to end, the same code per step"
    )


def test_chance_is_rarely_called_a_gain():
    chooser = random.Random(0)
    for runs in (2, 3, 10):
        pairs = [[[chooser.lognormvariate(0, 0.1) for _ in range(runs)] for _ in "ab"] for _ in range(400)]
        assert sum(gain(*pair, noise(*pair))["outcome"] != "no gain" for pair in pairs) < 0.06 * len(pairs)


def test_a_faster_vae_alone_is_a_gain_end_to_end():
    summary = summarise(report_of(side(50, 50, vae=0.5), side(50, 50, vae=2.0), differing=("model", "vae")))
    assert "{headline} {rest}".format(**summary).startswith("2.00× as fast end to end, no gain per step")


@pytest.mark.parametrize("latent", [1.5, math.nan])
def test_another_result_is_flagged_and_the_json_stays_valid(latent):
    model, baseline = side(10, 10, latent=latent), side(50, 50)
    assert line(model, baseline).endswith("the result differs")
    assert json.loads(json.dumps(report_of(model, baseline), allow_nan=False))["version"] == 1


def test_differences_match_their_definitions():
    picture = random_tensor(1, 40, 48, 3).sigmoid()
    other = (picture + 0.1 * random_tensor(1, 40, 48, 3, seed=1)).clamp(0, 1)
    assert latent_error([picture * 1.25], [picture]) == pytest.approx(0.25)
    assert latent_error([picture], [picture[:, 1:]]) is None
    assert psnr(picture + 0.01, picture) == pytest.approx(40, abs=1e-3)
    assert psnr(picture, picture) is None
    assert ssim(picture[:, :4], picture[:, :4]) == pytest.approx(1)

    def blur(values):
        return gaussian_filter(values, (1.5, 1.5, 0), truncate=3.5)[5:-5, 5:-5]

    x, y = picture[0].double().numpy(), other[0].double().numpy()
    luminance = (2 * blur(x) * blur(y) + 1e-4) / (blur(x) ** 2 + blur(y) ** 2 + 1e-4)
    variances = blur(x * x) - blur(x) ** 2 + blur(y * y) - blur(y) ** 2
    structure = (2 * (blur(x * y) - blur(x) * blur(y)) + 9e-4) / (variances + 9e-4)
    assert ssim(picture, other) == pytest.approx((luminance * structure).mean())


def test_numbers_keep_three_digits():
    assert list(map(formatting.number, (0, 0.01234, 6.254, 9.999, 160.4, 12345))) == [
        *("0", "0.0123", "6.25", "10.0", "160", "12345")
    ]
    assert list(map(formatting.seconds, (0.0123, 0.9999, 75.0))) == ["12.3 ms", "1.00 s", "75.0 s"]


def test_text_stays_text_in_markdown_and_csv():
    note = '=1+1, "a"\n<b>|[x](y)'
    report = report_of(side(10, 10, notes=[note]), side(50, 50))
    assert '- Quickstep: =1+1, "a" \\<b\\>\\|\\[x\\](y)\n' in markdown(summarise(report))
    assert [row["notes"] for row in csv.DictReader(io.StringIO(csv_text(csv_rows(report))))] == ["", "'" + note]
    assert csv_text([["+1", "-a", "@a", " =a", "-1.5", "a;=1"]]) == "'+1,'-a,'@a,' =a,-1.5,\"a;=1\"\r\n"


def test_every_field_and_column_is_documented():
    def keys(value):
        if isinstance(value, list):
            return {key for each in value for key in keys(each)}
        return {*value, *keys(list(value.values()))} if isinstance(value, dict) else set()

    report, page = report_of(side(10, vae=1.0), side(50, vae=1.0)), (PACK / "docs/benchmark.md").read_text("utf-8")
    assert [name for name in keys(report) | set(csv_rows(report)[0]) if f"`{name}`" not in page] == []
