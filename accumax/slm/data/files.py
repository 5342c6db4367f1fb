"""Reading users' files a piece at a time: plain text, and JSONL with `text` or `messages`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from accumax.slm.data.tokenizer import Messages
from accumax.slm.errors import UserError

_BLOCK = 2**14
_LONGEST_LINE = 2**24
_ROLES = ("system", "user", "assistant", "tool")
# Bytes that are not UTF-8 are read as surrogates. A NUL means UTF-16 or a binary file.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
# No tokenizer joins two words across a space, so a cut before one changes no token.
_LAST_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)


class Text(NamedTuple):
    """Part of a document."""

    text: str
    starts: bool
    ends: bool


class Chat(NamedTuple):
    messages: Messages
    where: str


def read(paths: list[Path]) -> Iterator[Text | Chat]:
    for path in paths:
        if not path.is_file():
            problem = "is not a regular file" if path.exists() else "does not exist"
            raise UserError(f"{path} {problem}. Give a text or JSONL file.")
    for number, path in enumerate(paths, 1):
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
                yield from _records(file, path)
            else:
                yield from _plain(file, path, ends=number < len(paths))


def _check_text(text: str, path: Path, line: int) -> None:
    if (not text.isascii() or "\0" in text) and (bad := _NOT_TEXT.search(text)):
        line += text.count("\n", 0, bad.start())
        raise UserError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.")


def _plain(file: TextIO, path: Path, ends: bool) -> Iterator[Text]:
    line = 1

    def blocks() -> Iterator[str]:
        nonlocal line
        while block := file.read(_BLOCK):
            _check_text(block, path, line)
            line += block.count("\n")
            yield block

    return _pieces(blocks(), ends)


def _pieces(blocks: Iterator[str], ends: bool) -> Iterator[Text]:
    """One document in bounded pieces, which tokenize as the whole would."""
    held, starts = next(blocks, ""), True
    for block in blocks:
        gap = _LAST_GAP.match(held)
        cut = gap.end() if gap else len(held)
        yield Text(held[:cut], starts, ends=False)
        held, starts = held[cut:] + block, False
    if held:
        yield Text(held, starts, ends)


def _records(file: TextIO, path: Path) -> Iterator[Text | Chat]:
    for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
        where = f"{path}:{number}"
        if len(line) == _LONGEST_LINE:
            raise UserError(f"{where}: the line is over 16 million characters. Split the record.")
        _check_text(line, path, number)
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise UserError(f"{where}: not JSON ({reason}). Write one object per line.") from error
        record = record if isinstance(record, dict) else {}
        if record.get("messages") is not None:
            yield Chat(_messages(record["messages"], where), where)
        elif isinstance(text := record.get("text"), str):
            _check_string(text, where)
            yield from _pieces((text[i : i + _BLOCK] for i in range(0, len(text), _BLOCK)), True)
        else:
            raise UserError(
                f'{where}: expected an object with a "text" string or a "messages" list.'
            )


def _check_string(text: str, where: str) -> None:
    if not text.isascii() and _NOT_TEXT.search(text.replace("\0", "")):
        raise UserError(f"{where}: a \\u escape is half of a surrogate pair. Mend or remove it.")


def _messages(messages: object, where: str) -> Messages:
    if not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        raise UserError(f'{where}: "messages" must be a list of objects with "role" and "content".')
    for number, message in enumerate(messages, 1):
        if message.get("role") not in _ROLES:
            raise UserError(
                f"{where}: message {number} has the role {message.get('role')!r}. "
                f"Use one of {', '.join(_ROLES)}."
            )
        if not isinstance(message.get("content"), str) or message.get("tool_calls"):
            raise UserError(
                f'{where}: message {number} must be a "content" string, with no tool calls.'
            )
        _check_string(message["content"], where)
    if not any(message["role"] == "assistant" for message in messages):
        raise UserError(
            f"{where}: no message is the assistant's, so nothing can be learnt. Remove it."
        )
    return messages
