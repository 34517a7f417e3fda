"""Notices what other code does to a region: its modules' classes, methods, hooks, children and settings.

It looks before every call, at up to thousands of modules. So a snapshot sorts them into groups with the same
attributes, and a look is a few passes of `map` over each group.
"""

import copy
import functools
import inspect
import re
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, starmap
from operator import itemgetter
from types import ModuleType
from typing import Any

from torch import nn

from ..utils.nested import tensors_in
from ..utils.outcome import Cause, Unsupported

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_GLOBAL_HOOKS = tuple((nn.modules.module, f"_global{name}") for name in _HOOKS)
_TORCH_INTERNALS = frozenset(vars(nn.Module())) - {"training", "_modules"}
_CALL_PATH = {"forward", "__call__", "_wrapped_call_impl", "_call_impl"}
_NOT_RUN_IN_A_CALL = frozenset({*vars(nn.Module), "reset_parameters"}) - _CALL_PATH
_DECORATORS = ("torch.", "contextlib.", "functools.", "typing.", "abc.", "huggingface_hub.")
_REMEDY = "remove what does this for full speed"

State = dict[str, Any]


@dataclass(frozen=True)
class GuardRules:
    """What a host's own modules look like."""

    homes: tuple[str, ...]
    """The packages of its code, each with a final dot."""
    is_setting: Callable[[str, Any], bool] = lambda name, value: True
    """Whether an attribute can change a result, as the host's bookkeeping cannot."""
    weight_patches: tuple[str, ...] = ()
    """Attributes that list functions which the host applies to a weight on each call."""
    around_root: bool = False
    """Whether we are the root's `forward`, so that its hooks run around us."""
    follows_types: bool = False
    """Whether a weight of another type is a change. A host that casts its weights has no use for that."""

    adopts: Callable[[nn.Module], bool] = lambda module: False
    """Whether it is another pack's layer whose arithmetic we know."""

    def runs_other_code(self, module: nn.Module) -> bool:
        """Whether calling it runs a hook, or a forward, a class or a weight patch of another pack's."""
        kind, state = type(module), vars(module)
        if replacement(state, kind, "forward") is not None:
            return True
        is_ours = f"{kind.__module__}.".startswith((*self.homes, "torch.")) and self.is_stock(kind.forward)
        is_called = kind.forward is not nn.Module.forward
        on_weights = (each for name in self.weight_patches for each in state.get(name, ()))
        is_hooked = any(map(state.get, _HOOKS)) or not all(map(self.is_stock, on_weights))
        return is_called and (is_hooked or not (is_ours or self.adopts(module)))

    def is_stock(self, function: Any) -> bool:
        """Judged by where it was defined. Unlike its name, `wraps` cannot fake this."""
        function = getattr(function, "__func__", getattr(function, "fget", function))
        home = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
        if not f"{home}.".startswith((*self.homes, *_DECORATORS, "builtins.")):
            return False
        inner = getattr(function, "__wrapped__", getattr(function, "func", None))
        return inner is None or self.is_stock(inner)


def replacement(state: State, kind: type, name: str) -> Any:
    """`state` is a module's `vars`. Undoing a replacement often stores the module's own method, which is none."""
    method: Any = state.get(name)
    is_own = getattr(method, "__func__", None) is getattr(kind, name, ...) and vars(method.__self__) is state
    return None if is_own else method


def foreign_children(module: nn.Module, rules: GuardRules, path: str = "") -> dict[str, nn.Module]:
    """The outermost modules below `module` that run other code, by their paths."""
    found: dict[str, nn.Module] = {}
    for name, child in module._modules.items():
        if child is not None:
            is_foreign = rules.runs_other_code(child)
            found |= {path + name: child} if is_foreign else foreign_children(child, rules, f"{path}{name}.")
    return found


class ModuleGuards:
    """Holds the attributes of a module tree, and never its root."""

    def __init__(self, rules: GuardRules, functions: Iterable[tuple[ModuleType, str]], calls_out: bool = False) -> None:
        """`functions` are the host's, which the modules call. With `calls_out`, children that run other code may."""
        self._rules, self._functions, self._calls_out = rules, tuple(functions), calls_out
        self._snapshot: _Snapshot | None = None
        self._identity: Any = None

    def has_changed(self, root: nn.Module) -> bool:
        """Since it last returned. Raises `Unsupported` for as long as foreign code would run inside `root`."""
        if self._snapshot is None or not self._snapshot.is_current(root):
            self._snapshot = _Snapshot(root, self._rules, self._functions, self._calls_out)
        if self._snapshot.unsupported_reason is not None:
            raise Unsupported(self._snapshot.unsupported_reason, Cause.FOREIGN_CODE)
        before, self._identity = self._identity, self._snapshot.identity
        return before is not self._identity and not _equal(before, self._identity)


class _Same:
    """Stands for what holds tensors, which `==` would compare by value."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return self.value is (other.value if isinstance(other, _Same) else other)


def _kept(value: Any) -> Any:
    if type(value) in (bool, int, float, str, type(None)):
        return value
    if tensors_in(value):
        return _Same(value)
    return copy.copy(value) if type(value) in (dict, OrderedDict, list, set) else value


def _equal(first: Any, second: Any) -> bool:
    try:
        return bool(first == second)
    except (RuntimeError, ValueError):  # A setting has become a tensor or an array.
        return False


@functools.lru_cache(maxsize=256)
def _words_in(home: str) -> frozenset[str] | None:
    try:
        return frozenset(re.findall(r"\w+", inspect.getsource(sys.modules[home])))
    except (OSError, KeyError, TypeError):
        return None


def _is_named(name: str, homes: Iterable[str]) -> bool:
    """Packs keep state on modules and add helpers to classes. Code cannot read what its source never names."""
    return any(words is None or name in words for words in map(_words_in, homes))


class _Snapshot:
    def __init__(
        self, root: nn.Module, rules: GuardRules, functions: tuple[tuple[ModuleType, str], ...], calls_out: bool
    ) -> None:
        called_out = foreign_children(root, rules) if calls_out else {}
        self._called_out = list(called_out.values())
        unwatched = {module for child in self._called_out for module in child.modules()}
        modules = [module for module in root.modules() if module not in unwatched]
        self._adopted = {base for module in modules if rules.adopts(module) for base in type(module).__mro__}
        self._rules, self._functions, self._below = rules, (*_GLOBAL_HOOKS, *functions), modules[1:]
        self._states = list(map(vars, modules))
        self._weights = [state["_parameters"] for state in self._states] if rules.follows_types else []
        groups: dict[tuple[Any, ...], list[State]] = defaultdict(list)
        for module, state in zip(modules, self._states, strict=True):
            groups[(type(module), module is root, *state)].append(state)
        self._classes = list(dict.fromkeys(base for kind, *_ in groups for base in kind.__mro__[:-1]))
        self._homes = {kind.__module__ for kind in self._classes}
        self._getters: list[tuple[Any, list[State]]] = []
        self._seen: list[Any] = []
        settings: dict[int, State] = {}
        intrusions = list(self._foreign_in_classes())
        for (kind, is_root, *names), states in groups.items():
            outside = (*_HOOKS, "forward") if is_root and rules.around_root else ()
            lists = [name for name in (*_HOOKS, *rules.weight_patches) if name in names and name not in outside]
            names = [name for name in names if name not in _TORCH_INTERNALS and name not in (*lists, *outside)]
            methods = [name for name in names if callable(getattr(kind, name, None))]
            names = [name for name in names if name not in methods and self._is_setting(name, states)]
            getter = itemgetter(*names, *methods, *lists)
            kept = [tuple(map(_kept, getter(state))) for state in states]
            self._getters.append((getter, states))
            self._seen.append(kept)
            settings |= {
                id(state): dict(zip(names, each, strict=False)) for state, each in zip(states, kept, strict=True)
            }
            intrusions += self._foreign_in_modules(kind, states, methods, lists)
        shape = self._shape(root)
        self._seen.append([*shape[:-1], list(map(_kept, shape[-1]))])
        self.unsupported_reason = next(iter(intrusions), None)
        members = [
            {name: each for name, each in vars(kind).items() if name[:2] != "__" and _is_named(name, self._homes)}
            for kind in self._classes
        ]
        self.identity = (shape[0], list(called_out), [settings[id(state)] for state in self._states], members)

    def is_current(self, root: nn.Module) -> bool:
        try:
            now = [*[list(map(getter, states)) for getter, states in self._getters], self._shape(root)]
        except (KeyError, AttributeError):
            return False
        is_same = vars(root) is self._states[0] and _equal(self._seen, now)
        return is_same and all(map(self._rules.runs_other_code, self._called_out))

    def _shape(self, root: nn.Module) -> list[Any]:
        """All but the attributes' values. An added attribute comes last in its module."""
        weights = chain.from_iterable(map(dict.values, self._weights))
        return [
            [type(root), *map(type, self._below), *[each.dtype for each in weights if each is not None]],
            list(map(len, self._states)),
            list(map(next, map(reversed, self._states))),
            [list(vars(kind).values()) for kind in self._classes],
            list(starmap(getattr, self._functions)),
        ]

    def _is_setting(self, name: str, states: list[State]) -> bool:
        could_matter = any(self._rules.is_setting(name, state[name]) for state in states)
        return name == "_modules" or (could_matter and _is_named(name, self._homes))

    def _foreign_in_classes(self) -> Iterator[str]:
        for kind in self._classes:
            is_foreign = not f"{kind.__module__}.".startswith((*self._rules.homes, "torch."))
            for name, member in () if is_foreign and kind in self._adopted else vars(kind).items():
                runs = (callable(member) and not isinstance(member, type)) or isinstance(member, classmethod | property)
                if runs and name not in _NOT_RUN_IN_A_CALL and not self._rules.is_stock(member):
                    if is_foreign:
                        yield f"the model has another pack's layers ({kind.__name__}), which cannot be sped up"
                    elif _is_named(name, (base.__module__ for base in kind.__mro__[:-1])):
                        yield f"{kind.__name__}.{name} is replaced; {_REMEDY}"
        if any(starmap(getattr, _GLOBAL_HOOKS)):
            yield f"a layer has a hook; {_REMEDY}"
        for home, name in self._functions[len(_GLOBAL_HOOKS) :]:
            if not self._rules.is_stock(getattr(home, name)):
                yield f"{home.__name__.rpartition('.')[2]}.{name} is replaced; {_REMEDY}"

    def _foreign_in_modules(
        self, kind: type, states: list[State], methods: list[str], lists: list[str]
    ) -> Iterator[str]:
        for name in methods:
            if any(replacement(state, kind, name) is not None for state in states):
                yield f"a layer's {name} is replaced, as by a bypass LoRA or an object patch; {_REMEDY}"
        for name in lists:
            if name in _HOOKS and any(map(itemgetter(name), states)):
                yield f"a layer has a hook; {_REMEDY}"
            elif name not in _HOOKS and not all(self._rules.is_stock(each) for state in states for each in state[name]):
                yield f"a node patches the weights anew on each call; {_REMEDY}"
