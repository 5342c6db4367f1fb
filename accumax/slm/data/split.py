"""Which examples are trained on and which are held out, and the order of training."""

import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np

from accumax.slm.data.corpus import Corpus
from accumax.slm.data.overlap import copies
from accumax.slm.errors import UserError


@dataclasses.dataclass(frozen=True)
class Split:
    """Make one with `hold_out` or `beside`.

    Attributes:
        training: How many examples are trained on.
        validation: The corpus that the validation loss is measured on.
        held_out: The examples of `validation` that it is measured on.
        seen: How many of those also stand in the training data.
        gaps: For each example that training skips, how many that it takes come before it.
    """

    training: int
    validation: Corpus
    held_out: Sequence[int]
    seen: int
    gaps: np.ndarray

    @classmethod
    def hold_out(cls, corpus: Corpus, most_tokens: int, *, unseen: bool = True) -> "Split":
        """One example in 20, up to `most_tokens`, spread evenly over the corpus.

        With `unseen`, the validation loss leaves out what the training data repeats.
        """
        examples = _enough(corpus, 2)
        count = max(min(examples // 20, most_tokens // corpus.context), 1)
        stride = examples // count
        held_out = list(range(stride - 1, stride * count, stride))
        skipped, seen = np.array(held_out), 0
        if unseen:
            repeated, repeats = copies(corpus, held_out, corpus, skipped)
            if 2 * len(repeated) <= count:  # These are learnt from their copies.
                held_out = [index for index in held_out if index not in repeated]
            elif 2 * (count + len(repeats)) <= examples:  # Most of the data is there many times.
                skipped = np.union1d(skipped, repeats)
            else:  # So few examples differ that training cannot spare one.
                seen = len(repeated)
        gaps = skipped - np.arange(len(skipped))
        return cls(examples - len(skipped), corpus, held_out, seen, gaps)

    @classmethod
    def beside(cls, corpus: Corpus, validation: Corpus) -> "Split":
        """Trains on all of `corpus`, and validates on all of `validation`."""
        examples, held_out = _enough(corpus, 1), range(validation.count(partial=True))
        if not held_out:
            remedy = validation.describe_cuts() or "Give more text."
            raise UserError(f"--validation has no token to predict. {remedy}")
        none = np.zeros(0, int)
        seen = len(copies(validation, held_out, corpus, none)[0])
        return cls(examples, validation, held_out, seen, none)

    def indices(self, start: int, stop: int, seed: int) -> list[int]:
        """The examples at these places of the run. Each epoch visits all, in its own order."""
        places = (divmod(position, self.training) for position in range(start, stop))
        chosen = [_shuffle(place, self.training, f"{seed} {epoch}") for epoch, place in places]
        return (np.array(chosen, int) + np.searchsorted(self.gaps, chosen, "right")).tolist()


def _enough(corpus: Corpus, needed: int) -> int:
    if (examples := corpus.count(partial=False)) < needed:
        raise UserError(
            f"The data is too short: {corpus.tokens} usable tokens, but a context of "
            f"{corpus.context} needs {needed * corpus.context + 1}, or "
            f"{'a conversation' if needed == 1 else 'two conversations'}. "
            + (corpus.describe_cuts() or "Give more text or a smaller --context.")
        )
    return examples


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
