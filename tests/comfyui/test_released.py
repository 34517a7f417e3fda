"""What release 18a6a6c offered keeps working. The files in `released` were written by it, and never change."""

import csv
import inspect
import json
from pathlib import Path

import folder_paths
import nodes
import pytest
import torch
from comfyui_quickstep.bench.prompts import CONTESTANTS, MODELS
from comfyui_quickstep.bench.scenarios import SCENARIOS
from comfyui_quickstep.cli.arguments import _parser
from comfyui_quickstep.compile.config.settings import parse_settings
from comfyui_quickstep.compile.diffusers import compile_pipeline
from comfyui_quickstep.nodes.benchmark.exports import csv_rows, csv_text
from hosting import NO_KERNELS, Setup, load_unet, outputs

RELEASED = Path(__file__).parents[1] / "support" / "released"


def released(name):
    return json.loads((RELEASED / name).read_text("utf-8"))


def schema(node_id):
    """Without the words, and without the choices that are the host's."""
    kind = nodes.NODE_CLASS_MAPPINGS[node_id]
    inputs = []
    for group in ("required", "optional"):
        for name, (socket, details) in kind.INPUT_TYPES().get(group, {}).items():
            kept = ("default", "min", "max", "control_after_generate") + ("options",) * (
                node_id != "QuickstepBenchmark"
            )
            inputs.append(
                {"name": name, "group": group, "type": socket} | {k: details[k] for k in kept if k in details}
            )
    return {"inputs": inputs, "outputs": list(kind.RETURN_TYPES)}


def flags():
    commands = _parser()._subparsers._group_actions[0].choices
    return {
        name: sorted(word for action in command._actions for word in action.option_strings or [action.dest])
        for name, command in commands.items()
    }


def types_in(value, path=""):
    """The path and the type of each value that is set."""
    if isinstance(value, dict):
        return {each for key, item in value.items() for each in types_in(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {(path, "list")}.union(*(types_in(item, f"{path}[]") for item in value))
    number = type(value) in (int, float)
    return set() if value is None else {(path, "number" if number else type(value).__name__)}


def saved_benchmark(name):
    """The JSON file and the CSV file of a run."""
    inputs = {key: value for key, value in vars(Setup.of(load_unet(), steps=2).compiled()).items() if key != "denoise"}
    outputs("QuickstepBenchmark", **inputs, sampler_name="euler", scheduler="normal", runs=2, save_as=name)
    return [Path(folder_paths.get_output_directory(), f"{name}_00001.{suffix}") for suffix in ("json", "csv")]


@pytest.mark.parametrize("node_id", released("nodes.json"))
def test_nodes_keep_their_inputs_and_outputs_in_order(node_id):
    then, now = released("nodes.json")[node_id], schema(node_id)
    assert now["outputs"][: len(then["outputs"])] == then["outputs"]
    assert all(added["group"] == "optional" for added in now["inputs"][len(then["inputs"]) :])
    assert len(now["inputs"]) >= len(then["inputs"])
    for old, new in zip(then["inputs"], now["inputs"], strict=False):
        assert new.pop("group") in (old.pop("group"), "optional")
        assert set(old.pop("options", ())) <= set(new.pop("options", ())) and old == new


@pytest.mark.parametrize("file", sorted(file.name for file in (RELEASED / "workflows").iterdir()))
def test_our_nodes_in_a_saved_workflow_accept_what_was_saved(file):
    ours = [node for node in released(f"workflows/{file}")["nodes"] if node["type"].startswith("Quickstep")]
    assert ours
    for node in ours:
        now = schema(node["type"])
        assert [each["type"] for each in node["outputs"]] == now["outputs"][: len(node["outputs"])]
        by_name, values, given = {each["name"]: each for each in now["inputs"]}, iter(node["widgets_values"]), {}
        assert all(by_name[each["name"]]["type"] == each["type"] for each in node["inputs"])
        widgets = [each for each in now["inputs"] if each["type"] in ("COMBO", "INT", "FLOAT", "STRING", "BOOLEAN")]
        for widget, value in zip(widgets, values, strict=False):
            given[widget["name"]] = value
            assert value in widget.get("options", [value]) and type(value) in (type(widget.get("default", "")), int)
            if widget.get("control_after_generate"):
                next(values)
        assert list(given) == [each["name"] for each in node["inputs"] if "widget" in each]
        validate = nodes.NODE_CLASS_MAPPINGS[node["type"]].validate_inputs
        assert validate(**{name: given[name] for name in inspect.signature(validate).parameters}) is True


def test_a_report_gives_the_same_csv_as_before():
    report = released("benchmark.json")
    old = (RELEASED / "benchmark.csv").read_text("utf-8").splitlines()
    columns = old[0].count(",") + 1
    assert csv_text([row[:columns] for row in csv_rows(report)]).splitlines() == old


def test_a_new_benchmark_has_all_that_version_1_had():
    json_file, csv_file = saved_benchmark("released")
    then, now = released("benchmark.json"), json.loads(json_file.read_text("utf-8"))
    assert (now["format"], now["version"]) == (then["format"], then["version"]) == ("quickstep-benchmark", 1)
    varying = ("break_even_images", "triton", "notes[]")
    assert {each for each in types_in(then) if not each[0].endswith(varying)} <= types_in(now)
    old, new = (
        next(csv.reader(file.read_text("utf-8").splitlines())) for file in (RELEASED / "benchmark.csv", csv_file)
    )
    assert new[: len(old)] == old


@pytest.mark.parametrize("case", released("offers.json")["configs"], ids=lambda case: next(iter(case["config"])))
def test_config_keys_are_still_read(case):
    settings = parse_settings(config=json.dumps(case["config"]))
    assert settings != parse_settings()
    off = {name for name, on in vars(settings.fusions).items() if not on}
    assert off >= {name for name, on in case["config"].get("fusions", {}).items() if not on}


def test_commands_keep_their_flags_and_the_race_its_names():
    then, now = released("offers.json"), flags()
    assert {name: [flag for flag in old if flag in now[name]] for name, old in then["flags"].items()} == then["flags"]
    for name, table in (("models", MODELS), ("contestants", CONTESTANTS), ("scenarios", SCENARIOS)):
        assert set(then[name]) <= set(table)


def test_compile_pipeline_keeps_its_arguments_and_its_statuses(tmp_path):
    pytest.importorskip("diffusers")
    import small_pipelines as small

    then = released("offers.json")
    now = [
        [each.name, each.kind.name, repr(each.default)]
        for each in inspect.signature(compile_pipeline).parameters.values()
    ]
    assert now[: len(then["compile_pipeline"])] == then["compile_pipeline"]
    pipeline = small.stable_diffusion(tmp_path)
    assert compile_pipeline(pipeline, config=NO_KERNELS, cache_dir=tmp_path) is pipeline
    assert list(pipeline.quickstep) == ["unet", "vae.decoder", "vae.encoder"]
    with torch.no_grad():
        small.picture(pipeline)
    status = pipeline.quickstep["unet"]
    assert set(map(tuple, then["status"])) <= types_in({**status.as_dict(), "calls": {}})
    assert sum(status.as_dict()["calls"].values()) == 2 and "kernels" in status.line()
    status.begin()
    assert status.as_dict()["calls"] == {}
