"""Views of the host's modules in which a few attributes differ. The modules themselves never change."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

from torch import nn


def view(module: nn.Module, **differences: Any) -> Any:
    """An instance of `module`'s class that shares its attribute dictionary, but for `differences`.

    Unlike a copy it cannot go stale, and what other nodes store on it lands on the real module.
    """
    kind: type = type(module)
    shown: Any = object.__new__(_class_with_slots(kind, tuple(differences)))
    for name, value in {"__dict__": vars(module), "quickstep_real": module, **differences}.items():
        object.__setattr__(shown, name, value)
    return shown


def real(module: Any) -> Any:
    """The module behind a view, or `module` itself."""
    return getattr(module, "quickstep_real", module)


def with_forwards(root: nn.Module, forwards: Mapping[str, Any]) -> Any:
    """A view of `root` in which the submodule at each dotted path has the given forward."""
    if "" in forwards:
        return view(root, forward=forwards[""])
    below: dict[str, dict[str, Any]] = {}
    for path, forward in forwards.items():
        child, _, rest = path.partition(".")
        below.setdefault(child, {})[rest] = forward
    children = {name: with_forwards(root.get_submodule(name), each) for name, each in below.items()}
    named = {name: child for name, child in children.items() if name.isidentifier()}
    return view(root, _modules={**root._modules, **children}, **named)


@functools.cache
def _class_with_slots(kind: type, names: tuple[str, ...]) -> type:
    """Slots are looked up before the shared dictionary. A deep copy is one of the real module."""
    members = {
        "__slots__": ("quickstep_real", *names),
        "__module__": kind.__module__,
        "__deepcopy__": lambda self, memo: copy.deepcopy(self.quickstep_real, memo),
    }
    return type(kind.__name__, (kind,), members)
