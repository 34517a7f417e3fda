"""Finds the code that one call of a block must call as it is, and calls it as the host would."""

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from ....modeling.call_outs import KIND, OPTIONS_MARK, Cue, StandIn, take
from ....runtime.journal import Callee
from ....utils.nested import replace_leaves
from ...views import real
from ..unet.patches import OVERRIDE

PATCH_TABLES = ("patches", "patches_replace")
_GONE = object()


class Foreign(Callee):
    """Attention overrides, patches that the block calls, functions among its inputs, and patched children."""

    def __init__(self, block: nn.Module, cue: Cue, options: dict[str, Any], read: frozenset[str]) -> None:
        """`options` are the host's own, and `read` has the words of the block's code."""
        self._block, self._cue, self._options, self._read = block, cue, options, read
        self._copy: dict[str, Any] | None = None
        self._changes: list[dict[str, Any]] = []
        self.options_at_first = options.copy()
        self.functions: dict[str, Callable[..., Any]] = {}

    def stand_in(self, name: str, function: Callable[..., Any]) -> StandIn:
        """With one for each function that hangs on it, such as an override's variant for tensor containers."""
        self.functions[name], stand_in = function, StandIn(name, self._cue)
        for key, each in vars(function).items() if isinstance(function, FunctionType) else ():
            if callable(each) and not key.startswith("_"):
                self.functions[f"{name}.{key}"], vars(stand_in)[key] = each, StandIn(f"{name}.{key}", self._cue)
        return stand_in

    def behind_stand_ins(self, name: str, nest: Any, is_code: Callable[[Any], bool] = callable) -> Any:
        """`nest` with a stand-in for each function in it."""
        return replace_leaves(is_code, lambda each: self.stand_in(f"{name} {len(self.functions)}", each), nest)

    def for_the_host(self, nest: Any) -> Any:
        """`nest` with stand-ins that also have their code's attributes, so that the host's run cannot fail on them."""
        return replace_leaves(
            lambda leaf: isinstance(leaf, StandIn), lambda each: _Transparent(each, self.functions[each.name]), nest
        )

    def options_with_code(self, read_by_model: frozenset[str]) -> dict[str, Any]:
        """The options that hold code which the block may call, with stand-ins for it."""
        found: dict[str, Any] = {}
        for name, value in self._options.items():
            if name in PATCH_TABLES:
                inside = {key: each for key, each in value.items() if key in self._read or key not in read_by_model}
                if any(inside.values()):
                    found[name] = {key: self.behind_stand_ins(key, each) for key, each in inside.items()}
            elif callable(value) and (name == OVERRIDE or name in self._read):
                found[name] = self.stand_in(name, value)
        return found

    def settled(self, arguments: Any, details: Any) -> tuple[Any, Any]:
        """A trace cannot tell a copy of the options from the options, nor hold a function or a class."""
        copies: list[bool] = []
        return self._settle(arguments, copies, details and details[0]), details or (copies, self._cue.named)

    def __call__(self, name: str, arguments: Any, details: Any) -> Any:
        args, kwargs = self._unpacked(arguments, details[1])
        before = self._what_the_block_reads()
        result = self.functions[name](*args, **kwargs)
        after = self._what_the_block_reads()
        changed = {
            key: after.get(key, _GONE) for key in before | after if before.get(key, _GONE) is not after.get(key, _GONE)
        }
        self._changes.append(changed)
        self.has_changed_the_options |= bool(changed)
        return result

    def resume(self, position: int) -> None:
        """The host's run reads a copy of the options, which must follow what that call did to the real ones."""
        for name, value in self._changes[position].items():
            if value is _GONE:
                self._cue.options.pop(name, None)
            else:
                self._cue.options[name] = self.for_the_host(self.behind_stand_ins(name, value))

    def _what_the_block_reads(self) -> dict[str, Any]:
        return {name: value for name, value in self._options.items() if name in self._read or name == OVERRIDE}

    def _settle(self, nest: Any, copies: list[bool], known: list[bool] | None) -> Any:
        if isinstance(nest, list) or type(nest) is tuple:
            return (list if isinstance(nest, list) else tuple)(self._settle(each, copies, known) for each in nest)
        if not isinstance(nest, dict):
            return nest
        nest = {key: self._settle(each, copies, known) for key, each in nest.items()}
        if nest.get(KIND) == "options":
            copies.append(nest["is_a_copy"] if known is None else known[len(copies)])
            nest["is_a_copy"] = copies[-1]
        elif nest.get(KIND) == "module" and not isinstance(nest["name"], str):
            paths = (path for path, each in self._block.named_modules() if each is real(nest["name"]))
            nest["name"] = next(paths, nest["name"])
        return nest

    def _unpacked(self, nest: Any, named: dict[str, Any]) -> Any:
        if type(nest) in (list, tuple):
            return type(nest)(self._unpacked(each, named) for each in nest)
        if not isinstance(nest, dict):
            return nest
        nest = {key: self._unpacked(each, named) for key, each in nest.items()}
        match nest.get(KIND):
            case "options":
                if nest["is_a_copy"] and self._copy is None:  # Patches may leave notes for each other in it.
                    self._copy = self._options.copy()
                options = self._copy if nest["is_a_copy"] and self._copy is not None else self._options
                options.update(nest["added"])
                return options
            case "stand-in":
                return self.functions[nest["name"]]
            case "module":
                return self._block.get_submodule(nest["name"]) if isinstance(nest["name"], str) else nest["name"]
            case "function":
                return named[nest["name"]]
            case "record":
                record = object.__new__(named[nest["name"]])
                for field, value in nest["fields"].items():
                    object.__setattr__(record, field, take(value))
                return record
            case "other":
                return nest["name"]
        return nest


class _Transparent(StandIn):
    def __init__(self, stand_in: StandIn, code: Any) -> None:
        vars(self).update(vars(stand_in), _code=code)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._code, name)


def is_function(leaf: Any) -> bool:
    """Not an object that can be called, since a block may use it in other ways too."""
    return isinstance(leaf, FunctionType | MethodType | partial)


def marked(options: dict[str, Any]) -> dict[str, Any]:
    return {**options, OPTIONS_MARK: True}
