"""ComfyUI as the Runner's host, and the Runner of each of its models."""

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import cast

import comfy.cli_args
import comfy.model_management as management
import folder_paths
import torch
from comfy.model_patcher import ModelPatcher
from torch import nn

from ..cache.store import Cache, chosen_folder
from ..config.settings import Settings
from ..runtime.call import AnyCall
from ..runtime.foreign_code import GuardRules
from ..runtime.host import Host
from ..runtime.run import NodeState
from ..runtime.runner import Runner
from .compat import dynamic_vram
from .compat.buffer_patcher import BufferPatcher
from .compat.recording import RECORDING
from .protocols import Patcher
from .weights.gguf import is_gguf_layer


class ComfyRules(GuardRules):
    def is_bookkeeping(self, module: nn.Module, name: str) -> bool:
        return dynamic_vram.is_bookkeeping(module, name)

    def adopts(self, module: nn.Module) -> bool:
        return is_gguf_layer(module)

    def is_layer(self, kind: type) -> bool:
        return hasattr(kind, "comfy_cast_weights")


RULES = ComfyRules(
    homes=("comfy.", "comfy_kitchen."), models=("comfy.ldm.",), weight_patches=("weight_function", "bias_function")
)


class _ComfyUI(Host):
    """For one model on one device."""

    def __init__(self, rules: GuardRules, device: torch.device) -> None:
        super().__init__(Cache(chosen_folder() or Path(folder_paths.get_system_user_directory("quickstep"))), rules)
        self.runner = Runner(self)
        self._buffers: BufferPatcher | None = BufferPatcher(device, self.runner.release)

    def poll_cancel(self) -> None:
        management.throw_exception_if_processing_interrupted()

    def why_no_graph(self) -> str | None:
        is_off = getattr(comfy.cli_args.args, "disable_cuda_graphs", False)
        return "ComfyUI was started with --disable-cuda-graphs" if is_off else None

    def describe_weights(self, patcher: object) -> str:
        if not isinstance(patcher, ModelPatcher):
            return ""
        return f"{patcher.model_size() >> 20} MiB, {sum(map(len, patcher.patches.values()))} patches"

    def report_held(self, held_bytes: int) -> None:
        if self._buffers is not None:
            self._buffers.keep(held_bytes)

    def without_evictions(self) -> AbstractContextManager[None]:
        return dynamic_vram.without_evictions()

    def end_recording(self) -> None:
        RECORDING.end_early()

    def after_step(self) -> None:
        RECORDING.after_step()

    def close(self) -> None:
        buffers, self._buffers = self._buffers, None
        if buffers is not None:
            self.runner.close()
            buffers.retire()


_runners: "weakref.WeakKeyDictionary[nn.Module, dict[torch.device, Runner]]" = weakref.WeakKeyDictionary()
_runners_lock = threading.Lock()


def make_call(call: AnyCall, node: NodeState, rules: GuardRules = RULES) -> object:
    """For a model that is one region."""
    runner = None
    with node.error_boundary():
        runner = runner_of(call.module, call.device, cast(Patcher, call.patcher), rules)
    return call.run_host() if runner is None else runner.run(call, node)


def runner_of(module: nn.Module, device: torch.device, patcher: Patcher, rules: GuardRules = RULES) -> Runner:
    """The Runner belongs to the running module and device, so it outlives LoRA changes and our node."""
    with _runners_lock:
        by_device = _runners.setdefault(module, {})
        if device not in by_device:
            host = _ComfyUI(rules, device)
            by_device[device] = host.runner
            _when_dropped(module, patcher, partial(_close, by_device, device, host))
        return by_device[device]


def has_run(module: nn.Module, device: torch.device, settings: Settings) -> bool:
    """Whether `module`, or a part of it, has a fast path ready for these settings."""
    with _runners_lock:
        runners = [_runners.get(each, {}).get(device) for each in (module, *module.children())]
    return any(runner.is_ready_for(settings) for runner in runners if runner)


def _close(by_device: dict[torch.device, Runner], device: torch.device, host: _ComfyUI) -> None:
    if by_device.get(device) is host.runner:
        del by_device[device]
    host.close()


def _when_dropped(module: nn.Module, patcher: Patcher, forget: Callable[[], object]) -> None:
    """Calls `forget` when `module` dies, and when the loader's patcher, which all its clones hold, does.

    The first alone may never happen: we hold the module's attributes, and another pack's may refer back to it.
    """
    while (parent := getattr(patcher, "parent", None)) is not None:
        patcher = parent
    for owner in (module, patcher):
        weakref.finalize(owner, forget).atexit = False
