"""Stage 2: an operator that has a rule is not run. Its result becomes an expression, which later reads compute."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils._pytree import tree_map_only

from .buffers import Buffer, Layout, View
from .codegen import Value
from .expressions import Expr, Position
from .indexing import Index, Unfusable, address_of, locate
from .kitchen_rules import KITCHEN_RULES
from .record import Op
from .rules import RULES, require

_RULES = RULES | KITCHEN_RULES
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_ONLY_STORED = (torch.int8, torch.float8_e4m3fn)


@dataclass(frozen=True)
class Write:
    """One result of an operator, which goes to `destination`."""

    op: Op
    destination: View
    value: Expr
    reads: tuple["Contents", ...]
    earlier: "Contents | None"
    """What the buffer held before. None if the operator has made the buffer."""


@dataclass(eq=False)
class Contents:
    """What a recorded buffer holds at one moment. A later write makes new contents, and these stay as they are."""

    stored_in: Buffer | None = None
    """Memory that holds them all, at the recorded addresses."""
    write: Write | None = None

    @property
    def pending(self) -> Write | None:
        return self.write if self.stored_in is None else None

    def history(self) -> Iterator["Contents"]:
        """These contents and the earlier ones, back to those that are stored or were the buffer's first."""
        contents: Contents | None = self
        while contents is not None:
            yield contents
            contents = contents.pending.earlier if contents.pending else None

    def read(self, layout: Layout, at: Position) -> Value:
        if (write := self.pending) and write.destination.layout == layout:
            return _value_of(write, at)
        return self.read_address(address_of(layout, at.indexes, at.writer.grid), at)

    def read_address(self, address: Index, at: Position) -> Value:
        for contents in self.history():
            if contents.stored_in is not None:
                return at.writer.load(contents.stored_in, address, at.mask)
            if (write := contents.write) is None:
                break
            try:
                inside, indexes = locate(write.destination.layout, address, at.writer.grid, at.mask)
                if inside.any():
                    earlier = partial((write.earlier or Contents()).read_address, address)
                    return at.choose(inside, partial(_value_of, write, indexes=indexes), earlier)
            except Unfusable as error:
                error.op = error.op or write.op
                raise
        raise Unfusable("memory that nothing has written is read")


def _value_of(write: Write, at: Position, indexes: list[Index] | None = None) -> Value:
    """It is rounded wherever torch would have stored it, which keeps the result close to plain ComfyUI's."""
    try:
        value = write.value.at(at if indexes is None else at.moved(*indexes))
    except Unfusable as error:
        error.op = error.op or write.op
        raise
    return at.writer.rounded(value, write.destination.buffer.dtype)


def lower(op: Op, contents: Mapping[Buffer, Contents], device: torch.device) -> list[tuple[View, Expr]]:
    """The operator's first results, each with its destination. Raises `Unfusable` if no rule covers the call."""
    rule, views = _RULES.get(op.name.removesuffix("_")), op.views
    destinations = op.written or tuple(each for each in op.results if each is not None)
    if rule is None or not destinations or "out" in op.kwargs:
        raise Unfusable("there is no rule")
    if op.written and all(each.layout.is_empty for each in op.written):  # As for a segment without tokens
        return []
    results = _FLOATS + _ONLY_STORED * (op.name == "aten._to_copy")
    require(all(each.buffer.dtype in results and not each.layout.is_empty for each in destinations))
    require(all(each.buffer.dtype in _FLOATS and each.buffer.alignment >= each.buffer.dtype.itemsize for each in views))
    require(all(each.buffer.device == device for each in (*views, *destinations)))

    def expression_for(view: View) -> Expr:
        return Expr(view.layout.shape, partial(contents[view.buffer].read, view.layout))

    args, kwargs = tree_map_only(View, expression_for, (op.args, op.kwargs))
    try:
        inspect.signature(rule).bind(*args, **kwargs)
    except TypeError as error:
        raise Unfusable(str(error)) from error
    require(not any(isinstance(each, torch.Tensor | complex) for each in (*args, *kwargs.values())))
    values = rule(*args, **kwargs)
    return list(zip(destinations, values if isinstance(values, tuple) else (values,), strict=False))
