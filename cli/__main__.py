"""Starts the command line from a folder of any name, which need not be importable."""

import importlib
import importlib.util
import sys
from pathlib import Path

PACKAGE = "comfyui_quickstep"


def main() -> int:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("Quickstep needs Python 3.10 or newer.")
    root = Path(__file__).resolve().parents[1]
    # Our `nodes` and `server` must not hide ComfyUI's modules of the same names.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() not in (root, root / "cli")]
    spec = importlib.util.spec_from_file_location(PACKAGE, root / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[PACKAGE])
    return int(importlib.import_module(f"{PACKAGE}.cli.main").main())


if __name__ == "__main__":
    sys.exit(main())
