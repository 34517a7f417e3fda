"""The two sides of a comparison, and what Quickstep says that each ran."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...compile.comfyui.parts.controlnet import plain_conditioning
from ...compile.comfyui.parts.denoiser import compiled_of, plain_model
from ...compile.comfyui.parts.vae import plain_vae
from ...compile.core.status import Status
from .records import Route
from .sampling import Pipeline

_WARM_UPS = ("built", "cached", "warm")
_NOTE_PREFIXES = {"model": "", "vae": "in the VAE, ", "controlnet": "in the ControlNet, "}


def baseline_for(pipeline: Pipeline, baseline_model: Any) -> Pipeline | None:
    """With `baseline_model` only the model differs. Without, all that we compiled is plain; None if that is nothing."""
    if baseline_model is not None:
        return replace(pipeline, model=baseline_model)
    if not any(_statuses(pipeline).values()):
        return None
    both, split = plain_conditioning([*pipeline.positive, *pipeline.negative]), len(pipeline.positive)
    vae = None if pipeline.vae is None else plain_vae(pipeline.vae)
    return Pipeline(plain_model(pipeline.model), both[:split], both[split:], vae)


def begin_records(pipeline: Pipeline) -> None:
    """A VAE's or ControlNet's record spans a whole node, and this node makes many runs."""
    for statuses in _statuses(pipeline).values():
        for status in statuses:
            status.begin()


def route_of(pipeline: Pipeline) -> Route:
    """Since `begin_records`."""
    parts = _statuses(pipeline)
    paths = {name: "; ".join(dict.fromkeys(filter(None, map(Status.path, each)))) for name, each in parts.items()}
    statuses = [status for each in parts.values() for status in each]
    return Route(
        path=paths["model"] or "Without Quickstep",
        vae_path=paths["vae"] or None,
        controlnet_path=paths["controlnet"] or None,
        warm_up=min((status.warm_up for status in statuses), key=_WARM_UPS.index, default=None),
        ready_seconds=sum(status.seconds for status in statuses),
        notes=[_NOTE_PREFIXES[name] + note for name, each in parts.items() for status in each for note in status.notes],
    )


def _statuses(pipeline: Pipeline) -> dict[str, list[Status]]:
    parts = {
        "model": [compiled_of(pipeline.model)],
        "vae": [_compiled(pipeline.vae, "first_stage_model")],
        "controlnet": [_compiled(control, "control_model") for control in _controlnets(pipeline)],
    }
    return {name: [compiled.status for compiled in dict.fromkeys(each) if compiled] for name, each in parts.items()}


def _compiled(owner: Any, module: str) -> Any:
    return getattr(getattr(owner, module, None), "quickstep", None)


def _controlnets(pipeline: Pipeline) -> Iterator[Any]:
    for _, extras in (*pipeline.positive, *pipeline.negative):
        control = extras.get("control")
        while control is not None:
            yield control
            control = control.previous_controlnet
