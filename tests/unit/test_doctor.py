"""`doctor`'s answers. `test_package` runs it as an installed command."""

import sys

import pytest
from comfyui_quickstep.cli import doctor
from comfyui_quickstep.compile.comfyui.ui import diagnostics
from comfyui_quickstep.compile.utils.outcome import BackendError


def test_it_takes_the_folders_that_install_takes(tmp_path):
    pack = tmp_path / "ComfyUI" / "custom_nodes" / "pack"
    for file in (pack / "nodes" / "compile_unet.py", pack / "compile" / "settings.py"):
        file.parent.mkdir(parents=True)
        file.touch()
    for folder in (pack.parent, pack.parents[1], f'"{tmp_path}" '):
        assert doctor._comfyui(str(folder)) == f"the nodes are in {pack.resolve()}"


def test_inductor_is_a_no_on_the_torch_that_nexfort_needs(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch._inductor.custom_graph_pass", None)
    with pytest.raises(BackendError, match="too old"):
        diagnostics.inductor()


def test_it_names_the_optimisations_that_a_changed_host_has_switched_off(host_folder, tmp_path):
    assert doctor._version(str(host_folder)) == "every optimisation is on"
    (tmp_path / "main.py").touch()
    for name in ("model_patcher.py", "model_prefetch.py", "ldm/modules/diffusionmodules/openaimodel.py"):
        (tmp_path / "comfy" / name).parent.mkdir(parents=True, exist_ok=True)
        text = (host_folder / "comfy" / name).read_text("utf-8")
        changed = text.replace("vbar.prioritize()", "vbar.do_more()").replace("def prefetch_queue_pop", "def renamed")
        (tmp_path / "comfy" / name).write_text(changed, "utf-8")
    with pytest.raises(BackendError, match=r"so transformers run plain under Dynamic VRAM$"):
        doctor._version(str(tmp_path))
