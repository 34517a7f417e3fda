"""Writes a report's pictures to ComfyUI's temp folder, and the report to its output folder."""

import base64
import io
import itertools
import json
import re
import time
import unicodedata
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import folder_paths
from PIL import Image
from torch import Tensor

from .exports import csv_rows, csv_text
from .records import Pictures
from .report import Report

_FIRST_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS = 384, 224
_LONGEST_NAME_BYTES = 200
_AROUND = "\"'“”„‘’‚«» \t\r\n\xa0\u202f\u3000"
_DATE, _DATE_FIELD = re.compile(r"%date:([^%]*)%"), re.compile(r"yyyy|yy|MM?|dd?|hh?|mm?|ss?")
_FORBIDDEN = re.compile(r'[<>:"|?*\x00-\x1f]')


class SaveNameError(ValueError):
    """The message tells the user what to change."""


def save_name(text: str | None) -> str:
    """`text` as a path under the output folder, without a suffix. Empty if nothing is to be saved."""
    visible = "".join(letter for letter in text or "" if unicodedata.category(letter) != "Cf")
    visible = _DATE.sub(lambda date: _DATE_FIELD.sub(_date_field, date[1]), visible)
    name = re.sub(r"\.(json|csv)$", "", visible.strip(_AROUND).replace("\\", "/"), flags=re.IGNORECASE)
    if not name:
        return ""
    parts = [part.strip() for part in name.split("/")]
    if not parts[0] or ".." in parts or re.match(r"[A-Za-z]:", name):
        raise SaveNameError("The name to save as must stay inside the output folder, such as: benchmarks/sdxl")
    if forbidden := _FORBIDDEN.search(name):
        raise SaveNameError(f"The name to save as has {forbidden.group()!r}, which a file name cannot hold.")
    if len(name.encode(errors="replace")) > _LONGEST_NAME_BYTES:
        raise SaveNameError("The name to save as is too long for a file name.")
    return "/".join([*filter(None, parts[:-1]), parts[-1].strip(".") or "benchmark"])


def _date_field(field: re.Match[str]) -> str:
    """In the letters of Save Image's `%date:yyyy-MM-dd%`."""
    number, digits = time.localtime()["yMdhms".index(field[0][0])], len(field[0])
    return f"{number % 100 if field[0] == 'yy' else number:0{digits}}"


def json_text(report: Report) -> str:
    return json.dumps(report, indent=2, allow_nan=False) + "\n"


def save_report(report: Report, name: str) -> str:
    """Numbers the files as Save Image does. Returns their path under the output folder, without a suffix."""
    size = (report["results"][0][side] or 0 for side in ("width", "height"))
    output = folder_paths.get_output_directory()
    folder, prefix, counter, subfolder, _ = folder_paths.get_save_image_path(name, output, *size)
    stem = f"{prefix}_{counter:05}"
    for suffix, text in ((".json", json_text(report)), (".csv", csv_text(csv_rows(report)))):
        with Path(folder, stem + suffix).open("x", encoding="utf-8", newline="") as file:
            file.write(text)
    return Path(subfolder, stem).as_posix()


def keep_frames(sides: Sequence[Pictures]) -> list[dict[str, Any]]:
    """Each has a `label`, and a picture for each side."""
    labels = [label for label in sides[0].shown if all(label in side.shown for side in sides)] if sides else []
    pixels = itertools.chain([_FIRST_THUMBNAIL_PIXELS], itertools.repeat(_THUMBNAIL_PIXELS))
    return [
        {"label": label, "pictures": [_keep_picture(side.shown[label], most) for side in sides]}
        for label, most in zip(labels, pixels, strict=False)
    ]


def _keep_picture(picture: Tensor, thumbnail_pixels: int) -> dict[str, str]:
    """The name of a lossless copy, which lasts until ComfyUI restarts, and a small one for the workflow to keep."""
    image = Image.fromarray(picture.numpy())
    file = Path(folder_paths.get_temp_directory(), f"quickstep_{uuid.uuid4().hex}.png")
    file.parent.mkdir(parents=True, exist_ok=True)
    image.save(file, compress_level=1)
    image.thumbnail((thumbnail_pixels, thumbnail_pixels))
    small = io.BytesIO()
    image.save(small, "JPEG", quality=80)
    return {"file": file.name, "jpeg": base64.b64encode(small.getvalue()).decode()}
