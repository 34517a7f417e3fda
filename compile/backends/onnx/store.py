"""Exports on disk: one folder each, which appears whole or not at all, with its files' checksums."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from ...cache.files import checksum, mark_as_ours
from ...cache.store import Cache
from ...status.status import Status, summary
from ...utils.odd_paths import by_plain_name

# A baked export is as large as the model.
_MOST_KEPT = {"onnx": 32, "onnx-baked": 2}
DAMAGED = "exported again because the stored export was damaged"
_CHECKSUMS = "checksums.json"


def stored(cache: Cache, shelf: str, key: object, write: Callable[[Path], None], status: Status) -> tuple[Path, bool]:
    """The folder for `key`, and whether it was there already. If not, `write` fills it."""
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
    folder = by_plain_name(cache.folder) / shelf / name
    if _is_sound(folder):
        with contextlib.suppress(OSError):
            os.utime(folder)
        return folder, True
    try:
        mark_as_ours(cache.folder)
        if folder.is_dir():
            status.note(DAMAGED)
            shutil.rmtree(folder)
        _create(folder, write)
    except OSError as error:
        status.note(f"the export cache failed ({summary(error)}); check that {cache.root} is writable")
        folder = cache.spare().folder / shelf / name
        _create(folder, write)
    with contextlib.suppress(OSError):  # Another server may be trimming too.
        for old in sorted(folder.parent.iterdir(), key=lambda each: -each.stat().st_mtime)[_MOST_KEPT[shelf] :]:
            shutil.rmtree(old, ignore_errors=True)
    return folder, False


def _is_sound(folder: Path) -> bool:
    """Zeroed weights load without an error."""
    try:
        checksums = json.loads((folder / _CHECKSUMS).read_text("utf-8"))
    except (OSError, ValueError):
        return False
    return all(checksum(folder / name) == expected for name, expected in checksums.items())


def _create(folder: Path, write: Callable[[Path], None]) -> None:
    folder.parent.resolve().mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix="draft", dir=folder.parent))
    try:
        write(draft)
        checksums = {file.name: checksum(file) for file in draft.iterdir()}
        (draft / _CHECKSUMS).write_text(json.dumps(checksums), "utf-8")
        if not folder.is_dir():  # Else another server was faster.
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
