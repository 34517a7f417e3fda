"""Lets torch work in folders whose names it cannot handle, by way of a link with a plain name."""

import contextlib
import functools
import hashlib
import os
import re
import stat
import sys
import tempfile
from pathlib import Path

# Bytes that the locale cannot decode. torch fails on them in the name of any file on the stack.
_UNDECODED = re.compile("[\udc80-\udcff]")
# Inductor joins its C++ compiler's arguments into one line, unquoted, and splits that as a shell would.
_ODD = re.compile("[\\s'\"\\\\\udc80-\udcff]")


def short_name(folder: Path) -> str:
    return hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]


@functools.cache
def by_plain_name(folder: Path) -> Path:
    """`folder`, or a link to it. On Windows a link needs special rights."""
    if sys.platform == "win32" or not _ODD.search(str(folder := folder.absolute())):
        return folder
    with contextlib.suppress(OSError):
        links = Path(tempfile.gettempdir(), f"quickstep-{os.getuid()}")
        links.mkdir(0o700, exist_ok=True)
        found = links.lstat()
        if found.st_uid != os.getuid() or found.st_mode != stat.S_IFDIR | 0o700:  # Code is loaded through it.
            links = Path(tempfile.mkdtemp(prefix="qs"))
        link = links / short_name(folder)
        with contextlib.suppress(FileExistsError):
            link.symlink_to(folder)
        if link.readlink() == folder:
            return link
    return folder


def import_by_plain_name(package: str) -> None:
    """Has the rest of `package` imported through a link, if torch could not read the names of its files."""
    root = sys.modules[package].__path__[0]
    if _UNDECODED.search(root):
        for name, module in list(sys.modules.items()):
            if f"{name}.".startswith(f"{package}.") and hasattr(module, "__path__"):
                module.__path__ = [str(by_plain_name(Path(root)) / Path(module.__path__[0]).relative_to(root))]
