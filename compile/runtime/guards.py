"""Notices what other code does to a region: to its modules' classes, methods, hooks, children, settings and globals.

The guards look before every call, at up to thousands of modules. So a snapshot sorts the modules into groups with the
same attributes, and a look is a few passes of `map` over each group.
"""

import copy
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, starmap
from operator import itemgetter
from types import FunctionType
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn

from ..utils.nested import tensors_in
from ..utils.outcome import Cause, Unsupported
from ..utils.scoped import CALL
from .foreign_code import HOOKS, GuardRules, replacement

_GLOBAL_HOOKS = tuple((nn.modules.module, f"_global{name}") for name in HOOKS)
_TORCH_INTERNALS = frozenset({*vars(nn.Module()), CALL}) - {"training", "_modules"}
_CALL_PATH = frozenset(("forward", "__call__", "_wrapped_call_impl", "_call_impl", "_conv_forward"))
"""What torch runs when a module is called. Libraries add other methods to torch's classes."""
_NOT_RUN_IN_A_CALL = frozenset({*vars(nn.Module), "reset_parameters"}) - _CALL_PATH
_DYNAMOS_GLOBALS = ("__compiled_fn", "__resume_at")
"""Dynamo adds such functions to the modules that it traces, for any caller. Only its own generated code calls them."""
_REMEDY = "remove what does this for full speed"
_ABSENT = object()

State = dict[str, Any]


class Setting(NamedTuple):
    module: nn.Module
    name: str


class Changes(NamedTuple):
    settings: Sequence[Setting] = ()
    """The attributes that have other values, if nothing else has changed."""


class ModuleGuards:
    """Holds the attributes of a module tree, and never its root."""

    def __init__(self, rules: GuardRules, is_traced: bool = False, skipped: Collection[nn.Module] = ()) -> None:
        """Where the tree `is_traced`, Dynamo guards the functions that it calls, and children may run foreign code.

        The root's `forward` may then be replaced too, and each call must say so.
        """
        self._rules, self._is_traced, self.skipped = rules, is_traced, skipped
        self._latest: _Snapshot | None = None
        self._accepted: list[_Snapshot] = []
        """They differ only in the host's bookkeeping, which may come and go within every call."""

    def changes_in(self, root: nn.Module) -> Changes | None:
        """Since the last look that found no foreign code. Raises `Unsupported` for as long as there is some."""
        if self.holds(root):
            return None
        snapshot = self._look(root)
        if snapshot.unsupported_reason is not None:
            raise Unsupported(snapshot.unsupported_reason, Cause.FOREIGN_CODE)
        before, self._accepted = self._accepted, [snapshot]
        return snapshot.changes_since(before[0], root) if before else Changes()

    def accept(self, root: nn.Module) -> None:
        """Takes the tree as it is now for unchanged."""
        if not self.holds(root) and (snapshot := self._look(root)).unsupported_reason is None:
            self._accepted = [snapshot]

    def holds(self, root: nn.Module) -> bool:
        """Whether the tree is as it was accepted. This can be asked in the middle of a call."""
        if any(each.is_current(root) for each in self._accepted):
            return True
        snapshot = self._look(root)
        if snapshot.unsupported_reason or not self._accepted:
            return False
        if snapshot.changes_since(self._accepted[0], root) is not None:
            return False
        self._accepted = [snapshot, self._accepted[0]]
        return True

    def finds_foreign_code(self, root: nn.Module) -> bool:
        return self._look(root).unsupported_reason is not None

    def _look(self, root: nn.Module) -> "_Snapshot":
        if self._latest is None or not self._latest.is_current(root):
            self._latest = _Snapshot(root, self._rules, self._is_traced, self.skipped)
        return self._latest


class _Snapshot:
    def __init__(self, root: nn.Module, rules: GuardRules, is_traced: bool, skipped: Collection[nn.Module]) -> None:
        foreign = rules.foreign_children(root) if is_traced else {}
        self._rules, self._foreign = rules, list(foreign.values())
        unwatched = {module for child in (*self._foreign, *skipped) for module in child.modules()}
        modules = [module for module in root.modules() if module not in unwatched]
        self._below, self._states = modules[1:], list(map(vars, modules))
        self._weights = [state["_parameters"] for state in self._states] if rules.follows_types else []
        self._classes = list(dict.fromkeys(base for each in modules for base in type(each).__mro__[:-1]))
        namespaces = _namespaces([each for each in self._classes if not is_traced or rules.is_layer(each)], rules)
        self._functions = [(itemgetter(*names), home) for home in namespaces if (names := _function_names(home))]
        self._getters: list[tuple[itemgetter[Any], list[State]]] = []
        self._seen: list[object] = []
        self._settings: dict[int, State] = {}
        """The attributes that may change a result, by the id of their module's `vars`."""
        groups: dict[tuple[object, ...], list[nn.Module]] = defaultdict(list)
        for module in modules:
            groups[(type(module), module is root, *vars(module))].append(module)
        reasons = [*_foreign_in_classes(self._classes, modules, rules), *_foreign_in_globals(namespaces, rules)]
        outside = (*HOOKS, *rules.entries) if rules.entries else ("forward",) if is_traced else ()
        for group in groups.values():
            reasons += self._add_group(group, outside if group[0] is root else ())
        self.unsupported_reason = next(iter(reasons), None)
        shape = self._shape(root)
        self._seen.append([*shape[:-1], list(map(copy.copy, shape[-1]))])
        members = [_members(kind) for kind in self._classes]
        self._structure = (shape[0], list(foreign), members)
        self._globals = [(home, name, home[name]) for home in namespaces for name in _function_names(home)]

    def is_current(self, root: nn.Module) -> bool:
        try:
            now = [*[list(map(getter, states)) for getter, states in self._getters], self._shape(root)]
        except (KeyError, AttributeError):
            return False
        is_same = vars(root) is self._states[0] and _equal(self._seen, now)
        return is_same and all(map(self._rules.runs_other_code, self._foreign))

    def changes_since(self, earlier: "_Snapshot", root: nn.Module) -> Changes | None:
        if not _equal(self._structure, earlier._structure) or self._settings.keys() != earlier._settings.keys():
            return Changes()
        # Only a rebound global counts. Dynamo adds globals of its own to the modules that it traces, and removes them.
        if any(home.get(name, function) is not function for home, name, function in earlier._globals):
            return Changes()
        changed = [
            Setting(module, name)
            for module in (root, *self._below)
            for old, new in [(earlier._settings[id(vars(module))], self._settings[id(vars(module))])]
            for name in old | new
            if not _equal((old.get(name, _ABSENT),), (new.get(name, _ABSENT),))
        ]
        if any(name == "_modules" for _, name in changed):
            return Changes()
        return Changes(changed) if changed else None

    def _add_group(self, modules: list[nn.Module], outside: Collection[str]) -> list[str]:
        """`modules` have one class and the same attributes. Returns what is foreign in all but those `outside`."""
        first, states, rules = modules[0], list(map(vars, modules)), self._rules
        lists = [name for name in (*HOOKS, *rules.weight_patches) if name in states[0] and name not in outside]
        names = [name for name in states[0] if name not in _TORCH_INTERNALS and name not in (*lists, *outside)]
        methods = [name for name in names if callable(getattr(type(first), name, None))]
        names = [name for name in names if name not in methods and not _is_bookkeeping_in_all(modules, name, rules)]
        getter = itemgetter(*names, *methods, *lists)
        kept = [tuple(map(_kept, getter(state))) for state in states]
        self._getters.append((getter, states))
        self._seen.append(kept)
        for module, values in zip(modules, kept, strict=True):
            wrapped = {"forward": module.forward} if "forward" in methods and rules.knows_the_forward(module) else {}
            self._settings[id(vars(module))] = dict(zip(names, values, strict=False)) | wrapped
        return list(_foreign_in_modules(modules, methods, lists, rules))

    def _shape(self, root: nn.Module) -> list[list[object]]:
        """All but the attributes' values. An added attribute comes last in its module."""
        weights = chain.from_iterable(map(dict.values, self._weights))
        return [
            [type(root), *map(type, self._below), *[each.dtype for each in weights if each is not None]],
            list(map(len, self._states)),
            list(map(next, map(reversed, self._states))),
            [list(vars(kind).values()) for kind in self._classes],
            [getter(home) for getter, home in self._functions],
            list(starmap(getattr, _GLOBAL_HOOKS)),
        ]


class _Same:
    """Stands for what holds tensors, which `==` would compare by value."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return self.value is (other.value if isinstance(other, _Same) else other)


def _is_bookkeeping_in_all(modules: list[nn.Module], name: str, rules: GuardRules) -> bool:
    return all(rules.is_bookkeeping(module, name) for module in modules)


def _kept(value: object) -> object:
    if type(value) in (bool, int, float, str, type(None)):
        return value
    try:
        if tensors_in(value):
            return _Same(value)
    except RecursionError:  # Its containers refer to each other.
        return _Same(value)
    return copy.copy(value) if type(value) in (dict, OrderedDict, list, set) else value


def _equal(first: object, second: object) -> bool:
    try:
        return bool(first == second)
    except (RuntimeError, ValueError):  # A setting has become a tensor or an array.
        return False


def _is_torchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.")


def _members(kind: type) -> State:
    """What a call may run or read of one class."""
    members = {name: each for name, each in vars(kind).items() if name in _CALL_PATH or name[:2] != "__"}
    return {name: each for name, each in members.items() if name in _CALL_PATH or not _is_torchs(kind)}


def _namespaces(classes: list[type], rules: GuardRules) -> list[State]:
    """The globals of these classes' modules, and those of the model code that is imported there."""
    names = list(dict.fromkeys(kind.__module__ for kind in classes if f"{kind.__module__}.".startswith(rules.homes)))
    for name in names:  # The list grows as it is read.
        functions = (each for each in vars(sys.modules[name]).values() if isinstance(each, FunctionType))
        homes = (each.__globals__.get("__name__", "") for each in functions)
        names += dict.fromkeys(home for home in homes if f"{home}.".startswith(rules.models) and home not in names)
    return [*(vars(sys.modules[name]) for name in names), vars(F)]


def _function_names(namespace: State) -> list[str]:
    names = (name for name, each in namespace.items() if callable(each) and not isinstance(each, type))
    return [name for name in names if not name.startswith(_DYNAMOS_GLOBALS)]


def _foreign_in_globals(namespaces: list[State], rules: GuardRules) -> Iterator[str]:
    for namespace in namespaces:
        for name in _function_names(namespace):
            if rules.is_rebound(namespace[name]):
                yield f"{namespace['__name__'].rpartition('.')[2]}.{name} is replaced; {_REMEDY}"


def _foreign_in_classes(classes: list[type], modules: list[nn.Module], rules: GuardRules) -> Iterator[str]:
    adopted = {base for module in modules if rules.adopts(module) for base in type(module).__mro__}
    for kind in classes:
        is_foreign = not rules.is_own(kind.__module__)
        for name, member in () if is_foreign and kind in adopted else _members(kind).items():
            runs = (callable(member) and not isinstance(member, type)) or isinstance(member, classmethod | property)
            if runs and name not in _NOT_RUN_IN_A_CALL and not rules.is_stock(member):
                if is_foreign:
                    yield f"the model has another pack's layers ({kind.__name__}), which cannot be sped up"
                else:
                    yield f"{kind.__name__}.{name} is replaced; {_REMEDY}"
    if any(starmap(getattr, _GLOBAL_HOOKS)):
        yield f"a layer has a hook; {_REMEDY}"


def _foreign_in_modules(
    modules: list[nn.Module], methods: list[str], lists: list[str], rules: GuardRules
) -> Iterator[str]:
    for name in methods:
        replaced = (module for module in modules if replacement(module, name) is not None)
        if not all(name == "forward" and rules.knows_the_forward(module) for module in replaced):
            yield f"a layer's {name} is replaced, as by {rules.who_replaces_methods}; {_REMEDY}"
    for name in lists:
        functions = [each for module in modules for each in vars(module)[name]]
        if name in HOOKS and functions:
            yield f"a layer has a hook; {_REMEDY}"
        elif not all(map(rules.is_stock, functions)):
            yield f"a node patches the weights anew on each call; {_REMEDY}"
