"""Decides which Inductor options a workflow may set.

Inductor has options that name a compiler to run, a file to write, a module to import or text to
paste into generated code. So switches and numbers pass, and text passes only from a fixed list.
"""

import math
import re
import types
import typing
from collections.abc import Iterable
from typing import Any

from .text import SettingsError, quoted, refuse_unknown

OptionValue = bool | int | float | str | None

_WORDS = {
    "max_autotune_gemm_backends": {"ATEN", "TRITON", "CPP"},
    "max_autotune_conv_backends": {"ATEN", "TRITON"},
    "max_autotune_gemm_search_space": {"DEFAULT", "EXHAUSTIVE"},
}
_REFUSED = {
    r"^(trace|aot_inductor\w*|test_configs)\.|debug|inject|TESTING": "it is for debugging or exporting",
    r"save_(args|temps)|store_cubin|dump|profile|proton|verbose|(^|\.)(log|print)_": "it writes files or logs",
    r"remote": "it uses the network",
    r"unsafe|assert|_check$|check_src": "it changes checks that keep the picture right",
    r"^compile_threads$|subproc|worker|compile_pool": "it starts programs",
}


def checked_option(name: str, value: object, others: Iterable[str] = ()) -> OptionValue:
    """`value`, if Inductor has the option `name` and it is safe to take from a workflow.

    `others` are further names that a misspelt one may have meant.
    """
    kinds = _kinds_of(name, others)
    if name in _WORDS:
        return _checked_words(name, value)
    if not kinds or not kinds <= {bool, int, float, type(None)}:
        raise SettingsError(f"Option {quoted(name)} is refused: it can name a program, path, module or callable.")
    for pattern, why in _REFUSED.items():
        if re.search(pattern, name):
            raise SettingsError(f"Option {quoted(name)} is refused: {why}.")
    fits = type(value) in kinds or (type(value) is int and float in kinds)
    if not fits or (isinstance(value, float) and not math.isfinite(value)):
        wanted = "true or false" if bool in kinds else "a number" if float in kinds else "a whole number"
        raise SettingsError(f"Option {quoted(name)} must be {wanted}, not {quoted(value)}.")
    return typing.cast(OptionValue, value)


def _kinds_of(name: str, others: Iterable[str]) -> set[Any]:
    from torch._inductor import config

    entries = config._config  # type: ignore[attr-defined]
    if name not in entries:
        refuse_unknown("option", name, (*entries, *others))
    # The torch that nexfort needs keeps bare values here.
    kind = getattr(entries[name], "value_type", type(entries[name]))
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        return set(typing.get_args(kind))
    return {kind} - {type(None)}


def _checked_words(name: str, value: object) -> str:
    words = [word.strip().upper() for word in str(value).split(",")]
    for word in words:
        if word not in _WORDS[name]:
            refuse_unknown(f"value of {name}", word, _WORDS[name])
    return ",".join(words)
