"""Writing and checking the cache's files, and telling when the disk is at fault."""

import errno
import shutil
import uuid
import zlib
from pathlib import Path

_ROOM_FOR_A_BUILD = 64 * 1024**2
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)
# A compiler that runs as a program reports them in words.
_DISK_WORDS = ("no space left", "disk quota exceeded", "read-only file system", "permission denied", "not enough space")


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


def require_room(folder: Path) -> None:
    if shutil.disk_usage(folder).free < _ROOM_FOR_A_BUILD:
        raise OSError(errno.ENOSPC, "No space left on device")


def is_disk_failure(error: BaseException | None) -> bool:
    """Whether a full disk or a read-only folder lies behind `error`."""
    while error is not None:
        if getattr(error, "errno", None) in _DISK_ERRORS or any(words in str(error).lower() for words in _DISK_WORDS):
            return True
        error = error.__cause__
    return False
