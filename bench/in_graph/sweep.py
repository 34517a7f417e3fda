"""Reads the list of further sizes, as people type it: "768x768, 512x768 x4"."""

import re
import unicodedata
from dataclasses import dataclass

MOST_ENTRIES = 32
_PIXELS = range(16, 16384 + 1)
_BATCHES = range(1, 4096 + 1)
_TIMES = re.compile(r"[×✕✖⨯*х]|(?<![a-z])by(?![a-z])")
_SEPARATORS = re.compile(r"[,;\r\n、]")
_BATCH = r"(?:x?\s?batch(?:[ _]size)?(?: of)?\s?[:=]?|x)\s?"
_ENTRY = re.compile(
    rf"(?:(?P<width>\d+)(?:\s?x\s?(?P<height>\d+))?)?(?:\s?{_BATCH}(?P<batch>\d+))?(?:\s|$)",
    re.ASCII,
)
_HOW = "Write width x height, with an optional batch size, such as: 768x768, 512x768 x4"


class SweepError(ValueError):
    """The message tells the user what to change."""


@dataclass(frozen=True)
class Size:
    """In pixels. What is None stays as in the connected latent."""

    width: int | None = None
    height: int | None = None
    batch: int | None = None


def parse_sweep(text: str | None) -> list[Size]:
    """The sizes in `text`, each once, in order."""
    sizes = [size for part in _SEPARATORS.split(_normalised(text or "")) for size in _entries(" ".join(part.split()))]
    sizes = list(dict.fromkeys(sizes))
    if len(sizes) > MOST_ENTRIES:
        raise SweepError(f"The sweep lists {len(sizes)} sizes, and {MOST_ENTRIES} is the most.")
    return sizes


def _normalised(text: str) -> str:
    visible = "".join(letter for letter in text if unicodedata.category(letter) != "Cf")
    return _TIMES.sub("x", unicodedata.normalize("NFKC", visible).lower().replace("px", ""))


def _entries(part: str) -> list[Size]:
    sizes, position, shown = [], 0, part if len(part) <= 40 else part[:39] + "…"
    while position < len(part):
        match = _ENTRY.match(part, position)
        if match is None or not match.group().strip():
            raise SweepError(f'The sweep has "{shown}", which is not a size. {_HOW}')
        width = _number(match["width"], "width", _PIXELS, shown)
        # "768 x4" is four squares, since no picture is 4 pixels high.
        if match["height"] and not match["batch"] and len(match["height"]) < 3 and int(match["height"]) < _PIXELS[0]:
            sizes.append(Size(width, width, _number(match["height"], "batch size", _BATCHES, shown)))
        else:
            height = _number(match["height"], "height", _PIXELS, shown)
            sizes.append(Size(width, height or width, _number(match["batch"], "batch size", _BATCHES, shown)))
        position = match.end()
    return sizes


def _number(digits: str | None, name: str, valid: range, entry: str) -> int | None:
    if digits is None:
        return None
    if len(digits) > 9 or int(digits) not in valid:
        raise SweepError(f'The sweep has "{entry}", but a {name} must be from {valid[0]} to {valid[-1]}. {_HOW}')
    return int(digits)
