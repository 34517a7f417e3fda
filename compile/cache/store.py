"""Where builds and tuning results are kept between starts.

Triton and Inductor key their own entries by source, options, card and version. This module only
picks their folders, has them checked, bounds their size, and stores our own kernels and tuning results beside them.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import shutil
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..status.status import Status, summary
from ..utils.odd_paths import by_plain_name, short_name
from ..utils.user_folder import user_folder, without_tilde
from .files import is_disk_failure, mark_as_ours, own_folder_in, require_room, write_whole
from .manifest import CacheManifest

MOST_BYTES = 2 * 1024**3
_VARIABLES = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor"}
_KERNELS = "nvrtc"
# A path ends at 260 characters there, and Triton's drafts lie up to 160 below this folder.
_LONGEST_WINDOWS_FOLDER = 95
_CLOCK_SLACK = 0.02
"""Seconds by which the time of a new file may lag behind the clock."""

_lock = threading.Lock()
_users: list[dict[str, str]] = []
"""What each build that is under way has set. Under the host's multi-GPU split, they end in any order."""
_before: dict[str, str | None] = {}
_avoided: dict[Path, str] = {}
"""The caches in which a build could not be written, each with the error."""


def _set_by_user(variable: str) -> bool:
    # Importing torch._dynamo sets these to folders below "torchinductor_<user>" in the temp folder.
    torch_default = str(Path(tempfile.gettempdir(), "torchinductor_"))
    value = _before[variable] if variable in _before else os.environ.get(variable)
    return value is not None and not value.startswith(torch_default)


def users_own_variables() -> list[str]:
    """Those that send builds to folders which we neither check nor mend."""
    return [name for name in _VARIABLES if _set_by_user(name)]


@contextlib.contextmanager
def _variables(folders: dict[str, str], even_over_users: bool) -> Iterator[None]:
    with _lock:
        ours = {name: folder for name, folder in folders.items() if even_over_users or not _set_by_user(name)}
        _before.update({name: os.environ.get(name) for name in ours if name not in _before})
        _users.append(ours)
        os.environ.update(ours)
    try:
        yield
    finally:
        with _lock:
            del _users[next(place for place, each in enumerate(_users) if each is ours)]
            for name in ours:
                others = [each[name] for each in _users if name in each]
                if (value := others[-1] if others else _before.pop(name)) is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value


def _adopt(root: Path) -> None:
    """Triton lists a build's files by their full paths. In a copied cache, point those at the copy."""
    home = root / "home"
    with contextlib.suppress(OSError, ValueError, KeyError):  # What cannot be mended is built again.
        if home.exists() and home.read_bytes() == os.fsencode(root):
            return
        for listing in root.rglob("__grp__*.json"):
            names = json.loads(listing.read_text("utf-8"))["child_paths"]
            paths = {name: str(listing.with_name(name)) for name in names}
            write_whole(listing, json.dumps({"child_paths": paths}).encode())
        write_whole(home, os.fsencode(root))


def _last_change(folder: Path) -> int | None:
    try:
        return folder.stat().st_mtime_ns
    except OSError:
        return None


@functools.cache
def _spare_for(root: Path, copies_builds: bool) -> tuple["Cache", bool]:
    """A stand-in, and whether it has a copy of the cache's builds, as of those baked into a container image."""
    cache = Cache(root)
    spare = cache.spare()
    try:
        return spare, copies_builds and cache._manifest.copy_to(spare.builds)
    except OSError:
        spare.clear_builds()
        return spare, False


def chosen_folder() -> Path | None:
    """The folder that the user has named for all caches."""
    chosen = os.environ.get("QUICKSTEP_CACHE_DIR", "").strip().strip('"')
    return without_tilde(chosen) if chosen else None


@dataclass(frozen=True)
class Cache:
    root: Path
    """As the user has named it. The user's own files may lie there, so we write and delete only in `folder`."""

    @functools.cached_property
    def folder(self) -> Path:
        return own_folder_in(self.root.absolute())

    @functools.cached_property
    def builds(self) -> Path:
        """Holds Triton's and Inductor's folders: `folder`, unless that lies too deep for Windows."""
        if sys.platform != "win32" or len(str(self.folder)) <= _LONGEST_WINDOWS_FOLDER:
            return self.folder
        shorter = own_folder_in(user_folder() / short_name(self.folder))
        return min(self.folder, shorter, key=lambda folder: len(str(folder)))

    @functools.cached_property
    def _folders(self) -> dict[str, str]:
        homes = {"triton": self.builds, "inductor": by_plain_name(self.builds)}
        return {name: str(homes[folder] / folder) for name, folder in _VARIABLES.items()}

    @functools.cached_property
    def _manifest(self) -> CacheManifest:
        return CacheManifest(self.builds, list(_VARIABLES.values()))

    @contextlib.contextmanager
    def in_use(self, even_over_users: bool = False) -> Iterator[None]:
        """Point Triton and Inductor here for the length of a call. A user's own variables win.

        A Triton kernel may be built at any call, when it meets a new size.
        """
        with contextlib.suppress(OSError):  # A build then fails, and says why.
            mark_as_ours(self.builds)
        kernels = self.builds / "triton"
        began, before = time.time(), _last_change(kernels)
        try:
            with _variables(self._folders, even_over_users):
                yield
        finally:
            if _last_change(kernels) != before:
                self.record(began)

    def record(self, since: float) -> None:
        """Keep what was built since then outside `building`."""
        self._manifest.record(since - _CLOCK_SLACK)

    @contextlib.contextmanager
    def building(self, status: Status) -> Iterator[None]:
        """Like `in_use`, for when builds are loaded or made."""
        with self.checked(status) as cache, _variables(cache._folders, even_over_users=False):
            yield

    @contextlib.contextmanager
    def checked(self, status: Status) -> Iterator["Cache"]:
        """Deletes damaged builds, yields the cache to build in, and then records what is new in that cache.

        If this cache cannot be written, a copy in the temp folder stands in. Raises `OSError` if neither opens.
        """
        with contextlib.ExitStack() as opened:
            cache, problem, is_open = self, _avoided.get(self.root), False
            try:
                mark_as_ours(self.builds)
                if opened.enter_context(self._manifest.building()):
                    status.note("the build cache was damaged or outdated, so builds are made anew")
                _adopt(self.builds)
                is_open = True
                require_room(self.builds)
            except OSError as error:
                problem = summary(error)
            if problem is not None:
                is_baked = False
                try:
                    spare, has_its_builds = _spare_for(self.root, copies_builds=not is_open)
                    require_room(spare.root)
                    opened.enter_context(spare._manifest.building())
                    _adopt(spare.builds)
                    cache, is_baked = spare, has_its_builds
                except OSError:
                    if not is_open:  # An open one may hold all that is needed.
                        raise
                finally:
                    if not is_baked:
                        status.note(self.trouble(problem))
            yield cache

    def could_not_take(self, error: BaseException) -> bool:
        """Whether a build failed because it could not be written."""
        return is_disk_failure(error, [str(self.builds), *self._folders.values()])

    def discard(self, since: float) -> None:
        """A build that began then has failed, and may have left half a file."""
        self._manifest.discard(since - _CLOCK_SLACK)

    def avoid(self, error: Exception) -> None:
        """From now on build in the temp folder, if that has room. A used-up quota shows only in a failed write."""
        _avoided[self.root] = summary(error)

    def trouble(self, problem: str) -> str:
        return f"the build cache failed ({problem}); check that {self.root} is writable and its disk has room"

    def spare(self) -> "Cache":
        """A new, empty cache in the temp folder, for when this one is full, read-only or corrupt."""
        folder = tempfile.mkdtemp(prefix="qs")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        spare = Cache(Path(folder))
        mark_as_ours(spare.folder)
        return spare

    def clear_builds(self) -> None:
        for folder in _VARIABLES.values():
            shutil.rmtree(self.builds / folder, ignore_errors=True)

    def trim(self, most_bytes: int = MOST_BYTES) -> None:
        """Once the cache is over `most_bytes`, delete the oldest entries until it is half that."""
        with contextlib.suppress(OSError):  # Another server may be trimming too.
            entries = [entry for folder in _VARIABLES.values() for entry in self.builds.glob(f"{folder}/*")]
            entries += self.folder.glob(f"{_KERNELS}/*")
            sizes = {entry: sum(file.stat().st_size for file in entry.rglob("*")) for entry in entries}
            total = sum(sizes.values())
            if total <= most_bytes:
                return
            for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime):
                if total > most_bytes // 2:
                    shutil.rmtree(entry, ignore_errors=True)
                    total -= sizes[entry]

    def recall(self, key: str) -> str | None:
        """The tuning result stored for `key`, which spells out all that it depends on."""
        try:
            stored, _, result = self._tuning_file(key).read_text("utf-8").partition("\n")
        except (OSError, UnicodeError):
            return None
        return result if stored == key else None

    def remember(self, key: str, result: str) -> None:
        with contextlib.suppress(OSError):  # Without a cache, tuning is repeated after a restart.
            mark_as_ours(self.folder)
            write_whole(self._tuning_file(key), f"{key}\n{result}".encode())

    def recall_kernel(self, key: str) -> bytes | None:
        """A kernel that NVRTC has built. zlib's checksum tells a damaged file, which must never reach the driver."""
        try:
            return zlib.decompress((self.folder / _KERNELS / key / "cubin.z").read_bytes())
        except (OSError, zlib.error):
            return None

    def remember_kernel(self, key: str, cubin: bytes) -> None:
        with contextlib.suppress(OSError):  # Without a cache, the kernel is built again after a restart.
            mark_as_ours(self.folder)
            write_whole(self.folder / _KERNELS / key / "cubin.z", zlib.compress(cubin))

    def _tuning_file(self, key: str) -> Path:
        return self.folder / "tuning" / hashlib.sha256(key.encode()).hexdigest()[:16]
