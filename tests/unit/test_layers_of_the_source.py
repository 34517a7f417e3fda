"""Imports run one way."""

import ast
import graphlib

import pytest
from comfyui_quickstep.bench.places import PACK

LAYERS = ("utils", "status", "cache", "config", "ops", "modeling", "backends", "runtime")
HOSTS = {"comfyui": ("comfy", "folder_paths", "server", "nodes"), "diffusers": ("diffusers", "peft")}
MAY_IMPORT = {
    **{f"compile/{name}": {f"compile/{each}" for each in LAYERS[: place + 1]} for place, name in enumerate(LAYERS)},
    **{f"compile/{name}": {f"compile/{each}" for each in (*LAYERS, name)} for name in HOSTS},
    "nodes": {"nodes", *(f"compile/{each}" for each in (*LAYERS, "comfyui"))},
}


def source_of(path):
    return next((each for each in (path.with_suffix(".py"), path / "__init__.py") if each.is_file()), None)


def imports(file):
    """The file of each import of our own, and the package of each other one. Those inside functions count too."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            home = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            yield from (source_of(home / each.name) or source_of(home) for each in node.names)
        elif isinstance(node, ast.ImportFrom | ast.Import):
            yield (getattr(node, "module", None) or node.names[0].name).partition(".")[0]


def layer_of(file):
    path = file.relative_to(PACK).parts
    return "/".join(path[: 2 if path[0] == "compile" else 1])


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_layer_imports_only_those_beneath_it(folder):
    found = {each for file in (PACK / folder).rglob("*.py") for each in imports(file)}
    packages = {each for each in found if isinstance(each, str)}
    assert found and set(map(layer_of, found - packages)) <= MAY_IMPORT[folder]
    for host, names in HOSTS.items():
        if f"compile/{host}" not in MAY_IMPORT[folder]:
            assert not [each for each in packages if each.startswith(names)]


def test_every_folder_is_a_layer():
    assert {each.parent.name for each in PACK.glob("compile/*/__init__.py")} == {*LAYERS, *HOSTS}


def test_no_import_runs_in_a_circle():
    files = [file for folder in ("compile", "nodes", "bench", "cli") for file in (PACK / folder).rglob("*.py")]
    graph = {file: {each for each in imports(file) if not isinstance(each, str)} for file in files}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(files)
