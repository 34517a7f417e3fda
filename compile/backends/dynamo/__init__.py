"""What the back ends share that compile Dynamo's graphs, one repeated block at a time."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from ...config.target import Target
from ...modeling.pieces import Pieces
from ...modeling.repeated_blocks import BlockArguments, TracingRules, WholeBlock
from ...modeling.toolkit import Block
from ...ops.operators import timings_in
from ...status.status import Status
from ..base import Backend, Forward
from .cache_use import counting_builds
from .graph import GraphCompiler
from .sizes import open_image_sizes


class TracingBackend(Backend):
    traces = True

    def __init__(self, target: Target, compiler: GraphCompiler) -> None:
        super().__init__(target)
        from . import blocks  # Imported on use, because Dynamo takes seconds to import.

        self._blocks = blocks
        self._key = partial(blocks.BuildKey, settings=target.settings, compiler=compiler)

    def compile(self, block: Block, repeats: int) -> Forward:
        kind = (block.kind, self.target.dtype, self.target.device)
        if isinstance(block, WholeBlock):
            return partial(self._run_whole_block, block, kind)
        return block if repeats < 2 else partial(self._run_block, block, kind)

    def _run_whole_block(self, block: WholeBlock, kind: Hashable, call: BlockArguments) -> object:
        return self._blocks.compiled_whole_block(self._key((kind, call.rules.key)))(block, call)

    def _run_block(self, block: Block, kind: Hashable, *inputs: object) -> object:
        self.target.poll_cancel()
        compiled = self._blocks.compiled_block(self._key(kind))
        with open_image_sizes(inputs) if self.target.settings.dynamic == "on" else nullcontext():
            return self._blocks.Trace(TracingRules(), Pieces()).run(compiled, block, *inputs)

    @contextmanager
    def running(self, status: Status) -> Iterator[None]:
        with super().running(status), counting_builds(self.target, status), timings_in(self.target.cache):
            yield
