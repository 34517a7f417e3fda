"""The one typed settings object behind a Compile node's widgets and `config` text."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from .config_text import SettingsError, quoted, read_config, refuse_unknown
from .inductor_options import OptionValue, checked_option

BACKENDS = ("auto", "fused", "inductor")
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
DYNAMIC = ("auto", "on", "off")
_MEMORY_FORMATS = ("channels_last", "contiguous_format")
_CONFIG_KEYS = ("mode", "options", "memory_format", "dynamic", "fullgraph", "fusions")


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


FUSION_NAMES = tuple(field.name for field in fields(Fusions))


@dataclass(frozen=True)
class Settings:
    backend: str = "auto"
    mode: str = "default"
    options: tuple[tuple[str, OptionValue], ...] = ()
    channels_last: bool = True
    cuda_graphs: bool = True
    dynamic: str = "auto"
    fullgraph: bool = False
    fusions: Fusions = Fusions()

    @property
    def wants_inductor(self) -> bool:
        tuned = self.mode != "default" or bool(self.options)
        return self.backend == "inductor" or (self.backend == "auto" and tuned)

    def inductor_only(self) -> list[str]:
        """The names of the settings in use that only Inductor reads."""
        changed = [name for name in ("mode", "dynamic", "fullgraph") if getattr(self, name) != getattr(Settings, name)]
        return changed + [name for name, _ in self.options]


def parse_settings(
    backend: str = "auto",
    mode: str = "default",
    channels_last: bool = True,
    cuda_graphs: bool = True,
    dynamic: str = "auto",
    config: str | None = "",
) -> Settings:
    """Settings from a node's inputs. `config` wins over the others. Raises `SettingsError`."""
    given = {key: value for key, value in _known(read_config(config or "")).items() if value is not None}
    if "memory_format" in given:
        channels_last = _choice("memory_format", given["memory_format"], _MEMORY_FORMATS) == "channels_last"
    wanted_dynamic = given.get("dynamic", dynamic)
    if isinstance(wanted_dynamic, bool):
        wanted_dynamic = "on" if wanted_dynamic else "off"
    options = _object("options", given.get("options", {}))
    return Settings(
        backend=_choice("backend", backend, BACKENDS),
        mode=_choice("mode", given.get("mode", mode), MODES),
        options=tuple((name, checked_option(name, options[name])) for name in sorted(options)),
        channels_last=bool(channels_last),
        cuda_graphs=bool(cuda_graphs),
        dynamic=_choice("dynamic", wanted_dynamic, DYNAMIC),
        fullgraph=_switch("fullgraph", given.get("fullgraph", False)),
        fusions=_fusions(_object("fusions", given.get("fusions", {}))),
    )


def _known(config: dict[str, Any]) -> dict[str, Any]:
    for key in config:
        if key not in _CONFIG_KEYS:
            refuse_unknown("config key", key, _CONFIG_KEYS)
    return config


def _fusions(switches: dict[str, Any]) -> Fusions:
    for name in switches:
        if name not in FUSION_NAMES:
            refuse_unknown("fusion", name, FUSION_NAMES)
    return Fusions(**{name: _switch(f"fusions.{name}", value) for name, value in switches.items()})


def _choice(name: str, value: object, valid: Sequence[str]) -> str:
    spelling = value.strip().lower() if isinstance(value, str) else None
    if spelling is None or spelling not in valid:
        refuse_unknown(name, value, valid)
    return spelling


def _switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise SettingsError(f"{name} must be true or false, not {quoted(value)}.")
    return value


def _object(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise SettingsError(f'{name} must be an object, such as {{"name": false}}, not {quoted(value)}.')
    return value
