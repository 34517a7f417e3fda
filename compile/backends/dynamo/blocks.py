"""The compiled functions that all blocks of a kind share, in all models. A block's weights are inputs of them."""

import copy
import functools
from collections.abc import Collection, Hashable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import fx

from ...config.settings import Settings
from ...modeling.pieces import TracedPiece
from ...modeling.repeated_blocks import BlockArguments, Keywords, WholeBlock
from ...modeling.toolkit import Block
from ...status.status import summary
from ...utils.nested import map_tensors
from ...utils.outcome import BackendError, NotWhole
from ..base import Forward, with_own_code
from .graph import GraphCompiler, TracedGraph
from .hooks import Trace, compile_function, current_trace
from .side_effects import has_tensor_results, may_run_foreign_code, written_inputs
from .sizes import open_token_counts, with_open_numbers


class BuildKey(NamedTuple):
    kind: Hashable
    settings: Settings
    compiler: GraphCompiler

    def compile(self, function: Forward, is_whole: bool, **dynamo_settings: bool) -> Forward:
        own = with_own_code(function, f"block_{abs(hash((self, is_whole, *dynamo_settings))):x}")
        compiler = functools.partial(_compile_graph, self)
        changes_size = self.settings.dynamic != "off"
        return compile_function(own, compiler, is_whole, automatic_dynamic_shapes=changes_size, **dynamo_settings)


def _call(block: Block, /, *inputs: object) -> object:
    return block(*inputs)


def _forward(block: WholeBlock, args: tuple[object, ...], kwargs: Keywords, options: Keywords) -> object:
    return block.forward(args, kwargs, options)


@functools.lru_cache(maxsize=64)
def compiled_block(key: BuildKey) -> Forward:
    """For a block of our own, which is called with the block and its inputs."""
    return key.compile(_call, key.settings.fullgraph)


@dataclass
class _Split:
    """What is known of a block that did not trace as one graph. It decides the speed only, and never a result."""

    in_pieces: Forward
    """A function that Dynamo has split stays split when the foreign code is gone, so it is not the whole block's."""
    is_by_foreign_code: bool
    may_be_over: bool = False
    """Whether to try for one graph again. A failed attempt takes about a second."""
    has_run: bool = False


@functools.lru_cache(maxsize=64)
def compiled_whole_block(key: BuildKey) -> "CompiledWholeBlock":
    return CompiledWholeBlock(key)


class CompiledWholeBlock:
    """Runs a block's own code as one graph if it can, and otherwise in pieces. One build serves all sizes."""

    def __init__(self, key: BuildKey) -> None:
        self._key, self._settings = key, key.settings
        self._whole = key.compile(_forward, is_whole=True)
        self._whole_for_each_number = key.compile(_forward, is_whole=True, specialize_int=True)
        self._takes_open_numbers = True
        self._splits: dict[Hashable, _Split] = {}
        """By the foreign code that the calls were known to hold."""

    def __call__(self, block: WholeBlock, call: BlockArguments) -> object:
        inputs = (call.args, call.kwargs, call.cells)
        split = self._splits.get(call.rules.foreign_code)
        with nullcontext(()) if self._settings.dynamic == "off" else open_token_counts(inputs) as sizes:
            may_trace = call.rules.may_be_whole and (split is None or split.may_be_over)
            trace = Trace(call.rules, call.pieces, may_trace)
            try:
                return self._run_whole(block, call, trace)
            except NotWhole as error:
                split = split or self._split(trace, error)
                split.may_be_over = False
            return self._run_in_pieces(block, call, split, sizes)

    def _split(self, trace: Trace, error: NotWhole) -> _Split:
        is_foreign = trace.has_met_foreign_code or bool(trace.rules.foreign_code)
        if self._settings.fullgraph and not is_foreign:
            raise BackendError(f"a block is not one graph ({summary(error)}); try without fullgraph") from error
        # A host's module that has a hook can be of the same class as a twin's that has none.
        in_pieces = self._key.compile(_forward, is_whole=False, skip_nnmodule_hook_guards=False)
        return self._splits.setdefault(trace.rules.foreign_code, _Split(in_pieces, is_foreign))

    def _run_in_pieces(self, block: WholeBlock, call: BlockArguments, split: _Split, sizes: Collection[int]) -> object:
        call.pieces.before_foreign_code()
        if not split.is_by_foreign_code:
            call.pieces.note_graph_break()
        trace = Trace(call.rules, call.pieces, open_sizes=sizes)
        result = trace.run(split.in_pieces, block, call.args, call.kwargs, call.options)
        # A rebound global shows only in a trace. If other code is traced now than before, that global may be gone.
        split.may_be_over = trace.has_traced and split.has_run and not call.rules.foreign_code
        split.has_run = True
        return result

    def _run_whole(self, block: WholeBlock, call: BlockArguments, trace: Trace) -> object:
        stream = call.args[0] if call.args else next(iter(call.kwargs.values()), None)
        if not isinstance(stream, torch.Tensor) or stream.is_contiguous() or 0 in stream.stride():
            return self._run_at_any_size(block, call, trace)
        # Only a model's first block is given such a stream, and its strides would cost a build of their own.
        packed = stream.contiguous()
        vars(packed).update(vars(stream))
        args = tuple(packed if each is stream else each for each in call.args)
        kwargs = {name: packed if each is stream else each for name, each in call.kwargs.items()}
        result = self._run_at_any_size(block, call._replace(args=args, kwargs=kwargs), trace)
        stream.copy_(packed)
        return map_tensors(lambda each: stream if each is packed else each, result)

    def _run_at_any_size(self, block: WholeBlock, call: BlockArguments, trace: Trace) -> object:
        """Some code cannot be traced over a number that may change, as when it sorts. Then each value has a build."""
        args, kwargs, options = call[:3]
        if self._settings.dynamic == "off":
            return trace.run(self._whole, block, args, kwargs, options)
        with ExitStack() as scope:
            with_open_numbers(call.cells, scope)
            opened = with_open_numbers(args, scope), with_open_numbers(dict(kwargs), scope)
            try:
                first = trace if self._takes_open_numbers else replace(trace, may_trace=False)
                return first.run(self._whole, block, *opened, options)
            except NotWhole:
                if trace.has_met_foreign_code or (self._takes_open_numbers and not trace.may_trace):
                    raise
        result = trace.run(self._whole_for_each_number, block, args, kwargs, options)
        self._takes_open_numbers = False
        return result


def _compile_graph(key: BuildKey, module: fx.GraphModule, inputs: list[object]) -> Forward:
    graph = TracedGraph(
        module, inputs, fx.GraphModule(module, copy.deepcopy(module.graph)).forward, written_inputs(module)
    )
    is_repeatable = not may_run_foreign_code(module)
    if is_repeatable and not (graph.written or has_tensor_results(module)):
        return graph.forward
    piece = TracedPiece(graph.forward, key.compiler(graph, key.settings), graph.written, is_repeatable)
    return lambda *inputs: current_trace().pieces.run_traced(piece, inputs)
