"""The records in a file, one at a time: JSONL, a JSON array, CSV, TSV or Parquet."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any, NoReturn

import ijson

from accumax.slm.errors import UserError

LONGEST_RECORD = 2**24  # In characters.
_READ_AHEAD = 2**19
# Bytes that are not UTF-8 are read as surrogates. A NUL means UTF-16 or a binary file.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
# The first half of a surrogate pair with no second, which ijson would read as a question mark.
_HALF_PAIR = re.compile(r"[^\\](?:\\\\)*\\ud[89ab]..(?=....)(?!\\ud[c-f])", re.IGNORECASE)
HALF_PAIR_MESSAGE = "a \\u escape is half of a surrogate pair. Mend or remove it."

# Each record comes with its place, as an error would name it.
Records = Iterator[tuple[str, Any]]


def check_text(text: str, path: Path, line: int) -> None:
    if (not text.isascii() or "\0" in text) and (bad := _NOT_TEXT.search(text)):
        line += text.count("\n", 0, bad.start())
        nul = ", and with no NUL character" * (bad[0] == "\0")
        raise UserError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8{nul}.")


def blocks(file: IO[str], path: Path, size: int) -> Iterator[str]:
    """The file's text, `size` characters at a time."""
    line = 1
    while block := file.read(size):
        check_text(block, path, line)
        line += block.count("\n")
        yield block


def _too_long(where: str) -> NoReturn:
    raise UserError(f"{where}: the record is over 16 million characters. Split it.")


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_RECORD), ""), 1):
        if len(line) == LONGEST_RECORD:
            _too_long(f"{path}:{number}")
        check_text(line, path, number)
        yield line


def json_records(file: IO[str], path: Path) -> Records:
    """The suffix does not tell an array from JSONL, since people use `.json` for both."""
    opening = file.read(4096).lstrip()
    file.seek(0)
    if opening.startswith("["):
        return _json_values(file, path, "item")
    if re.match(r"{\s*\n", opening):  # Objects that are spread over lines, as jq writes them.
        return _json_values(file, path, "")
    return _json_lines(file, path)


def _json_lines(file: IO[str], path: Path) -> Records:
    for number, line in enumerate(_lines(file, path), 1):
        # Files that were joined with `cat` have their byte-order marks in the middle.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{path}:{number}: not JSON ({getattr(error, 'msg', error)}). Write one object "
                "per line, or one array of objects."
            ) from error
        yield f"{path}:{number}", record


def _json_values(file: IO[str], path: Path, prefix: str) -> Records:
    parsed = ijson.sendable_list()
    parser = ijson.items_coro(parsed, prefix, multiple_values=True)
    number = unfinished = 0
    for block in itertools.chain(blocks(file, path, _READ_AHEAD), [""]):
        if "\\u" in block and _HALF_PAIR.search(block):
            raise UserError(f"{path}, record {number + 1} or soon after: {HALF_PAIR_MESSAGE}")
        try:
            parser.send(block.encode()) if block else parser.close()
        except (ijson.JSONError, UnicodeError) as error:
            reason = (
                error.args[0].decode(errors="replace") if type(error.args[0]) is bytes else error
            )
            raise UserError(
                f"{path}, record {number + len(parsed) + 1}: not JSON "
                f"({str(reason).splitlines()[0].rstrip('.')}). Mend it, or save the file again."
            ) from error
        unfinished = 0 if parsed else unfinished + len(block)
        if unfinished >= LONGEST_RECORD:
            _too_long(f"{path}, record {number + 1}")
        for record in parsed:
            number += 1
            yield f"{path}, record {number}", record
        parsed.clear()


def table_records(file: IO[str], path: Path, delimiters: str) -> Records:
    """Rows under a header. The delimiter is the one of `delimiters` that the header has most."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_RECORD + 1))
    header = next((line for line in _lines(file, path) if line.strip()), "")
    file.seek(0)
    first, size = 1, 0  # Where the present row starts, and its characters so far.

    def lines() -> Iterator[str]:
        nonlocal size
        for line in _lines(file, path):
            if (size := size + len(line)) > LONGEST_RECORD:
                _too_long(f"{path}:{first}")
            yield line

    delimiter = max(delimiters, key=header.count)
    # A space that starts a cell is text, unless the header shows that one follows each delimiter.
    spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0
    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    remedy = 'quotes around a cell that holds a delimiter, a line break or a ", and double each ".'
    names: list[str] = []
    try:
        for row in reader:
            where, first, size = f"{path}:{first}", reader.line_num + 1, 0
            if not any(map(str.strip, row)) or (not names and re.fullmatch("sep=.?", row[0])):
                continue  # Spreadsheets write empty rows, and some name the delimiter first.
            if not names:
                names = _header(row, where)
            elif len(row) < len(names) or any(row[len(names) :]):
                raise UserError(
                    f"{where}: the row has {len(row)} cells, but the header has {len(names)} "
                    f"({', '.join(names)[:200]}). Remove any rows above the header. Put {remedy}"
                )
            elif row[: len(names)] != names:  # Files that were joined repeat their header.
                yield where, dict(zip(names, row, strict=False))
    except csv.Error as error:
        raise UserError(
            f"{path}:{first}: a cell has a stray quote ({error}). Put {remedy}"
        ) from error


def _header(row: list[str], where: str) -> list[str]:
    while not row[-1]:
        row.pop()
    if len(set(named := [name for name in row if name])) < len(named):
        raise UserError(
            f"{where}: the header has a name twice ({', '.join(row)[:200]}). Rename one."
        )
    return row


def parquet_records(file: IO[bytes], path: Path, wanted: Collection[str]) -> Records:
    """Reads only the `wanted` columns, in any letter case. The others come as `None`."""
    import pyarrow.parquet  # 35 MB that other formats do without.

    try:
        # By default, a whole group of rows is read at once, and that can be the whole file.
        table = pyarrow.parquet.ParquetFile(
            file, buffer_size=_READ_AHEAD, pre_buffer=False, page_checksum_verification=True
        )
        unread = dict.fromkeys(table.schema_arrow.names)
        columns = [name for name in unread if name.strip().lower() in wanted]
        number = 0
        for group in range(table.num_row_groups):
            row_bytes = _mean_row_bytes(table.metadata.row_group(group), columns)
            if row_bytes > 4 * LONGEST_RECORD:  # Known before a byte is unpacked.
                _too_long(f"{path}, row {number + 1} or soon after")
            rows = max(min(_READ_AHEAD // (row_bytes + 1), 64), 1)
            for batch in table.iter_batches(rows, [group], columns, use_threads=False):
                for row in map(_without_nulls, batch.to_pylist() or [{}] * len(batch)):
                    number += 1
                    if _characters(row) > LONGEST_RECORD:
                        _too_long(f"{path}, row {number}")
                    yield f"{path}, row {number}", unread | row
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(
            f"{path} is damaged or is not Parquet ({str(error).rstrip('.')}). Save it again."
        ) from error


def _mean_row_bytes(group: Any, columns: list[str]) -> int:
    chunks = map(group.column, range(group.num_columns))
    read = (chunk for chunk in chunks if chunk.path_in_schema.split(".")[0] in columns)
    return sum(chunk.total_uncompressed_size for chunk in read) // max(group.num_rows, 1)


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object of a column the same keys, and fills in null for the absent."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 1
