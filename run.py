"""Quickstep's commands: `python run.py demo`, `test` and `bench`. Try `python run.py --help`."""

import runpy
from pathlib import Path

if __name__ == "__main__":
    runpy.run_path(str(Path(__file__).resolve().parent / "cli" / "__main__.py"), run_name="__main__")
