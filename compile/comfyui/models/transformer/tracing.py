"""Which of a block's code is traced, and which is called as it is written, between two compiled pieces."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from inspect import isroutine
from types import CodeType, FunctionType
from typing import Any, NamedTuple, cast

from comfy.ldm.modules import attention as host
from torch import Tensor, fx, nn

from ....config.target import Target
from ....modeling.repeated_blocks import TracingRules
from ....ops.operators import tuned_attention
from ....utils.nested import PLAIN_TYPES, cells_in, leaves_of
from ...attention import INT8_ATTENTION, attention_is_replaceable, hosts_chosen_attention
from ...host import RULES
from ...protocols import Options
from .graph_edits import decompose_for_inductor
from .int8_attention import attend_with_the_operator, code_that_frees_its_inputs
from .keyword_layers import KeywordLayers

_PATCH_TABLES = ("patches", "patches_replace")
_KNOWN_TO_ATTEND = ("mask", "skip_reshape", "attn_precision", "low_precision_attention", "transformer_options")


class CodeInCall(NamedTuple):
    """The functions that a block is handed."""

    option_names: tuple[str, ...]
    """Of the options and the kinds of patch that hold code. Only a trace shows whether the block calls that code."""
    external: frozenset[CodeType | None]
    """Of the arguments that are foreign, and of the host's closures and patches that hold an object such as a cache."""
    attention: str | None
    """The name of the attention that a node or a flag has picked from the host's own."""


def code_in_call(functions: Iterable[Callable[..., object]], options: Options) -> CodeInCall:
    patches = (kind for table in _PATCH_TABLES for kind, each in options.get(table, {}).items() if each)
    names = (*patches, *(name for name, value in options.items() if callable(value)))
    external = (each for each in functions if not RULES.is_stock(each) or _holds_an_object(each))
    # The host's own patch objects hold a model or a cache, so tracing them would take a graph for each block.
    objects = (each for each in leaves_of(options.get("patches", {})) if callable(each) and not isroutine(each))
    calls = (type(each).__call__ for each in objects if RULES.is_stock(each))
    codes = frozenset(getattr(each, "__code__", None) for each in (*external, *calls))
    return CodeInCall(names, codes, hosts_chosen_attention(options))


def _holds_an_object(function: Callable[..., object]) -> bool:
    return not all(isinstance(leaf, (Tensor, *PLAIN_TYPES)) for leaf in leaves_of(cells_in(function)))


class CodeInTwin:
    """What holds for all calls of one block's twin."""

    def __init__(
        self, own: Iterable[nn.Module], foreign: Mapping[str, nn.Module], keyword_paths: Hashable, target: Target
    ) -> None:
        """`foreign` has the host's modules that run foreign code, by their paths. `own` has the twin's copies."""
        self.own_modules = set(map(id, own))
        self.foreign_paths = tuple(foreign)
        self.hosts_modules = {id(each) for module in foreign.values() for each in module.modules()}
        is_replaced = target.settings.fusions.attention and attention_is_replaceable(target)
        self.replaced_attention = _attention_code(host.optimized_attention)[0] if is_replaced else None
        self.key = (self.foreign_paths, keyword_paths, self.replaced_attention)


class BlockRules(TracingRules):
    def __init__(self, twin: CodeInTwin, call: CodeInCall) -> None:
        self._twin, self._call = twin, call
        self.key = (twin.key, call.external, call.attention)
        self.foreign_code = (*twin.foreign_paths, *call.option_names, *call.external)

    def is_external(self, code: CodeType, home: str, arguments: Iterable[object]) -> bool:
        if not RULES.is_own(home) or code in self._call.external or code is KeywordLayers.on_the_host.__code__:
            return True
        if code is not self._twin.replaced_attention and code in _attentions_that_are_called():
            return True
        return any(id(each) in self._twin.hosts_modules for each in arguments)

    def is_the_hosts_attention(self, code: CodeType) -> bool:
        return code.co_filename == host.__file__

    def substitute(self, code: CodeType) -> FunctionType | None:
        if code is code_that_frees_its_inputs():
            return cast(FunctionType, attend_with_the_operator)
        return cast(FunctionType, _attend) if code is self._twin.replaced_attention else None

    def edit(self, graph: fx.GraphModule) -> None:
        decompose_for_inductor(graph)


def _attention_code(attention: object) -> list[CodeType]:
    """Beneath the wrapper that calls an override. The host's int8 attention has a variant that frees its inputs."""
    variants = (getattr(attention, name, None) for name in ("__wrapped__", "container_function"))
    return [each.__code__ for each in variants if isinstance(each, FunctionType)]


def _attentions_that_are_called() -> list[CodeType]:
    """The host's attentions that launch kernels which are not operators, or that ask for the free memory."""
    wrapped = (each for each in vars(host).values() if isinstance(each, FunctionType))
    int8_without_containers = _attention_code(getattr(host, INT8_ATTENTION, None))[:1]
    traced = [*_attention_code(host.attention_pytorch), *int8_without_containers]
    return [code for each in wrapped for code in _attention_code(each) if code not in traced]


def _attend(usual: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, *rest: object, **options: object) -> Any:
    """Is traced in place of the host's `usual` attention, whose names it has. Plain attention goes to our kernels."""
    masked = (rest[0] if rest else options.get("mask")) is not None
    split = options.get("skip_reshape", False)
    flat = [(tokens.transpose(1, 2) if split else tokens).flatten(2) for tokens in (q, k, v)]
    equally_wide = flat[0].shape[2] == flat[1].shape[2] == flat[2].shape[2]
    has_more = any(name not in _KNOWN_TO_ATTEND and name != "_inside_attn_wrapper" for name in options)
    if masked or len(rest) > 1 or not equally_wide or has_more:
        return usual(q, k, v, heads, *rest, **options)
    return tuned_attention(flat[0], flat[1], flat[2], heads)
