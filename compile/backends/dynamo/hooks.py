"""Our hooks into Dynamo, which rest on its private interfaces.

Dynamo hands each frame that it has no code for to a callback. Ours leaves foreign frames alone, has Dynamo break its
graph wherever traced code calls foreign code, and holds our settings only for as long as a frame is being compiled.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo import config, exc
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.variables import UserFunctionVariable

from ...modeling.pieces import Pieces
from ...modeling.repeated_blocks import TracingRules
from ...utils.outcome import NotWhole
from ..base import MOST_SHAPES, Forward
from .loops import breaking_in_short_loops
from .side_effects import noting_versions
from .sizes import open_in_frame

DynamoBackend = Callable[[fx.GraphModule, list[object]], Forward]

_RUN_AS_WRITTEN = ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=False)
_CANNOT_BE_WHOLE = (exc.Unsupported, exc.UserError, exc.UncapturedHigherOrderOpError, exc.FailOnRecompileLimitHit)
_MOST_BUILDS_OF_A_FUNCTION = 4096
"""The host's functions are shared by all models and settings."""
_NO_PROFILER_MARKS = {"record_runtime_overhead": False} if hasattr(config, "record_runtime_overhead") else {}
"""The marks cost two Python calls in every call of a graph."""


@dataclass
class Trace:
    """One call of compiled code, and what tracing has found in it."""

    rules: TracingRules
    pieces: Pieces
    may_trace: bool = True
    """Otherwise a block that has no build as one graph raises `NotWhole` at once."""
    open_sizes: Collection[int] = ()
    """Those that a frame is traced for at any value."""
    has_traced: bool = False
    has_met_foreign_code: bool = False

    def run(self, compiled: Forward, *inputs: object) -> object:
        before = _current.set(self)
        try:
            return compiled(*inputs)
        finally:
            _current.reset(before)


_current: ContextVar[Trace] = ContextVar("trace")


def current_trace() -> Trace:
    return _current.get()


def compile_function(function: Forward, compiler: DynamoBackend, is_whole: bool, **settings: bool) -> Forward:
    """Like `torch.compile`. Call the result through `Trace.run`. `settings` are those of Dynamo's config.

    If `is_whole`, the result raises `NotWhole` where it would need a second graph.
    """
    context: Any = torch._dynamo.optimize(compiler, nopython=is_whole)
    context.callback = _FrameCallback(context.callback, is_whole, settings)
    compiled: Forward = context(function)
    return compiled


class _FrameCallback:
    def __init__(self, convert: Callable[..., ConvertFrameReturn], is_whole: bool, settings: dict[str, bool]) -> None:
        self._convert, self._is_whole = convert, is_whole
        self._settings = {
            "recompile_limit": MOST_SHAPES if is_whole else _MOST_BUILDS_OF_A_FUNCTION,
            "accumulated_recompile_limit": _MOST_BUILDS_OF_A_FUNCTION,
            "suppress_errors": False,
            **_NO_PROFILER_MARKS,
            **settings,
        }

    def __call__(self, frame: Any, *details: object) -> ConvertFrameReturn:
        trace, code = _current.get(), _written_code(frame.f_code)
        if trace.rules.is_external(code, frame.f_globals.get("__name__", ""), frame.f_locals.values()):
            if not trace.rules.is_the_hosts_attention(code):
                trace.pieces.note_foreign_call()
            trace.has_met_foreign_code = True
            return _RUN_AS_WRITTEN
        if not (self._is_whole or trace.pieces.is_twin_current()) or trace.pieces.has_failed:
            return _RUN_AS_WRITTEN
        if not trace.may_trace:
            raise NotWhole
        try:
            with (
                compile_lock,
                config.patch(self._settings),
                _inlining_by_the_rules(trace),
                noting_versions(),
                breaking_in_short_loops(),
                open_in_frame(frame.f_locals, trace.open_sizes),
            ):
                converted = self._convert(frame, *details)
        except Exception as error:
            if self._is_whole and isinstance(error, _CANNOT_BE_WHOLE):
                raise NotWhole(str(error)) from None
            trace.pieces.tracing_failed(error)
            return _RUN_AS_WRITTEN
        if converted.guarded_code is not None and not self._is_whole:
            trace.has_traced = True
            _guard_the_twin(converted.guarded_code.guard_manager)
        return converted


def _written_code(code: CodeType) -> CodeType:
    """After a graph break, the rest of a function has a code object that Dynamo has made."""
    origin = ContinueExecutionCache.generated_code_metadata.get(code)
    return code if origin is None else origin.code


def _guard_the_twin(guards: Any) -> None:
    """Dynamo's own guards see only the twin. The foreign code before a piece may have changed the host's block."""
    guard = (lambda _: _current.get().pieces.is_twin_current(), ["the twin is current"])
    try:
        guards.root.add_lambda_guard(*guard, None)
    except TypeError:  # An older torch takes no stack.
        guards.root.add_lambda_guard(*guard)


@torch.compiler.disable
def _never_traced() -> None:
    """Dynamo refuses to inline this function, and breaks its graph before the call that it was about to inline."""


@contextmanager
def _inlining_by_the_rules(trace: Trace) -> Iterator[None]:
    """Within Dynamo's lock, so no other thread's tracing sees the change."""
    usual, rules = InliningInstructionTranslator.build_inline_tracer, trace.rules

    def build_inline_tracer(parent: Any, function: Any, args: list[Any], kwargs: Any, **more: Any) -> object:
        if hasattr(function, "get_globals"):
            code, home = _written_code(function.get_code()), function.get_globals().get("__name__", "")
            substitute = rules.substitute(code)
            if substitute is not None and parent.f_code is not substitute.__code__:
                function, args = UserFunctionVariable(substitute), [function, *args]
            elif substitute is None and rules.is_external(code, home, map(_value_of, args)):
                trace.has_met_foreign_code = True
                function, args, kwargs = UserFunctionVariable(_never_traced), [], {}
        return usual(parent, function, args, kwargs, **more)

    with mock.patch.object(InliningInstructionTranslator, "build_inline_tracer", staticmethod(build_inline_tracer)):
        yield


def _value_of(variable: Any) -> object:
    """The Python object behind one of Dynamo's variables, if it has one. Looking at it adds no guard."""
    return vars(variable.unwrap()).get("value") if variable.is_realized() else variable.peek_value()
