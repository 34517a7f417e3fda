"""A dict of limited size."""

from collections.abc import Hashable
from typing import TypeVar

Value = TypeVar("Value")

_MOST_REMEMBERED = 256


class Recent(dict[Hashable, Value]):
    """Forgets all when it is full, so that a server which meets ever new sizes does not grow."""

    def __setitem__(self, key: Hashable, value: Value) -> None:
        if len(self) >= _MOST_REMEMBERED:
            self.clear()
        super().__setitem__(key, value)
