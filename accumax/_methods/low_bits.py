"""A float32 weight as a half-precision one, which the model sees, and the bits that this lacks.

The visible weight is dithered. Pretrained weights are exact bfloat16 values, and a fine-tune moves
most by less than half a last bit, so rounded to nearest they would hide what has been learnt.

    32 bits   The low 16 bits are kept. Whether the visible weight is rounded up is a hash of those,
              so it can be undone, and nothing is lost.
    24 bits   The distance from the visible weight is kept, in 128ths of its last bit.
    16 bits   Nothing is kept.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from accumax._xla.dither import GOLDEN, bits_of, from_bits, noise

LOW_DTYPES = {32: jnp.uint16, 24: jnp.int8, 16: None}
_SIGN = np.uint32(2**31)  # An array of JAX's would start its backend, ahead of `jax.distributed`.
_REBIAS = (127 - 15) << 23  # Between the exponents of float32 and float16.


def _extended(x: jax.Array, dtype: Any) -> jax.Array:
    """The bits that `x` has in `dtype`, followed by 16 more. For bfloat16 they are its own."""
    bits, size = bits_of(x), jnp.abs(x)
    if dtype == jnp.float16:
        tiny = (size * 2.0**40).astype(jnp.uint32)
        own = jnp.where(size < 2.0**-14, tiny, bits_of(size) - _REBIAS << 3)
        bits = bits & _SIGN | jnp.where(size < 2.0**16, own, 0x7C000000)
    # With no bits below its last, a NaN cannot be rounded up into a zero.
    return jnp.where(jnp.isnan(x), 0x7FC00000, bits)


def _value(bits: jax.Array, dtype: Any) -> jax.Array:
    """The inverse of `_extended`."""
    if dtype != jnp.float16:
        return from_bits(bits)
    own = bits & ~_SIGN
    size = jnp.where(own < 2**26, own * 2.0**-40, from_bits((own >> 3) + _REBIAS))
    size = jnp.where(own < 0x7C000000, size, from_bits(own >> 16, dtype).astype(jnp.float32))
    return from_bits(bits & _SIGN | bits_of(size.astype(jnp.float32)))


def _rounds_up(low: jax.Array) -> jax.Array:
    return low + (low * jnp.uint32(GOLDEN) >> 16) >> 16


def join(visible: jax.Array, low: jax.Array | None) -> jax.Array:
    """The float32 weight."""
    if low is None:
        return visible.astype(jnp.float32)
    high = bits_of(visible) << 16
    if low.dtype == jnp.int8:
        rest = low.astype(jnp.int32) << 9
    else:
        rest = low.astype(jnp.int32) - (_rounds_up(low.astype(jnp.uint32)) << 16).astype(jnp.int32)
    # A weight that the caller has set to zero must not go past it.
    size = jnp.maximum((high & ~_SIGN).astype(jnp.int32) + rest, 0)
    return _value(high & _SIGN | size.astype(jnp.uint32), visible.dtype)


def split(weight: jax.Array, dtype: Any, low_dtype: Any, salt: Any) -> tuple[jax.Array, Any]:
    """The visible weight and its low bits."""
    if low_dtype == jnp.uint16:
        # XLA may compute a weight once for each half, with last bits that differ. The hash would
        # then make the halves disagree by a whole bit of the visible one.
        # Widened ahead of the barrier, a half-precision model would be held whole in float32.
        bits = _extended(lax.optimization_barrier(weight).astype(jnp.float32), dtype)
        return from_bits((bits >> 16) + _rounds_up(bits & 0xFFFF), dtype), bits.astype(low_dtype)
    weight = weight.astype(jnp.float32)
    bits, random = _extended(weight, dtype), noise(weight, salt)
    if low_dtype is None:
        return from_bits(bits + (random >> 16) >> 16, dtype), None
    kept = bits + (random >> 23) >> 9
    high = kept + (random & 127) >> 7
    return from_bits(high, dtype), (kept - (high << 7)).astype(jnp.int32).astype(low_dtype)


def nearest(x: jax.Array, dtype: Any) -> jax.Array:
    """`x.astype(dtype)`, in integers. XLA may skip a cast whose result is widened again."""
    bits = _extended(x, dtype)
    return from_bits(bits + 0x7FFF + (bits >> 16 & 1) >> 16, dtype)
