"""Reads the `config` text of a Compile node. It may come from a stranger's workflow."""

import difflib
import json
import re
from collections.abc import Iterable, Sequence
from typing import NoReturn

MOST_BYTES = 64_000
MOST_DEPTH = 16

_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]|\\.)*"?|[\[\]{}]', re.DOTALL)
_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("“”„‟″", '"')
    | dict.fromkeys("‘’‚‛′", "'")
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-")
    | dict.fromkeys([*"\xa0\u2028\u2029\u202f\u205f\u3000", *map(chr, range(0x2000, 0x200B))], " ")
    | {"：": ":", "，": ","}
    | dict.fromkeys("\ufeff\u200b\u2060")
)
_FLAG = re.compile(r"-{0,2}compiler[-_]config[\s=\\]*", re.IGNORECASE)
_PYTHON_WORDS = {"true": "true", "false": "false", "none": "null", "null": "null"}
_STRING_WORD_OR_LAST_COMMA = re.compile(
    r""""(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?|\b(?:true|false|none|null)\b|,(?=\s*[\]}])""",
    re.DOTALL | re.IGNORECASE | re.ASCII,
)


class SettingsError(ValueError):
    """A setting was refused. The message tells the user which, and why."""


def read_config(text: str) -> dict[str, object]:
    """The JSON object in `text`, as pasted from a shell, a script or a web page. Blank is an empty object."""
    if len(text) > MOST_BYTES or len(text.encode(errors="replace")) > MOST_BYTES:
        raise SettingsError(f"config is longer than {MOST_BYTES // 1000} kB.")
    text = _STRING_WORD_OR_LAST_COMMA.sub(_as_json, _unwrapped(text.translate(_TYPOGRAPHY)))
    if not text:
        return {}
    _check_depth(text)
    try:
        config = json.loads(text, object_pairs_hook=_given_once, parse_constant=_refuse_constant)
    except SettingsError:
        raise
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        near = quoted(text[error.pos : error.pos + 20])
        raise SettingsError(f"config is not valid JSON at {place}, near {near}: {error.msg}.") from None
    except ValueError:
        raise SettingsError("config holds a number with too many digits.") from None
    if not isinstance(config, dict):
        raise SettingsError('config must be a JSON object, such as {"mode": "max-autotune"}.')
    return config


def choice(name: str, value: object, valid: Sequence[str]) -> str:
    """The one of `valid` that `value` spells, in any letter case."""
    spelling = value.strip().lower() if isinstance(value, str) else None
    for each in valid:
        if each.lower() == spelling:
            return each
    refuse_unknown(name, value, valid)


def switch(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise SettingsError(f"{name} must be true or false, not {quoted(value)}.")
    return value


def json_object(name: str, value: object) -> dict[str, object]:
    if not isinstance(value, dict):
        raise SettingsError(f'{name} must be an object, such as {{"name": false}}, not {quoted(value)}.')
    return value


def refuse_unknown(what: str, given: object, valid: Iterable[str]) -> NoReturn:
    """Refuse `given`, naming the nearest valid spelling."""
    choices = sorted(valid)
    lowered = {each.lower(): each for each in choices}
    nearest = lowered[difflib.get_close_matches(str(given)[:100].lower(), lowered, n=1, cutoff=0)[0]]
    listing = f" Valid: {', '.join(choices)}." if len(choices) <= 12 else ""
    raise SettingsError(f'Unknown {what} {quoted(given)}. Did you mean "{nearest}"?{listing}')


def quoted(value: object) -> str:
    """`value` as short, single-line JSON, for a message."""
    text = json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace").decode()
    return text if len(text) <= 80 else text[:79] + "…"


def _unwrapped(text: str) -> str:
    """Without a Markdown fence, the flag in front, the shell's quotes around, and a line's continuation behind."""
    text = text.strip()
    if text.startswith("`"):
        text = text.strip("`").removeprefix("json").strip()
    if flag := _FLAG.match(text):
        text = text[flag.end() :]
    text = text.rstrip("\\, \t\r\n")
    if len(text) < 2 or text[0] != text[-1] or text[0] not in "'\"":
        return text
    inside = text[1:-1].strip()
    # Within double quotes, a shell spells a quote \" and Windows' also "".
    escaped = re.match(r"""\{\s*(\\"|"")""", inside)
    return inside.replace(escaped[1], '"') if escaped else inside


def _as_json(match: re.Match[str]) -> str:
    """Python's spelling as JSON's, at the same length, so that a message names the right column."""
    token = match[0]
    if token[0] == "'" and '"' not in token:
        return token.replace("'", '"')
    return " " if token == "," else _PYTHON_WORDS.get(token.lower(), token)


def _check_depth(text: str) -> None:
    depth = 0
    for token in _STRING_OR_BRACKET.findall(text):
        depth += (token in "[{") - (token in "]}")
        if depth > MOST_DEPTH:
            raise SettingsError(f"config is nested more than {MOST_DEPTH} deep.")


def _given_once(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """A key whose value is null counts as left out."""
    result: dict[str, object] = {}
    for key, value in pairs:
        if key in result:
            raise SettingsError(f"config gives {quoted(key)} twice.")
        result[key] = value
    return {key: value for key, value in result.items() if value is not None}


def _refuse_constant(name: str) -> NoReturn:
    raise SettingsError(f"config holds {name}, which is not a number.")
