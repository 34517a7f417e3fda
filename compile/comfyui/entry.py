"""Has a VAE or a CLIP of our own enter the host's model for the length of each of its calls.

The model is shared with every other branch of the workflow, so nothing of ours may stay on that model.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from types import FunctionType
from typing import Any, TypeVar

from ..runtime.run import NodeState
from ..utils.scoped import variable_set
from .ui.prompts import running_job_id

Owner = TypeVar("Owner")

_entered = ContextVar("entered", default=0)
"""An id, since the server's event loop keeps copies of the context."""


class Entry(ABC):
    methods: tuple[str, ...]
    """The owner's methods whose names begin so are entered."""
    why_unreached: str
    """What the status says if a call never reaches us."""

    def __init__(self, node: NodeState) -> None:
        self.node = node

    @abstractmethod
    def interceptors(self, owner: Any, method: str) -> list[AbstractContextManager[object]]:
        """For one call of that method of `owner`."""

    @contextmanager
    def entered(self, owner: object, method: str) -> Iterator[None]:
        if _entered.get() == id(owner):  # One of the owner's methods calls another.
            yield
            return
        with variable_set(_entered, id(owner)), ExitStack() as scope:
            with self.node.error_boundary():
                self.node.begin_for(running_job_id())
                for each in self.interceptors(owner, method):
                    scope.enter_context(each)
            yield
        if not self.node.status.routes:
            self.node.stay_plain(self.why_unreached)


def with_entry(owner: Owner, entry: Entry) -> Owner:
    """`owner` must be a copy of our own. It gets a subclass, so that its copies and clones are entered too."""
    owner.__class__ = _entering_class(_usual_class(owner), entry.methods)
    vars(owner)["quickstep"] = entry
    return owner


def without_entry(owner: Owner) -> Owner:
    owner.__class__ = _usual_class(owner)
    vars(owner).pop("quickstep", None)
    return owner


def _usual_class(owner: object) -> type:
    kind: type = vars(type(owner)).get("quickstep_base", type(owner))
    return kind


@functools.cache
def _entering_class(kind: type, prefixes: tuple[str, ...]) -> type:
    def entering(name: str) -> Callable[..., object]:
        @functools.wraps(getattr(kind, name))
        def method(self: Any, *args: object, **kwargs: object) -> object:
            with nullcontext() if self.quickstep is None else self.quickstep.entered(self, name):
                return getattr(kind, name)(self, *args, **kwargs)

        return method

    def clone(self: Any, *args: object, **kwargs: object) -> object:
        cloned = getattr(kind, clone.__name__)(self, *args, **kwargs)
        return cloned if self.quickstep is None else with_entry(cloned, self.quickstep)

    names = [name for name in dir(kind) if name.startswith(prefixes) and isinstance(getattr(kind, name), FunctionType)]
    members = {name: entering(name) for name in names} | ({"clone": clone} if hasattr(kind, "clone") else {})
    return type(
        kind.__name__, (kind,), {**members, "quickstep": None, "quickstep_base": kind, "__module__": kind.__module__}
    )
