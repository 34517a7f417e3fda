"""A real ComfyUI server on loopback, with folders of its own, so that the host's stay untouched."""

import functools
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

from .places import PACK, CommandError, work_folder

_MODEL_FOLDERS = (
    *("checkpoints", "diffusion_models", "loras", "controlnet"),
    *("vae", "text_encoders", "embeddings", "upscale_models"),
)
_START_SECONDS = 600
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def copy_pack(destination: Path) -> None:
    """Copies all of Quickstep, as a clone or a download has it. A link would need special rights on Windows."""
    is_scratch = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "*.egg-info")

    def left_out(folder: str, names: list[str]) -> set[str]:
        holds_other_things = (name for name in names if _is_a_work_folder(Path(folder, name), destination))
        return {*is_scratch(folder, names), *holds_other_things}

    shutil.copytree(PACK, destination, ignore=left_out, dirs_exist_ok=True)


def _is_a_work_folder(folder: Path, destination: Path) -> bool:
    """A virtual environment, or the folder of our commands, where a user has put one of them into the clone."""
    return (folder / "pyvenv.cfg").is_file() or folder == work_folder() or folder in destination.parents


def host_arguments(base: Path, models: Path, files: Sequence[Path] = ()) -> list[str]:
    """Flags that keep ComfyUI inside `base`, with the models in `models` and the checkpoints in `files`."""
    for folder in ("custom_nodes", "user", "input"):
        (base / folder).mkdir(parents=True, exist_ok=True)
    paths = {"quickstep": {"base_path": str(models), **{name: name for name in _MODEL_FOLDERS}}}
    paths |= {f"given{index}": {"checkpoints": str(file.parent)} for index, file in enumerate(files)}
    (base / "model_paths.yaml").write_text(json.dumps(paths, ensure_ascii=False), "utf-8")
    packs = sorted(pack.name for pack in (base / "custom_nodes").iterdir())
    arguments = [
        *("--base-directory", str(base), "--extra-model-paths-config", str(base / "model_paths.yaml")),
        *("--database-url", "sqlite:///:memory:", "--disable-api-nodes", "--disable-auto-launch"),
        *("--disable-all-custom-nodes", "--whitelist-custom-nodes", *packs),
    ]
    if importlib.util.find_spec("comfyui_frontend_package") is None:
        (base / "no-frontend").mkdir(exist_ok=True)
        arguments += ["--front-end-root", str(base / "no-frontend")]
    return arguments if has_gpu() else [*arguments, "--cpu"]


@functools.cache
def has_gpu() -> bool:
    """Asked in another process, because ComfyUI must be the first in its own to import torch."""
    question = "import sys, torch; sys.exit(not (torch.cuda.is_available() or torch.backends.mps.is_available()))"
    return subprocess.run([sys.executable, "-c", question], check=False).returncode == 0


class Server:
    """Starts at once. Use it in a `with` block, which waits until it answers and stops it after."""

    def __init__(
        self,
        host: Path,
        base: Path,
        models: Path,
        *,
        flags: Sequence[str] = (),
        files: Sequence[Path] = (),
        packs: Sequence[Path] = (),
        environment: Mapping[str, str] | None = None,
        pack_name: str | None = "quickstep",
        python: Path = Path(sys.executable),
    ) -> None:
        self.base = base
        self.log = base / "server.log"
        if pack_name is not None:
            copy_pack(base / "custom_nodes" / pack_name)
        for pack in packs:
            shutil.copytree(pack, base / "custom_nodes" / pack.name, dirs_exist_ok=True)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        arguments = [*host_arguments(base, models, files), "--listen", "127.0.0.1", "--port", str(port), *flags]
        self._command = [str(python), "-B", str(host / "main.py"), *arguments]
        self._environment = {**os.environ, **(environment or {})}
        self.process = self._start()

    def _start(self) -> "subprocess.Popen[bytes]":
        with self.log.open("wb") as log:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": subprocess.STDOUT}
            return subprocess.Popen(self._command, cwd=self.base, env=self._environment, **streams)

    def restart(self) -> None:
        """At the same address, and with the same folders."""
        self.stop()
        self.process = self._start()
        self.wait_until_ready()

    def __enter__(self) -> "Server":
        try:
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.stop()

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.request("/system_stats")
                return
            except OSError:
                time.sleep(0.2)
        raise CommandError(f"ComfyUI did not start. Its log ends:\n{self.log_tail()}")

    def request(self, route: str, body: Any = None) -> Any:
        """GET `route`, or POST `body` to it, and return the JSON answer."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})
        with _DIRECT.open(request, timeout=120) as response:
            return json.loads(response.read() or "null")

    def log_tail(self) -> str:
        return self.log.read_text("utf-8", errors="replace")[-3000:]

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
