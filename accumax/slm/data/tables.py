"""The rows of a CSV or TSV file, without those that are no records."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from accumax.slm.data.containers import LONGEST_RECORD, Records, lines, too_long
from accumax.slm.errors import UserError

_QUOTING = 'quotes around a cell that holds a delimiter, a line break or a ", and double each ".'
_TOTAL = re.compile(r"((grand |sub-? ?)?totals?|sum)( (rows|records|count))?|rows?", re.IGNORECASE)
_FIGURES = re.compile(r"[-+\d\s.,:'’%$€£¥()]+")


class Row(dict[str, str]):
    """A record whose values are all text, even those that spell a list."""


def table_records(file: IO[str], path: Path, delimiters: str) -> Records:
    """Rows under a header. The delimiter is the one of `delimiters` that the header has most."""
    names: list[str] = []
    width = 0  # Of the header, with any empty cells at its end.
    for where, row in _rows(file, path, delimiters):
        if not names or _folded(row) == _folded(names):  # Files that were joined repeat it.
            width, names = len(row), _header(row, where)
        elif not len(names) <= len(row) <= width or any(row[len(names) :]):
            raise UserError(
                f"{where}: the row has {len(row)} cells, but the header has {len(names)} "
                f"({', '.join(names)[:200]}). Remove any rows above the header, and any delimiter "
                f"after the last cell. Put {_QUOTING}"
            )
        elif _is_total(row):
            raise UserError(
                f"{where}: the row looks like a total ({', '.join(filter(None, row))[:80]}). "
                "Remove it. If it is an example, save the table as JSONL."
            )
        else:
            yield where, Row(zip(names, row, strict=False))


def _rows(file: IO[str], path: Path, delimiters: str) -> Iterator[tuple[str, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD + 1))
    header = next((line for line in lines(file, path) if line.strip()), "")
    file.seek(0)
    first, size, held = 1, 0, []  # Where the present row starts, its characters and its lines.

    def counted() -> Iterator[str]:
        nonlocal size
        for line in lines(file, path):
            if (size := size + len(line)) > LONGEST_RECORD:
                too_long(f"{path}:{first}")
            held.append(line)
            yield line

    delimiter = max(delimiters, key=header.count)
    # A space that starts a cell is text, unless the header shows that one follows each delimiter.
    spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0
    reader = csv.reader(counted(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        for row in reader:
            where, first, size = f"{path}:{first}", reader.line_num + 1, 0
            if delimiter == "\t" and len(held) > 1 and _are_rows(held, len(row)):
                raise UserError(
                    f"{where}: a quote joins {len(held)} lines into one row, but each is also a "
                    f"row by itself. If they are one, save the table as CSV. If not, put {_QUOTING}"
                )
            # Spreadsheets write empty rows, and some name the delimiter first.
            if any(map(str.strip, row)) and not re.fullmatch('"?sep=."?\n?', held[0]):
                yield where, row
            held.clear()
    except csv.Error as error:
        raise UserError(
            f"{path}:{first}: a cell has a stray quote ({error}). Put {_QUOTING}"
        ) from error


def _are_rows(joined: list[str], cells: int) -> bool:
    """Many programs write a TSV with no quoting at all, so that its quotes are only text."""
    if cells == 1:  # Doubled quotes and paragraphs show that the file's writer did quote.
        return not any('""' in line or "\t" in line or line.isspace() for line in joined)
    filled = [line for line in joined if not line.isspace()]
    is_code = all(line.startswith("\t") for line in filled[1:])
    return not is_code and all(line.count("\t") >= cells - 1 for line in filled)


def _folded(row: list[str]) -> list[str]:
    return sorted(name for cell in row if (name := cell.strip().lower()))


def _header(row: list[str], where: str) -> list[str]:
    while not row[-1]:
        row.pop()
    if len(set(named := [name for name in row if name])) < len(named):
        raise UserError(
            f"{where}: the header has a name twice ({', '.join(row)[:200]}). Rename one."
        )
    return row


def _is_total(row: list[str]) -> bool:
    """A word such as "Total", and otherwise only figures."""
    is_short = sum(map(len, row)) < 100 * len(row)
    return is_short and bool(_TOTAL.fullmatch(_FIGURES.sub(" ", " ".join(row)).strip()))
