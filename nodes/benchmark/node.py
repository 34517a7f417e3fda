"""The Benchmark node."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.samplers
from comfy_api.latest import io

from ...compile.comfyui.notify import running_job, send
from ..compile_node import CATEGORY
from .exports import csv_rows, markdown
from .files import SaveNameError, json_text, keep_picture, save_name, save_report
from .sampling import Pipeline, Sampler
from .session import Session
from .summary import summarise
from .sweep import SweepError, parse_sweep

PHASE_EVENT = "quickstep.benchmark"
UI_KEY = "quickstep_benchmark"

logger = logging.getLogger(__name__)


@contextmanager
def _noting_failure(what: str, notes: list[str]) -> Iterator[None]:
    """A finished measurement outlives a file that cannot be written."""
    try:
        yield
    except Exception as error:  # For a link out of the output folder, ComfyUI raises a plain Exception.
        logger.warning("Quickstep: %s: %s", what, error)
        # The note is shared with the workflow, so it leaves out the full path.
        notes.append(f"{what}: {getattr(error, 'strerror', None) or 'see the console'}")


class Benchmark(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuickstepBenchmark",
            display_name="Benchmark",
            category=CATEGORY,
            description="Samples with and without the Compile nodes, and shows the speed, the memory and "
            "the difference in the picture. Connect it like a KSampler.",
            search_aliases=["measure speed", "compare speed", "it/s", "timer", "profile", "vram"],
            is_output_node=True,
            inputs=[
                io.Model.Input("model", tooltip="The model to measure, usually from Compile UNet."),
                io.Conditioning.Input("positive", tooltip="As for KSampler."),
                io.Conditioning.Input("negative", tooltip="As for KSampler."),
                io.Latent.Input("latent_image", tooltip="Sets the size and the batch size."),
                io.Int.Input(
                    "seed", default=0, min=0, max=2**64 - 1, control_after_generate=True, tooltip="For every run."
                ),
                io.Int.Input("steps", default=20, min=1, max=10000, tooltip="Steps in each run."),
                io.Float.Input(
                    "cfg", default=8.0, min=0.0, max=100.0, step=0.1, round=0.01, tooltip="As for KSampler."
                ),
                io.Combo.Input("sampler_name", options=comfy.samplers.KSampler.SAMPLERS, tooltip="As for KSampler."),
                io.Combo.Input("scheduler", options=comfy.samplers.KSampler.SCHEDULERS, tooltip="As for KSampler."),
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
                io.Latent.Output(tooltip="What KSampler would give with this model."),
                io.String.Output("markdown", display_name="markdown", tooltip="The report, to read or to post."),
                io.String.Output("json", display_name="json", tooltip="The report, for programs."),
            ],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        """Never the same, so that every queue measures afresh."""
        return uuid.uuid4().hex

    @classmethod
    def validate_inputs(cls, sweep: Any = "", save_as: Any = "") -> bool | str:
        """Refuses bad text when the job is queued. Linked text is None here, and checked before measuring."""
        try:
            parse_sweep(str(sweep or ""))
            save_name(str(save_as or ""))
        except (SweepError, SaveNameError) as error:
            return str(error)
        return True

    @classmethod
    def execute(
        cls,
        model: Any,
        positive: Any,
        negative: Any,
        latent_image: dict[str, Any],
        runs: int,
        vae: Any = None,
        baseline: Any = None,
        sweep: str = "",
        save_as: str = "",
        **sampler: Any,
    ) -> io.NodeOutput:
        sizes, name = parse_sweep(sweep), save_name(save_as)
        session = Session(
            Pipeline(model, positive, negative, vae),
            baseline,
            Sampler(**sampler),
            latent_image,
            sizes,
            runs,
            announce=lambda phase: send(PHASE_EVENT, cls.hidden.unique_id, {"phase": phase}),
        )
        report = session.run()
        summary, main = summarise(report), session.trials[0]
        pictures = [side.pictures for side in (main.baseline, main.model) if side and side.pictures is not None]
        kept, saved_as = [], None
        with _noting_failure("The pictures could not be kept", summary["notes"]):
            kept = [keep_picture(each[0]) for each in pictures]
        with _noting_failure(f"The report could not be saved as {name}", summary["notes"]):
            saved_as = save_report(report, name) if name else None
        shown = {
            "report": report,
            "summary": summary,
            "csv": csv_rows(report),
            "pictures": kept,
            "saved_as": saved_as,
            "workflow_id": running_job().workflow_id,
        }
        return io.NodeOutput(session.latent, markdown(summary), json_text(report), ui={UI_KEY: [shown]})
