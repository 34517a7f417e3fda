"""The one typed settings object behind a Compile node's widgets and `config` text."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields
from typing import Any

from .config_text import choice, json_object, read_config, refuse_unknown, switch
from .inductor_options import OptionValue
from .onediff_config import MODES, OneDiff, translate

__all__ = ["BACKENDS", "DYNAMIC", "FUSION_NAMES", "MODES", "PROVIDERS", "Fusions", "Settings", "parse_settings"]

BACKENDS = ("auto", "fused", "inductor", "nexfort", "onnxruntime")
DYNAMIC = ("auto", "on", "off")
PROVIDERS = ("auto", "cpu", "cuda", "tensorrt", "rocm", "migraphx", "directml")
_MEMORY_FORMATS = ("channels_last", "contiguous_format")
_CONFIG_KEYS = ("mode", "options", "memory_format", "dynamic", "fullgraph", "fusions", "provider", "optimize_unet")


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


FUSION_NAMES = tuple(each.name for each in fields(Fusions))


@dataclass(frozen=True)
class Settings:
    backend: str = "auto"
    mode: str = "default"
    """One of torch.compile's modes, whichever spelling the user chose."""
    options: tuple[tuple[str, OptionValue], ...] = ()
    """Inductor's options, whichever spelling the user chose."""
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

    @property
    def wants_inductor(self) -> bool:
        """The optional back ends fall back on what `auto` would pick."""
        tuned = self.mode != "default" or bool(self.options)
        return self.backend == "inductor" or (self.backend != "fused" and tuned)

    def inductor_only(self) -> list[str]:
        """The names of the settings in use that only Inductor and nexfort read."""
        options = [*self.onediff.for_inductor, *(name for name, _ in self.onediff.inductor_options)]
        return self.changed("mode", "dynamic", "fullgraph") + options

    def changed(self, *names: str) -> list[str]:
        """Those of `names` that are not at their defaults."""
        return [name for name in names if getattr(self, name) != getattr(Settings, name)]


def parse_settings(
    backend: str = "auto",
    mode: str = "default",
    channels_last: bool = True,
    cuda_graphs: bool = True,
    dynamic: str | bool = "auto",
    config: str | None = "",
) -> Settings:
    """Settings from a node's inputs. `config` wins over the others. Raises `SettingsError`."""
    known = _known("config key", read_config(config or ""), _CONFIG_KEYS)
    given = {key: value for key, value in known.items() if value is not None}
    translated = translate(given.get("mode", mode), json_object("options", given.get("options", {})))
    if "memory_format" in given:
        layout = _without(given["memory_format"], prefix="torch.")
        channels_last = choice("memory_format", layout, _MEMORY_FORMATS) == "channels_last"
    wanted_dynamic = given.get("dynamic", translated.inputs.get("dynamic", dynamic))
    if isinstance(wanted_dynamic, bool):
        wanted_dynamic = "on" if wanted_dynamic else "off"
    fusions = translated.fusions | _known("fusion", json_object("fusions", given.get("fusions", {})), FUSION_NAMES)
    provider = _without(given.get("provider", "auto"), suffix="executionprovider")
    return Settings(
        backend=choice("backend", backend, BACKENDS),
        mode=translated.inputs.get("mode", "default"),
        options=tuple(sorted(translated.options.items())),
        channels_last=bool(channels_last),
        cuda_graphs=bool(translated.inputs.get("cuda_graphs", cuda_graphs)),
        dynamic=choice("dynamic", wanted_dynamic, DYNAMIC),
        fullgraph=switch("fullgraph", given.get("fullgraph", False)),
        fusions=Fusions(**{name: switch(f"fusions.{name}", value) for name, value in fusions.items()}),
        overrides=tuple(sorted(translated.overrides.items())),
        onediff=translated.original,
        provider=choice("provider", "directml" if provider == "dml" else provider, PROVIDERS),
        optimize_unet=switch("optimize_unet", given.get("optimize_unet", False)),
    )


def _known(what: str, given: dict[str, Any], valid: Collection[str]) -> dict[str, Any]:
    for name in given:
        if name not in valid:
            refuse_unknown(what, name, valid)
    return given


def _without(value: object, prefix: str = "", suffix: str = "") -> object:
    """A name without the part that other libraries spell out."""
    return value.strip().lower().removeprefix(prefix).removesuffix(suffix) if isinstance(value, str) else value
