"""The Benchmark nodes."""

import uuid
from functools import partial
from typing import Any

from comfy_api.latest import io

from ...compile.comfyui.ui.prompts import running_job
from ..compile_node import CATEGORY
from .embedding import KEY, embed_result
from .exports import markdown
from .files import SaveNameError, json_text, save_name
from .inputs import like_ksampler, like_the_custom_sampler, take_ksampler, take_the_custom_sampler
from .panel import announce, clear_phase, publish, shown_result
from .samplers import Pipeline, Sampler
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
        return _schema("QuickstepBenchmark", "Benchmark", "KSampler", like_ksampler())

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        return cls.measure(*take_ksampler(inputs), **inputs)


class BenchmarkAdvanced(_BenchmarkNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _schema(
            "QuickstepBenchmarkAdvanced", "Benchmark (Advanced)", "SamplerCustomAdvanced", like_the_custom_sampler()
        )

    @classmethod
    def execute(cls, **inputs: Any) -> io.NodeOutput:
        return cls.measure(*take_the_custom_sampler(inputs), **inputs)
