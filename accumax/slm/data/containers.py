"""What the readers of all kinds of file share: checked text, and a record's limit."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NoReturn

from accumax.slm.errors import UserError

LONGEST_RECORD = 2**24  # In characters.
READ_AHEAD = 2**19
# Bytes that are not UTF-8 are read as surrogates. A NUL means UTF-16 or a binary file.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

# Each record comes with its place, as an error would name it.
Records = Iterator[tuple[str, Any]]


def _check_text(text: str, path: Path, line: int) -> None:
    if (not text.isascii() or "\0" in text) and (bad := _NOT_TEXT.search(text)):
        line += text.count("\n", 0, bad.start())
        nul = ", and with no NUL character" * (bad[0] == "\0")
        raise UserError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8{nul}.")


def blocks(file: IO[str], path: Path, size: int) -> Iterator[str]:
    """The file's text, `size` characters at a time."""
    line = 1
    while block := file.read(size):
        _check_text(block, path, line)
        line += block.count("\n")
        yield block


def too_long(where: str) -> NoReturn:
    raise UserError(f"{where}: the record is over 16 million characters. Split it.")


def lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_RECORD), ""), 1):
        if len(line) == LONGEST_RECORD:
            too_long(f"{path}:{number}")
        _check_text(line, path, number)
        # Files that were joined with `cat` have their byte-order marks in the middle.
        yield line.lstrip("\ufeff")
