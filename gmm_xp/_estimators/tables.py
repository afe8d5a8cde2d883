"""`Summary`: tables that render as plain text and as HTML."""

import html
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_MAX_LINE_WIDTH = 100
"""In characters. The remaining columns of a wider table wrap to a new block."""


class Table(NamedTuple):
    """Rows of strings. The first cell of each row is its label."""

    caption: str
    header: Sequence[str]
    """Empty for a table of key-value pairs."""
    rows: Sequence[Sequence[str]]

    def to_text(self) -> str:
        rows = [self.header, *self.rows] if self.header else self.rows
        # A line break or an escape code in a name would break the layout.
        rows = [[cell if cell.isprintable() else repr(cell)[1:-1] for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        column_groups: list[list[int]] = [[]]
        for j in range(1, len(widths)):
            if (
                column_groups[-1]
                and widths[0] + sum(widths[i] + 2 for i in (*column_groups[-1], j))
                > _MAX_LINE_WIDTH
            ):
                column_groups.append([])
            column_groups[-1].append(j)
        align = str.rjust if self.header else str.ljust

        def format_line(row: Sequence[str], column_indices: list[int]) -> str:
            cells = [row[0].ljust(widths[0]), *(align(row[j], widths[j]) for j in column_indices)]
            return "  ".join(cells).rstrip()

        blocks = [
            "\n".join(format_line(row, column_indices) for row in rows)
            for column_indices in column_groups
        ]
        return self.caption + "\n" + "\n\n".join(blocks)

    def to_html(self) -> str:
        def format_cells(tag: str, texts: Iterable[str], alignment: str = "right") -> str:
            return "".join(
                f'<{tag} style="text-align:{alignment}">{html.escape(text)}</{tag}>'
                for text in texts
            )

        head = f"<thead><tr>{format_cells('th', self.header)}</tr></thead>" if self.header else ""
        body = "".join(
            f"<tr>{format_cells('th', row[:1], 'left')}{format_cells('td', row[1:])}</tr>"
            for row in self.rows
        )
        return (
            f"<p><b>{html.escape(self.caption)}</b></p><table>{head}<tbody>{body}</tbody></table>"
        )


@dataclass(frozen=True, repr=False)
class Summary:
    """A report on a fitted model. Print it, or let a notebook show it."""

    tables: Sequence[Table]
    notes: Sequence[str] = ()

    def __repr__(self) -> str:
        return "\n\n".join([*(table.to_text() for table in self.tables), *self.notes])

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return f"<div>{''.join(table.to_html() for table in self.tables)}{notes}</div>"


def format_to_scale(value: float, scale: float) -> str:
    """Format `value` to the third significant digit of `scale`, so a row has equal precision."""
    if not (math.isfinite(value) and 0 < scale < math.inf):
        return f"{value:.4g}"
    last_digit_exponent = math.floor(math.log10(scale)) - 2
    if -8 <= last_digit_exponent <= 6 and abs(value) < 1e15:
        return f"{value:z.{max(0, -last_digit_exponent)}f}"
    first_digit_exponent = math.floor(math.log10(abs(value) or scale))
    return f"{value:z.{min(15, max(0, first_digit_exponent - last_digit_exponent))}e}"
