"""Rounding without bias: noise is added below the last bit that is kept, and the rest is cut off.

The noise is a hash of an entry's position and of a number from the state. So it needs no key, a
restored run goes on bit for bit, and replicas round alike.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

# The mark of `positions` in a traced program. Any numbering will do, so a shard may use its own.
POSITIONS = "accumax.positions"
# 2³² over the golden ratio. Its multiples cover the 32-bit integers as evenly as any do.
GOLDEN = 0x9E3779B9


def bits_of(x: jax.Array) -> jax.Array:
    """The bits of a float of 16 or 32, in a `uint32`."""
    unsigned = jnp.uint16 if x.dtype.itemsize == 2 else jnp.uint32
    return lax.bitcast_convert_type(x, unsigned).astype(jnp.uint32)


def from_bits(bits: jax.Array, dtype: Any = jnp.float32) -> jax.Array:
    unsigned = jnp.uint16 if jnp.dtype(dtype).itemsize == 2 else jnp.uint32
    return lax.bitcast_convert_type(bits.astype(unsigned), dtype)


def positions(shape: tuple[int, ...], start: Any = 0) -> jax.Array:
    """With a `start` that changes, XLA cannot compute them ahead of a loop and store them."""
    index = jnp.zeros(shape, jnp.uint32) + start
    for axis in range(len(shape)):
        index = index * jnp.uint32(GOLDEN) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return checkpoint_name(index, POSITIONS)


def hashed(x: jax.Array) -> jax.Array:
    """Every bit of `x` changes about half of the result's."""
    x = (x ^ x >> 16) * jnp.uint32(GOLDEN)
    x = (x ^ x >> 15) * jnp.uint32(0x6A09E667)  # From √2.
    return x ^ x >> 16


def noise(like: jax.Array, salt: Any) -> jax.Array:
    """32 random bits for each entry of `like`, and others for each `salt`."""
    start = hashed(jnp.asarray(salt).astype(jnp.uint32) + 1)
    # The zeros give the positions the sharding of `like`, and leave nothing of its values.
    return hashed(((bits_of(like) & 0) + positions(like.shape, start)) + start)


def to_bfloat16(x: jax.Array, random: jax.Array) -> jax.Array:
    """A float32 array, each entry rounded up or down in proportion to how near each is.

    It stays in floats. A GPU cannot add to a slice in place in a kernel that reads the sum's bits.
    """
    size = jnp.abs(x)
    # The nearest power of two to three quarters of a number is the last one at or below it.
    power = lax.reduce_precision(size * (0.75 + 2.0**-24), exponent_bits=8, mantissa_bits=0)
    offset = ((random >> 17).astype(jnp.int32).astype(jnp.float32) - (2**14 - 0.5)) * 2.0**-22
    # Below that power the steps are half as wide, so the noise must not reach there.
    size = jnp.maximum(size + offset * jnp.minimum(power, 2.0**127), jnp.minimum(power, size))
    return lax.reduce_precision(jnp.sign(x) * size, 8, 7).astype(jnp.bfloat16)
