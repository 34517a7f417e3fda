"""Gives a Benchmark node's panel its phases and its result."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...compile.comfyui.ui.notify import send
from ...compile.comfyui.ui.prompts import running_job
from ...compile.comfyui.ui.status_store import STATUS_STORE
from .exports import csv_rows
from .files import keep_frames, save_report
from .records import Trial
from .report import Report
from .result_store import keep_result
from .summary import summarise

PHASE_EVENT = "quickstep.benchmark"

logger = logging.getLogger(__name__)


def announce(node_id: str, phase: str) -> None:
    STATUS_STORE.set_phase(running_job().prompt_id, node_id, phase)
    send(PHASE_EVENT, node_id, {"phase": phase})


def clear_phase(node_id: str) -> None:
    STATUS_STORE.set_phase(running_job().prompt_id, node_id, None)


def shown_result(report: Report, main: Trial, save_as: str, notes: list[str]) -> dict[str, Any]:
    """What a workflow stores. Writes the pictures, and the report if it has a name."""
    summary, frames, saved_as = summarise(report), [], None
    summary["notes"] += notes
    with noting_failure("The pictures could not be kept", summary["notes"]):
        frames = keep_frames([side.pictures for side in (main.baseline, main.model) if side and side.pictures])
    with noting_failure(f"The report could not be saved as {save_as}", summary["notes"]):
        saved_as = save_report(report, save_as) if save_as else None
    return {
        "report": report,
        "summary": summary,
        "csv": csv_rows(report),
        "frames": frames,
        "saved_as": saved_as,
        "job": running_job().prompt_id,
    }


def publish(node_id: str, result: dict[str, Any]) -> dict[str, Any]:
    """Returns the node's output for the page and the API."""
    job = running_job()
    if job.prompt_id is not None and job.workflow_id is not None:
        keep_result(job.prompt_id, node_id, result)
    return {**result, "workflow_id": job.workflow_id}


@contextmanager
def noting_failure(what: str, notes: list[str]) -> Iterator[None]:
    """A finished measurement outlives a file that cannot be written."""
    try:
        yield
    except Exception as error:  # For a link out of the output folder, ComfyUI raises a plain Exception.
        logger.warning("Quickstep: %s: %s", what, error)
        # The note is shared with the workflow, so it leaves out the full path.
        notes.append(f"{what}: {getattr(error, 'strerror', None) or 'see the console'}")
