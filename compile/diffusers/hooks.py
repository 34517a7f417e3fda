"""The hooks with which diffusers and accelerate move or cast weights. Each wraps a module's `forward`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

GROUP_OFFLOAD, CASTING = "GroupOffloadingHook", "LayerwiseCastingHook"
_KNOWN = (GROUP_OFFLOAD, CASTING, "PeftInputAutocastDisableHook")
Slot = tuple[dict[str, Any], str]


def hooks_on(module: nn.Module) -> dict[str, Any]:
    """diffusers' hooks, by the names of their classes."""
    hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {})
    return {type(each).__name__: each for each in hooks.values()}


def has_only_known_hooks(module: nn.Module) -> bool:
    """Whether nothing else stands between a call of `module` and its class's `forward`."""
    hooks = hooks_on(module)
    if not hooks or not all(name in _KNOWN and _is_diffusers(type(each)) for name, each in hooks.items()):
        return False
    innermost, *wrappers = (table.get(name) for table, name in (*_slots_in_hooks(module), (vars(module), "forward")))
    is_wrapper = (isinstance(each, partial) and _is_diffusers(each.func) for each in wrappers)
    return innermost == type(module).forward.__get__(module) and all(is_wrapper)


def innermost_forward(module: nn.Module, ours: type) -> Slot:
    """Where the hooks keep the module's own `forward`, or one of the class `ours`. Else the module's own place."""
    usual, state = type(module).forward.__get__(module), vars(module)
    for table, name in (*_slots_in_hooks(module), (state, "_old_forward")):
        if table.get(name) == usual or isinstance(table.get(name), ours):
            return table, name
    return state, "forward"


def around(hook: Any, module: nn.Module, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Calls `forward` as `hook` would call that of `module`."""
    args, kwargs = hook.pre_forward(module, *args, **kwargs)
    return hook.post_forward(module, forward(*args, **kwargs))


def _slots_in_hooks(module: nn.Module) -> list[Slot]:
    """Where each of diffusers' hooks keeps the function that it wraps, from the innermost on."""
    links = [each.__dict__ for each in getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())]
    return [(link, "original_forward" if link.get("original_forward") else "forward") for link in links]


def _is_diffusers(code: object) -> bool:
    return getattr(code, "__module__", "").startswith("diffusers.hooks.")
