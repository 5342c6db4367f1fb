"""Users' files and folders, read a piece at a time as documents and conversations."""

# pyarrow takes 35 MB that other formats do without.
__lazy_modules__ = ["accumax.slm.data.parquet"]

import contextlib
import dataclasses
import gzip
import io
import os
import pydoc_data.topics
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from accumax.slm.data import containers
from accumax.slm.data.json_files import json_records
from accumax.slm.data.parquet import parquet_records
from accumax.slm.data.records import Chat, Columns
from accumax.slm.data.tables import table_records
from accumax.slm.errors import UserError

_JSON = (".jsonl", ".ndjson", ".json")
_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;"}
_PARQUET = (".parquet", ".pq")
_RECORDS = (*_JSON, *_DELIMITERS, *_PARQUET)
_READ_IN_A_FOLDER = (*_RECORDS, ".txt", ".md")
_BLOCK = 2**14
# Where a cut changes no token, best first: between words, between lines, and before a comma or a
# full stop, for scripts that have no spaces.
_CUTS = [
    re.compile(rf".*{place}", re.DOTALL)
    for place in (r"\w(?= \w)", r"\S\n(?=\S)", r"[^\W_](?=[,.，。、])", "")
]


class Text(NamedTuple):
    """Part of a document."""

    text: str
    starts: bool
    ends: bool


@dataclasses.dataclass(frozen=True)
class Source:
    """Files and folders, and how to read them. With no path, it is the text of Python's `help()`.

    Attributes:
        paths: As the user gave them.
        columns: The values of `--column`.
        apart: Files that are left out where a folder holds them: those for validation.
        plain: Suffixes to read as plain text, whatever else they would mean.
        whole_answers: Whether to refuse an answer of which the chat template never writes a part.
    """

    paths: tuple[str, ...]
    columns: tuple[str, ...] = ()
    apart: tuple[str, ...] = ()
    plain: tuple[str, ...] = ()
    whole_answers: bool = True

    def files(self) -> tuple[list[Path], list[Path]]:
        """The files to read, in order, and those in the folders that are of no known kind."""
        found, unknown = [], []
        apart = [Path(name).resolve() for name in self.apart]
        for path in map(Path, self.paths):
            if path.is_dir():
                others = [place for place in apart if not path.resolve().is_relative_to(place)]
                inside = [
                    p for p in _walk(path) if not any(map(p.resolve().is_relative_to, others))
                ]
                unknown += [p for p in inside if _suffix(p) not in _READ_IN_A_FOLDER]
                if not (known := [p for p in inside if _suffix(p) in _READ_IN_A_FOLDER]):
                    kinds = ", ".join(_READ_IN_A_FOLDER)
                    raise UserError(f"{path} holds no data. Its files must end in one of {kinds}.")
                found += known
            else:
                found.append(path)
        for path in found:
            if not path.is_file():
                problem = "is not a regular file" if path.exists() else "does not exist"
                raise UserError(f"{path} {problem}. Give a data file, or a folder of them.")
        return found, unknown

    def describe_unknown(self) -> str:
        """The files in the folders that are not read, in words. Empty if there are none."""
        if not (unknown := self.files()[1]):
            return ""
        return (
            f"{len(unknown)} files of no known kind were left out, such as {unknown[0]}. To read "
            "one as text, give its name."
        )

    def libraries(self) -> set[str]:
        """The large ones that reading may import. A record can be a conversation to render."""
        suffixes = set(map(_suffix, self.files()[0]))
        users = {"pyarrow": _PARQUET, "transformers": _RECORDS}
        return {name for name, kinds in users.items() if suffixes.intersection(kinds)}

    def read(self) -> Iterator[Text | Chat]:
        if not self.paths:
            topics = dict.fromkeys(pydoc_data.topics.topics.values())
            yield from (Text(text, starts=True, ends=False) for text in topics)
        paths, columns = self.files()[0], Columns(self.columns)
        for number, path in enumerate(paths, 1):
            suffix = ".txt" if _suffix(path) in self.plain else _suffix(path)
            try:
                yield from _read(path, suffix, columns, ends=number < len(paths))
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise UserError(
                    f"{path} is damaged or is not gzipped ({error}). Fetch or save it again."
                ) from error


def _walk(folder: Path) -> Iterator[Path]:
    """In the order of the names. Hidden files and the folders of runs hold no data."""

    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        is_new = (real := os.path.realpath(parent)) not in seen
        seen.add(real)
        is_run = "run.json" in names and (".lock" in names or "base" in folders)
        if is_run or not is_new:
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read(path: Path, suffix: str, columns: Columns, ends: bool) -> Iterator[Text | Chat]:
    zipped = path.suffix.lower() == ".gz"
    with contextlib.ExitStack() as stack:
        raw: Any = stack.enter_context(path.open("rb"))
        if zipped:
            raw = stack.enter_context(gzip.open(raw))
        if suffix in _PARQUET:
            if zipped:  # Parquet is read out of order, and gzip would start over at each jump.
                packed, raw = raw, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(packed, raw)
            records = parquet_records(raw, path, set(columns.names.values()))
        else:
            file = stack.enter_context(io.TextIOWrapper(raw, "utf-8-sig", "surrogateescape"))
            if suffix in _JSON:
                records = json_records(file, path)
            elif suffix in _DELIMITERS:
                records = table_records(file, path, _DELIMITERS[suffix])
            else:
                yield from _pieces(containers.blocks(file, path, _BLOCK), ends)
                return
        for where, record in records:
            example = columns.interpret(record, where)
            if isinstance(example, Chat):
                yield example
            else:
                starts = range(0, len(example), _BLOCK)
                yield from _pieces((example[i : i + _BLOCK] for i in starts), ends=True)


def _pieces(blocks: Iterator[str], ends: bool) -> Iterator[Text]:
    """One document in bounded pieces, which tokenize as the whole would."""
    held, starts = next(blocks, ""), True
    for block in blocks:
        cut = next(match.end() for place in _CUTS if (match := place.match(held)))
        yield Text(held[:cut], starts, ends=False)
        held, starts = held[cut:] + block, False
    if held:
        yield Text(held, starts, ends)
