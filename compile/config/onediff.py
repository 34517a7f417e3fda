"""OneDiff's mode tokens and option keys: kept as they are for nexfort, and translated for the rest."""

from dataclasses import dataclass, field

from .inductor_options import OptionValue, checked_option, checked_value
from .text import SettingsError, choice, json_object, quoted, refuse_unknown

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
"""torch.compile's modes."""
INDUCTOR_OPTIONS = "inductor.options"
LINEAR_EPILOGUE = "inductor.optimize_linear_epilogue"

# A counterpart is a place in `Translation`: a table, and a name in it.
Place = tuple[str, str]

_PRECISIONS = ("conv_allow_tf32", "matmul_allow_tf32", "matmul_allow_fp16_reduction", "matmul_allow_bf16_reduction")
_MAX_AUTOTUNE: dict[Place, OptionValue] = {("inputs", "mode"): "max-autotune"}
_MAX_OPTIMIZE: dict[Place, OptionValue] = {("options", "coordinate_descent_tuning"): True}
_LOW_PRECISION: dict[Place, OptionValue] = {("overrides", name): True for name in _PRECISIONS}
TOKENS: dict[str, dict[Place, OptionValue] | None] = {
    "max-autotune": _MAX_AUTOTUNE,
    "max-optimize": _MAX_OPTIMIZE,
    "low-precision": _LOW_PRECISION,
    **dict.fromkeys(("O2", "O3"), _MAX_AUTOTUNE | _MAX_OPTIMIZE | _LOW_PRECISION),
    "benchmark": {("overrides", "conv_benchmark"): True},
    **{name: {("inputs", "cuda_graphs"): True} for name in ("cudagraphs", "inductor-cudagraphs")},
    "cpp-wrapper": {("options", "cpp_wrapper"): True},
    "cache-all": {},  # Every back end always keeps its builds.
    **dict.fromkeys(("freezing", "inductor-freezing", "jit", "disable-inductor", "disable-runtime-fusion")),
    **dict.fromkeys(("fast-accum", "quant")),
}
_TORCH_MODES_FOR_NEXFORT = {
    "default": "",
    "reduce-overhead": "cudagraphs",
    "max-autotune-no-cudagraphs": "max-autotune",
}

_COUNTERPARTS: dict[str, Place] = {
    **{f"overrides.{name}": ("overrides", name) for name in ("conv_benchmark", *_PRECISIONS)},
    LINEAR_EPILOGUE: ("options", "epilogue_fusion"),
    "inductor.optimize_geglu": ("fusions", "geglu"),
    "inductor.optimize_attention": ("fusions", "attention"),
    "cuda.fuse_qkv_projections": ("fusions", "packed_qkv"),
    "inductor.mode": ("inputs", "mode"),
    "inductor.dynamic": ("inputs", "dynamic"),
    "cudagraphs": ("inputs", "cuda_graphs"),
}
_NUMBERS = {"inductor.max_autotune_cublaslt_algos": range(64 + 1), "triton.max_num_imprecise_acc": range(2**30 + 1)}
_SWITCHES = {
    "": "graph_cache ignore_warnings disable_custom_passes pre_dispatch yield_to_mixed_mm gemm_use_fast_accum",
    "pre_aot.": "disable",
    "common.": "disable freezing cse functionalize remove_dropout lower_conv remove_contiguous "
    "remove_clone_preserve_format transform_view_to_reshape remove_simple_arith optimize_gelu",
    "post.": "disable hotfix_native_group_norm",
    "inductor.": "disable unquantized_linear_use_triton_template fp8_linear_use_triton_template "
    "max_autotune_cublaslt_int8_gemm transform_linear_out_dtype_to_linear_epilogue remove_clone_contiguous_format "
    "optimize_scaled_linear enable_cudnn_sdpa force_cudnn_sdpa force_triton_sdpa",
    "cuda.": "disable optimize_conv optimize_lowp_gemm optimize_scaled_gemm fuse_timestep_embedding",
    "jit.": "disable check_trace strict freezing optimize_for_inference disable_optimized_execution",
    "triton.": "enable_fast_math fuse_attention_allow_fp16_reduction",
}
KEYS = (*_COUNTERPARTS, *_NUMBERS, *(group + name for group, names in _SWITCHES.items() for name in names.split()))


@dataclass(frozen=True)
class OneDiff:
    """A mode and options in nexfort's terms."""

    tokens: tuple[str, ...] = ()
    options: tuple[tuple[str, OptionValue], ...] = ()
    inductor_options: tuple[tuple[str, OptionValue], ...] = ()
    without_counterpart: tuple[str, ...] = ()
    """The tokens and keys that only nexfort reads."""
    for_inductor: tuple[str, ...] = ()
    """The tokens and keys that became Inductor options."""


@dataclass
class Translation:
    """What a mode and options mean outside nexfort. An option wins over a token."""

    inputs: dict[str, OptionValue] = field(default_factory=dict)
    options: dict[str, OptionValue] = field(default_factory=dict)
    overrides: dict[str, bool] = field(default_factory=dict)
    fusions: dict[str, bool] = field(default_factory=dict)
    ignored_options: tuple[str, ...] = ()
    clamped_options: tuple[tuple[str, int], ...] = ()
    original: OneDiff = field(default_factory=OneDiff)


def translate(mode: object, options: dict[str, object]) -> Translation:
    """`mode` and `options` may be in torch's spelling, in OneDiff's, or in both. Raises `SettingsError`."""
    result, words = Translation(), _words(mode)
    meanings = {word: TOKENS.get(word, {("inputs", "mode"): word}) for word in words if word != "default"}
    own, inductors = _sorted_out(options)
    result.ignored_options = tuple(name for name, value in inductors.items() if value is None)
    inductors = {name: value for name, value in inductors.items() if value is not None}
    given = options | json_object(INDUCTOR_OPTIONS, options.get(INDUCTOR_OPTIONS, {}))
    result.clamped_options = tuple(
        (name, value) for name, value in (own | inductors).items() if type(value) is int and value != given[name]
    )
    meanings |= {name: {_COUNTERPARTS[name]: value} if name in _COUNTERPARTS else None for name, value in own.items()}
    for meaning in filter(None, meanings.values()):
        for (table, name), value in meaning.items():
            getattr(result, table)[name] = value
    result.options |= inductors
    result.original = OneDiff(
        tokens=tuple(dict.fromkeys(filter(None, (_TORCH_MODES_FOR_NEXFORT.get(word, word) for word in words)))),
        options=tuple(own.items()),
        inductor_options=tuple(inductors.items()),
        without_counterpart=tuple(name for name, meaning in meanings.items() if meaning is None),
        for_inductor=tuple(name for name, meaning in meanings.items() if "options" in dict(list(meaning or ()))),
    )
    return result


def _words(mode: object) -> list[str]:
    valid = list(dict.fromkeys((*MODES, *TOKENS)))
    if not isinstance(mode, str):
        refuse_unknown("mode", mode, valid)
    return [choice("mode", word, valid) for word in mode.split(":") if word.strip()]


def _sorted_out(options: dict[str, object]) -> tuple[dict[str, OptionValue], dict[str, OptionValue]]:
    """nexfort's own options and Inductor's, all checked. One that is to be ignored has the value None."""
    if "dump_graph" in options:
        raise SettingsError('Option "dump_graph" is refused: it is for debugging or exporting.')
    nested = json_object(INDUCTOR_OPTIONS, options.get(INDUCTOR_OPTIONS, {}))
    flat = {name: value for name, value in options.items() if name not in KEYS and name != INDUCTOR_OPTIONS}
    for name in sorted(flat.keys() & nested.keys()):
        raise SettingsError(f"config gives {quoted(name)} twice.")
    inductors = {name: checked_option(name, value, (*KEYS, INDUCTOR_OPTIONS)) for name, value in flat.items()}
    inductors |= {name: checked_option(name, value) for name, value in nested.items()}
    own = {name: _checked(name, options[name]) for name in sorted(KEYS) if name in options}
    return own, dict(sorted(inductors.items()))


def _checked(name: str, value: object) -> OptionValue:
    if name == "inductor.mode":
        return choice(name, value, MODES)
    return checked_value(name, value, _NUMBERS.get(name, bool))
