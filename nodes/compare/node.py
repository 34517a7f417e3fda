"""The Compare Speed-ups nodes."""

import uuid
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import comfy.model_management as management
from comfy_api.latest import io

from ...compile.comfyui.compat.versions import why_too_old
from ...compile.comfyui.ui.prompts import running_job
from ..benchmark.embedding import KEY, embed_result
from ..benchmark.exports import markdown
from ..benchmark.files import json_text, keep_frames
from ..benchmark.inputs import like_ksampler, like_the_custom_sampler, take_ksampler, take_the_custom_sampler
from ..benchmark.panel import announce, clear_phase, noting_failure, publish
from ..benchmark.report import job_settings
from ..benchmark.samplers import GuidedSampler, Latent, Pipeline
from ..benchmark.sampling import shape_of
from ..compile_node import CATEGORY
from ..machine import describe_machine
from .report import csv_rows, make_report, summarise
from .schedule import as_guided, part_of_the_schedule

if TYPE_CHECKING:
    from .session import Session


def _schema(node_id: str, name: str, like: str, inputs: list[Any], optional: Sequence[Any] = ()) -> io.Schema:
    limit = "The comparison stops after this long, and shows what it has measured."
    return io.Schema(
        node_id=node_id,
        display_name=name,
        category=CATEGORY,
        description="Tries the speed-ups that this ComfyUI, card and model have, alone and together. It shows how much "
        f"faster each is, and how much each changes the picture. Connect it like a {like}.",
        search_aliases=["fastest settings", "easycache", "int8", "sparse attention", "faster"],
        is_output_node=True,
        inputs=[
            *inputs,
            io.Float.Input("minutes", default=10.0, min=0.1, max=1440.0, step=1.0, round=0.1, tooltip=limit),
            io.Vae.Input(
                "vae", optional=True, tooltip="Compares and shows pictures. Without it, latents are compared."
            ),
            *optional,
        ],
        outputs=[
            io.String.Output("markdown", display_name="markdown", tooltip="The report, to read or to post."),
            io.String.Output("json", display_name="json", tooltip="The report, for programs."),
        ],
        hidden=[io.Hidden.unique_id, io.Hidden.extra_pnginfo],
    )


class _CompareNode(io.ComfyNode):
    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        """Never the same, so that every queue measures afresh."""
        return uuid.uuid4().hex

    @classmethod
    def compare(
        cls,
        pipeline: Pipeline,
        sampler: GuidedSampler,
        latent_image: Latent,
        minutes: float,
        scheduler: str | None = None,
    ) -> io.NodeOutput:
        if reason := why_too_old("auto"):
            raise ValueError(f"Nothing can be compared: {reason}.")
        from .session import Session  # Imported on use, so that a change in ComfyUI costs no other node.

        node_id, machine = cls.hidden.unique_id, describe_machine(pipeline.model.load_device)
        settings = job_settings(pipeline.model, sampler) | asdict(shape_of(pipeline.model, latent_image))
        settings |= {"scheduler": scheduler, "has_sound": latent_image["samples"].is_nested}
        session = Session(pipeline, sampler, latent_image, minutes, partial(announce, node_id))
        try:
            session.run()
        except management.InterruptProcessingException:
            if any(row.figures for row in session.rows[1:]):  # Else the result of an earlier job is worth more.
                publish(node_id, _shown_result(session, settings, machine))
            raise
        finally:
            clear_phase(node_id)
        result = _shown_result(session, settings, machine)
        embed_result(cls.hidden.extra_pnginfo, node_id, result)
        return io.NodeOutput(
            markdown(result["summary"]), json_text(result["report"]), ui={KEY: [publish(node_id, result)]}
        )


def _shown_result(session: "Session", settings: dict[str, Any], machine: dict[str, Any]) -> dict[str, Any]:
    """What a workflow stores."""
    pictures = [row.figures and row.figures.pictures for row in session.rows]
    more = {
        "noise": session.noise,
        "minutes_for_all": session.minutes_for_all,
        "compares_pictures": pictures[0] is not None,
    }
    report = make_report(session.rows, settings | more, machine)
    summary, frames = summarise(report), []
    with noting_failure("The pictures could not be kept", summary["notes"]):
        frames = [keep_frames([each] if each else []) for each in pictures]
    job = running_job().prompt_id
    return {"report": report, "summary": summary, "csv": csv_rows(report), "frames": frames, "job": job}


class CompareSpeedups(_CompareNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema(
            "QuickstepCompareSpeedups", "Compare Speed-ups", "KSampler", like_ksampler(), part_of_the_schedule()
        )

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        pipeline, named = take_ksampler(inputs)
        latent_image, minutes = inputs.pop("latent_image"), inputs.pop("minutes")
        sampler = as_guided(pipeline, named, **inputs)
        return cls.compare(sampler.pipeline(pipeline.vae), sampler, latent_image, minutes, named.scheduler)


class CompareSpeedupsAdvanced(_CompareNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        names = "QuickstepCompareSpeedupsAdvanced", "Compare Speed-ups (Advanced)"
        return _schema(*names, "SamplerCustomAdvanced", like_the_custom_sampler())

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        return cls.compare(*take_the_custom_sampler(inputs), **inputs)
