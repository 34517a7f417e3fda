"""`doctor`'s answers. `test_package` runs it as an installed command."""

import sys
from types import SimpleNamespace

import pytest
from comfyui_quickstep.bench.places import CommandError
from comfyui_quickstep.cli import doctor


def test_it_takes_the_folders_that_install_takes(tmp_path):
    pack = tmp_path / "ComfyUI" / "custom_nodes" / "pack"
    for file in (pack / "nodes" / "compile_unet.py", pack / "compile" / "settings.py"):
        file.parent.mkdir(parents=True)
        file.touch()
    for folder in (pack.parent, pack.parents[1], f'"{tmp_path}" '):
        assert doctor._comfyui(str(folder)) == f"the nodes are in {pack.resolve()}"


def test_inductor_is_a_no_on_the_torch_that_nexfort_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch._dynamo.config", SimpleNamespace(cache_size_limit=8))
    with pytest.raises(CommandError, match="too old"):
        doctor._inductor()
