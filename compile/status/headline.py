"""A status as its node shows it: first whether it helped, then why."""

from ..utils.outcome import PLAIN
from . import formatting
from .status import STOPPED, Status


def as_shown(status: Status, is_cancelling: bool) -> dict[str, object]:
    tone, headline, remark = _lines(status, is_cancelling)
    return {"tone": tone, "headline": headline, "remark": remark, "details": _details(status)}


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
    if gain is not None:
        return "fast" if gain.is_faster and not status.fallbacks else "fallback", gain.words(), line
    return ("fallback", "Partly on the fast path", line) if status.fallbacks else ("fast", "On the fast path", line)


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
