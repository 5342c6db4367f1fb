"""A window's state, as it is stored and as it is worked on."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from accumax._trees import Tree
from accumax._window.method import Stages


class WindowState(NamedTuple):
    """The state of every accumax transformation. Read it with `progress`."""

    # The scalars share two arrays, since every array adds to the cost of a jitted call.
    counters: jax.Array
    weights: jax.Array
    buffer: Tree
    stages: Stages


class Fields(NamedTuple):
    """A `WindowState` with its scalars under their names."""

    micro_step: jax.Array  # Micro-batches in the open window.
    step: jax.Array  # Updates so far.
    updated: jax.Array  # Whether the last call updated. The buffer is then due to be reopened.
    skipped: jax.Array  # Micro-gradients dropped so far.
    length: jax.Array  # The open window's K, fixed when it opens.
    weight: jax.Array  # Its Σw so far.
    total: jax.Array  # The buffer holds its start plus Σ w·g / total.
    extras: jax.Array  # The table of `_extras`.
    buffer: Tree
    stages: Stages


def unpack(state: WindowState) -> Fields:
    if not isinstance(state, WindowState):
        raise TypeError(
            f"The state must come from this transformation's `init`, but is a {type(state)}. "
            "Convert an optax state with `accumax.from_optax`, and restore a checkpoint into the "
            "result of `init`."
        )
    micro_step, step, updated, skipped, length = (state.counters[i] for i in range(5))
    weight, total, extras = state.weights[0], state.weights[1], state.weights[2:]
    return Fields(
        micro_step, step, updated != 0, skipped, length, weight, total, extras, *state[2:]
    )


def pack(fields: Fields) -> WindowState:
    counters = jnp.array(fields[:5], jnp.int32)
    weights = jnp.concatenate([jnp.array(fields[5:7], fields.extras.dtype), fields.extras])
    return WindowState(counters, weights, fields.buffer, fields.stages)
