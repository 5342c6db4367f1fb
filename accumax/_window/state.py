"""A window's state, as it is stored and as it is worked on."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from accumax._trees import Tree, is_inexact, zero_unless
from accumax._window.extras import ROWS, Table


class Stages(NamedTuple):
    """The states of the optimizer and of its neighbours in `accumax.chain`."""

    before: optax.OptState
    optimizer: optax.OptState
    after: optax.OptState


class WindowState(NamedTuple):
    """The state of every accumax transformation. Read it with `progress`.

    Attributes:
        counts: The window's integers.
        amounts: Its floats. The scalars share these two arrays because each array adds a
            microsecond or two to a jitted call, which a small model notices.
        buffer: What micro-gradients are added to. A frozen leaf has `optax.MaskedNode()`.
        stages: The states of the optimizer, and of the members before and after it.
    """

    counts: jax.Array
    amounts: jax.Array
    buffer: Tree
    stages: Stages


# Pickle stores a class under its module's name, and this one will not move.
Stages.__module__ = WindowState.__module__ = "accumax"


class Fields(NamedTuple):
    """A `WindowState` with its scalars under their names."""

    micro_step: jax.Array  # Micro-batches in the open window.
    step: jax.Array  # Updates so far.
    updated: jax.Array  # Whether the last call updated.
    skipped: jax.Array  # Micro-gradients dropped so far.
    length: jax.Array  # The open window's K, fixed when it opens.
    examples: jax.Array  # How many examples weigh 1 in the open window; 0 if that is not known.
    weight: jax.Array  # Its Σw so far.
    unit: jax.Array  # The buffer holds Σ (w / unit)·g, besides what a gated method starts it at.
    total: jax.Array  # The Σw that a gated method expects at the close.
    gains: jax.Array  # A gated method's γ for each moment, fixed when the window opens.
    extras: Table
    buffer: Tree
    stages: Stages

    @classmethod
    def first(cls, gains: jax.Array, buffer: Tree, stages: Stages) -> "Fields":
        zero, one = jnp.zeros([], jnp.int32), jnp.ones([], float)
        counts = zero, zero, zero != 0, zero, zero, zero
        return cls(*counts, 0 * one, one, one, gains, Table.empty(), buffer, stages)

    @property
    def pending(self) -> jax.Array:
        """Whether the buffer holds gradients that no update has used yet."""
        return self.weight != 0

    @property
    def salt(self) -> jax.Array:
        """A number that the next micro-step shares with no other, for its dither."""
        return self.step * 65537 + self.micro_step

    def emptied(self, closing: jax.Array | bool) -> "Fields":
        """With the open window forgotten, if `closing`."""
        names = "micro_step", "examples", "weight", "extras"
        return self._replace(
            **zero_unless(jnp.logical_not(closing), {name: getattr(self, name) for name in names})
        )


_COUNTS, _AMOUNTS = 6, 5


def as_fields(state: WindowState, *, narrow: bool = True) -> Fields:
    """Without `narrow`, a bfloat16 buffer is refused as one that the caller has cast."""
    _check(state, narrow)
    counts, amounts = state.counts, state.amounts
    micro_step, step, updated, skipped, length, examples = jnp.unstack(counts[:_COUNTS])
    weight, unit, total = jnp.unstack(amounts[:3])
    table = Table(counts[_COUNTS:], amounts[_AMOUNTS:-ROWS], amounts[-ROWS:])
    counted = micro_step, step, updated != 0, skipped, length, examples
    return Fields(
        *counted, weight, unit, total, amounts[3:_AMOUNTS], table, state.buffer, state.stages
    )


def as_state(fields: Fields) -> WindowState:
    tags, sums, seen = fields.extras
    counts = jnp.concatenate([jnp.array(fields[:_COUNTS], jnp.int32), tags])
    scalars = jnp.array([fields.weight, fields.unit, fields.total], sums.dtype)
    amounts = jnp.concatenate([scalars, fields.gains.astype(sums.dtype), sums, seen])
    return WindowState(counts, amounts, fields.buffer, fields.stages)


def _check(state: WindowState, narrow: bool) -> None:
    if not isinstance(state, WindowState) or jnp.shape(state.counts) != (_COUNTS + ROWS,):
        raise TypeError(
            f"The state must come from this transformation's `init`, but is a {type(state)} of "
            "another layout. Convert an optax state with `accumax.from_optax` and one of accumax "
            "0.1 with `accumax.upgrade`. Restore a checkpoint into the result of `init`."
        )
    sums = jax.tree.leaves((state.amounts, state.buffer))
    dtypes = {jax.typeof(x).dtype for x in sums if jax.typeof(x).dtype.itemsize < 4}
    if narrow and state.amounts.dtype.itemsize >= 4:
        dtypes -= {jnp.dtype(jnp.bfloat16)}
    if dtypes or not all(map(is_inexact, sums)) or state.counts.dtype != jnp.int32:
        raise TypeError(
            f"The state has been cast to {', '.join(map(str, dtypes)) or 'other dtypes'}, in which "
            "a window's sums would stop growing. Keep the dtypes that `init` gave it. To save "
            "memory, use `accumulator_dtype=`, `accumax.pack_moments` or a gated method."
        )
