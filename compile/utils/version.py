"""Versions, Quickstep's own among them. Uses the standard library only."""

import re
from pathlib import Path

_PROJECT_FILE = Path(__file__).resolve().parents[2] / "pyproject.toml"


def own_version() -> str | None:
    match = re.search(r'^version = "(.+)"', _PROJECT_FILE.read_text("utf-8"), re.MULTILINE)
    return match[1] if match else None


def release_of(version: str) -> tuple[int, ...]:
    """The major and the minor number."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
