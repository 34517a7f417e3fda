"""The Benchmark nodes."""

import uuid
from dataclasses import fields
from functools import partial
from typing import Any

import comfy.samplers
from comfy_api.latest import io

from ...compile.comfyui.ui.prompts import running_job
from ..compile_node import CATEGORY
from .embedding import KEY, embed_result
from .exports import markdown
from .files import SaveNameError, json_text, save_name
from .panel import announce, clear_phase, publish, shown_result
from .samplers import GuidedSampler, NamedSampler, Pipeline, Sampler
from .session import Session
from .sides import nodes_of_one_side
from .sweep import SweepError, parse_sweep


def _schema(node_id: str, name: str, like: str, inputs: list[Any]) -> io.Schema:
    return io.Schema(
        node_id=node_id,
        display_name=name,
        category=CATEGORY,
        description="Samples with and without the Compile nodes, and shows the speed, the memory and "
        f"the difference in the picture. Connect it like a {like}.",
        search_aliases=["measure speed", "compare speed", "it/s", "timer", "profile", "vram"],
        is_output_node=True,
        inputs=[
            *inputs,
            io.Int.Input(
                "runs",
                default=3,
                min=1,
                max=100,
                tooltip="Timed runs for each side, after its first run. More runs show smaller gains.",
            ),
            io.Vae.Input("vae", optional=True, tooltip="Also time the decoding, and compare the two pictures."),
            io.Model.Input(
                "baseline",
                optional=True,
                tooltip="The model to compare with. Without it: the same model with only Quickstep taken off.",
            ),
            io.String.Input(
                "sweep",
                default="",
                optional=True,
                placeholder="768x768, 512x768 x4",
                tooltip="Further sizes to measure, each with an optional batch size: 768x768, 512x768 x4",
            ),
            io.String.Input(
                "save_as",
                default="",
                optional=True,
                placeholder="benchmarks/sdxl",
                tooltip="A name in the output folder, to save the report as JSON and CSV. Empty saves nothing.",
            ),
        ],
        outputs=[
            io.Latent.Output(tooltip=f"What {like} would give with this model."),
            io.String.Output("markdown", display_name="markdown", tooltip="The report, to read or to post."),
            io.String.Output("json", display_name="json", tooltip="The report, for programs."),
        ],
        hidden=[io.Hidden.unique_id, io.Hidden.extra_pnginfo],
    )


class _BenchmarkNode(io.ComfyNode):
    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        """Never the same, so that every queue measures afresh."""
        return uuid.uuid4().hex

    @classmethod
    def validate_inputs(cls, sweep: Any = "", save_as: Any = "") -> bool:
        """Refuses bad text when the job is queued. Linked text is None here, and checked before measuring.

        It raises, because ComfyUI would blame a returned message on both inputs.
        """
        if errors := cls.input_errors(sweep, save_as):
            raise ValueError(" ".join(f"{name}: {message}" for name, message in errors.items()))
        return True

    @classmethod
    def input_errors(cls, sweep: Any = "", save_as: Any = "", **_: Any) -> dict[str, str]:
        errors = {}
        for name, read, text in (("sweep", parse_sweep, sweep), ("save_as", save_name, save_as)):
            try:
                read(str(text or ""))
            except (SweepError, SaveNameError) as error:
                errors[name] = str(error)
        return errors

    @classmethod
    def measure(
        cls,
        pipeline: Pipeline,
        sampler: Sampler,
        latent_image: dict[str, Any],
        runs: int,
        baseline: Any = None,
        sweep: str = "",
        save_as: str = "",
    ) -> io.NodeOutput:
        sizes, name, node_id = parse_sweep(sweep), save_name(save_as), cls.hidden.unique_id
        session = Session(pipeline, baseline, sampler, latent_image, sizes, runs, partial(announce, node_id))
        try:
            report = session.run()
        finally:
            clear_phase(node_id)
        report["settings"]["only_on_one_side"] = nodes_of_one_side(running_job().prompt, node_id)
        result = shown_result(report, session.trials[0], name, session.notes)
        embed_result(cls.hidden.extra_pnginfo, node_id, result)
        ui = {KEY: [publish(node_id, result)]}
        return io.NodeOutput(session.latent, markdown(result["summary"]), json_text(report), ui=ui)


class Benchmark(_BenchmarkNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            io.Model.Input("model", tooltip="The model to measure, usually from Compile UNet."),
            io.Conditioning.Input("positive", tooltip="As for KSampler."),
            io.Conditioning.Input("negative", tooltip="As for KSampler."),
            io.Latent.Input("latent_image", tooltip="Sets the size and the batch size."),
            io.Int.Input(
                "seed", default=0, min=0, max=2**64 - 1, control_after_generate=True, tooltip="For every run."
            ),
            io.Int.Input("steps", default=20, min=1, max=10000, tooltip="Steps in each run."),
            io.Float.Input("cfg", default=8.0, min=0.0, max=100.0, step=0.1, round=0.01, tooltip="As for KSampler."),
            io.Combo.Input("sampler_name", options=comfy.samplers.KSampler.SAMPLERS, tooltip="As for KSampler."),
            io.Combo.Input("scheduler", options=comfy.samplers.KSampler.SCHEDULERS, tooltip="As for KSampler."),
        ]
        return _schema("QuickstepBenchmark", "Benchmark", "KSampler", inputs)

    @classmethod
    def execute(cls, model: Any, positive: Any, negative: Any, vae: Any = None, **inputs: Any) -> io.NodeOutput:
        sampler = NamedSampler(*(inputs.pop(each.name) for each in fields(NamedSampler)))
        return cls.measure(Pipeline(model, {"positive": positive, "negative": negative}, vae), sampler, **inputs)


class BenchmarkAdvanced(_BenchmarkNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        inputs = [
            io.Noise.Input("noise", tooltip="For every run."),
            io.Guider.Input("guider", tooltip="Holds the model to measure, usually from Compile UNet."),
            io.Sampler.Input("sampler", tooltip="As for SamplerCustomAdvanced."),
            io.Sigmas.Input("sigmas", tooltip="The steps of each run."),
            io.Latent.Input("latent_image", tooltip="Sets the size and the batch size. It may hold video and sound."),
        ]
        return _schema("QuickstepBenchmarkAdvanced", "Benchmark (Advanced)", "SamplerCustomAdvanced", inputs)

    @classmethod
    def execute(
        cls, noise: Any, guider: Any, sampler: Any, sigmas: Any, vae: Any = None, **inputs: Any
    ) -> io.NodeOutput:
        guided = GuidedSampler(noise, guider, sampler, sigmas)
        return cls.measure(guided.pipeline(vae), guided, **inputs)
