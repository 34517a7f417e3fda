"""Writes the tables of docs/performance.md from result files."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .places import CommandError
from .results import FORMAT_VERSION, RaceData, save, table
from .tables import NO_TRITON, OURS, TABLES, Row, Table, Values

_PLACE_OF_A_TABLE = re.compile(r"(<!-- table: ([\w ]+) -->).*?(<!-- /table -->)", re.DOTALL)


@dataclass
class ResultFile:
    path: Path
    data: RaceData
    shown: set[tuple[str, str, str]] = field(default_factory=set)
    """The model, the contestant and the name of each figure that a table has shown."""

    def lanes_for(self, row: Row) -> tuple[str, list[str]]:
        """This race's names for the row's model and contestants."""
        model = next((name for name in self.data["figures"] if name.partition(" ")[0] == row.model), "")
        ours = NO_TRITON if NO_TRITON in self.data["figures"].get(model, {}) else OURS
        return model, [ours if name == OURS else name for name in row.contestants]

    def values(self, row: Row, figure: str) -> Values:
        model, contestants = self.lanes_for(row)
        found = (self.data["figures"].get(model, {}).get(name, {}).get(figure) for name in contestants)
        return [float(value) if isinstance(value, int | float) else None for value in found]

    def show(self, row: Row, figure: str) -> Values:
        model, contestants = self.lanes_for(row)
        values = self.values(row, figure)
        if values[-1] is not None:
            self.shown |= {(model, name, figure) for name in contestants}
        return values

    def link(self, row: Row) -> str:
        machine = self.data["machine"]
        card = re.sub(r"^NVIDIA (GeForce )?| \d+GB.*", "", machine["card"])
        no_triton = ", no Triton" if NO_TRITON in self.lanes_for(row)[1] else ""
        return f"[{card}, {machine['ComfyUI'].removesuffix('.0')}{no_triton}](results/{self.path.name})"

    def trim(self) -> None:
        """Cuts the file to the figures that were shown, and deletes it if none were."""
        kept: dict[str, dict[str, dict[str, object]]] = {}
        for model, lanes in self.data["figures"].items():
            for contestant, figures in lanes.items():
                for name, value in figures.items():
                    if (model, contestant, name) in self.shown:
                        kept.setdefault(model, {}).setdefault(contestant, {})[name] = value
        if kept:
            save({**self.data, "figures": kept}, self.path)
        else:
            self.path.unlink()


def write_report(paths: Sequence[Path], page: Path, trim: bool = False) -> None:
    """Fills the marked places of `page`. Each row comes whole from the newest race that measured it."""
    files = sorted(map(_read, paths), key=lambda file: file.data.get("date", ""), reverse=True)

    def filled(place: re.Match[str]) -> str:
        return f"{place[1]}\n\n{_markdown(TABLES[place[2]], files)}\n\n{place[3]}"

    page.write_text(_PLACE_OF_A_TABLE.sub(filled, page.read_text("utf-8")), "utf-8")
    for file in files if trim else ():
        file.trim()


def _read(path: Path) -> ResultFile:
    try:
        data: RaceData = json.loads(path.read_text("utf-8-sig"))
        if data["format"] != FORMAT_VERSION:
            raise ValueError(f"its format is {data['format']}")
        for each in TABLES.values():
            _markdown(each, [ResultFile(path, data)])
        return ResultFile(path, data)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise CommandError(f"{path} is not a file from `bench --output`: {error}") from error


def _markdown(wanted: Table, files: Sequence[ResultFile]) -> str:
    """Without the rows and columns that no race has measured."""
    rows = [cells for row in wanted.rows if (cells := _cells(wanted, row, files))]
    if not rows:
        return "No race has measured this."
    header = [wanted.title, *(column.title for column in wanted.columns), "Race"]
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    titles, *lines = zip(*columns, strict=True)
    return table(titles, lines)


def _cells(wanted: Table, row: Row, files: Sequence[ResultFile]) -> list[str]:
    key_figures = [each.figures(row.case)[0] for each in wanted.columns[: wanted.key_columns]]
    for file in files:
        if any(file.values(row, figure)[-1] is not None for figure in key_figures):
            texts = [each.text([file.show(row, name) for name in each.figures(row.case)]) for each in wanted.columns]
            return [row.label, *texts, file.link(row)]
    return []
