"""Skips Dynamic VRAM's set-up of a model that has not changed since its last run.

The host repeats it before every run: it walks all layers and uploads the small ones again, which
can take longer than twenty compiled steps. Its classic patcher skips such a reload by itself.
"""

import weakref
from itertools import chain
from operator import is_
from typing import Any

from comfy.model_patcher import ModelPatcherDynamic
from torch import nn

from .host import COMFY, RULES
from .host_source import knows_load


def skip_idle_reloads(clone: Any) -> None:
    """`clone` must be a patcher of our own. Its clones inherit the change."""
    if type(clone) is ModelPatcherDynamic and knows_the_hosts_load():
        clone.__class__ = ModelPatcherStayingLoaded


def reload_as_usual(clone: Any) -> None:
    if type(clone) is ModelPatcherStayingLoaded:
        clone.__class__ = ModelPatcherDynamic


def knows_the_hosts_load() -> bool:
    return knows_load(COMFY) and RULES.is_stock(ModelPatcherDynamic.load)


class Snapshot:
    """Which objects a model is made of. Any load or unload, by any patcher, replaces its small weights."""

    def __init__(self, model: nn.Module) -> None:
        self._states = [vars(module) for module in model.modules()]
        self._tables = [state[name] for state in self._states for name in ("_modules", "_parameters", "_buffers")]
        self._parts = list(map(weakref.ref, self._present_parts()))

    def still_holds(self) -> bool:
        present = self._present_parts()
        same = len(present) == len(self._parts) and all(map(is_, present, (part() for part in self._parts)))
        return same and not any(state.get("weight_function") or state.get("bias_function") for state in self._states)

    def _present_parts(self) -> list[Any]:
        return [part for part in chain.from_iterable(map(dict.values, self._tables)) if part is not None]


class ModelPatcherStayingLoaded(ModelPatcherDynamic):  # type: ignore[misc]
    _loaded: tuple[Any, Snapshot] | None = None

    def load(self, device_to: Any = None, *args: Any, **kwargs: Any) -> None:
        request = (device_to, self.patches_uuid, self.model.current_weight_patches_uuid)
        plain_request = not (args or any(kwargs.values()) or self._runs_other_code_on_load())
        if plain_request and self._loaded is not None and self._loaded[0] == request and self._loaded[1].still_holds():
            self.model.dynamic_pins[self.load_device].update(failed=False, active=True)
            self._vbar_get().prioritize()
            return
        self._loaded = None
        super().load(device_to, *args, **kwargs)
        if self.backup:
            self._loaded = ((device_to, self.patches_uuid, self.patches_uuid), Snapshot(self.model))

    def _runs_other_code_on_load(self) -> bool:
        return bool(self.injections or self.forced_hooks or self.hook_patches or any(self.callbacks.values()))
