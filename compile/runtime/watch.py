"""Notices what other nodes do to a model: hooks, replaced forwards, changed layers and settings.

It looks before every call, at thousands of modules, so each look is a few passes of `map` over
lists that are made once. Within a run, a `_Glance` that shows no change at all stands for a look.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, repeat, starmap
from operator import contains, itemgetter
from types import ModuleType
from typing import Any

from torch import nn

from ..core.outcome import Obstacle
from ..core.replaced import replacement

_METHODS = ("forward", "_forward", "_conv_forward", "forward_comfy_cast_weights")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_WEIGHT_FUNCTIONS = ("weight_function", "bias_function")
_OPTIONAL = (*_METHODS, *_WEIGHT_FUNCTIONS)
_PLAIN = (bool, int, float, str, tuple, type(None))
_BOOKKEEPING = ("comfy", "lowvram", "seed_key", "weight", "bias", "memory")
_REMEDY = "remove the node that does this for full speed"

State = dict[str, Any]


def is_stock(function: Any) -> bool:
    """Whether ComfyUI or torch defined `function`. Unlike its name, `wraps` cannot fake this."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return bool(home.startswith(("comfy.", "torch.nn.")))


class Watch:
    """Holds the attribute dictionaries of a module tree, and never its root."""

    def __init__(self, root: nn.Module, functions: Iterable[tuple[ModuleType, str]]) -> None:
        by_class: dict[type, list[State]] = defaultdict(list)
        for module in root.modules():
            by_class[type(module)].append(vars(module))
        self._states = list(chain.from_iterable(by_class.values()))
        self._parents = [state for state in self._states if state["_modules"]]
        self._layers = [state for state in self._states if state["_parameters"]]
        self._settings = [(_setting_names(states), states) for states in by_class.values()]
        self._overridable = [
            (kind, name, states) for kind, states in by_class.items() for name in _METHODS if hasattr(kind, name)
        ]
        bases = {base for kind in by_class for base in kind.__mro__}
        methods = [(base, name) for base in bases for name in _METHODS if name in vars(base)]
        self._functions: list[tuple[Any, str]] = [*methods, *functions]
        self._arrangement = self._look()
        self._glance: _Glance | None = None

    def still_holds(self, run: object) -> bool:
        """False if a twin is out of date. Otherwise raises as `refuse_intrusions` does."""
        if self._glance is not None and self._glance.run is run and self._glance.is_current():
            return True
        if self._rearranged():
            return False
        self.refuse_intrusions(run)
        return True

    def _rearranged(self) -> bool:
        """Whether a layer was swapped or a setting changed."""
        try:
            return self._look() != self._arrangement
        except (KeyError, RuntimeError):  # A setting is gone, or has become a tensor.
            return True

    def refuse_intrusions(self, run: object) -> None:
        """Raise `Obstacle` if other code would run inside the model. `run` is None for a single call."""
        self._glance = None
        shared = nn.modules.module
        hooks = chain.from_iterable(_values(self._states, name) for name in _HOOKS)
        if any(hooks) or shared._global_forward_hooks or shared._global_forward_pre_hooks:
            raise Obstacle(f"a layer has a forward hook; {_REMEDY}")
        for owner, name in self._functions:
            if not is_stock(getattr(owner, name)):
                if isinstance(owner, type) and not owner.__module__.startswith(("comfy.", "torch.")):
                    raise Obstacle(f"the model has another pack's layers ({owner.__name__}), which cannot be sped up")
                raise Obstacle(f"{owner.__name__.rpartition('.')[2]}.{name} is replaced; {_REMEDY}")
        for kind, name, states in self._overridable:
            if any(_values(states, name)) and any(replacement(state, kind, name) for state in states):
                raise Obstacle(f"a layer's {name} is replaced, as by a bypass LoRA; {_REMEDY}")
        if any(chain.from_iterable(_values(self._layers, name) for name in _WEIGHT_FUNCTIONS)):
            raise Obstacle("weights are patched anew on each call, which ComfyUI does when memory is short")
        if run is not None:
            self._glance = _Glance(run, self._settings, self._parents, self._functions)

    def _look(self) -> list[Any]:
        return [_children(self._parents), *(list(map(itemgetter(*names), states)) for names, states in self._settings)]


class _Glance:
    """All that a look reads, in one pass over the modules. An added attribute comes last in its module."""

    def __init__(
        self, run: object, settings: list[tuple[list[str], list[State]]], parents: list[State], functions: list[Any]
    ) -> None:
        self.run = run
        self._functions = functions
        self._states = [state for _, states in settings for state in states]
        self._getters: list[tuple[Any, list[State]]] = []
        for names, states in settings:
            optional = {name for name in _OPTIONAL if any(map(contains, states, repeat(name)))}
            alike: dict[frozenset[str], list[State]] = defaultdict(list)
            for state in states:
                alike[frozenset(state.keys() & optional)].append(state)
            self._getters += [(itemgetter(*[*names, *_HOOKS, *more]), each) for more, each in alike.items()]
        shared = nn.modules.module
        lists = chain.from_iterable(_values(self._states, name) for name in (*_HOOKS, *_WEIGHT_FUNCTIONS))
        self._empty = [shared._global_forward_hooks, shared._global_forward_pre_hooks, *lists]
        self._empty = [each for each in self._empty if each is not None]
        self._parents = parents
        self._seen = self._read()

    def is_current(self) -> bool:
        try:
            same = self._read() == self._seen
        except (KeyError, AttributeError, RuntimeError):
            return False
        return same and not any(self._empty)

    def _read(self) -> list[Any]:
        attributes = [list(map(getter, states)) for getter, states in self._getters]
        extent = list(map(len, self._states)), list(map(next, map(reversed, self._states)))
        return [attributes, extent, _children(self._parents), list(starmap(getattr, self._functions))]


def _values(states: list[State], name: str) -> Iterator[Any]:
    return map(dict.get, states, repeat(name))


def _children(parents: list[State]) -> list[Any]:
    return list(chain.from_iterable(map(dict.values, _values(parents, "_modules"))))


def _setting_names(states: list[State]) -> list[str]:
    return [
        name
        for name, value in states[0].items()
        if isinstance(value, _PLAIN) and not name.startswith("_") and all(name in state for state in states)
        if not any(word in name for word in _BOOKKEEPING)
    ]
