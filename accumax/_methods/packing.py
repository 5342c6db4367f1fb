"""Adam's second moment and a rough copy of its first, in 32 bits.

    bits 31-12   v without its sign: 8 bits of exponent and 12 of mantissa
    bits 11-0    a signed code c, for the anchor m̂ = c·|c|·R·√v / 2047²

R bounds |m| / √v. The square spends the code's resolution on small momenta.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from accumax._trees import Scalar

_LEVELS = 2047


def bound(b1: Scalar, b2: Scalar) -> jax.Array:
    """R, the largest |m| / √v that Adam's uncorrected moments can reach (Cauchy–Schwarz)."""
    return jnp.asarray((1 - b1) / jnp.sqrt((1 - b2) * (1 - b1**2 / b2)), jnp.float32)


@jax.jit(inline=True)  # Traced once for each shape, not for each leaf.
def unpack(word: jax.Array, bound: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The anchor m̂ and v."""
    v = lax.bitcast_convert_type(word >> 12 << 11, jnp.float32)
    code = (lax.bitcast_convert_type(word << 20, jnp.int32) >> 20).astype(jnp.float32)
    return code * jnp.abs(code) * (bound / _LEVELS**2) * jnp.sqrt(v), v


@jax.custom_jvp
@jax.jit
def pack(m: jax.Array, v: jax.Array, bound: jax.Array, seed: jax.Array) -> jax.Array:
    """Rounds both moments stochastically, since rounding v to nearest would stall it."""
    noise = _noise(m.shape, seed)
    bits = lax.bitcast_convert_type(jnp.clip(v, 2.0**-126, 2.0**126), jnp.uint32)
    top = jnp.where(jnp.isnan(v), jnp.uint32(0xFF800), (bits + (noise >> 21)) >> 11)
    v = lax.bitcast_convert_type(top << 11, jnp.float32)

    level = jnp.sqrt(jnp.abs(m) / (jnp.sqrt(v) * (bound / _LEVELS**2)))
    level = level + (noise & 0xFFFF).astype(jnp.int32).astype(jnp.float32) * 2.0**-16
    size = jnp.where(level < _LEVELS, level, _LEVELS).astype(jnp.int32)
    code = lax.bitcast_convert_type(jnp.where(m < 0, -size, size), jnp.uint32)
    return (top << 12) | (code & 0xFFF)


@pack.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "gated_adam keeps its moments in integers, so it has no derivative. "
        "Differentiate through `accumax.accumulate(optax.adam(...), every)` instead."
    )


def _noise(shape: tuple[int, ...], seed: jax.Array) -> jax.Array:
    """32 hashed bits per element. A plain counter would lock onto periodic gradients."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):  # Per axis, since a reshape would undo the sharding.
        index = index * jnp.uint32(size) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return _mix(index + _mix(seed.astype(jnp.uint32)))


def _mix(x: jax.Array) -> jax.Array:
    # The shifts and multipliers are those of MurmurHash3's finaliser (Austin Appleby).
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * jnp.uint32(multiplier)
    return x ^ (x >> 16)
