"""ComfyUI as the Runner's host, and the Runner of each of its models."""

import re
import threading
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import comfy.cli_args
import comfy.model_management as management
import folder_paths
import torch
from torch import Tensor, nn

from ..cache.store import Cache
from ..config.settings import Settings
from ..runtime.call import Call, Host
from ..runtime.guards import GuardRules
from ..runtime.run import NodeState
from ..runtime.runner import Runner
from .compat.buffer_patcher import BufferPatcher
from .compat.dynamic_vram import without_evictions
from .compat.recording import RECORDING
from .weights.gguf import is_gguf_layer

COMFY = Path(management.__file__).parent
BOOKKEEPING = re.compile(r"^_v$|^_v_|^_pin|^_prefetch|seed_key|lowvram|memory|^current_|comfy_(cast|patched|model)")
"""The attributes in which ComfyUI notes how a module is loaded."""
_SETTINGS = (bool, int, float, str, tuple, type(None), Tensor)
RULES = GuardRules(
    homes=("comfy.", "comfy_kitchen."),
    is_setting=lambda name, value: (callable(value) or isinstance(value, _SETTINGS)) and not BOOKKEEPING.search(name),
    weight_patches=("weight_function", "bias_function"),
    adopts=is_gguf_layer,
)

_runners: "weakref.WeakKeyDictionary[nn.Module, dict[torch.device, Runner]]" = weakref.WeakKeyDictionary()
_runners_lock = threading.Lock()


def make_call(call: Call, node: NodeState) -> Any:
    return runner_of(call.module, call.device, call.patcher)(call, node)


def runner_of(module: nn.Module, device: torch.device, patcher: Any, rules: GuardRules = RULES) -> Runner:
    """It belongs to the running module and device, so it outlives LoRA changes and our node."""
    with _runners_lock:
        by_device = _runners.setdefault(module, {})
        if device not in by_device:
            cache = Cache(Path(folder_paths.get_system_user_directory("quickstep")))
            cancellations = (management.InterruptProcessingException,)
            host = Host(
                cache, rules, management.throw_exception_if_processing_interrupted, cancellations, _why_no_graph
            )
            by_device[device] = Runner(host)
            claim = BufferPatcher(device, by_device[device].release)
            host.keep, host.recording, host.without_evictions = claim.keep, RECORDING, without_evictions
            _when_dropped(module, patcher, partial(_close, by_device, device, [claim]))
        return by_device[device]


def has_run(module: nn.Module, device: torch.device, settings: Settings) -> bool:
    """Whether `module`, or a part of it, has a fast path ready for these settings."""
    with _runners_lock:
        runners = [_runners.get(each, {}).get(device) for each in (module, *module.children())]
    return any(runner.is_ready_for(settings) for runner in runners if runner)


def _why_no_graph() -> str | None:
    is_off = getattr(comfy.cli_args.args, "disable_cuda_graphs", False)
    return "ComfyUI was started with --disable-cuda-graphs" if is_off else None


def _close(by_device: dict[torch.device, Runner], device: torch.device, claims: list[BufferPatcher]) -> None:
    if claims:
        by_device.pop(device).close()
        claims.pop().retire()


def _when_dropped(module: nn.Module, patcher: Any, forget: Callable[[], object]) -> None:
    """Calls `forget` when `module` dies, and when the loader's patcher, which all its clones hold, does.

    The first alone may never happen: we hold the module's attributes, and another pack's may refer back to it.
    """
    while getattr(patcher, "parent", None) is not None:
        patcher = patcher.parent
    for owner in (module, patcher):
        weakref.finalize(owner, forget).atexit = False
