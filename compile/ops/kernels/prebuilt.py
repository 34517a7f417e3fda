"""Runs the kernels that come as PTX, which NVIDIA's driver compiles by itself. `run.py kernels` writes them."""

import ctypes
import functools
import json
import lzma
import struct
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import torch

from .driver import Function

FOLDER = Path(__file__).with_name("ptx")
ARCHITECTURES = (80, 75)
"""A card takes the first that it has reached. Later ones have instructions that no other card can load."""
_SLOTS = {"i32": "i4x", "fp32": "f4x"}

_reading = threading.Lock()


class Build(TypedDict):
    """One variant of a kernel, as its file holds it."""

    name: str
    ptx: str
    warps: int
    shared: int
    parameters: int


def file_for(architecture: int) -> Path:
    return FOLDER / f"sm_{architecture}.json.xz"


def architecture_of(device: torch.device | int) -> int | None:
    if torch.version.cuda is None or getattr(device, "type", "cuda") != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return next((each for each in ARCHITECTURES if each <= 10 * major + minor), None)


def load(variant: str, types: Sequence[str], device: int) -> "Prebuilt | None":
    """`variant` names a kernel, its arguments' `types` and its constants."""
    if (architecture := architecture_of(device)) is None:
        return None
    with _reading:
        build = builds_for(architecture).get(variant)
    return None if build is None else Prebuilt(build, types, device)


@functools.cache
def builds_for(architecture: int) -> dict[str, Build]:
    builds: dict[str, Build] = json.loads(lzma.decompress(file_for(architecture).read_bytes()))
    return builds


class Prebuilt:
    """Takes a Triton kernel's arguments, with an address for each tensor."""

    def __init__(self, build: Build, types: Sequence[str], device: int) -> None:
        self._function = Function(build["ptx"].encode(), build["name"], device, 32 * build["warps"], build["shared"])
        self._layout = struct.Struct("<" + "".join(_SLOTS.get(each, "Q") for each in types))
        # Triton adds parameters for scratch memory, which our kernels never use. Their slots stay null.
        self._slots = (ctypes.c_uint64 * build["parameters"])()
        first = ctypes.addressof(self._slots)
        self._pointers = (ctypes.c_void_p * len(self._slots))(*range(first, first + 8 * len(self._slots), 8))
        self._launching = threading.Lock()

    def __call__(self, programs: int, arguments: Sequence[int | float]) -> None:
        with self._launching:
            self._layout.pack_into(self._slots, 0, *arguments)
            self._function.launch((programs, 1, 1), self._pointers)
