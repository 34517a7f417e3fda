"""Cuts a matrix into tiles, one for each program of an elementwise kernel."""

from .language import jit, tl
from .launch import ceil_div


def tile_count(rows: int, columns: int, tile_rows: int, tile_columns: int) -> int:
    return ceil_div(rows, tile_rows) * ceil_div(columns, tile_columns)


@jit
def tile(columns: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's row and column numbers, which broadcast against each other and may pass the edges."""
    across = tl.cdiv(columns, COLUMNS)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    return row, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
