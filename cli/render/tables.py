"""Plain text tables, which read the same on a terminal, in a pipe and in a log."""

import io
import sys
from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]]) -> str:
    from rich.console import Console  # which `--help` should not have to import
    from rich.table import Table
    from rich.text import Text

    from pulsecast.codec.text import printable

    grid, out = Table.grid(padding=(0, 2)), io.StringIO()
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    Console(file=out, width=sys.maxsize, color_system=None).print(grid)
    return "\n".join(map(str.rstrip, out.getvalue().splitlines()))
