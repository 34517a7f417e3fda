"""A status as its node shows it: first whether it helped, then why."""

from collections.abc import Iterable, Mapping

from ..utils.outcome import PLAIN
from . import formatting
from .gain import Source
from .status import STOPPED, Status

Shown = Mapping[str, object]
_NOT_RUN = "Not run"


def as_shown(status: Status, is_cancelling: bool) -> dict[str, object]:
    tone, headline, remark = _lines(status, is_cancelling)
    is_forecast = not (status.routes or status.activity or status.seconds or status.is_stopped)
    lines = {"tone": tone, "headline": headline, "remark": remark}
    return {**lines, "details": _details(status), "is_forecast": is_forecast}


def as_error(message: str) -> Shown:
    return {"tone": "error", "headline": "This setting cannot be used", "remark": message, "line": message}


def after_the_job(shown: Shown) -> Shown:
    """What is still ahead when its job has ended was not run."""
    if not shown.get("is_forecast"):
        return shown
    reason = shown.get("remark", "") if shown.get("tone") == "fallback" else ""
    return {**shown, "tone": "idle", "headline": _NOT_RUN, "remark": reason, "line": reason, "is_earlier": False}


def console_line(statuses: Iterable[tuple[str, Shown | None]]) -> str:
    """For one job. Each status comes with its node's title."""
    ran = [(title, each) for title, each in statuses if each and not each.get("is_earlier") and each.get("calls")]
    return " | ".join(f"{title}: {each['headline']} · {each['line']}" for title, each in ran)


def _lines(status: Status, is_cancelling: bool) -> tuple[str, str, str]:
    line, gain = status.line(), status.gain
    if status.is_stopped:
        return "idle", STOPPED, " · ".join(["The next run gets ready again", *status.notes])
    if status.activity and is_cancelling:
        return "working", "Stopping…", f"This part has to end first: {line}"
    if status.activity or (status.seconds and not status.routes):
        return "working", line, ""
    if not status.routes:
        return ("idle", "Fast path ahead", line) if status.forecast.is_fast else ("fallback", "Plain speed ahead", line)
    if list(status.routes) == [PLAIN]:
        return "fallback", "Plain speed", line
    if status.fallbacks and (gain is None or gain.source is not Source.BENCHMARK):  # Plain steps are not timed.
        return "fallback", "Partly on the fast path", line
    if gain is not None:
        return "fast" if gain.is_faster and not status.fallbacks else "fallback", gain.words(), line
    return "neutral", "On the fast path", line


def _details(status: Status) -> list[tuple[str, str]]:
    if not status.routes:
        return [("Reason", note) for note in status.notes]
    blocks = f"{status.blocks - status.plain_blocks} of {status.blocks}" if status.plain_blocks else ""
    rows = {
        "Route": status.path(),
        "Gain": status.gain.source.value if status.gain else "Not measured here. The Benchmark node measures it.",
        "Blocks compiled": blocks or (f"All {status.compiled_blocks}" if status.compiled_blocks else ""),
        "Getting ready": f"{status.seconds:.1f} s" if status.seconds else "",
        "Memory held": formatting.gibibytes(status.held_bytes) if status.held_bytes >= 2**23 else "Under 0.01 GiB",
    }
    return [
        *((name, text) for name, text in rows.items() if text),
        *(("Reason", each.words) for each in status.reasons),
    ]
