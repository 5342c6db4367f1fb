"""The records of a JSON file: one on each line, in arrays, or spread over lines."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from accumax.slm.data.containers import (
    LONGEST_RECORD,
    READ_AHEAD,
    Records,
    blocks,
    lines,
    too_long,
)
from accumax.slm.errors import UserError

_MARK = re.compile(r"[^\s\ufeff]")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """By default, the second value of a key would replace the first without a word."""
    if len(merged := dict(pairs)) < len(pairs):
        for key, value in pairs:
            if value is not merged[key] and value != merged[key]:
                raise ValueError(f'an object has two values for "{key[:40]}"')
    return merged


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def json_records(file: IO[str], path: Path) -> Records:
    """The suffix does not tell an array from JSONL, since people use `.json` for both."""
    opening = file.read(4096).lstrip()
    file.seek(0)
    # jq, for one, spreads an object over lines.
    is_spread = re.match(r"\[|{\s*\n", opening)
    return _values(file, path) if is_spread else _one_a_line(file, path)


def _not_json(where: str, error: Exception) -> UserError:
    return UserError(
        f"{where}: not JSON ({getattr(error, 'msg', error)}). Write one object per line, or one "
        "array of objects."
    )


def _one_a_line(file: IO[str], path: Path) -> Records:
    for number, line in enumerate(lines(file, path), 1):
        if line := line.strip():
            try:
                record = _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                raise _not_json(f"{path}:{number}", error) from error
            yield f"{path}:{number}", record


def _values(file: IO[str], path: Path) -> Records:
    """Any sequence of records and arrays of them, as joining files gives."""
    text, in_array = _Text(blocks(file, path, READ_AHEAD)), False
    for number in itertools.count(1):
        where = f"{path}, record {number}"
        try:
            if in_array and not (text.skip(",") or text.peek() == "]"):
                raise ValueError("Expecting ',' or ']'")
            while text.skip("]" if in_array else "["):
                in_array = not in_array
            if not (in_array or text.peek()):
                return
            record = text.value(where)
        except UserError:
            raise
        except (ValueError, RecursionError) as error:
            raise _not_json(where, error) from error
        yield where, record


class _Text:
    """A file's text, of which little more than one value is in memory."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self._blocks, self._held, self._at = blocks, "", 0

    def _read_on(self) -> bool:
        """Doubles what is unread, so that a long value is parsed only a few times."""
        unread = self._held[self._at :]
        more = "".join(itertools.islice(self._blocks, len(unread) // READ_AHEAD or 1))
        self._held, self._at = unread + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is no space. Empty at the end."""
        while not (mark := _MARK.search(self._held, self._at)):
            self._at = len(self._held)
            if not self._read_on():
                return ""
        self._at = mark.start()
        return mark[0]

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self, where: str) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._held, self._at)
                break
            except json.JSONDecodeError as error:
                # The error is at the start of the string, the number or the word that was cut.
                if error.pos < len(self._held) - 16 and "Unterminated" not in error.msg:
                    raise
                if len(self._held) - self._at > LONGEST_RECORD:
                    too_long(where)
                if not self._read_on():
                    raise
        if end - self._at > LONGEST_RECORD:
            too_long(where)
        self._at = end
        return value
