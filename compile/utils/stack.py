"""Keeps our wrappers' depth on Python's stack from slowing the code beneath them.

CPython 3.11 and later keep frames in chunks of 16 KiB, and return a chunk to the system as soon as it is empty. Where
a chunk ends in the middle of a model's inner calls, each of those maps and unmaps memory. A few more frames above a
model are enough to move the end there.
"""

from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")


def on_a_roomy_stack(work: Callable[[], Result]) -> Result:
    return work()


# A frame of just over 128 KiB gets a chunk of 256 KiB, whose other half holds all the frames beneath it.
on_a_roomy_stack.__code__ = on_a_roomy_stack.__code__.replace(co_stacksize=2**14)
