"""Widgets and `config` text become one settings object, or a message that names the cause."""

import json
import time
from dataclasses import replace

import pytest
from comfyui_quickstep.compile.config.inductor_options import ALLOWED
from comfyui_quickstep.compile.config.onediff import KEYS, TOKENS, OneDiff
from comfyui_quickstep.compile.config.settings import Fusions, Settings, parse_settings
from comfyui_quickstep.compile.config.text import SettingsError
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from torch._inductor import config as inductor


@pytest.mark.parametrize("text", ["", "  \r\n", "{}", "\ufeff{}", '{"mode": null}', None])
def test_an_empty_config_gives_the_defaults(text):
    assert parse_settings(config=text) == Settings()


def test_null_means_the_default_at_any_depth():
    config = {"fusions": {"geglu": None}, "options": {"inductor.options": None, "max_autotune": None}}
    assert parse_settings(None, None, None, None, None, json.dumps(config)) == Settings()


def test_true_and_false_may_be_text():
    assert parse_settings(cuda_graphs="False", config='{"dynamic": "true"}') == Settings(
        cuda_graphs=False, dynamic="on"
    )


def test_config_wins_over_the_widgets():
    config = {"mode": "Max-Autotune ", "memory_format": "contiguous_format", "dynamic": False, "fullgraph": True}
    text = json.dumps({**config, "fusions": {"geglu": False}, "options": {"epilogue_fusion": False}})
    assert parse_settings(mode="reduce-overhead", dynamic="on", cuda_graphs=False, config=text) == Settings(
        mode="max-autotune",
        options=(("epilogue_fusion", False),),
        channels_last=False,
        cuda_graphs=False,
        dynamic="off",
        fullgraph=True,
        fusions=Fusions(geglu=False),
        onediff=OneDiff(tokens=("max-autotune",), inductor_options=(("epilogue_fusion", False),)),
    )


@pytest.mark.parametrize(
    ("inputs", "inductor"),
    [
        ({}, False),
        ({"mode": "max-autotune"}, True),
        ({"config": '{"options": {"max_autotune": true}}'}, True),
        ({"backend": "fused", "mode": "max-autotune"}, False),
        ({"backend": "inductor"}, True),
    ],
)
def test_a_mode_or_options_turn_auto_into_inductor(inputs, inductor):
    assert parse_settings(**inputs).wants_inductor is inductor


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"mod": "default"}', 'Did you mean "mode"'),
        ('{"mode": "max-autotun"}', 'Did you mean "max-autotune"'),
        ('{"memory_format": "channel_last"}', 'Did you mean "channels_last"'),
        ('{"fusions": {"groupnorm": false}}', 'Did you mean "group_norm"'),
        ('{"options": {"max_autotun": true}}', 'Did you mean "max_autotune"'),
        ('{"options": {"max_autotune": "yes"}}', "must be true or false"),
        ('{"backend": "nexfort"}', '"backend" is an input of the node'),
        ('{"fullgraph": 1}', "fullgraph must be true or false"),
        ('{"fusions": []}', "fusions must be an object"),
        ('{"mode": "default", "mode": "default"}', "twice"),
        ('{"mode" "default"}', "line 1, column 9"),
        ("[1]", "must be a JSON object"),
        ('{"options": {"max_fusion_size": NaN}}', "not a number"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(SettingsError, match=message):
        parse_settings(config=text)


@pytest.mark.parametrize(
    "name",
    [
        "cpp.cxx",
        "post_grad_custom_post_pass",
        "trace.debug_dir",
        "fx_graph_remote_cache",
        "compile_threads",
        "cuda.cuda_cxx",
        *("autotune_in_subproc", "save_args", "profile_bandwidth", "rocm.save_temps"),
        *("size_asserts", "assert_indirect_indexing"),
    ],
)
@pytest.mark.parametrize("value", ["text", True, 2])
def test_options_that_reach_outside_are_refused_by_name(name, value):
    with pytest.raises(SettingsError, match=f'"{name}" is refused'):
        parse_settings(config=json.dumps({"options": {name: value}}))


def test_no_option_takes_free_text():
    for name in inductor._config:
        with pytest.raises(SettingsError):
            parse_settings(config=json.dumps({"options": {name: "some/path"}}))


@pytest.mark.parametrize(
    ("text", "message"),
    [(" " * 64_001, "64 kB"), ('"' + "é" * 40_000, "64 kB"), ("[" * 17, "16 deep"), ('{"a":' * 10_000, "16 deep")],
    ids=["long", "long in bytes", "deep", "very deep"],
)
def test_oversized_text_is_refused_at_once(text, message):
    began = time.process_time()
    with pytest.raises(SettingsError, match=message):
        parse_settings(config=text)
    assert time.process_time() - began < 1


def with_options(options):
    return parse_settings(config=json.dumps({"options": options}))


@pytest.mark.parametrize(
    ("name", "value", "nearest"),
    [
        ("cpp.threads", 2_000_000_000, 64),
        ("cpp.threads", -2, -1),
        ("coordinate_descent_search_radius", 10**6, 3),
        ("max_fusion_size", 0, 1),
        ("inductor.max_autotune_cublaslt_algos", 10**9, 64),
        ("triton.max_num_imprecise_acc", -1, 0),
    ],
)
def test_a_number_out_of_range_becomes_the_nearest_and_is_named(name, value, nearest):
    assert with_options({name: value}) == replace(with_options({name: nearest}), clamped_options=((name, nearest),))
    assert not with_options({name: nearest}).clamped_options


@pytest.mark.parametrize("nested", [False, True])
def test_an_option_that_is_not_on_the_list_reaches_no_compiler(nested):
    options = {"cpp.vec_isa_ok": False, "cpp.min_chunk_size": 2**40}
    got = with_options({"inductor.options": options} if nested else options)
    assert got == Settings(ignored_options=("cpp.min_chunk_size", "cpp.vec_isa_ok")) and not got.wants_inductor


def test_a_listed_option_that_this_torch_lacks_is_ignored(monkeypatch):
    monkeypatch.delitem(inductor._config, "epilogue_fusion_first")
    assert with_options({"epilogue_fusion_first": True}) == Settings(ignored_options=("epilogue_fusion_first",))


def names(valid):
    return st.sampled_from(sorted(valid))


NUMBERS = st.integers(-3, 300) | st.integers() | st.floats()
ANY_JSON = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.text(max_size=8) | names([*TOKENS, "on", "ATEN,CPP", "cpu"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=4,
)
INDUCTORS = st.dictionaries(names(ALLOWED) | names(inductor._config), st.booleans() | NUMBERS | ANY_JSON, max_size=2)
OPTIONS = INDUCTORS | st.fixed_dictionaries({"inductor.options": INDUCTORS}) | st.dictionaries(names(KEYS), ANY_JSON)
OTHER_KEYS = names(["mode", "options", "memory_format", "dynamic", "fullgraph", "fusions", "provider", "backend"])
property_test = settings(max_examples=400, deadline=None, database=None)


def parsed_or_refused(text):
    try:
        got = parse_settings(config=text)
    except SettingsError as error:
        assert 10 < len(str(error).encode()) < 1000 and "\n" not in str(error)
        return None
    assert hash(got) == hash(parse_settings(config=text))
    return got


@seed(17)
@property_test
@given(OPTIONS)
def test_any_option_is_refused_or_named_or_listed_and_in_range(options):
    if got := parsed_or_refused(json.dumps({"options": options})):
        for name, value in got.options + got.onediff.inductor_options:
            allowed = ALLOWED[name]
            if isinstance(allowed, set):
                assert set(value.split(",")) <= allowed
            else:
                assert type(value) is bool if allowed is bool else type(value) is int and value in allowed
        wanted = {name for name, value in options.get("inductor.options", options).items() if value is not None}
        assert wanted == {*dict(got.onediff.options + got.onediff.inductor_options), *got.ignored_options}


@seed(17)
@property_test
@given(st.dictionaries(OTHER_KEYS, ANY_JSON, max_size=2).map(json.dumps) | ANY_JSON.map(repr) | st.text())
def test_any_text_gives_settings_or_one_short_line(text):
    parsed_or_refused(text)
