"""What all Compile nodes share: their settings and their status line."""

import logging
from collections import Counter
from typing import Any

from comfy_api.latest import io

from ..compile.comfyui.compat.versions import why_too_old
from ..compile.comfyui.ui.notify import expect_status, show, status_listener
from ..compile.config.settings import BACKENDS, DYNAMIC, MODES, Settings, parse_settings
from ..compile.config.text import SettingsError
from ..compile.status.headline import as_error
from ..compile.status.status import Status, summary
from ..compile.utils.outcome import PLAIN, Cause
from .every_workflow import keep_out_of_saved_files
from .parts import Attach, Source

CATEGORY = "Quickstep"

logger = logging.getLogger(__name__)


def compile_schema(part: str, socket: Any, input_name: str, description: str, *aliases: str) -> io.Schema:
    return io.Schema(
        node_id=f"QuickstepCompile{part.replace(' ', '')}",
        display_name=f"Compile {part}",
        category=CATEGORY,
        description=description,
        search_aliases=["speed up", "faster", "torch compile", "cuda graph", "accelerate", *aliases],
        inputs=[socket.Input(input_name, tooltip="What to speed up. It is not changed."), *_settings_inputs()],
        outputs=[socket.Output(tooltip="Use this in place of the input.")],
        hidden=[io.Hidden.unique_id],
    )


def _settings_inputs() -> list[Any]:
    """All are optional, so that a client of the API may leave them out."""
    return [
        io.Combo.Input(
            "backend",
            options=list(BACKENDS),
            default="auto",
            optional=True,
            tooltip="auto picks the best for this model and card. fused runs Quickstep's own kernels and is "
            "ready in seconds. inductor runs torch.compile and takes longer to build. nexfort and onnxruntime "
            "are optional installs; without them, auto runs.",
        ),
        io.Combo.Input(
            "mode",
            options=list(MODES),
            default="default",
            optional=True,
            advanced=True,
            tooltip="torch.compile's mode. Any but default makes auto pick inductor. max-autotune takes minutes.",
        ),
        io.Boolean.Input(
            "channels_last",
            default=True,
            optional=True,
            advanced=True,
            tooltip="Keep images in the memory layout that convolutions are fastest in.",
        ),
        io.Boolean.Input(
            "cuda_graphs",
            default=True,
            optional=True,
            advanced=True,
            tooltip="Record the GPU work once and replay it, with no Python in between. Costs some memory, "
            "and is given up by itself when memory is short.",
        ),
        io.Combo.Input(
            "dynamic",
            options=list(DYNAMIC),
            default="auto",
            optional=True,
            advanced=True,
            tooltip="on compiles once for all sizes, and off compiles for each size. auto means on for a transformer, "
            "and for a UNet after the first change of size. A UNet on fused kernels never builds for a size.",
        ),
        io.String.Input(
            "config",
            default="",
            multiline=True,
            optional=True,
            advanced=True,
            placeholder='config (optional JSON), such as {"fusions": {"geglu": false}}',
            tooltip="JSON with any of the keys mode, options, memory_format, dynamic, fullgraph, fusions, provider, "
            "optimize_unet and prefer_fused. OneDiff's compiler config works as it is. It wins over the inputs above.",
        ),
    ]


class CompileNode(io.ComfyNode):
    @classmethod
    def validate_inputs(cls, config: str | None = "") -> bool | str:
        """Refuses a bad config when the job is queued. A linked one is None here, and checked later."""
        return cls.input_errors(config=config).get("config", True)

    @classmethod
    def input_errors(cls, config: str | None = "", **_: Any) -> dict[str, str]:
        try:
            parse_settings(config=config)
        except SettingsError as error:
            return {"config": str(error)}
        return {}

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> str:
        """Never changes. ComfyUI asks for it at the start of each job, even of a node that it has cached."""
        cls.join_the_job()
        return ""

    @classmethod
    def join_the_job(cls) -> None:
        expect_status(cls.hidden.unique_id, cls.define_schema().display_name)
        keep_out_of_saved_files(cls.hidden.unique_id)

    @classmethod
    def sped_up(cls, attach: Attach[Source], source: Source, part: str = "", **inputs: Any) -> Source:
        """`source` with Quickstep attached, or else `source` itself, with the reason in the status.

        A loader gives None for a part that its file lacks. `part` tells a status from another of the same node.
        """
        cls.join_the_job()  # Under --cache-none, ComfyUI asks for no fingerprint.
        try:
            settings = parse_settings(**inputs)
        except SettingsError as error:  # A linked config is known only now.
            show(cls.hidden.unique_id + part, as_error(f"config: {error}"))
            raise
        status = Status(status_listener(cls.hidden.unique_id, _facts(source, settings), part))
        if source is None:
            _report_plain(status, "there is nothing to speed up: the loader's file lacks this part")
            return source
        if reason := why_too_old(settings.backend):
            _report_plain(status, reason)
            return source
        try:
            from ..compile.runtime.run import NodeState

            return attach(source, NodeState(settings, status))
        except Exception as error:
            logger.warning("Quickstep: %s passes its input through unchanged.", cls.__name__, exc_info=error)
            remedy = "update Quickstep, or send a report"
            _report_plain(status, f"this node could not start ({summary(error)}); {remedy}", Cause.FAULT)
            return source


def _report_plain(status: Status, reason: str, cause: Cause = Cause.UNSUPPORTED) -> None:
    status.note(reason, cause)
    status.count(Counter([PLAIN]))


def _facts(source: object, settings: Settings) -> dict[str, str]:
    defaults = vars(parse_settings())
    changed = ", ".join(name for name, value in vars(settings).items() if value != defaults[name])
    return {"Model": _kind_of(source), "Back end": settings.backend, "Changed settings": changed or "none"}


def _kind_of(source: object) -> str:
    for name in ("model", "first_stage_model", "control_model", "cond_stage_model"):
        if (module := getattr(source, name, None)) is not None:
            return type(getattr(module, "model_config", module)).__name__
    return "unknown"
