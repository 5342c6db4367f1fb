"""A tokenized corpus on disk, and batches of its examples."""

import collections
import contextlib
import hashlib
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from accumax.slm.data.apart import run_apart
from accumax.slm.data.encoding import OMITTED, UNUSED, Group, encode
from accumax.slm.data.files import Source
from accumax.slm.data.tokenizer import is_bytes
from accumax.slm.description import Description
from accumax.slm.packing import Batch, Lengths


class Store:
    """Integers in a nameless file, which no crash leaves behind. A map would count as memory."""

    def __init__(self, folder: Path | None, dtype: str) -> None:
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.dtype, self.size, self.digest = np.dtype(dtype), 0, hashlib.sha256()

    def append(self, values: list[int] | np.ndarray) -> None:
        data = np.asarray(values, self.dtype).tobytes()
        self.file.write(data)
        self.digest.update(data)
        self.size += len(values)

    def read(self, start: int, stop: int) -> np.ndarray:
        self.file.seek(self.dtype.itemsize * start)
        return np.frombuffer(self.file.read(self.dtype.itemsize * (stop - start)), self.dtype)


class Corpus(contextlib.AbstractContextManager["Corpus"]):
    """Its examples are the conversations, then the text cut in windows.

    A window has `context + 1` tokens, and a conversation up to `chat_context + 1`.
    """

    def __init__(self, context: int, chat_context: int, folder: Path | None = None) -> None:
        self.context, self.chat_context, self._longest_chat = context, chat_context, 0
        self.cuts: collections.Counter[str] = collections.Counter()
        self.content_digest = ""  # Of the data before it was tokenized.
        self.stops: set[int] = set()  # The tokens that end its documents and its answers.
        self.text, self._chats = Store(folder, "<i4"), Store(folder, "<i4")
        self._ends = Store(folder, "<i8")
        self._ends.append([0])

    def add(self, group: Group) -> None:
        self.text.append(group.text)
        for chat in group.chats:
            self._chats.append(chat)
            self._longest_chat = max(self._longest_chat, len(chat))
            self._ends.append([self._chats.size])
        self.cuts.update(group.cuts)
        self.stops |= group.stops
        self.content_digest = group.digest

    def __exit__(self, *_: object) -> None:
        for store in (self.text, self._chats, self._ends):
            with contextlib.suppress(OSError):  # On a full disk, closing fails to flush.
                store.file.close()

    @property
    def tokens(self) -> int:
        return self.text.size + self._chats.size

    @property
    def conversations(self) -> int:
        return self._ends.size - 1

    @property
    def lengths(self) -> Lengths:
        """Of the examples' inputs, which leave out the last token."""
        longest = max(self._longest_chat - 1, self.context * bool(self.text.size))
        return Lengths(
            max((self.tokens - self.conversations) // self.count(partial=True), 1), longest
        )

    @property
    def token_digest(self) -> str:
        digest = hashlib.sha256(self.text.digest.digest() + self._chats.digest.digest())
        for start in range(0, self._ends.size, 2**16):
            digest.update(self._ends.read(start, start + 2**16).tobytes())
        return digest.hexdigest()

    def count(self, *, partial: bool) -> int:
        """The examples, with or without the text's last, short window."""
        full, rest = divmod(max(self.text.size - 1, 0), self.context)
        return self.conversations + full + bool(partial and rest)

    def example(self, index: int) -> np.ndarray:
        """Its tokens, with no padding. One that does not count is given as its complement."""
        if index < self.conversations:
            return self._chats.read(*self._ends.read(index, index + 2).tolist())
        start = (index - self.conversations) * self.context
        return self.text.read(start, start + self.context + 1)

    def batch(self, indices: Iterable[int], rows: int) -> Batch:
        """The examples at `indices`, padded to `rows` with examples that count for nothing."""
        stored = np.full((rows, self.lengths.longest + 1), ~0, np.int32)
        for row, tokens in zip(stored, map(self.example, indices), strict=False):
            row[: len(tokens)] = tokens
        ids = np.where(stored < 0, ~stored, stored)
        return Batch(ids[:, :-1], ids[:, 1:], stored[:, 1:] >= 0)

    def describe_cuts(self) -> str:
        """What was left out of the conversations, in words. Empty if nothing was."""
        cuts, sentences = self.cuts, []
        if cuts["truncated"] or cuts["dropped"]:
            sentences.append(
                f"At a context of {self.chat_context}, {cuts['truncated']} conversations were "
                f"truncated, losing {'over ' * bool(cuts['uncounted'])}{cuts['tokens']} assistant "
                f"tokens, and {cuts['dropped']} were dropped with none left. Raise --context to "
                "keep them."
            )
        if cuts["weightless"]:
            sentences.append(
                f"{cuts['weightless']} conversations were left out: they are blank, have a false "
                "label, or have only answers of weight 0."
            )
        if omitted := self._counted(OMITTED):
            parts = ", ".join(f"{part} in {count:,}" for part, count in omitted)
            sentences.append(f"Of the conversations, the model's chat template leaves out {parts}.")
        if unused := self._counted(UNUSED):
            names = ", ".join(f'"{name}"' for name, _ in unused)
            sentences.append(f"These columns are not used: {names}.")
        return " ".join(sentences)

    def _counted(self, prefix: str) -> list[tuple[str, int]]:
        found = ((key, n) for key, n in self.cuts.most_common() if key.startswith(prefix))
        return [(key.removeprefix(prefix)[:40], n) for key, n in found][:30]


@contextlib.contextmanager
def read_corpora(
    sources: list[Source],
    description: Description,
    context: int,
    folder: Path | None = None,
    on_progress: Callable[[int], None] = lambda tokens: None,
    chat_context: int | None = None,
) -> Iterator[list[Corpus]]:
    """A corpus for each source, with its tokens in temporary files in `folder`.

    Conversations are cut at `chat_context`, or else at `context`.
    """
    chat_context = chat_context or context
    imports = {name for source in sources for name in source.libraries()}
    imports |= set() if is_bytes(description) else {"transformers"}
    is_heavy = bool(imports - sys.modules.keys())  # What is here already costs nothing more.
    arguments = sources, description, chat_context
    groups: Any = run_apart(encode, *arguments) if is_heavy else encode(*arguments)
    with contextlib.ExitStack() as stack:
        corpora = [stack.enter_context(Corpus(context, chat_context, folder)) for _ in sources]
        with contextlib.closing(groups):
            for group in groups:
                corpora[group.source].add(group)
                on_progress(sum(corpus.tokens for corpus in corpora))
        yield corpora
