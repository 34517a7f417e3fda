"""Writing and checking the cache's files, and telling when the disk is at fault."""

import errno
import itertools
import os
import shutil
import uuid
import zlib
from collections.abc import Sequence
from pathlib import Path

_ROOM_FOR_A_BUILD = 64 * 1024**2
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)
# A compiler that runs as a program reports them in words.
_DISK_WORDS = ("no space left", "disk quota exceeded", "read-only file system", "not enough space")
_MARK = "made-by-quickstep"


def own_folder_in(parent: Path) -> Path:
    """The folder in `parent` that holds nothing of the user's: one that we have marked, or one that is free."""
    names = itertools.chain(["qs-cache"], (f"qs-cache-{number}" for number in itertools.count(2)))
    return next(folder for name in names if _is_free(folder := parent / name) or os.path.exists(folder / _MARK))  # noqa: PTH110


def _is_free(folder: Path) -> bool:
    try:
        return not any(folder.iterdir())
    except FileNotFoundError:  # Another server may be making it just now.
        return not folder.is_symlink()
    except OSError:
        return not os.path.lexists(folder)


def mark_as_ours(folder: Path) -> None:
    """Comes before the first write into a folder that `own_folder_in` has named. Raises `OSError`."""
    if not (folder / _MARK).exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MARK).touch()


def write_whole(file: Path, content: bytes) -> None:
    """All or nothing, since other servers may be reading."""
    draft = file.with_name(uuid.uuid4().hex[:16])
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.write_bytes(content)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)  # Windows refuses to replace a file that is open.


def checksum(file: Path) -> int | None:
    """None if it cannot be read."""
    total = 0
    try:
        with file.open("rb") as stream:
            while chunk := stream.read(2**20):
                total = zlib.crc32(chunk, total)
    except OSError:
        return None
    return total


def require_room(folder: Path, beside: int = 0) -> None:
    """For a build, `beside` that many bytes."""
    if shutil.disk_usage(folder).free < beside + _ROOM_FOR_A_BUILD:
        raise OSError(errno.ENOSPC, "No space left on device")


def is_disk_failure(error: BaseException | None, folders: Sequence[str]) -> bool:
    """Whether a full or read-only disk lies behind `error`, or a lack of rights in one of `folders`."""
    while error is not None:
        number, text = getattr(error, "errno", None), f"{error} {getattr(error, 'filename', '')}"
        is_denied = number == errno.EACCES or "permission denied" in text.lower()
        if number in _DISK_ERRORS or any(words in text.lower() for words in _DISK_WORDS):
            return True
        if is_denied and any(folder in text for folder in folders):
            return True
        error = error.__cause__
    return False
