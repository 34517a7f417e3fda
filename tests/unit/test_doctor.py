"""`doctor`'s answers. `test_package` runs it as an installed command."""

import pytest
from comfyui_quickstep.cli import doctor
from comfyui_quickstep.compile.comfyui.ui import diagnostics
from comfyui_quickstep.compile.utils.outcome import BackendError
from torch.torch_version import TorchVersion


def test_it_takes_the_folders_that_install_takes(tmp_path):
    pack = tmp_path / "ComfyUI" / "custom_nodes" / "pack"
    for file in (pack / "nodes" / "compile_unet.py", pack / "compile" / "settings.py"):
        file.parent.mkdir(parents=True)
        file.touch()
    for folder in (pack.parent, pack.parents[1], f'"{tmp_path}" '):
        assert doctor._comfyui(str(folder)) == f"the nodes are in {pack.resolve()}"


def test_inductor_is_a_no_on_the_torch_that_nexfort_needs(monkeypatch):
    monkeypatch.setattr("torch.__version__", TorchVersion("2.4.0"))
    with pytest.raises(BackendError, match="too old"):
        diagnostics.inductor()


def test_it_says_when_comfyui_is_too_old(tmp_path):
    (tmp_path / "main.py").touch()
    (tmp_path / "comfy").mkdir()
    (tmp_path / "custom_nodes").mkdir()
    (tmp_path / "comfyui_version.py").write_text('__version__ = "0.30.1"')
    assert doctor._version(str(tmp_path)) == "0.30.1"
    (tmp_path / "comfyui_version.py").write_text('__version__ = "0.16.3"')
    with pytest.raises(BackendError, match=r"update to 0\.30 or later"):
        doctor._version(str(tmp_path))
