"""A tokenized corpus on disk, its held-out split, and the batch of each step."""

import array
import contextlib
import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from accumax.slm.data import files
from accumax.slm.data.tokenizer import Tokenizer
from accumax.slm.errors import UserError

_CHARACTERS_AT_ONCE = 2**18


class Batch(NamedTuple):
    """`[examples, context]` each. Only the targets where `counted` is true are in the loss."""

    inputs: Any  # NumPy's arrays here, JAX's inside the step.
    targets: Any
    counted: Any


class _Store:
    """Integers in a nameless file, which no crash leaves behind. A map would count as memory."""

    def __init__(self, folder: Path | None) -> None:
        self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self.size = 0
        self.digest = hashlib.sha256()

    def append(self, values: Iterable[int] | np.ndarray) -> None:
        data = np.asarray(values, "<i4").tobytes()
        self.file.write(data)
        self.digest.update(data)
        self.size += len(data) // 4

    def read(self, start: int, stop: int) -> np.ndarray:
        self.file.seek(4 * start)
        return np.frombuffer(self.file.read(4 * (stop - start)), "<i4")


class Corpus(contextlib.AbstractContextManager["Corpus"]):
    """Examples of up to `context + 1` tokens: the conversations, then the text cut in windows."""

    def __init__(
        self,
        pieces: Iterable[files.Text | files.Chat],
        tokenizer: Tokenizer,
        context: int,
        folder: Path | None = None,
        on_progress: Callable[[int], None] = lambda tokens: None,
    ) -> None:
        self.context = context
        self.truncated = self.truncated_tokens = self.dropped = 0
        # A conversation's token is stored as its complement where it does not count.
        self._text, self._chats, self._ends = _Store(folder), _Store(folder), array.array("q", [0])
        try:
            for texts in self._store_chats(pieces, tokenizer):
                for text, ids in zip(texts, tokenizer.encode([t.text for t in texts]), strict=True):
                    start, end = tokenizer.start * text.starts, tokenizer.end * text.ends
                    self._text.append(np.concatenate([start, ids, end]) if start or end else ids)
                on_progress(self.tokens)
        except BaseException:
            self.__exit__()
            raise

    def _store_chats(
        self, pieces: Iterable[files.Text | files.Chat], tokenizer: Tokenizer
    ) -> Iterator[list[files.Text]]:
        """Stores the conversations, and passes on the text in groups to tokenize in parallel."""
        texts, characters = [], 0
        for piece in pieces:
            if isinstance(piece, files.Chat):
                self._store_chat(piece, tokenizer)
                characters += sum(len(message["content"]) for message in piece.messages)
            else:
                texts.append(piece)
                characters += len(piece.text)
            if characters > _CHARACTERS_AT_ONCE:
                yield texts
                texts, characters = [], 0
        yield texts

    def _store_chat(self, chat: files.Chat, tokenizer: Tokenizer) -> None:
        try:
            ids, counted = tokenizer.encode_chat(chat.messages)
        except UserError as error:
            raise UserError(f"{chat.where}: {error}") from error
        kept = self.context + 1
        if not counted[1:kept].any():
            self.dropped += 1
            return
        self.truncated += bool(counted[kept:].any())
        self.truncated_tokens += int(counted[kept:].sum())
        self._chats.append(np.where(counted, ids, ~ids)[:kept])
        self._ends.append(self._chats.size)

    def __exit__(self, *_: object) -> None:
        for store in (self._text, self._chats):
            with contextlib.suppress(OSError):  # On a full disk, closing fails to flush.
                store.file.close()

    @property
    def tokens(self) -> int:
        return self._text.size + self._chats.size

    @property
    def conversations(self) -> int:
        return len(self._ends) - 1

    @property
    def fingerprint(self) -> str:
        """Of the tokens, so that a file saved again with other line ends is still the same."""
        parts = self._text.digest.digest(), self._chats.digest.digest(), self._ends.tobytes()
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def count(self, *, partial: bool) -> int:
        """The examples, with or without the text's last, short window."""
        full, rest = divmod(max(self._text.size - 1, 0), self.context)
        return self.conversations + full + bool(partial and rest)

    def batch(self, indices: Iterable[int], rows: int) -> Batch:
        """The examples at `indices`, padded to `rows` with examples that count for nothing."""
        stored = np.full((rows, self.context + 1), ~0, np.int32)
        for row, index in zip(stored, indices, strict=False):
            if index < self.conversations:
                tokens = self._chats.read(self._ends[index], self._ends[index + 1])
            else:
                start = (index - self.conversations) * self.context
                tokens = self._text.read(start, start + self.context + 1)
            row[: len(tokens)] = tokens
        ids = np.where(stored < 0, ~stored, stored)
        return Batch(ids[:, :-1], ids[:, 1:], stored[:, 1:] >= 0)

    def losses(self) -> str | None:
        """What the context cut off, in words."""
        if not (self.truncated or self.dropped):
            return None
        return (
            f"At a context of {self.context}, {self.truncated} conversations were truncated, "
            f"losing {self.truncated_tokens} assistant tokens, and {self.dropped} were dropped "
            "with none left. Raise --context to keep them."
        )


class Split:
    """Holds out one example in 20, up to `held_out_tokens`, spread evenly over the corpus."""

    def __init__(self, corpus: Corpus, held_out_tokens: int) -> None:
        examples = corpus.count(partial=False)
        if examples < 2:
            raise UserError(
                f"The data is too short: {corpus.tokens} usable tokens, but a context of "
                f"{corpus.context} needs {2 * corpus.context + 1}, or two conversations. "
                + (corpus.losses() or "Give more text or a smaller --context.")
            )
        count = max(min(examples // 20, held_out_tokens // corpus.context), 1)
        self._stride = examples // count
        self.held_out = range(self._stride - 1, self._stride * count, self._stride)
        self.training = examples - count

    def indices(self, step: int, batch_size: int, seed: int) -> list[int]:
        """The examples of update `step`, from 0. Each epoch visits all, in an order of its own."""
        indices = []
        for position in range(step * batch_size, (step + 1) * batch_size):
            epoch, place = divmod(position, self.training)
            index = _shuffle(place, self.training, f"{seed} {epoch}")
            indices.append(index + min(index // (self._stride - 1), len(self.held_out)))
        return indices


def _shuffle(index: int, size: int, key: str) -> int:
    """A permutation of `range(size)` that needs no table: a Feistel cipher, walked into range."""
    bits = (size.bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 2**bits)
        for turn in range(4):
            digest = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(digest) % 2**bits)
        if (index := left << bits | right) < size:
            return index
