"""Keeps a checksum of every built file, and deletes those that no longer match before a compiler can load them.

Triton and Inductor trust any file that has the right name. Loading a library that was cut short kills the process.
"""

import contextlib
import json
import os
import shutil
import time
import uuid
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock

from .files import checksum, require_room, write_whole

_SECONDS_TO_REACH_THE_DISK = 600
"""A file that was sound at this age is safe from a power cut. It is read again only if its size or times change."""
_LOCK_SECONDS = 120

Entry = tuple[int | None, list[int] | None]
"""A file's checksum, and its size and times once those vouch for it."""
Entries = dict[str, Entry]
"""By path."""


class CacheManifest:
    """Several servers may share it."""

    def __init__(self, root: Path, folders: Sequence[str]) -> None:
        self._root, self._folders = root, folders
        self._file, self._marks = root / "ledger", root / "building"

    @contextlib.contextmanager
    def building(self) -> Iterator[int]:
        """Clears out all that cannot be trusted, and yields how many files were damaged. Raises `OSError`.

        A mark tells other servers that new files are ours. If it outlives us, they may be half written.
        """
        mark = self._marks / uuid.uuid4().hex[:16]
        with contextlib.ExitStack() as held:
            with self._locked():
                damaged = self._clear_out()
                held.callback(self._unmark, mark)
                held.enter_context(_lock_of(mark))
                mark.touch()
            began = mark.stat().st_mtime
            try:
                yield damaged
            finally:
                self.record(began)
                with contextlib.suppress(OSError):
                    mark.unlink()

    def record(self, since: float) -> None:
        """Takes what was written since then for sound. What cannot be recorded is built again."""
        with contextlib.suppress(OSError), self._locked():
            entries = self._read()
            new = {name: file for name, file, state in self._files() if state.st_mtime >= since}
            if new:
                self._write(entries | {name: (checksum(file), None) for name, file in new.items()})

    def discard(self, since: float) -> None:
        with contextlib.suppress(OSError), self._locked():
            entries = self._read()
            for name, file, state in self._files():
                if state.st_mtime >= since and name not in entries:
                    _delete(file)

    def copy_to(self, root: Path) -> bool:
        """Copies the builds with their checksums. Returns whether there were any. Raises `OSError`."""
        files = list(self._files())
        require_room(root, beside=sum(state.st_size for _, _, state in files))
        for file in [self._file, *(file for _, file, _ in files)] if files else ():
            copy = root / file.relative_to(self._root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        return bool(files)

    def _clear_out(self) -> int:
        marks = {mark: mark.stat().st_mtime for mark in self._marks.glob("*") if not mark.suffix}
        dead = [mark for mark in marks if not _is_held(mark)]
        cut_short = min((marks.pop(mark) for mark in dead), default=float("inf"))
        under_way = min(marks.values(), default=float("inf"))
        entries, sound, damaged = self._read(), {}, 0
        for name, file, state in self._files():
            is_finished = state.st_mtime < cut_short
            if is_finished and name in entries and (entry := _verified(entries[name], file, state)):
                sound[name] = entry
            elif not is_finished or name in entries or state.st_mtime < under_way:
                damaged += name in entries or not entries
                _delete(file)
        if sound != entries:
            self._write(sound)
        for mark in dead:
            mark.unlink(missing_ok=True)
            self._unmark(mark)
        return damaged

    def _files(self) -> Iterator[tuple[str, Path, os.stat_result]]:
        for top in self._folders:
            for folder, _, names in os.walk(self._root / top):
                for file in (Path(folder, name) for name in names if not name.endswith(".lock")):
                    with contextlib.suppress(FileNotFoundError):
                        state = file.stat()
                        yield file.relative_to(self._root).as_posix(), file, state

    def _read(self) -> Entries:
        try:
            proof, _, text = self._file.read_bytes().partition(b"\n")
            stored = json.loads(text) if int(proof) == zlib.crc32(text) else {}
        except (FileNotFoundError, ValueError):
            return {}
        return {name: (expected, vouching) for name, (expected, vouching) in stored.items()}

    def _write(self, entries: Entries) -> None:
        text = json.dumps(entries)
        with contextlib.suppress(OSError):
            write_whole(self._file, f"{zlib.crc32(text.encode())}\n{text}".encode())

    def _locked(self) -> FileLock:
        self._marks.mkdir(parents=True, exist_ok=True)
        return FileLock(self._file.with_suffix(".lock"), timeout=_LOCK_SECONDS)

    def _unmark(self, mark: Path) -> None:
        with contextlib.suppress(OSError):
            mark.with_suffix(".lock").unlink()


def _delete(file: Path) -> None:
    """Triton finds a build's files through a list, and builds them all anew without it."""
    for each in (file, *file.parent.glob("__grp__*")):
        each.unlink(missing_ok=True)


def _verified(entry: Entry, file: Path, state: os.stat_result) -> Entry | None:
    """The entry to keep, or None if the file is damaged."""
    expected, vouching = entry
    stamp = [state.st_size, state.st_mtime_ns, state.st_ctime_ns]
    if stamp == vouching:
        return entry
    if checksum(file) != expected:
        return None
    is_on_disk = time.time() - max(state.st_mtime, state.st_ctime) > _SECONDS_TO_REACH_THE_DISK
    return expected, stamp if is_on_disk else None


def _lock_of(mark: Path) -> FileLock:
    """The system releases it when its process dies."""
    return FileLock(mark.with_suffix(".lock"), timeout=0)


def _is_held(mark: Path) -> bool:
    try:
        with _lock_of(mark):
            return False
    except TimeoutError:
        return True
