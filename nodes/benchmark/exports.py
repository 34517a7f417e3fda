"""A report as Markdown and as CSV.

web/exports.js escapes in the same way. It cannot reuse this text, because a shared workflow could hold any.
"""

import re
from typing import Any

from .report import Report

_MARKUP = re.compile(r"[\\`*_\[\]<>|&~#!$]")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
_COLUMNS = {
    "format_version": "version",
    "created": "created",
    **{name: f"machine.{name}" for name in ("device", "comfyui", "quickstep", "torch")},
    **{name: f"settings.{name}" for name in ("model", "dtype", "seed", "steps", "cfg", "sampler_name", "scheduler")},
    "runs": "settings.runs",
    **{name: f"result.{name}" for name in ("width", "height", "latent_frames", "batch")},
    "side": "name",
    **{name: f"side.{name}" for name in ("path", "vae_path", "controlnet_path", "its_per_second")},
    **{f"step_ms_{name}": f"side.step_ms.{name}" for name in ("median", "min", "max")},
    **{name: f"side.{name}.median" for name in ("end_to_end_seconds", "vae_seconds")},
    **{name: f"side.{name}" for name in ("peak_gpu_bytes", "peak_ram_bytes")},
    **{f"first_run_{n}": f"side.first_run.{n}" for n in ("seconds", "warm_up", "peak_gpu_bytes", "peak_ram_bytes")},
    **{f"{a}_{b}": f"comparison.{a}.{b}" for a in ("step", "end_to_end") for b in ("speedup", "noise", "outcome")},
    **{n: f"comparison.{n}" for n in ("warm_up_seconds", "break_even_images", "latent_error", "psnr_db", "ssim")},
    "notes": "side.notes",
    "error": "result.error",
    **{f"{name}_finding": f"comparison.{name}.finding" for name in ("step", "end_to_end")},
    "guider": "settings.guider",
}


def markdown(summary: dict[str, Any]) -> str:
    tables = [summary["sweep"], *summary["tables"]] if summary["sweep"] else summary["tables"]
    blocks = [f"**{_plain(summary['headline'])}** {_plain(summary['rest'])}", _plain(summary["job"])]
    for heading, *rows in tables:
        lines = [map(_plain, heading), ["---"] * len(heading), *(map(_plain, row) for row in rows)]
        blocks.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
    if summary["notes"]:
        blocks.append("\n".join(f"- {_plain(note)}" for note in summary["notes"]))
    return "\n\n".join(blocks) + "\n"


def csv_rows(report: Report) -> list[list[str]]:
    """A heading, then a row for each size and side. The comparison is in the model's row."""
    rows = [list(_COLUMNS)]
    for result in report["results"]:
        for name in ("baseline", "model") if report["settings"]["baseline"] else ("model",):
            comparison = result["comparison"] if name == "model" else None
            scope = {**report, "result": result, "name": name, "side": result[name], "comparison": comparison}
            rows.append([_look_up(scope, path) for path in _COLUMNS.values()])
    return rows


def csv_text(rows: list[list[str]]) -> str:
    return "".join(",".join(map(_cell, row)) + "\r\n" for row in rows)


def _look_up(value: Any, path: str) -> str:
    for key in path.split("."):
        value = value.get(key)
        if value is None:
            return ""
    return "; ".join(value) if isinstance(value, list) else str(value)


def _plain(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def _cell(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    if _FORMULA.match(text) and not re.fullmatch(r"-[0-9.]+(e-[0-9]+)?", text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', text) else text
