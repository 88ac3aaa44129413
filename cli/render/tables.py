"""Plain text tables, which read the same on a terminal, in a pipe and in a log."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]]) -> str:
    from pulsecast.codec.text import printable  # which `--help` should not have to import

    rows = [[*map(printable, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
