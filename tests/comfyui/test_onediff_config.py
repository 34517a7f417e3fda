"""OneDiff's compiler config, as people paste it, on back ends other than nexfort."""

import json
import re
import time

import pytest
import torch
from comfyui_quickstep.compile.config.onediff import KEYS, TOKENS
from comfyui_quickstep.compile.config.overrides import overridden
from comfyui_quickstep.compile.config.settings import Fusions, parse_settings
from comfyui_quickstep.compile.config.text import SettingsError
from hosting import FASTEST, QUICK, TOLERANCE, Setup, error, load_unet, loaded
from hypothesis import given, seed, settings
from hypothesis import strategies as st

CONFIG = {
    "mode": "cudagraphs:benchmark:max-autotune:low-precision:cache-all",
    "memory_format": "channels_last",
    "dynamic": True,
    "options": {
        "inductor.optimize_linear_epilogue": True,
        "overrides.conv_benchmark": True,
        "overrides.matmul_allow_tf32": True,
        "triton.fuse_attention_allow_fp16_reduction": False,
    },
}
CLEAN = json.dumps(CONFIG)
property_test = settings(max_examples=200, deadline=None, database=None)


def parsed(**config):
    return parse_settings(config=json.dumps(config))


def test_each_token_and_key_is_translated_and_also_kept():
    got = parse_settings(channels_last=False, cuda_graphs=False, config=CLEAN)
    assert (got.mode, got.options, got.dynamic) == ("max-autotune", (("epilogue_fusion", True),), "on")
    assert got.channels_last and got.cuda_graphs and got.wants_inductor
    assert len(got.overrides) == 5 and all(value for _, value in got.overrides)
    assert got.onediff.without_counterpart == ("triton.fuse_attention_allow_fp16_reduction",)
    assert ":".join(got.onediff.tokens) == CONFIG["mode"] and dict(got.onediff.options) == CONFIG["options"]


def test_options_win_over_tokens_and_our_own_keys_over_options():
    options = {"overrides.matmul_allow_tf32": False, "inductor.optimize_geglu": False, "cudagraphs": False}
    options |= {"cuda.fuse_qkv_projections": False, "inductor.options": {"coordinate_descent_tuning": False}}
    got = parsed(mode="O3:cudagraphs", options=options, fusions={"geglu": True})
    assert dict(got.overrides)["matmul_allow_tf32"] is False and not got.cuda_graphs
    assert got.options == (("coordinate_descent_tuning", False),) and got.fusions == Fusions(packed_qkv=False)


def test_tokens_that_ask_for_no_compiler_leave_auto_alone():
    got = parsed(mode="jit:disable-runtime-fusion:low-precision:cache-all")
    assert not got.wants_inductor and got.onediff.without_counterpart == ("jit", "disable-runtime-fusion")


def test_a_provider_may_have_onnx_runtimes_name():
    assert parsed(provider="TensorrtExecutionProvider").provider == "tensorrt"
    assert parsed(provider="DmlExecutionProvider").provider == "directml"


@pytest.mark.parametrize(
    "text",
    [
        f"'{CLEAN}'",
        f'"{CLEAN}"',
        f"--compiler-config '{CLEAN}' \\\n",
        f"--compiler-config={json.dumps(CLEAN)}",
        '"{}"'.format(CLEAN.replace('"', '""')),
        f"–compiler_config \\\r\n  ‘{CLEAN}’",
        repr(CONFIG),
        f"```json\n{CLEAN}\n```",
        CLEAN.replace("}", ",}") + ",",
        CLEAN.replace(" ", "\xa0").replace("channels_last", "torch.channels_last"),
        CLEAN.replace(" ", "\u202f").replace("-", "\u2010"),
        CLEAN.replace(" ", "\u3000").replace("-", "\u2212"),
        CLEAN.replace(":cache-all", ": Cache-All:"),
    ],
)
def test_pasted_forms_equal_the_clean_one(text):
    assert parse_settings(config=text) == parse_settings(config=CLEAN)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"mode": "cudagraph:benchmark"}, 'Did you mean "cudagraphs"'),
        ({"mode": ["O3"]}, "Unknown mode"),
        ({"options": {"overrides.conv_benchmarks": True}}, 'Did you mean "overrides.conv_benchmark"'),
        ({"options": {"overrides.conv_benchmark": "yes"}}, "must be true or false"),
        ({"options": {"inductor.max_autotune_cublaslt_algos": True}}, "must be a whole number"),
        ({"options": {"inductor.mode": "some/path"}}, "Unknown inductor.mode"),
        ({"options": {"dump_graph": True}}, '"dump_graph" is refused'),
        ({"options": {"inductor.options": "os.system"}}, "inductor.options must be an object"),
        ({"options": {"inductor.options": {"cpp.cxx": "sh"}}}, '"cpp.cxx" is refused'),
        ({"options": {"inductor.options": {"compile_threads": 9}}}, '"compile_threads" is refused'),
        ({"options": {"inductor.options": {"inductor.options": {}}}}, "Unknown option"),
        ({"options": {"inductor.options": {"max_autotune": True}, "max_autotune": False}}, "twice"),
        ({"provider": "tensorart"}, 'Did you mean "tensorrt"'),
    ],
)
@pytest.mark.parametrize("backend", ["auto", "nexfort"])
def test_refusals_hold_in_every_spelling(config, message, backend):
    for text in (json.dumps(config), f"--compiler-config '{config!r}'"):
        with pytest.raises(SettingsError, match=message):
            parse_settings(backend, config=text)


def test_no_key_takes_free_text():
    for name in KEYS:
        with pytest.raises(SettingsError):
            parsed(options={name: "some/path"})


@pytest.mark.parametrize(
    "text", ["'" + "[" * 17 + "'", "{'a':" * 17, "," * 60_000, "'\\" * 30_000, "," + " " * 60_000 + "x"]
)
def test_odd_long_text_is_refused_at_once(text):
    began = time.process_time()
    with pytest.raises(SettingsError):
        parse_settings(config=f"{{{text}")
    assert time.process_time() - began < 1


SWITCHES = [name for name in KEYS if not re.search(r"\.mode$|algos$|imprecise_acc$", name)]
CONFIGS = st.fixed_dictionaries(
    {"mode": st.lists(st.sampled_from(list(TOKENS)), min_size=1, max_size=5).map(":".join)},
    optional={
        "dynamic": st.sampled_from([True, False, None]),
        "memory_format": st.sampled_from(["channels_last", "contiguous_format"]),
        "options": st.dictionaries(st.sampled_from([*SWITCHES, "max_autotune"]), st.booleans(), max_size=5),
    },
)
HABITS = (
    lambda text: text.replace("true", "True").replace("false", "False").replace("null", "None"),
    lambda text: re.sub(r"(?<!\{)(\s*\})", r",\1", text),
    lambda text: re.sub(r'"([^"]*)"', r"“\1”", text),
    lambda text: text.replace('"', "'"),
    lambda text: f"'{text}'",
    lambda text: f"--compiler-config {text}",
    lambda text: f"\n {text}\n".replace("\n", "\r\n"),
    lambda text: f"\ufeff{text}",
)


@seed(6)
@property_test
@given(CONFIGS, st.sets(st.sampled_from(range(len(HABITS)))), st.sampled_from([str.upper, str.lower, str.title]))
def test_any_mix_of_habits_gives_the_clean_settings(config, habits, case):
    text = json.dumps({**config, "mode": case(config["mode"])}, indent=1)
    for index in sorted(habits):
        text = HABITS[index](text)
    assert parse_settings(config=text) == parsed(**config)


@seed(6)
@property_test
@given(st.integers(0, len(CLEAN)), st.integers(0, 12), st.text("{}[]\"'\\,: -“’0e.Truenl\ufeff\x00", max_size=6))
def test_damaged_text_gives_settings_or_a_short_message(place, dropped, inserted):
    try:
        got = parse_settings(config=CLEAN[:place] + inserted + CLEAN[place + dropped :])
    except SettingsError as error:
        assert 10 < len(str(error)) < 400 and "\n" not in str(error)
    else:
        assert set(got.onediff.tokens) <= set(TOKENS) and set(dict(got.onediff.options)) <= set(KEYS)


def switches():
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    old = cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32, matmul.allow_fp16_reduced_precision_reduction
    new = (matmul.fp32_precision, cudnn.conv.fp32_precision) if hasattr(cudnn, "conv") else None
    return old, new, torch.get_float32_matmul_precision()


@pytest.mark.parametrize("value", [True, False])
def test_overrides_end_with_the_call_even_if_it_fails(value):
    before = switches()
    with pytest.raises(KeyError), overridden((name, value) for name, _ in parse_settings(config=CLEAN).overrides):
        assert switches()[0] == (value,) * 4
        raise KeyError
    assert switches() == before


@pytest.mark.fills_the_gpu
def test_in_comfyui_overrides_hold_inside_our_calls_and_the_status_names_the_rest(monkeypatch):
    """cuDNN's search takes nearly all of the card for a moment, so Dynamic VRAM may evict the weights."""
    block, seen = loaded("compile.modeling.blocks").ResidualBlock, set()
    usual = block.__call__
    monkeypatch.setattr(block, "__call__", lambda *inputs: seen.add(torch.backends.cudnn.benchmark) or usual(*inputs))
    config = {**CONFIG, "mode": CONFIG["mode"] + ":freezing", **json.loads(QUICK or "{}")}
    plain, before = Setup.of(load_unet()), switches()
    fast = plain.compiled(backend="fused", config=f"--compiler-config '{config}'")
    assert error(fast.sample(), plain.sample()) < TOLERANCE
    is_evicted = "does not fit in free memory" in fast.status.line()
    assert fast.paths == {FASTEST} or (is_evicted and fast.paths <= {"fused", FASTEST}), fast.status.line()
    assert seen == {True} and switches() == before
    assert "no counterpart outside nexfort: freezing, triton.fuse_attention_allow_fp16_reduction" in fast.status.notes
    assert "reads them): mode, dynamic, inductor.optimize_linear_epilogue" in fast.status.line()
