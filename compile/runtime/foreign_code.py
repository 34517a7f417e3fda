"""Tells the host's own code from foreign code, by the module that defines it."""

import functools
import importlib.metadata
import sys
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import nn

HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_OURS = __name__.rpartition("runtime.")[0]
_LIBRARIES = ("torch.", "einops.", "huggingface_hub.", _OURS)


@dataclass(frozen=True)
class GuardRules:
    """What a host's own modules look like."""

    homes: tuple[str, ...]
    """The packages of its code, each with a final dot."""
    models: tuple[str, ...] = ()
    """Those among them that hold the models' arithmetic. Packs often replace the loader's functions, in others."""
    weight_patches: tuple[str, ...] = ()
    """Attributes that list functions which the host applies to a weight on each call."""
    entries: tuple[str, ...] = ()
    """The root's methods in whose place we may stand. The root's hooks then run around us."""
    follows_types: bool = False
    """Whether a weight of another type is a change. A host that casts its weights has no use for that."""
    who_replaces_methods: str = "a bypass LoRA or an object patch"
    """The usual causes, for the user."""

    def is_bookkeeping(self, module: nn.Module, name: str) -> bool:
        """Whether an attribute only notes how the host has loaded the module."""
        return False

    def adopts(self, module: nn.Module) -> bool:
        """Whether it is another pack's layer whose arithmetic we know."""
        return False

    def knows_the_forward(self, module: nn.Module) -> bool:
        """Whether the host itself has wrapped the module's `forward`, in a way that a twin imitates."""
        return False

    def is_layer(self, kind: type) -> bool:
        """Whether it is a class of layer whose code a block's twin replaces, so that Dynamo never sees that code."""
        return False

    def is_own(self, home: str) -> bool:
        """Whether the module of that name is the host's, Python's, torch's or ours."""
        return f"{home}.".startswith((*self.homes, *_LIBRARIES)) or home.partition(".")[0] in sys.stdlib_module_names

    def is_stock(self, function: Any) -> bool:
        """Judged by where it was defined. Unlike its name, `wraps` cannot fake this."""
        function = getattr(function, "__func__", getattr(function, "fget", function))
        if not self.is_own(getattr(function, "__globals__", {}).get("__name__") or type(function).__module__):
            return False
        inner = getattr(function, "__wrapped__", getattr(function, "func", None))
        return inner is None or self.is_stock(inner)

    def is_rebound(self, value: object) -> bool:
        """Whether a global holds another pack's function. The host imports some functions from installed libraries."""
        if not callable(value) or isinstance(value, type) or self.is_stock(value):
            return False
        value = getattr(value, "__func__", value)
        home = value.__globals__ if isinstance(value, FunctionType) else vars(sys.modules[type(value).__module__])
        if self.is_own(home.get("__name__", "")):  # A decorator, such as `torch.no_grad`, around the function.
            return self.is_rebound(getattr(value, "__wrapped__", getattr(value, "func", None)))
        is_in_a_library = "site-packages" in (home.get("__file__") or "")
        return not (is_in_a_library or home.get("__name__", "").partition(".")[0] in _installed_packages())

    def runs_other_code(self, module: nn.Module) -> bool:
        """Whether calling it runs a hook, or a forward, a class or a weight patch of another pack's."""
        return replacement(module, "forward") is not None or self.is_hooked_or_foreign(module)

    def is_hooked_or_foreign(self, module: nn.Module) -> bool:
        """Like `runs_other_code`, but a `forward` that is replaced on the instance does not count."""
        kind, state = type(module), vars(module)
        is_ours = f"{kind.__module__}.".startswith((*self.homes, "torch.")) and self.is_stock(kind.forward)
        on_weights = (each for name in self.weight_patches for each in state.get(name, ()))
        is_hooked = any(map(state.get, HOOKS)) or not all(map(self.is_stock, on_weights))
        return can_be_called(module) and (is_hooked or not (is_ours or self.adopts(module)))

    def foreign_children(self, module: nn.Module, path: str = "") -> dict[str, nn.Module]:
        """The outermost modules below `module` that run other code, by their paths."""
        found: dict[str, nn.Module] = {}
        for name, child in module._modules.items():
            if child is not None:
                is_foreign = self.runs_other_code(child)
                found |= {path + name: child} if is_foreign else self.foreign_children(child, f"{path}{name}.")
        return found


@functools.cache
def _installed_packages() -> frozenset[str]:
    """With those that are installed from a folder of their own, as attention libraries often are."""
    return frozenset(importlib.metadata.packages_distributions())


def can_be_called(module: nn.Module) -> bool:
    """A container, such as a `ModuleList`, cannot."""
    return type(module).forward is not nn.Module.forward


def replacement(module: object, name: str) -> Any:
    """What stands in for a method on this instance. Undoing a replacement often stores the module's own method."""
    method: Any = vars(module).get(name)
    is_own = getattr(method, "__func__", None) is getattr(type(module), name, ...) and method.__self__ is module
    return None if is_own else method


def replaced_methods(module: object) -> list[str]:
    """The names of the methods that are replaced on this instance."""
    names = (name for name, each in vars(module).items() if callable(each))
    return [name for name in names if callable(getattr(type(module), name, None)) and replacement(module, name)]
