"""Reads the list of further sizes, as people type it: "768x768, 512x768 x4"."""

import re
import unicodedata
from dataclasses import dataclass, replace

MOST_ENTRIES = 32
MOST_LETTERS = 2000
_PIXELS = range(16, 16384 + 1)
_BATCHES = range(1, 4096 + 1)
_TIMES = re.compile(r"[×✕✖⨯*х]|(?<![a-z])by(?![a-z])")
_LINES, _COMMAS = re.compile(r"[;\r\n]"), re.compile(r"[,、]")
_POWER_OF_TWO = re.compile(r"\s?(?:px)?\s?(?:²|(?:\^|\*\*)\s?2(?!\d))")
_SQUARED = re.compile(r"(\d+)\^2")
_SQUARED_TWICE = re.compile(r"\d\s*x\s*\d{3,}\^2")
# No side is shorter than 16, so a smaller number before a comma and three digits is its thousands, or a batch size.
_THOUSANDS = re.compile(r"(?<![\d.])([1-9]|1[0-6]),(\d{3})(?!\d)", re.ASCII)
_BEFORE_A_BATCH = re.compile(r"(?:\d\s*x\s*\d+\s*x|batch\D{0,12}|(?:^|[^\d\s])\s*x)\s*(?:\d\d?,\s*)*$")
_BEFORE_A_HEIGHT = re.compile(r"\d\s*x\s*$")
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
    text, sizes = text or "", list[Size]()
    if len(text) > MOST_LETTERS:
        raise SweepError(f"The sweep has {len(text)} characters, and {MOST_LETTERS} is the most.")
    for line in _LINES.split(_normalised(text)):
        if _SQUARED_TWICE.search(line):
            raise SweepError(f"The sweep has a size with both an x and a ². {_HOW}")
        first = len(sizes)
        for part in _COMMAS.split(_SQUARED.sub(r"\1x\1", _without_thousands(line))):
            _add_entries(" ".join(part.split()), sizes, first)
    sizes = list(dict.fromkeys(sizes))
    if len(sizes) > MOST_ENTRIES:
        raise SweepError(f"The sweep lists {len(sizes)} sizes, and {MOST_ENTRIES} is the most.")
    return sizes


def _normalised(text: str) -> str:
    visible = "".join(letter for letter in text if unicodedata.category(letter) != "Cf")
    visible = _POWER_OF_TWO.sub("^2 ", visible.lower())
    # Normalising would make plain digits of these.
    if raised := next((letter for letter in visible if unicodedata.category(letter) == "No"), None):
        raise SweepError(f'The sweep has "{raised}", which is not part of a size. {_HOW}')
    return _TIMES.sub("x", unicodedata.normalize("NFKC", visible).lower().replace("px", ""))


def _without_thousands(line: str) -> str:
    position = 0
    while match := _THOUSANDS.search(line, position):
        before, after, position = line[: match.start()], line[match.end() :], match.end() - 1
        if not match[2].startswith("0"):
            is_height = _BEFORE_A_HEIGHT.search(before)
            if _BEFORE_A_BATCH.search(before) or (is_height and re.match(r"\s*x\s*\d{3}", after)):
                continue
            if is_height and match[1] != "1":
                raise SweepError(
                    f'The sweep has "{match[0]}", which may be one number or two. '
                    "Leave out the comma, or put a space after it."
                )
        line = before + match[1] + match[2] + after
    return line


def _add_entries(part: str, sizes: list[Size], first_of_line: int) -> None:
    position, shown = 0, part if len(part) <= 40 else part[:39] + "…"
    while position < len(part):
        match = _ENTRY.match(part, position)
        if match is None or not match.group().strip():
            raise SweepError(f'The sweep has "{shown}", which is not a size. {_HOW}')
        entry, position = match.group().strip(), match.end()
        if _FURTHER_BATCH.fullmatch(entry) and sizes and sizes[-1].batch:
            sizes.append(replace(sizes[-1], batch=_number(entry, "batch size", _BATCHES, shown)))
        elif _SQUARES.fullmatch(entry):
            side = _number(match["width"], "width", _PIXELS, shown)
            sizes.append(Size(side, side, _number(match["height"], "batch size", _BATCHES, shown)))
        else:
            width = _number(match["width"], "width", _PIXELS, shown)
            height = _number(match["height"], "height", _PIXELS, shown)
            batch = _number(match["batch"], "batch size", _BATCHES, shown)
            if width and height and batch and width < min(height, batch) and "batch" not in entry:
                raise SweepError(f'The sweep has "{shown}", but the batch size comes last. {_HOW}')
            if width is None and "batch" in entry and sizes[first_of_line:] and not sizes[-1].batch:
                _give_batch(sizes, first_of_line, batch)
            else:
                sizes.append(Size(width, height or width, batch))


def _give_batch(sizes: list[Size], first_of_line: int, batch: int | None) -> None:
    """As in "512x512, batch 4"."""
    if sizes[first_of_line:-1] and not sizes[-2].batch:
        raise SweepError(f'The sweep has "batch {batch}" after several sizes. Give each its own, such as: 512x768 x4')
    sizes[-1] = replace(sizes[-1], batch=batch)


def _number(digits: str | None, name: str, valid: range, entry: str) -> int | None:
    if digits is None:
        return None
    if len(digits) > 1 and digits.startswith("0") and name != "batch size":
        raise SweepError(f'The sweep has "{entry}", with a {name} that starts with 0. {_HOW}')
    if len(digits) > 9 or int(digits) not in valid:
        raise SweepError(f'The sweep has "{entry}", but a {name} must be from {valid[0]} to {valid[-1]}. {_HOW}')
    return int(digits)
