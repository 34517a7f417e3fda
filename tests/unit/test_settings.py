"""Widgets and `config` text become one settings object, or a message that names the cause."""

import json
import time

import pytest
from comfyui_quickstep.compile.config.onediff import OneDiff
from comfyui_quickstep.compile.config.settings import Fusions, Settings, parse_settings
from comfyui_quickstep.compile.config.text import SettingsError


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
    from torch._inductor import config

    for name in config._config:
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
