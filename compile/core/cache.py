"""Where builds and tuning results are kept between starts.

Triton and Inductor key their own entries by source, options, card and version. This module only
picks their folders, bounds their size, and stores our tuning results beside them.
"""

import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

MOST_BYTES = 2 * 1024**3
_VARIABLES = {"TRITON_CACHE_DIR": "triton", "TORCHINDUCTOR_CACHE_DIR": "inductor"}


def _set_by_user(variable: str) -> bool:
    # Importing torch._dynamo sets these to folders below "torchinductor_<user>" in the temp folder.
    torch_default = str(Path(tempfile.gettempdir(), "torchinductor_"))
    return variable in os.environ and not os.environ[variable].startswith(torch_default)


@functools.cache
def _adopt(root: Path) -> None:
    """Triton lists a build's files by their full paths. In a copied cache, point those at the copy."""
    home = root / "home"
    with contextlib.suppress(OSError, ValueError, KeyError):  # What cannot be mended is built again.
        if home.exists() and home.read_text("utf-8") == str(root):
            return
        for listing in root.rglob("__grp__*.json"):
            names = json.loads(listing.read_text("utf-8"))["child_paths"]
            _write(listing, json.dumps({"child_paths": {name: str(listing.with_name(name)) for name in names}}))
        _write(home, str(root))


def _write(file: Path, text: str) -> None:
    """All or nothing, since other servers may be reading."""
    draft = file.with_name(uuid.uuid4().hex[:16])
    file.parent.mkdir(parents=True, exist_ok=True)
    draft.write_text(text, "utf-8")
    draft.replace(file)


@dataclass(frozen=True)
class Cache:
    root: Path

    @contextlib.contextmanager
    def in_use(self, even_over_users: bool = False) -> Iterator[None]:
        """Point Triton and Inductor here for the length of a build. A user's own variables win."""
        before = {name: os.environ.get(name) for name in _VARIABLES if even_over_users or not _set_by_user(name)}
        _adopt(self.root)
        os.environ.update({name: str(self.root / _VARIABLES[name]) for name in before})
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value

    def spare(self) -> "Cache":
        """A new, empty cache in the temp folder, for when this one is full, read-only or corrupt."""
        return Cache(Path(tempfile.mkdtemp(prefix="qs")))

    def clear_builds(self) -> None:
        for folder in _VARIABLES.values():
            shutil.rmtree(self.root / folder, ignore_errors=True)

    def trim(self, most_bytes: int = MOST_BYTES) -> None:
        """Once the cache is over `most_bytes`, delete the oldest entries until it is half that."""
        with contextlib.suppress(OSError):  # Another server may be trimming too.
            entries = [entry for folder in _VARIABLES.values() for entry in self.root.glob(f"{folder}/*")]
            sizes = {entry: sum(file.stat().st_size for file in entry.rglob("*")) for entry in entries}
            total = sum(sizes.values())
            if total <= most_bytes:
                return
            for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime):
                if total > most_bytes // 2:
                    shutil.rmtree(entry, ignore_errors=True)
                    total -= sizes[entry]

    def recall(self, question: str) -> str | None:
        """The tuning result stored for `question`, which spells out all that it depends on."""
        try:
            stored, _, answer = self._tuning_file(question).read_text("utf-8").partition("\n")
        except (OSError, UnicodeError):
            return None
        return answer if stored == question else None

    def remember(self, question: str, answer: str) -> None:
        with contextlib.suppress(OSError):  # Without a cache, tuning is repeated after a restart.
            _write(self._tuning_file(question), f"{question}\n{answer}")

    def _tuning_file(self, question: str) -> Path:
        return self.root / "tuning" / hashlib.sha256(question.encode()).hexdigest()[:16]
