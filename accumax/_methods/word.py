"""Adam's two moments in one 32-bit word.

    bits 31-13   v without its sign: 8 bits of exponent and 11 of mantissa
    bit 12       the sign of m
    bits 11-0    the level 4096·|m| / (|m| + a·√v)

The level needs no bound on |m| / √v, so it knows nothing of β. It is finest where |m| = a·√v, and
the knee a follows that ratio as it falls over a run's first steps.

Rounding v to nearest would stall it, since it changes by about its last bit per step. So a dither
is added before both moments are cut short, and taken off again when they are read. That leaves an
error with no bias, and with half the variance of stochastic rounding.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from accumax._trees import Tree, is_inexact, map_nodes

_LEVELS = 4096
_NAN = 0x7FC00000  # As float32 bits.


class ExactMoments(NamedTuple):
    """In place of a word, for float64 and complex leaves."""

    mu: jax.Array
    nu: jax.Array


class PackedAdamState(NamedTuple):
    """What `pack_moments` keeps in place of an `optax.ScaleByAdamState`.

    Attributes:
        count: Adam's own.
        age: The steps that the words have seen, which sets their dither. Unlike `count`, it must
            not be changed.
        word: For each leaf, both moments in a `uint32`.
        mu_dtype: A zero of Adam's `mu_dtype`, if that is narrower than float32.
    """

    count: jax.Array  # type: ignore[assignment]
    age: jax.Array
    word: Tree
    mu_dtype: jax.Array | None


# Pickle stores a class under its module's name, and this one will not move.
ExactMoments.__module__ = PackedAdamState.__module__ = "accumax"


class _Code(NamedTuple):
    """The scalars that the words of one step share."""

    v_dither: jax.Array  # From 0 to 4095, in v's float32 bits.
    m_dither: jax.Array  # From 0 to 1, in levels.
    knee: jax.Array


def _code(age: jax.Array) -> _Code:
    # One step's rounding depends on the difference between its dither and the last. With a square,
    # those differences advance by an irrational part of their range, (√5 − 1)/2 for v and √2 − 1
    # for m. They then cover it evenly, and the errors of a slowly changing moment cancel.
    square = jnp.square(age.astype(jnp.uint32))
    v_dither = (square * jnp.uint32(0x4F1BBCDD) + jnp.uint32(2**31)) >> 20
    m_dither = (square * jnp.uint32(0x3504F333) + jnp.uint32(2**31)) >> 20
    knee = 0.25 + 2 * lax.rsqrt(jnp.maximum(age, 1).astype(jnp.float32))
    return _Code(v_dither, (m_dither.astype(jnp.float32) + 0.5) / 4096, knee)


def _float(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _rough_root(top: jax.Array) -> jax.Array:
    """√v to within 6%, by halving its exponent. It only has to be the same both ways."""
    return _float((top << 11) + jnp.uint32(0x1FC00000))


@jax.jit(inline=True)  # Traced once for each shape, not for each leaf.
def _decode(word: jax.Array, code: _Code) -> tuple[jax.Array, jax.Array]:
    top, level = word >> 13, (word & 0xFFF).astype(jnp.int32).astype(jnp.float32)
    v = _float((top << 12) + (2048 - code.v_dither))
    level = jnp.where(level > 0, level + (0.5 - code.m_dither), 0)  # So that 0 stays 0.
    size = code.knee * _rough_root(top) * level / (_LEVELS - level)
    return _float(lax.bitcast_convert_type(size, jnp.uint32) | (word >> 12 << 31)), v


@jax.custom_jvp
def _encode(m: jax.Array, v: jax.Array, code: _Code) -> jax.Array:
    size = jnp.abs(m)
    bits = lax.bitcast_convert_type(jnp.clip(v, 2.0**-125, 2.0**126), jnp.uint32)
    # A NaN in either moment must outlive the step, as it does in optax.
    bits = jnp.where((size < jnp.inf) & ~jnp.isnan(v), bits, jnp.uint32(_NAN))
    top = (bits + code.v_dither) >> 12
    level = _LEVELS * (size / (size + code.knee * _rough_root(top))) + code.m_dither
    level = jnp.where(level < _LEVELS - 1, level, _LEVELS - 1).astype(jnp.int32)
    sign = lax.bitcast_convert_type(m, jnp.uint32) >> 31
    return top << 13 | sign << 12 | level.astype(jnp.uint32)


@_encode.defjvp
def _refuse_derivative(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "`pack_moments` and `gated_adam` keep their moments in integers, so they have no "
        "derivative. Differentiate through `accumax.accumulate(optax.adam(...), every)` instead."
    )


_encode_once = jax.jit(_encode)  # Traced once for each shape, not for each leaf.


def pack(adam: optax.ScaleByAdamState, age: jax.Array) -> PackedAdamState:
    code = _code(age)

    def word(m: jax.Array, v: jax.Array) -> Any:
        if not is_inexact(m) or max(m.dtype.itemsize, v.dtype.itemsize) > 4:
            return ExactMoments(m, v)
        return _encode_once(m.astype(jnp.float32), v.astype(jnp.float32), code)

    narrow = [m.dtype for m in jax.tree.leaves(adam.mu) if m.dtype.itemsize < 4]
    mu_dtype = jnp.zeros([], narrow[0]) if narrow else None
    return PackedAdamState(adam.count, age, jax.tree.map(word, adam.mu, adam.nu), mu_dtype)


def unpack(state: PackedAdamState) -> optax.ScaleByAdamState:
    code = _code(state.age)

    def moments(word: Any) -> ExactMoments:
        if isinstance(word, ExactMoments):
            return word
        if word.dtype != jnp.uint32:
            raise TypeError(
                f"Adam's packed moments have been cast to {word.dtype}, which destroys them. Keep "
                "the dtypes that `init` gave the state."
            )
        m, v = _decode(word, code)
        return ExactMoments(m if state.mu_dtype is None else m.astype(state.mu_dtype.dtype), v)

    pairs = jax.tree.map(moments, state.word, is_leaf=lambda x: isinstance(x, ExactMoments))
    mu, nu = (map_nodes(lambda pair, i=i: pair[i], pairs, ExactMoments) for i in (0, 1))  # type: ignore[misc]
    return optax.ScaleByAdamState(state.count, mu, nu)


def unpacked(state: optax.OptState) -> optax.OptState:
    """`state` as plain optax would hold it."""
    return map_nodes(unpack, state, PackedAdamState)


def packed_like(plain: optax.OptState, old: optax.OptState) -> optax.OptState:
    """`plain`, with its Adam states packed where those of `old` are."""

    def repack(old: Any, new: Any) -> Any:
        if not isinstance(old, PackedAdamState):
            return new
        # With the same dither, moments that a wrapper has left alone get the same words again.
        return pack(new, old.age + (new.count != old.count))

    return jax.tree.map(repack, old, plain, is_leaf=lambda x: isinstance(x, PackedAdamState))
