"""Reads the list of further sizes, as people type it: "768x768, 512x768 x4"."""

import re
import unicodedata
from dataclasses import dataclass, replace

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
# "768 x32" is spaced like a batch size, and "768x4" must be one, since no picture is 4 pixels high.
_SQUARES = re.compile(r"\d+(?: x\d\d?| ?x ?(?:0?\d|1[0-5]))")
_FURTHER_BATCH = re.compile(r"\d\d?")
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
    sizes: list[Size] = []
    for part in _SEPARATORS.split(_normalised(text or "")):
        _add_entries(" ".join(part.split()), sizes)
    sizes = list(dict.fromkeys(sizes))
    if len(sizes) > MOST_ENTRIES:
        raise SweepError(f"The sweep lists {len(sizes)} sizes, and {MOST_ENTRIES} is the most.")
    return sizes


def _normalised(text: str) -> str:
    visible = "".join(letter for letter in text if unicodedata.category(letter) != "Cf")
    return _TIMES.sub("x", unicodedata.normalize("NFKC", visible).lower().replace("px", ""))


def _add_entries(part: str, sizes: list[Size]) -> None:
    position, shown = 0, part if len(part) <= 40 else part[:39] + "…"
    while position < len(part):
        match = _ENTRY.match(part, position)
        if match is None or not match.group().strip():
            raise SweepError(f'The sweep has "{shown}", which is not a size. {_HOW}')
        entry = match.group().strip()
        if _FURTHER_BATCH.fullmatch(entry) and sizes and sizes[-1].batch:
            sizes.append(replace(sizes[-1], batch=_number(entry, "batch size", _BATCHES, shown)))
        elif _SQUARES.fullmatch(entry):
            side = _number(match["width"], "width", _PIXELS, shown)
            sizes.append(Size(side, side, _number(match["height"], "batch size", _BATCHES, shown)))
        else:
            width = _number(match["width"], "width", _PIXELS, shown)
            height = _number(match["height"], "height", _PIXELS, shown)
            sizes.append(Size(width, height or width, _number(match["batch"], "batch size", _BATCHES, shown)))
        position = match.end()


def _number(digits: str | None, name: str, valid: range, entry: str) -> int | None:
    if digits is None:
        return None
    if len(digits) > 9 or int(digits) not in valid:
        raise SweepError(f'The sweep has "{entry}", but a {name} must be from {valid[0]} to {valid[-1]}. {_HOW}')
    return int(digits)
