"""Decides which Inductor options a workflow may set.

Among Inductor's hundreds are some that name a program to run, that start any number of threads, and that stay in force
after our call. Each new torch adds more. So only those listed here reach it.
"""

import re
import types
import typing
from collections.abc import Iterable

from .text import SettingsError, quoted, refuse_unknown, switch

OptionValue = bool | int | float | str | None

_SWITCHES = (
    *("max_autotune", "max_autotune_gemm", "max_autotune_pointwise", "triton.autotune_pointwise"),
    *("coordinate_descent_tuning", "coordinate_descent_check_all_directions"),
    *("epilogue_fusion", "epilogue_fusion_first", "prologue_fusion", "benchmark_epilogue_fusion"),
    *("aggressive_fusion", "loop_ordering_after_fusion", "pattern_matcher", "online_softmax"),
    *("conv_1x1_as_mm", "layout_optimization", "shape_padding", "comprehensive_padding"),
    *("reorder_for_locality", "reorder_for_peak_memory", "split_reductions", "triton.persistent_reductions"),
    *("emulate_precision_casts", "force_fuse_int_mm_with_mul", "use_mixed_mm"),
    *("fx_graph_cache", "cpp_wrapper", "freezing", "triton.cudagraphs"),
)
ALLOWED: dict[str, type[bool] | range | set[str]] = {
    **dict.fromkeys(_SWITCHES, bool),
    "coordinate_descent_search_radius": range(1, 3 + 1),
    "max_epilogue_benchmarked_choices": range(1, 16 + 1),
    "max_fusion_size": range(1, 256 + 1),
    "realize_opcount_threshold": range(1, 128 + 1),
    "realize_reads_threshold": range(1, 32 + 1),
    "unroll_reductions_threshold": range(1, 32 + 1),
    "cpp.threads": range(-1, 64 + 1),
    "max_autotune_gemm_backends": {"ATEN", "TRITON", "CPP"},
    "max_autotune_conv_backends": {"ATEN", "TRITON"},
    "max_autotune_gemm_search_space": {"DEFAULT", "EXHAUSTIVE"},
}
"""Each only picks among ways to compute the same result, and is read anew in every build."""

# An option that is not listed is ignored. With these, the user is better served by an error.
_REFUSED = {
    r"^(trace|aot_inductor\w*|test_configs)\.|debug|inject|TESTING": "it is for debugging or exporting",
    r"save_(args|temps)|store_cubin|dump|profile|proton|verbose|(^|\.)(log|print)_": "it writes files or logs",
    r"remote": "it uses the network",
    r"unsafe|assert|_check$|check_src": "it changes checks that keep the picture right",
    r"^compile_threads$|subproc|worker|compile_pool": "it starts programs",
}


def checked_option(name: str, value: object, others: Iterable[str] = ()) -> OptionValue:
    """The value to hand to Inductor, or None if the option is to be ignored. Raises `SettingsError`.

    `others` are further names that a misspelt one may have meant.
    """
    from torch._inductor import config

    entries = config._config  # type: ignore[attr-defined]
    if name in ALLOWED:
        checked = checked_value(name, value, ALLOWED[name])
        return checked if name in entries else None
    if name not in entries:
        refuse_unknown("option", name, (*ALLOWED, *entries, *others))
    _check_unlisted(name, value, entries[name])
    return None


def checked_value(name: str, value: object, allowed: type[bool] | range | set[str]) -> OptionValue:
    """A number outside its range becomes the nearest one inside."""
    if isinstance(allowed, set):
        words = [word.strip().upper() for word in str(value).split(",")]
        for word in words:
            if word not in allowed:
                refuse_unknown(f"value of {name}", word, allowed)
        return ",".join(words)
    if not isinstance(allowed, range):
        return switch(f"Option {quoted(name)}", value)
    if type(value) is not int:
        raise SettingsError(f"Option {quoted(name)} must be a whole number, not {quoted(value)}.")
    return min(max(value, allowed[0]), allowed[-1])


def _check_unlisted(name: str, value: object, entry: object) -> None:
    kind = getattr(entry, "value_type", type(entry))  # The torch that nexfort needs keeps bare values.
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    kinds = set(typing.get_args(kind) if is_union else [kind]) - {type(None)}
    if not kinds or not kinds <= {bool, int, float}:
        raise SettingsError(f"Option {quoted(name)} is refused: it can name a program, path, module or callable.")
    for pattern, why in _REFUSED.items():
        if re.search(pattern, name):
            raise SettingsError(f"Option {quoted(name)} is refused: {why}.")
    if not (type(value) in kinds or (type(value) is int and float in kinds)):
        wanted = "true or false" if bool in kinds else "a number" if float in kinds else "a whole number"
        raise SettingsError(f"Option {quoted(name)} must be {wanted}, not {quoted(value)}.")
