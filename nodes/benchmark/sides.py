"""The two sides of a comparison, and what Quickstep says that each ran."""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any

import nodes

from ...compile.comfyui.ui.prompts import NodeSignature, Prompt, links_of, signature_of
from ...compile.status.gain import Gain, Source
from ...compile.status.status import Status
from ...compile.utils.outcome import PLAIN
from .comparison import noise
from .records import Route, Trial
from .samplers import Pipeline

if TYPE_CHECKING:
    from ...compile.runtime.run import NodeState

_WARM_UPS = ("built", "cached", "warm")
_NOTE_PREFIXES = {"model": "", "vae": "in the VAE, ", "controlnet": "in the ControlNet, "}


def baseline_for(pipeline: Pipeline, baseline_model: Any) -> Pipeline | None:
    """With `baseline_model` only the model differs. Without, all that we compiled is plain; None if that is nothing."""
    if baseline_model is not None:
        return replace(pipeline, model=baseline_model)
    statuses, plain = _statuses(pipeline), pipeline
    # Only a part that has a status is known to import on this ComfyUI.
    if statuses["model"]:
        from ...compile.comfyui.models.denoiser import plain_model

        plain = replace(plain, model=plain_model(pipeline.model))
    if statuses["controlnet"]:
        from ...compile.comfyui.models.controlnet import plain_conditioning

        joined = iter(plain_conditioning([each for conds in pipeline.conditioning.values() for each in conds]))
        conditioning = {role: [next(joined) for _ in conds] for role, conds in pipeline.conditioning.items()}
        plain = replace(plain, conditioning=conditioning)
    if statuses["vae"]:
        from ...compile.comfyui.models.vae import plain_vae

        plain = replace(plain, vae=plain_vae(pipeline.vae))
    return plain if any(statuses.values()) else None


def differing_parts(model: Any, baseline_model: Any, ours: Route, theirs: Route) -> frozenset[str]:
    """The parts for which the sides ran different code. `baseline_model` is None unless the user connected one."""
    if baseline_model is None:
        return ours.fast_parts
    is_plain = "model" not in ours.fast_parts | theirs.fast_parts
    is_same = model is baseline_model or (is_plain and _input_of(model) is _input_of(baseline_model))
    return frozenset() if is_same else frozenset({"model"})


def tell_the_nodes(pipeline: Pipeline, trial: Trial) -> None:
    """Gives the Compile nodes their gain over a plain baseline, where it is theirs alone."""
    if trial.model is None or trial.baseline is None:
        return
    sides, statuses = (trial.model.timed, trial.baseline.timed), _statuses(pipeline)
    times = {
        "model": [[run.step_ms for run in side] for side in sides],
        "vae": [[1000 * (run.vae_seconds or 0) for run in side] for side in sides],
    }
    for part, unit in (("model", "step"), ("vae", "decode")):
        if part in trial.differing_parts and (part == "vae" or "controlnet" not in trial.differing_parts):
            ours, theirs = times[part]
            gain = Gain(statistics.median(ours), statistics.median(theirs), unit, Source.BENCHMARK, noise(ours, theirs))
            statuses[part][0].set_benchmark(gain)


def gains_shown(pipeline: Pipeline) -> list[tuple[Status, Gain | None]]:
    return [(status, status.gain) for statuses in _statuses(pipeline).values() for status in statuses]


def nodes_of_one_side(prompt: Prompt, node_id: str) -> dict[str, list[str]] | None:
    """With a connected baseline, the names of the nodes that lead to only one of the two sides."""
    links = links_of(prompt.get(node_id, {}))
    if "baseline" not in links:
        return None
    if "guider" in links:  # The guider's other inputs serve both sides.
        links |= links_of(prompt[links["guider"][0]])
    if "model" not in links:
        return None
    signatures: dict[str, dict[str, NodeSignature | None]] = {"baseline": {}, "model": {}}
    for side, known in signatures.items():
        signature_of(prompt, links[side][0], known)
    shared = set(signatures["baseline"].values()) & set(signatures["model"].values())
    return {
        side: [
            _display_name(signature[0])
            for signature in reversed(known.values())
            if signature and signature not in shared
        ]
        for side, known in signatures.items()
    }


def _display_name(kind: str) -> str:
    return str(nodes.NODE_DISPLAY_NAME_MAPPINGS.get(kind) or kind)


def begin_records(pipeline: Pipeline) -> None:
    """A record spans a whole job, and this node makes many runs."""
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
        fast_parts=frozenset(name for name, each in parts.items() if any(set(one.routes) - {PLAIN} for one in each)),
    )


def _statuses(pipeline: Pipeline) -> dict[str, list[Status]]:
    parts = {
        "model": [_node_state(pipeline.model)],
        "vae": [_node_state_on(pipeline.vae)],
        "controlnet": [_node_state_on(control) for control in _controlnets(pipeline)],
    }
    return {name: [compiled.status for compiled in dict.fromkeys(each) if compiled] for name, each in parts.items()}


def _input_of(model: Any) -> Any:
    """`model`, or what a Compile node made it from."""
    is_our_output = _node_state(model) is not None and _node_state(model) is not _node_state(model.parent)
    return model.parent if is_our_output else model


def _node_state(model: Any) -> "NodeState | None":
    try:
        from ...compile.comfyui.models.denoiser import node_state_of
    except Exception:  # Compile UNet has met the same error, reported it, and attached nothing.
        return None
    return node_state_of(model)


def _node_state_on(owner: object) -> "NodeState | None":
    """Of a VAE or a ControlNet that has come through a Compile node."""
    return getattr(getattr(owner, "quickstep", None), "node", None)


def _controlnets(pipeline: Pipeline) -> Iterator[Any]:
    for _, extras in chain.from_iterable(pipeline.conditioning.values()):
        control = extras.get("control")
        while control is not None:
            yield control
            control = control.previous_controlnet
