"""Reading gated Adam as accumax 0.1 stored it. Only `upgrade` comes here.

Its word held v (8 bits of exponent and 12 of mantissa) and a signed 12-bit code c for an anchor
c·|c|·R·√v / 2047², close to the momentum. The buffer started each window at what the anchor missed,
times β₁/(1 − β₁). After an update, the moments were advanced only by the next call.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from accumax._trees import Scalar, Tree, ratio, select
from accumax._window.state import Fields
from accumax._window.upgrade import MaybeStored


class AnchoredAdamState(NamedTuple):
    """Each leaf has either a word or both moments. The others are `None`."""

    count: jax.Array  # type: ignore[assignment]
    bound: jax.Array  # R
    gain: jax.Array | None  # For each leaf, how much the members ahead enlarged the gradient.
    word: Tree
    mu: Tree
    nu: Tree


def layout(adam: optax.ScaleByAdamState) -> AnchoredAdamState:
    """Room for all that may have been stored. `upgrade` leaves `None` where nothing was."""
    gain = jnp.ones(len(jax.tree.leaves(adam.mu)), jnp.float32)
    word = optax.tree.zeros_like(adam.mu, jnp.uint32)
    optional = jax.tree.map(MaybeStored, (gain, word, adam.mu, adam.nu))
    return AnchoredAdamState(adam.count, jnp.ones([], jnp.float32), *optional)


def moments(stored: Fields, b1: Scalar, b2: Scalar) -> optax.ScaleByAdamState:
    adam = stored.stages.optimizer[0]
    structure: Any
    buffers, structure = jax.tree.flatten(stored.buffer)
    gains = [1] * len(buffers) if adam.gain is None else adam.gain
    parts = map(structure.flatten_up_to, (adam.word, adam.mu, adam.nu))
    pairs = []
    for buffer, gain, word, m, v in zip(buffers, gains, *parts, strict=True):
        if word is not None:
            v = lax.bitcast_convert_type(word >> 12 << 11, jnp.float32)
            code = (lax.bitcast_convert_type(word << 20, jnp.int32) >> 20).astype(jnp.float32)
            m = code * jnp.abs(code) * (adam.bound / 2047**2) * jnp.sqrt(v)
        if m is None or v is None:
            raise ValueError("The stored state lacks Adam's moments. Restore the whole checkpoint.")
        advanced = b1 * m + (1 - b1) * buffer, b2 * v + (1 - b2) * jnp.abs(buffer) ** 2
        # Inside a window, what the anchor missed stays in the buffer, and reaches m at the close.
        mended = jnp.where(stored.pending, m, m + ratio(1 - b1, b1) * gain * buffer)
        m, v = select(stored.updated, advanced, (mended, v))
        pairs.append((m.astype(buffer.dtype), v.astype(buffer.dtype)))
    mu, nu = (jax.tree.unflatten(structure, [pair[i] for pair in pairs]) for i in (0, 1))
    return optax.ScaleByAdamState(adam.count, mu, nu)
