"""Imports run one way."""

import ast

import pytest
from comfyui_quickstep.bench.places import PACK

LAYERS = ("core", "config", "ops", "model", "compilers", "runtime")
HOSTS = {"comfyui": ("comfy", "folder_paths", "server", "nodes"), "pipelines": ("diffusers", "peft")}
MAY_IMPORT = {
    **{f"compile/{name}": {f"compile/{each}" for each in LAYERS[: place + 1]} for place, name in enumerate(LAYERS)},
    **{f"compile/{name}": {f"compile/{each}" for each in (*LAYERS, name)} for name in HOSTS},
    "nodes": {"nodes", *(f"compile/{each}" for each in (*LAYERS, "comfyui"))},
}


def imports(folder):
    """The layer of each import of our own, and the package of each other one."""
    for file in (PACK / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                path = (*file.relative_to(PACK).parts[: -node.level], *(node.module or node.names[0].name).split("."))
                yield True, "/".join(path[: 2 if path[0] == "compile" else 1])
            elif isinstance(node, ast.ImportFrom | ast.Import):
                yield False, (getattr(node, "module", None) or node.names[0].name).partition(".")[0]


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_layer_imports_only_those_beneath_it(folder):
    found = set(imports(folder))
    assert found and {name for is_ours, name in found if is_ours} <= MAY_IMPORT[folder]
    for host, packages in HOSTS.items():
        if f"compile/{host}" not in MAY_IMPORT[folder]:
            assert not [name for is_ours, name in found if not is_ours and name.startswith(packages)]


def test_every_folder_is_a_layer():
    assert {each.parent.name for each in PACK.glob("compile/*/__init__.py")} == {*LAYERS, *HOSTS}
