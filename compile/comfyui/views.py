"""Views of the host's modules in which a few attributes differ. The modules themselves never change."""

import copy
import functools
from collections.abc import Mapping
from types import MethodType
from typing import Any

from torch import nn


def view(module: nn.Module, **differences: Any) -> Any:
    """An instance of `module`'s class that shares its attribute dictionary, but for `differences`.

    Unlike a copy it cannot go stale, and what other nodes store on it lands on the real module.
    `quickstep_call` takes the place of calling it, hooks and all.
    """
    kind: type = type(module)
    shown: Any = object.__new__(_view_class(kind, tuple(differences)))
    for name, value in {"quickstep_real": module, "__dict__": vars(module), **differences}.items():
        object.__setattr__(shown, name, value)
    return shown


def real(module: Any) -> Any:
    """The module behind a view, or `module` itself."""
    return getattr(module, "quickstep_real", module)


def with_methods(root: nn.Module, name: str, methods: Mapping[str, Any]) -> Any:
    """A view of `root` in which the submodule at each dotted path has the given method."""
    return with_attributes(root, {f"{path}.{name}": method for path, method in methods.items()})


def with_attributes(root: nn.Module, attributes: Mapping[str, Any]) -> Any:
    """A view of `root` in which each dotted path leads to the given value."""
    own: dict[str, Any] = {}
    below: dict[str, dict[str, Any]] = {}
    for path, value in attributes.items():
        child, _, rest = path.partition(".")
        (below.setdefault(child, {}) if rest else own)[rest or child] = value
    if not below:
        return view(root, **own)
    modules: Any = root._modules
    children = {child: with_attributes(modules[child], each) for child, each in below.items()}
    named = {child: shown for child, shown in children.items() if child.isidentifier()}
    return view(root, _modules={**modules, **children}, **named, **own)


def _bound_to(module: Any, method: Any, owner: Any) -> Any:
    """`method` as `module`'s, if it is a method of `owner`."""
    return MethodType(method.__func__, module) if type(method) is MethodType and method.__self__ is owner else method


@functools.cache
def _slots(names: tuple[str, ...]) -> type:
    """Slots are looked up before the shared dictionary. With them in a base, a view can change its class."""
    return type("Slots", (), {"__slots__": ("quickstep_real", *names)})


@functools.lru_cache(maxsize=512)
def _view_class(kind: Any, names: tuple[str, ...]) -> type:
    def set_attribute(self: Any, name: str, value: Any) -> None:
        if name == "__class__":
            value = value if issubclass(value, _slots(names)) else _view_class(value, names)
            if "quickstep_kind" in vars(value):  # Otherwise it is a subclass of a view's, which only a view can have.
                self.quickstep_real.__class__ = value.quickstep_kind
        value = real(value) if isinstance(value, nn.Module) else _bound_to(self.quickstep_real, value, self)
        kind.__setattr__(self, name, value)  # No view may stay behind.

    def get_attribute(self: Any, name: str) -> Any:
        """A step cache swaps in a forward that is bound to the real module, which would not reach our children."""
        return _bound_to(self, kind.__getattribute__(self, name), object.__getattribute__(self, "quickstep_real"))

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_subclassed = type(self) is not shown
        return kind._call_impl(self, *args, **kwargs) if is_subclassed else self.quickstep_call(*args, **kwargs)

    members = {
        "quickstep_kind": kind,
        "__module__": kind.__module__,
        "__setattr__": set_attribute,
        "__deepcopy__": lambda self, memo: copy.deepcopy(self.quickstep_real, memo),
    }
    members |= {"_call_impl": call} if "quickstep_call" in names else {}
    members |= {"__getattribute__": get_attribute} if "_modules" in names else {}
    shown = type(kind.__name__, (_slots(names), kind), members)
    return shown
