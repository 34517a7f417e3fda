"""Describes one call of one block."""

import inspect
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ....backends import Backend, block_backend_chain
from ....config.settings import Settings
from ....modeling.pieces import Pieces
from ....modeling.repeated_blocks import BlockArguments
from ....modeling.toolkit import Toolkit
from ....runtime.call import Call, Twin
from ....runtime.guards import Setting
from ....utils.nested import PLAIN_TYPES, cells_in, leaves_of
from ....utils.outcome import StaleTwin, Unsupported
from ...attention import ATTENTION_OVERRIDE, INT8_ATTENTION, why_attention_cannot_replay
from ...protocols import Options, Patcher
from ...weights.formats import Weight
from ...weights.gguf import is_gguf_tensor, without_gguf_types
from . import int8_attention
from .replaced_forward import ReplacedForwardRules
from .tracing import BlockRules, CodeInCall, code_in_call
from .twin import BlockTwin

OPTIONS = "transformer_options"
_ROWS = 32
_FUNCTIONS = (FunctionType, MethodType, partial)


class BlockInputs(NamedTuple):
    """A block's arguments, without the options."""

    args: tuple[object, ...]
    kwargs: dict[str, object]
    cells: tuple[CellType, ...]
    """What the closures among them have captured, as Qwen-Image 2.1's attention has its prompt's keys."""


@dataclass(frozen=True, kw_only=True)
class BlockCall(Call[BlockTwin, BlockInputs]):
    is_a_block = True

    options: dict[str, Options]
    """The host's own `transformer_options` as a keyword, if the block is given any."""
    as_given: tuple[tuple[object, ...], dict[str, object]]
    replacement: FunctionType | None
    """Another pack's `forward` for the block, which is traced."""
    leaves: list[object]
    """Of the arguments."""
    code: CodeInCall

    @classmethod
    def describe(
        cls,
        block: nn.Module,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        dtype: torch.dtype,
        device: torch.device,
        patcher: Patcher,
        place: str,
        replacement: FunctionType | None = None,
    ) -> "BlockCall":
        names = _parameters((replacement or inspect.unwrap(type(block).forward)).__code__)
        at = names.index(OPTIONS) if OPTIONS in names and len(args) <= len(names) else len(args)
        named = {**dict(zip(names[at:], args[at:], strict=False)), **kwargs}
        options = {OPTIONS: given} if isinstance(given := named.get(OPTIONS), dict) else {}
        inputs = args[:at], {name: each for name, each in named.items() if name not in options}
        if any(map(is_gguf_tensor, leaves := leaves_of(inputs))):
            leaves = leaves_of(inputs := without_gguf_types(inputs))
        functions = [leaf for leaf in leaves if isinstance(leaf, _FUNCTIONS)]
        return cls(
            module=block,
            dtype=dtype,
            device=device,
            inputs=BlockInputs(*inputs, cells_in(functions)),
            leaves=leaves,
            code=code_in_call(functions, options.get(OPTIONS, {})),
            patcher=patcher,
            place=place,
            options=options,
            as_given=(args, kwargs),
            replacement=replacement,
        )

    def backends(self, settings: Settings) -> list[type[Backend]]:
        return block_backend_chain(settings, self.device)

    def build_twin(self, kit: Toolkit) -> Twin[BlockTwin]:
        twin = BlockTwin(self.module, kit)
        return Twin(twin, twin.binder, kind=twin.kind, tolerance=twin.tolerance)

    def check_key(self, model: BlockTwin) -> Hashable:
        if model.has_unknown_keywords:
            raise StaleTwin("a layer is given keywords that only ComfyUI's own layer knows")
        for leaf in self.leaves:
            if not isinstance(leaf, (Tensor, *_FUNCTIONS, *PLAIN_TYPES)):  # It could hold state, which a check repeats.
                raise Unsupported(f"a block is given a {type(leaf).__name__}, which cannot be compiled")
        shapes = ((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf is None for leaf in self.leaves)
        return (
            *shapes,
            *self.inputs.kwargs,
            self.code,
            model.tracing.key,
            self.replacement and self.replacement.__code__,
        )

    def tolerance(self) -> float:
        is_in_use = self.code.attention == INT8_ATTENTION or int8_attention.is_named_in(self.module)
        return int8_attention.TOLERANCE if is_in_use else 0.0

    def run_twin(self, model: BlockTwin, inputs: BlockInputs, pieces: Pieces) -> object:
        if self.replacement is None:
            rules = BlockRules(model.tracing, self.code)
        else:
            rules = ReplacedForwardRules(model.tracing, self.code, self.replacement.__code__)
        model.block.replacement = self.replacement
        return model.block.compiled(
            BlockArguments(inputs.args, inputs.kwargs, self.options, inputs.cells, rules, pieces)
        )

    def run_reference(self, inputs: BlockInputs) -> object:
        options = {name: dict(each) for name, each in self.options.items()}
        return without_gguf_types(self.module.forward(*inputs.args, **inputs.kwargs, **options))

    def run_host(self) -> object:
        args, kwargs = self.as_given
        return self.module(*args, **kwargs)

    def variant(self) -> Sequence[str]:
        return (*self.code.option_names, self.code.attention or "")

    def can_be_timed(self, is_whole: bool) -> bool:
        """An attention of the host's own, such as its Sage, runs between pieces too, and is no foreign code."""
        attention = self.code.attention
        others = set(self.code.option_names) - {ATTENTION_OVERRIDE if attention else None}
        return not (others or self.code.external or self.replacement) and (is_whole or attention is not None)

    def layers_for_check(self, model: BlockTwin) -> "BlockCall":
        return _LayersCall(
            layers=model.own_layers(), **{field.name: getattr(self, field.name) for field in fields(self)}
        )

    def why_no_graph(self) -> str | None:
        return why_attention_cannot_replay(in_a_block=True)

    def follow(self, model: BlockTwin, settings: Sequence[Setting]) -> bool:
        return model.follow(settings)

    def without_compiling(self, model: BlockTwin) -> AbstractContextManager[None]:
        return model.on_the_hosts_layers()

    def without_coarse_rounding(self, model: BlockTwin) -> AbstractContextManager[None]:
        return model.without_coarse_rounding()


@dataclass(frozen=True, kw_only=True)
class _LayersCall(BlockCall):
    """Runs each linear layer of a block by itself, on a little noise."""

    layers: Sequence[tuple[nn.Module, Weight]]
    """Each of the host's, with ours."""

    def tolerance(self) -> float:
        return 0.0

    def run_twin(self, model: BlockTwin, inputs: BlockInputs, pieces: Pieces) -> object:
        return self._results([ours for _, ours in self.layers])

    def run_reference(self, inputs: BlockInputs) -> object:
        return without_gguf_types(self._results([host for host, _ in self.layers]))

    def _results(self, layers: Sequence[nn.Module]) -> list[Tensor]:
        random = torch.Generator().manual_seed(0)
        rows = [torch.randn(1, _ROWS, ours.in_features, generator=random, device="cpu") for _, ours in self.layers]
        results = [layer(each.to(self.device, self.dtype)) for layer, each in zip(layers, rows, strict=True)]
        return [*results, torch.ones(1, device=self.device)]  # A block may have no layer of ours.


def _parameters(forward: CodeType) -> tuple[str, ...]:
    """The names of those after `self` that can be given by position or by name."""
    return () if forward.co_posonlyargcount > 1 else forward.co_varnames[1 : forward.co_argcount]
