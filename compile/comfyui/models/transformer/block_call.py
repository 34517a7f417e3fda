"""Describes one call of one block."""

import functools
import inspect
from collections.abc import Hashable
from contextlib import nullcontext
from types import FunctionType
from typing import Any, cast

import torch

from ....backends import block_backend_chain
from ....backends.inductor.platform import require_stand_ins
from ....modeling.closures import Arguments, closures_in, taken_apart, with_functions
from ....runtime.call import Call, Part
from ....runtime.journal import Journal
from ....utils.nested import holds_state
from ....utils.outcome import Cause, StaleTwin, Unsupported
from ...attention import FUNCTIONS, why_attention_cannot_replay
from ...host import RULES
from ...views import with_attributes
from ...weights.gguf import without_gguf_types
from ..unet.patches import OVERRIDE
from .foreign import Foreign, is_function, marked
from .inputs import OPTIONS, attend, attend_as_usual, shapes_of, steady_options
from .keyword_layers import layers_given_keywords, noting_keywords
from .twin import BlockTwin, block_twin
from .words import words_in, words_in_code

_BLOCK = Part(block_twin, block_backend_chain, FUNCTIONS, in_place=True, calls_out=True)
_KEYWORDS_SEEN = "a layer is given keywords that only ComfyUI's own layer knows"


class BlockCall(Call):
    def __init__(
        self, root: Any, path: str, patcher: Any, dtype: torch.dtype, device: torch.device, args: Any, kwargs: Any
    ) -> None:
        block = block_at(root, path)
        names = _parameters(type(block).forward)
        at = names.index(OPTIONS) if OPTIONS in names else len(args)
        named = {**dict(zip(names[at:], args[at:], strict=False)), **kwargs}
        self._root, self._as_given = root, (args, kwargs)
        self._takes_options = OPTIONS in names or OPTIONS in named
        self._hosts_options = named.pop(OPTIONS, None)
        self._twin: BlockTwin | None = None
        self._with_code: dict[str, Any] = {}
        """The options that hold stand-ins."""
        inputs = self._bare_inputs = args[:at], named
        # The methods below are not stored: a cycle would keep each block's tensors until the next collection.
        vars(self).update(module=block, part=_BLOCK, dtype=dtype, device=device, inputs=inputs, constants={})
        vars(self).update(place=path, why_no_graph=why_attention_cannot_replay(), patcher=patcher)

    def admit(self, twin: BlockTwin) -> Hashable:  # type: ignore[override]
        if twin.layers_given_keywords != layers_given_keywords(self.module):
            raise StaleTwin(_KEYWORDS_SEEN)
        if self._twin is not twin:
            self._twin, self._task = twin, self._prepare(twin)
        return self._task

    def on_plain(self, inputs: Any) -> Any:  # type: ignore[override]
        assert self._twin is not None
        with noting_keywords(self.module, self._twin.linear_layers):
            result = self._on_the_host(inputs)
        if self._twin.layers_given_keywords == layers_given_keywords(self.module):
            return result
        if self.journal is None:
            raise StaleTwin(_KEYWORDS_SEEN)
        raise Unsupported("one block ran plain, to learn how its layers are called")  # A new twin would call out again.

    def _on_the_host(self, inputs: Any) -> Any:
        if self.journal is None or self._twin is None:
            keyword = self._as_keyword(dict(self._hosts_options or {}))
            inputs = with_functions(inputs, keyword)
            return without_gguf_types(self.module.forward(*inputs[0], **inputs[1], **keyword))
        inputs, with_code, stand_ins = self._foreign.for_the_host((inputs, self._with_code, self._twin.stand_ins))
        options = marked({**self._foreign.options_at_first, **with_code})
        self._twin.cue.start((), options)
        inputs = with_functions(inputs, self._as_keyword(options))
        with self.journal.run(on_twin=False):
            shown = with_attributes(self.module, stand_ins)
            return without_gguf_types(shown.forward(*inputs[0], **inputs[1], **self._as_keyword(options)))

    def on_twin(self, twin: BlockTwin, inputs: Any) -> Any:  # type: ignore[override]
        if self.journal is not None:
            twin.cue.start([line.shape for line in self.journal.script or ()], self.constants.get(OPTIONS, {}))
        with nullcontext() if self.journal is None else self.journal.run(on_twin=True):
            return twin(inputs[0], inputs[1], self.constants)

    def fall_back(self) -> Any:  # type: ignore[override]
        if self.journal is None or not len(self.journal):
            return self.module(*self._as_given[0], **self._as_given[1])
        return self._on_the_host(self.inputs)

    def _as_keyword(self, options: dict[str, Any]) -> dict[str, Any]:
        return {OPTIONS: options} if self._takes_options else {}

    def _with_the_hosts_closures_taken_apart(self, inputs: Arguments) -> Arguments:
        """They are traced with the block, so that our attention and our graphs serve them too."""
        keywords = {} if self._hosts_options is None else {OPTIONS: self._hosts_options}

        def converted(value: object) -> object:
            is_the_hosts = isinstance(value, FunctionType) and RULES.is_stock(value)
            return (is_the_hosts and taken_apart(cast(FunctionType, value), keywords)) or value

        return tuple(map(converted, inputs[0])), {name: converted(value) for name, value in inputs[1].items()}

    def _prepare(self, twin: BlockTwin) -> Hashable:
        hosts = {} if self._hosts_options is None else self._hosts_options
        untyped = without_gguf_types(self._bare_inputs)
        inputs = self._with_the_hosts_closures_taken_apart(untyped)
        words = twin.words.union(*(words_in_code(each.code) for each in closures_in(inputs)))
        foreign = self._foreign = Foreign(self.module, twin.cue, hosts, words)
        foreign.functions |= twin.foreign_code(self.module)
        self._with_code = foreign.options_with_code(words_in(self._root))
        self.inputs = foreign.behind_stand_ins("input", inputs, is_function)
        # Writes would go to copies of the containers.
        is_copied = twin.stand_ins or untyped is not self._bare_inputs or self.inputs is not inputs
        if is_copied and holds_state(self.inputs):
            raise Unsupported("the blocks keep a cache that another pack's code is given too", Cause.FOREIGN_CODE)
        options = steady_options(hosts, words)
        if OVERRIDE not in hosts and not twin.chooses_its_attention and self._takes_options:
            if twin.replaces_attention:
                options[OVERRIDE] = attend
            elif self.why_no_graph:  # Neither can Dynamo trace the attention that the user has picked.
                self._with_code[OVERRIDE] = foreign.stand_in(OVERRIDE, attend_as_usual)
        if foreign.functions:
            require_stand_ins()
            self.journal = Journal(foreign, self.dtype, twin.tolerance)
            options = marked({**options, **self._with_code})
        self.constants = self._as_keyword(options)
        return shapes_of(self.inputs), *self.inputs[1], *foreign.functions, *(each.code for each in closures_in(inputs))


def block_at(module: Any, path: str) -> Any:
    for name in path.split("."):
        module = module._modules[name]
    return module


@functools.lru_cache(maxsize=256)
def _parameters(forward: Any) -> tuple[str, ...]:
    """The names of those that can be given by position."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
