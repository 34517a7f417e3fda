"""Lets Dynamo break its graph inside a loop over a short list, as ComfyUI's loops over a block's patches are.

Dynamo would leave such a function uncompiled, since each turn of the loop may need a graph of its own. This file rests
on Dynamo's private interfaces.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.symbolic_convert import InstructionTranslatorBase, tls
from torch._dynamo.variables.lists import ListIteratorVariable, ListVariable

_MOST_TURNS = 8


class ListIterator:
    """Takes the loop's iterator across a graph break. Dynamo's own copies the list, to which a patch may yet add."""

    def __init__(self, items: list[object], index: int) -> None:
        self.items, self.index = items, index

    def __iter__(self) -> "ListIterator":
        return self

    def __next__(self) -> object:
        if self.index >= len(self.items):
            raise StopIteration
        self.index += 1
        return self.items[self.index - 1]


@contextmanager
def breaking_in_short_loops() -> Iterator[None]:
    """Within Dynamo's lock."""
    is_in_a_loop = InstructionTranslatorBase.maybe_has_backedge
    initialise, reconstruct = ListIteratorVariable.__init__, ListIteratorVariable.reconstruct
    lists: dict[int, tuple[object, object]] = {}
    """Each iterator over a short list, with that list, by the iterator's id."""

    def note_the_list(iterator: Any, items: Any, *args: Any, **kwargs: Any) -> None:
        initialise(iterator, items, *args, **kwargs)
        if len(items) <= _MOST_TURNS and (found := _given_list_with(items)) is not None:
            lists[id(iterator)] = iterator, found

    def is_in_a_long_loop(translator: Any) -> bool:
        outermost = next(iter(translator.stack), None)
        is_short = id(outermost) in lists or type(getattr(outermost, "value", None)) is ListIterator
        return not is_short and is_in_a_loop(translator)

    def reconstruct_with_the_list(iterator: Any, codegen: Any) -> None:
        if id(iterator) not in lists:
            reconstruct(iterator, codegen)
            return
        codegen.add_push_null(lambda: codegen.load_import_from(__name__, ListIterator.__name__))
        codegen(lists[id(iterator)][1])
        codegen.extend_output([codegen.create_load_const(iterator.index), *create_call_function(2, False)])

    with (
        mock.patch.object(InstructionTranslatorBase, "maybe_has_backedge", is_in_a_long_loop),
        mock.patch.object(ListIteratorVariable, "__init__", note_the_list),
        mock.patch.object(ListIteratorVariable, "reconstruct", reconstruct_with_the_list),
    ):
        yield


def _given_list_with(items: object) -> object:
    """The list of the frame's that has these very `items`. An older torch gives an iterator a copy of them."""
    translator = getattr(tls, "current_tx", None)
    given = translator.output.side_effects.id_to_variable.values() if translator else ()
    return next((each for each in given if type(each) is ListVariable and each.source and each.items is items), None)
