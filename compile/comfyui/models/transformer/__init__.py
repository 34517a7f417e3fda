"""Runs a transformer's own forward, with each of its repeated blocks as a region."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ....backends import can_fuse
from ....config.settings import Settings
from ....modeling.repeated_blocks import repeated_blocks
from ....runtime.run import NodeState
from ....runtime.runner import RunRegion
from ....runtime.self_check import InputBackup
from ....utils.outcome import Cause, Reason, Unsupported
from ....utils.scoped import CALL, Interceptor
from ...compat.dynamic_vram import Prefetch, adds_a_lora_in_place
from ...host import runner_of
from ...protocols import Patcher
from .block_call import BlockCall
from .parts import has_foreign_code, stock_parts
from .replaced_forward import traceable_forward

_ONLY_PARTS = (
    "a node has put its own code on the blocks, so only their attention and feed-forward parts are compiled; "
    "if that node is gone, load the model again"
)


class _Blocks:
    """A model's repeated blocks. They are entered by identity, wherever another node puts them during a call."""

    def __init__(self, root: nn.Module) -> None:
        self.by_place = {path: weakref.ref(root.get_submodule(path)) for path in repeated_blocks(root)}

    def alive(self) -> dict[str, nn.Module]:
        return {place: block for place, each in self.by_place.items() if (block := each()) is not None}

    def is_all_in_place(self, root: nn.Module) -> bool:
        return all(_module_at(root, place) is block() for place, block in self.by_place.items())


_blocks: "weakref.WeakKeyDictionary[nn.Module, _Blocks]" = weakref.WeakKeyDictionary()


def _blocks_of(root: nn.Module) -> _Blocks:
    if root not in _blocks:
        _blocks[root] = _Blocks(root)
    return _blocks[root]


def _module_at(module: nn.Module | None, path: str) -> nn.Module | None:
    for name in path.split("."):
        module = getattr(module, "_modules", {}).get(name)
    return module


def why_never_fast(settings: Settings, module: nn.Module, device: torch.device) -> Reason | None:
    if settings.backend == "fused" and not can_fuse(device):
        return Reason("for a transformer, the fused back end needs an NVIDIA card; set backend to inductor")
    if device.type == "cpu" and not (settings.wants_inductor or can_fuse(device)):
        return Reason("on a CPU, compiling a transformer rarely repays the wait; set backend to inductor to try")
    if not _blocks_of(module).by_place:
        return Reason(f"this kind of model ({type(module).__name__}) has no repeated blocks to compile")
    return None


def _require_blocks(node: NodeState, module: nn.Module, device: torch.device) -> _Blocks:
    """Raises `Unsupported` if no block of this model can be compiled now."""
    if node.settings.backend not in ("auto", "inductor", "fused"):
        node.status.note(f"the {node.settings.backend} back end is for UNets, so auto runs")
    if reason := why_never_fast(node.settings, module, device):
        raise Unsupported(*reason)
    blocks = _blocks_of(module)
    if not blocks.is_all_in_place(module) and (found := _Blocks(module)).by_place:
        blocks = _blocks[module] = found
    return blocks


def call_by_blocks(
    node: NodeState,
    module: nn.Module,
    patcher: Patcher,
    dtype: torch.dtype,
    device: torch.device,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    has_patches: bool = False,
) -> object:
    """Calls `module`. The call `has_patches` if its arguments hold foreign code."""
    runner = None
    with node.error_boundary():
        found = _require_blocks(node, module, device)
        blocks = {place: block for place, block in found.alive().items() if CALL not in vars(block)}
        own, backup = runner_of(module, device, patcher), None
        has_patches = has_patches or any(map(has_foreign_code, blocks.values()))
        if not has_patches and not own.finds_foreign_code_around(module, tuple(blocks.values())):
            backup = InputBackup([each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)])
        runner = own
    if runner is None:
        return module(*args, **kwargs)

    def model(run_region: RunRegion) -> object:
        return _Regions(node, run_region, patcher, dtype, device).within(module, blocks, args, kwargs)

    return runner.step(model, node, backup)


@dataclass(frozen=True)
class _Regions:
    """Hands the calls of some modules to the Runner, during one step."""

    node: NodeState
    run_region: RunRegion
    patcher: Patcher
    dtype: torch.dtype
    device: torch.device

    def within(
        self, module: nn.Module, regions: Mapping[str, nn.Module], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        """Calls `module`, in which `regions` lie at these places."""
        with ExitStack() as entered:
            for place, region in regions.items():
                entered.enter_context(Interceptor(region, CALL, partial(self._call, place, region)))
            return module(*args, **kwargs)

    def _call(self, place: str, block: nn.Module, /, *args: object, **kwargs: object) -> object:
        call: Callable[[], object] = partial(block, *args, **kwargs)
        with self.node.error_boundary():
            call = self._prepare(place, block, args, kwargs)
        return call()

    def _prepare(
        self, place: str, block: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Callable[[], object]:
        replacement = None
        if has_foreign_code(block):
            replacement = traceable_forward(block)
            # Such code may call any layer, so what the model has fetched to scratch memory must serve a second time.
            # Parts load layers over that memory, and a LoRA would be added to it twice.
            if replacement is None or any(map(adds_a_lora_in_place, block.modules())):
                Prefetch(block, self.device).forget_used_transfers()
            if replacement is None:
                return self._by_parts(place, block, args, kwargs)
        call = BlockCall.describe(block, args, kwargs, self.dtype, self.device, self.patcher, place, replacement)
        return partial(self.run_region, call)

    def _by_parts(
        self, place: str, block: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Callable[[], object]:
        if not (parts := {at: part for at, part in stock_parts(block, place) if CALL not in vars(part)}):
            raise Unsupported("another node's code runs in place of a whole block", Cause.FOREIGN_CODE)
        self.node.status.note(_ONLY_PARTS)
        return partial(self.within, block, parts, args, kwargs)
