"""Packing examples of unequal lengths into rows, so that no work is spent on padding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

SHARED = 0  # The segment of an opening that all examples in a row have in common.
PADDING = -1
_WIDTH_STEP = 64


class Layout(NamedTuple):
    """For each token of `[rows, width]`: its position in its own example, and its segment.

    A token sees the earlier ones of its own segment and of `SHARED`. Segments rise along a row,
    and `PADDING` fills its end.
    """

    positions: Any
    segments: Any


class Batch(NamedTuple):
    """`[rows, width]` each. Only the targets where `counted` is true are in the loss."""

    inputs: Any  # NumPy's arrays here, JAX's inside the step.
    targets: Any
    counted: Any
    layout: Layout | None = None


class Lengths(NamedTuple):
    """Of a corpus's examples, in tokens."""

    mean: int
    longest: int


def pack(examples: Batch, widths: Sequence[int]) -> Batch:
    """The examples, one a row, packed into rows that have the same summed loss.

    An example ends at its last target that counts, and the rows get the first of `widths` that
    holds the longest. An opening that all have in common and that does not count, such as a system
    prompt, stands once in each row. The number of rows stays the same, so the last ones are empty.
    """
    ends = (examples.counted * np.arange(1, examples.counted.shape[1] + 1)).max(1)
    width = next(width for width in widths if width >= ends.max())
    shared = _shared_opening(examples)
    inputs, targets, positions = np.zeros((3, len(ends), width), np.int32)
    counted, segments = np.zeros(inputs.shape, bool), np.full_like(inputs, PADDING)
    sizes = {int(i): int(ends[i]) - shared for i in np.flatnonzero(ends)}
    for row, members in enumerate(_first_fit(sizes, width - shared)):
        spans = [(members[0], 0, shared), *((i, shared, ends[i]) for i in members)]
        at = 0
        for segment, (i, start, stop) in enumerate(spans, SHARED):
            here, there = np.s_[row, at : at + stop - start], np.s_[i, start:stop]
            inputs[here], targets[here] = examples.inputs[there], examples.targets[there]
            counted[here] = examples.counted[there]
            positions[here], segments[here] = np.arange(start, stop), segment
            at += stop - start
    return Batch(inputs, targets, counted, Layout(positions, segments))


def row_widths(wanted: int, longest: int) -> list[int]:
    """The usual width, and wider ones for the batches that hold a long example.

    Each is compiled apart, so there are few: powers of two, and the longest example's.
    """
    usual, widest = (-(-tokens // _WIDTH_STEP) * _WIDTH_STEP for tokens in (wanted, longest))
    powers = (2**n for n in range(widest.bit_length()))
    between = [width for width in powers if 1.5 * usual <= width <= widest / 1.5]
    return [usual, *between, widest] if widest > usual else [usual]


def _shared_opening(examples: Batch) -> int:
    real = examples.counted.any(1)
    inputs = examples.inputs[real]
    return int(np.argmax((inputs != inputs[:1]).any(0) | examples.counted.any(0)))


def _first_fit(sizes: dict[int, int], room: int) -> list[list[int]]:
    """Groups the keys, largest first, so that each group's sizes sum to at most `room`."""
    groups: list[list[int]] = []
    free: list[int] = []
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        fits = (i for i, left in enumerate(free) if sizes[key] <= left)
        if (i := next(fits, len(groups))) == len(groups):
            groups.append([])
            free.append(room)
        groups[i].append(key)
        free[i] -= sizes[key]
    return groups
