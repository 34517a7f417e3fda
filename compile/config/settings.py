"""The one typed settings object behind a Compile node's widgets and `config` text."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields

from .inductor_options import OptionValue
from .onediff import MODES, OneDiff, translate
from .text import SettingsError, choice, json_object, read_config, refuse_unknown, switch

__all__ = ["BACKENDS", "DYNAMIC", "FUSION_NAMES", "MODES", "PROVIDERS", "Fusions", "Settings", "parse_settings"]

BACKENDS = ("auto", "fused", "inductor", "nexfort", "onnxruntime")
DYNAMIC = ("auto", "on", "off")
PROVIDERS = ("auto", "cpu", "cuda", "tensorrt", "rocm", "migraphx", "directml")
_MEMORY_FORMATS = ("channels_last", "contiguous_format")
_CONFIG_KEYS = (
    "mode",
    "options",
    "memory_format",
    "dynamic",
    "fullgraph",
    "fusions",
    "provider",
    "optimize_unet",
    "prefer_fused",
)
_INPUTS_ONLY = ("backend", "channels_last", "cuda_graphs")
_DYNAMIC_WORDS = {"true": "on", "false": "off"}


@dataclass(frozen=True)
class Fusions:
    """One off switch for each thing that the fused back end does."""

    attention: bool = True
    group_norm: bool = True
    layer_norm: bool = True
    geglu: bool = True
    bias_residual: bool = True
    packed_qkv: bool = True
    packed_timestep: bool = True
    geglu_epilogue: bool = True
    short_attention: bool = True
    folded_upsample: bool = True
    small_group_norm: bool = True
    unfolded_conv: bool = True
    skip_concat: bool = True


FUSION_NAMES = tuple(each.name for each in fields(Fusions))


@dataclass(frozen=True)
class Settings:
    backend: str = "auto"
    mode: str = "default"
    """One of torch.compile's modes, whichever spelling the user chose."""
    options: tuple[tuple[str, OptionValue], ...] = ()
    """Inductor's options, whichever spelling the user chose."""
    ignored_options: tuple[str, ...] = ()
    """The names of those that reach no compiler."""
    clamped_options: tuple[tuple[str, int], ...] = ()
    """Those that were out of range, with the values that they have now."""
    channels_last: bool = True
    cuda_graphs: bool = True
    dynamic: str = "auto"
    fullgraph: bool = False
    fusions: Fusions = Fusions()
    overrides: tuple[tuple[str, bool], ...] = ()
    """Switches of torch that hold during our calls."""
    onediff: OneDiff = field(default_factory=OneDiff)
    provider: str = "auto"
    optimize_unet: bool = False
    prefer_fused: bool = False
    """Whether `auto` keeps to its choice in spite of a mode or an option."""

    @property
    def wants_inductor(self) -> bool:
        """The optional back ends fall back on what `auto` would pick."""
        tuned = (self.mode != "default" or bool(self.options)) and not self.prefer_fused
        return self.backend == "inductor" or (self.backend != "fused" and tuned)

    def inductor_only(self) -> list[str]:
        """The names of the settings in use that only Inductor and nexfort read."""
        options = [*self.onediff.for_inductor, *(name for name, _ in self.onediff.inductor_options)]
        return self.changed("mode", "dynamic", "fullgraph") + options

    def changed(self, *names: str) -> list[str]:
        """Those of `names` that are not at their defaults."""
        return [name for name in names if getattr(self, name) != getattr(Settings, name)]


def parse_settings(
    backend: str | None = "auto",
    mode: str | None = "default",
    channels_last: bool | None = True,
    cuda_graphs: bool | None = True,
    dynamic: str | bool | None = "auto",
    config: str | None = "",
) -> Settings:
    """Settings from a node's inputs. `config` wins over the others, and None is the default. Raises `SettingsError`."""
    given = read_config(config or "")
    if name := next((name for name in _INPUTS_ONLY if name in given), None):
        raise SettingsError(f'"{name}" is an input of the node and of compile_pipeline; set it there, not in config.')
    _known("config key", given, _CONFIG_KEYS)
    translated = translate(given.get("mode", mode or "default"), json_object("options", given.get("options", {})))
    if "memory_format" in given:
        layout = _without(given["memory_format"], prefix="torch.")
        channels_last = choice("memory_format", layout, _MEMORY_FORMATS) == "channels_last"
    wanted_dynamic = given.get("dynamic", translated.inputs.get("dynamic", dynamic))
    wanted_dynamic = _DYNAMIC_WORDS.get(str(wanted_dynamic).strip().lower(), wanted_dynamic)
    fusions = translated.fusions | _known("fusion", json_object("fusions", given.get("fusions", {})), FUSION_NAMES)
    provider = _without(given.get("provider", "auto"), suffix="executionprovider")
    return Settings(
        backend=choice("backend", "auto" if backend is None else backend, BACKENDS),
        mode=str(translated.inputs.get("mode", "default")),
        options=tuple(sorted(translated.options.items())),
        ignored_options=translated.ignored_options,
        clamped_options=translated.clamped_options,
        channels_last=_is_on("channels_last", channels_last),
        cuda_graphs=_is_on("cuda_graphs", translated.inputs.get("cuda_graphs", cuda_graphs)),
        dynamic=choice("dynamic", "auto" if wanted_dynamic is None else wanted_dynamic, DYNAMIC),
        fullgraph=switch("fullgraph", given.get("fullgraph", False)),
        fusions=Fusions(**{name: switch(f"fusions.{name}", value) for name, value in fusions.items()}),
        overrides=tuple(sorted(translated.overrides.items())),
        onediff=translated.original,
        provider=choice("provider", "directml" if provider == "dml" else provider, PROVIDERS),
        optimize_unet=switch("optimize_unet", given.get("optimize_unet", False)),
        prefer_fused=switch("prefer_fused", given.get("prefer_fused", False)),
    )


def _known(what: str, given: dict[str, object], valid: Collection[str]) -> dict[str, object]:
    for name in given:
        if name not in valid:
            refuse_unknown(what, name, valid)
    return given


def _is_on(name: str, value: object) -> bool:
    """For an input that is on by default."""
    if isinstance(value, str):
        return choice(name, value, ("true", "false")) == "true"
    return value is None or bool(value)


def _without(value: object, prefix: str = "", suffix: str = "") -> object:
    """A name without the part that other libraries spell out."""
    return value.strip().lower().removeprefix(prefix).removesuffix(suffix) if isinstance(value, str) else value
