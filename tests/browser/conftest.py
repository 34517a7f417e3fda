"""A real server and a browser window for each file of tests."""

import importlib.util
import os

import pytest
from comfyui_quickstep.bench.places import PACK
from comfyui_quickstep.bench.server import Server
from PIL import Image

SUPPORT = PACK / "tests" / "support"

if importlib.util.find_spec("playwright") is None and not os.environ.get("QUICKSTEP_NEEDS_BROWSER"):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="module")
def window(host_folder, models, tmp_path_factory):
    from browser import ENVIRONMENT, Frontend, NoBrowser, chromium
    from small_workflows import STAND_INS  # It needs the host, which starts after this file is read.

    try:
        with chromium() as browser:
            base, folder = tmp_path_factory.mktemp("ui"), models(*STAND_INS.values())
            options = {"environment": ENVIRONMENT, "packs": [PACK / "bench" / "race_nodes", *SUPPORT.glob("*_pack")]}
            with Server(host_folder, base, folder, **options) as server:
                Image.new("RGB", (64, 64), "teal").save(base / "input" / "example.png")
                yield Frontend(browser, server, size=(1600, 1400))
    except NoBrowser as error:
        if os.environ.get("QUICKSTEP_NEEDS_BROWSER"):
            raise
        pytest.skip(str(error))


@pytest.fixture
def ui(window, request):
    window.use(getattr(request, "param", "canvas"))
    yield window
    errors, window.errors = [error for error in window.errors if "/extensions/quickstep/" in error], []
    window.page.keyboard.press("Escape")
    assert errors == []
    assert [url for url in window.requests if url.startswith("http") and not url.startswith(window.server.url)] == []
