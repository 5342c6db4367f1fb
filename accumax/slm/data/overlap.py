"""Finds the held-out examples that also stand in the training data."""

import collections
import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from accumax.slm.data.corpus import Corpus, Store

_TOKENS_AT_ONCE = 2**16
_BASE = 0x9E3779B97F4A7C15  # Odd, so that it has an inverse modulo 2⁶⁴.
_FILTER_BITS = 20


def copies(
    validation: Corpus, held_out: Sequence[int], corpus: Corpus, skipped: np.ndarray
) -> tuple[set[int], np.ndarray]:
    """Which of `held_out` have a copy in `corpus`, and the examples that hold those copies.

    The examples in `skipped` are not trained on, so a copy there is none. A window of text is
    found at any offset, since a repeated passage is hardly ever cut at the same places.
    """
    is_copy, is_skipped = np.zeros((2, corpus.count(partial=True) + 1), bool)
    is_skipped[skipped] = True
    chats, windows = collections.defaultdict(list), collections.defaultdict(list)
    hasher = _Hasher(corpus.context + 1)
    for index in held_out:
        tokens = validation.example(index)
        if index < validation.conversations:
            chats[_digest(tokens)].append(index)
        elif len(tokens) == hasher.width:
            windows[int(hasher(tokens)[0])].append(index)

    found: set[int] = set()
    for index in range(corpus.conversations if chats else 0):
        if not is_skipped[index] and (same := chats.get(_digest(corpus.example(index)))):
            found.update(same)
            is_copy[index] = True
    for starts, hashes in hasher.search(corpus.text, list(windows)):
        # A copy predicts the tokens of one example, or of two that are neighbours.
        ends = np.stack([starts, starts + corpus.context - 1])
        pair = corpus.conversations + ends // corpus.context
        is_copy[pair] = True
        for value in np.unique(hashes[~is_skipped[pair].all(0)]).tolist():
            found.update(windows[value])
    return found, np.flatnonzero((is_copy & ~is_skipped)[: corpus.count(partial=False)])


def _digest(tokens: np.ndarray) -> bytes:
    return hashlib.blake2b(tokens.tobytes(), digest_size=12).digest()


class _Hasher:
    """Rabin and Karp's hash of every run of `width` tokens, from one cumulative sum."""

    def __init__(self, width: int) -> None:
        self.width = width
        self._up, self._down = (
            np.cumprod(np.full(_TOKENS_AT_ONCE + width, base, np.uint64))
            for base in (_BASE, pow(_BASE, -1, 2**64))
        )

    def __call__(self, tokens: np.ndarray) -> np.ndarray:
        sums = np.zeros(len(tokens) + 1, np.uint64)
        np.cumsum(tokens.astype(np.uint64) * self._up[: len(tokens)], out=sums[1:])
        runs = sums[self.width :] - sums[: -self.width]
        return runs * self._down[: len(runs)]

    def search(self, text: Store, wanted: list[int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Where in `text` runs with the `wanted` hashes start, and those hashes."""
        known, shift = np.array(wanted, np.uint64), np.uint64(64 - _FILTER_BITS)
        # A look-up in a small table rules out nearly every place, far faster than `isin`.
        likely = np.zeros(2**_FILTER_BITS, bool)
        likely[known >> shift] = True
        for start in range(0, text.size - self.width + 1 if wanted else 0, _TOKENS_AT_ONCE):
            hashes = self(text.read(start, start + _TOKENS_AT_ONCE + self.width - 1))
            places = np.flatnonzero(likely[hashes >> shift])
            places = places[np.isin(hashes[places], known)]
            yield start + places, hashes[places]
