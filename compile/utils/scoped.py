"""Attributes and context variables that are set for the length of one `with` block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Value = TypeVar("Value")

_ABSENT = object()
CALL = "_compiled_call_impl"
"""If a module has this attribute, torch calls it in place of the module's hooks and forward."""


@contextmanager
def attributes(owner: object, **values: object) -> Iterator[None]:
    """Other threads see the values too."""
    state = vars(owner)
    before = {name: state.get(name, _ABSENT) for name in values}
    state.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            _put(state, name, value)


@contextmanager
def variable_set(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    before = variable.set(value)
    try:
        yield
    finally:
        variable.reset(before)


class Interceptor:
    """Within a `with` block, hands this thread's calls of one method of a host's module to `handler`.

    While `handler` runs, the module is as we found it. So `handler` can call the method, and other code sees no trace.
    """

    def __init__(self, module: object, name: str, handler: Callable[..., object]) -> None:
        self._module, self._name, self._handler = module, name, handler
        self._before: object = _ABSENT
        self._thread: int | None = None
        """The thread whose calls are taken. None outside the `with` block."""
        self._is_handling = False

    def __enter__(self) -> None:
        self._thread = threading.get_ident()
        self._install()

    def __exit__(self, *_: object) -> None:
        self._thread = None
        self._remove()

    def __call__(self, *args: object, **kwargs: object) -> object:
        if self._is_handling or self._thread != threading.get_ident():
            return self._usual()(*args, **kwargs)
        was_installed, self._is_handling = self._remove(), True
        try:
            return self._handler(*args, **kwargs)
        finally:
            self._is_handling = False
            if was_installed:
                self._install()

    def _usual(self) -> Callable[..., object]:
        if callable(self._before):
            return self._before
        method = getattr(type(self._module), "_call_impl" if self._name == CALL else self._name)
        return method.__get__(self._module)

    def _install(self) -> None:
        state = vars(self._module)
        self._before, state[self._name] = state.get(self._name, _ABSENT), self

    def _remove(self) -> bool:
        """Other code may have put something in our place. That code restores us, and we then pass all calls on."""
        state, before = vars(self._module), self._before
        if state.get(self._name) is not self:
            return False
        while isinstance(before, Interceptor) and before._thread is None:  # Another thread's, which has ended.
            before = before._before
        _put(state, self._name, before)
        return True


def _put(state: dict[str, object], name: str, value: object) -> None:
    if value is _ABSENT:
        state.pop(name, None)
    else:
        state[name] = value
