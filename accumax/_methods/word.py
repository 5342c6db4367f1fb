"""Adam's two moments in one word of 32, 24 or 16 bits.

From its highest bit down, a word holds

    v without its sign: 8 bits of exponent, and 11, 7 or 1 of mantissa
    the sign of m
    the level N·|m| / (|m| + a·√v), for N of 4096, 256 or 64

The level needs no bound on |m| / √v, so it knows nothing of β. It is finest where |m| = a·√v, and
the knee a follows that ratio as it falls over a run's first steps.

Rounding v to nearest would stall it, since it changes by about its last bit per step. So a dither
is added before both moments are cut short, and taken off again when they are read. That leaves an
error with no bias, and with half the variance of stochastic rounding. At 16 bits a step of the code
is far larger than a moment's change, and taking the dither off would add noise of that size. There
each moment is rounded to one of its two neighbours, without bias in its value.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from accumax._trees import Tree, is_inexact, map_nodes
from accumax._xla.dither import bits_of, from_bits, hashed, noise

# For each width, the bits that v loses and the bits of the level.
WIDTHS = {32: (12, 12), 24: (16, 8), 16: (22, 6)}
_NAN = 0x7FC00000  # As float32 bits.
_AGE_BITS = 26


class ExactMoments(NamedTuple):
    """In place of a word, for float64 and complex leaves."""

    mu: jax.Array
    nu: jax.Array


class SplitWords(NamedTuple):
    """Words of 24 bits, as two trees: their high bits in `uint16`, and the rest in `uint8`."""

    high: Tree
    low: Tree


class PackedAdamState(NamedTuple):
    """What `pack_moments` keeps in place of an `optax.ScaleByAdamState`.

    Attributes:
        count: Adam's own.
        age: In its low 26 bits, the steps that the words have seen, which set their dither. Above
            those, the octaves by which their knee has moved. It must not be changed.
        word: For each leaf, both moments in a `uint32` or a `uint16`; or `SplitWords`.
        mu_dtype: A zero of Adam's `mu_dtype`, if that is narrower than float32.
    """

    count: jax.Array  # type: ignore[assignment]
    age: jax.Array
    word: Tree
    mu_dtype: jax.Array | None

    def as_plain(self) -> optax.ScaleByAdamState:
        return unpack(self)

    def holding(self, adam: optax.ScaleByAdamState, *, adapts: bool = False) -> "PackedAdamState":
        # With the same dither, moments that a wrapper has left alone get the same words again.
        return pack(adam, self.age + (adam.count != self.count), _width(self.word), adapts=adapts)


# Pickle stores a class under its module's name, and this one will not move.
ExactMoments.__module__ = SplitWords.__module__ = PackedAdamState.__module__ = "accumax"


class _Code(NamedTuple):
    """The scalars that the words of one step share."""

    v_dither: jax.Array  # In v's float32 bits.
    m_dither: jax.Array  # From 0 to 1, in levels.
    knee: jax.Array
    steps: jax.Array


def _code(age: jax.Array, width: int) -> _Code:
    steps = (age & 2**_AGE_BITS - 1).astype(jnp.uint32)
    # One step's rounding depends on the difference between its dither and the last. With a square,
    # those differences advance by an irrational part of their range, (√5 − 1)/2 for v and √2 − 1
    # for m. They then cover it evenly, and the errors of a slowly changing moment cancel.
    square = jnp.square(steps)
    v_dither = (square * jnp.uint32(0x4F1BBCDD) + jnp.uint32(2**31)) >> 32 - WIDTHS[width][0]
    m_dither = (square * jnp.uint32(0x3504F333) + jnp.uint32(2**31)) >> 20
    knee = 0.25 + 2 * lax.rsqrt(jnp.maximum(steps, 1).astype(jnp.float32))
    knee *= from_bits(127 + (age >> _AGE_BITS) << 23)
    return _Code(v_dither, (m_dither.astype(jnp.float32) + 0.5) / 4096, knee, steps)


def _rough_root(v_bits: jax.Array) -> jax.Array:
    """√v to within 6%, by halving its exponent. It only has to be the same both ways."""
    return from_bits((v_bits >> 1) + jnp.uint32(0x1FC00000))


@functools.partial(jax.jit, static_argnums=2, inline=True)  # Traced once for each shape.
def _decode(word: jax.Array, code: _Code, width: int) -> tuple[jax.Array, jax.Array]:
    lost, bits = WIDTHS[width]
    v = cut = word >> bits + 1 << lost
    level = (word & 2**bits - 1).astype(jnp.int32).astype(jnp.float32)
    if width > 16:
        v += 2 ** (lost - 1) - code.v_dither
        level = jnp.where(level > 0, level + (0.5 - code.m_dither), 0)  # So that 0 stays 0.
    size = code.knee * _rough_root(cut) * level / (2**bits - level)
    return from_bits(bits_of(size) | (word >> bits << 31)), from_bits(v)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _encode(m: jax.Array, v: jax.Array, code: _Code, width: int) -> jax.Array:
    (lost, bits), size = WIDTHS[width], jnp.abs(m)
    v_dither, m_dither, levels = code.v_dither, code.m_dither, 2**bits
    if width == 16:  # Each entry has its own dither, or all would take their large steps together.
        own = noise(v, code.steps)
        v_dither, m_dither = own >> 32 - lost, (hashed(own) >> 8) * 2.0**-24
    # A NaN in either moment must outlive the step, as it does in optax.
    v_bits = bits_of(jnp.clip(v, 2.0**-125, 2.0**126))
    top = jnp.where((size < jnp.inf) & ~jnp.isnan(v), v_bits, jnp.uint32(_NAN)) + v_dither >> lost
    level = levels * (size / (size + code.knee * _rough_root(top << lost)))
    if (
        width == 16
    ):  # The way from one level to the next, as a part of the way between their values.
        below = jnp.floor(level)
        level = below + (level - below) * (levels - below - 1) / (levels - level)
    level += m_dither.astype(jnp.float32)
    level = jnp.where(level < levels - 1, level, levels - 1).astype(jnp.int32)
    return top << bits + 1 | bits_of(m) >> 31 << bits | level.astype(jnp.uint32)


@_encode.defjvp
def _refuse_derivative(width: int, primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "`pack_moments` and `gated_adam` keep their moments in integers, so they have no "
        "derivative. Differentiate through `accumax.accumulate(optax.adam(...), every)` instead."
    )


_encode_once = jax.jit(_encode, static_argnums=3)  # Traced once for each shape, not for each leaf.


def _is_packed(m: jax.Array, v: jax.Array) -> bool:
    return is_inexact(m) and max(m.dtype.itemsize, v.dtype.itemsize) <= 4


def _with_moved_knee(adam: optax.ScaleByAdamState, age: jax.Array) -> jax.Array:
    """`age`, with the knee moved to the ratios |m| / √v if they are far from it.

    The update's squared error is least at the fourth root of their mean fourth power.
    """
    age &= 2**_AGE_BITS - 1
    knee, total, count = _code(age, 32).knee, jnp.zeros([], jnp.float32), 1
    for m, v in zip(jax.tree.leaves(adam.mu), jax.tree.leaves(adam.nu), strict=True):
        if _is_packed(m, v):
            size, root = jnp.abs(m) / knee, jnp.sqrt(v)
            # A large ratio counts only as far as Adam's usual ε lets it reach the update.
            ratio = jnp.minimum(size / (root + 1e-30), jnp.maximum(size / (root + 1e-8), 1))
            total, count = total + jnp.sum(jnp.minimum(ratio, 2.0**20) ** 4), count + m.size
    octaves = jnp.where(total > 0, jnp.clip(jnp.log2(total / float(count)) / 4, -30, 30), 0)
    # Ratios that have grown so far were small once, and their errors from then grow with them.
    octaves = jnp.minimum(octaves, octaves / 2)
    return age | jnp.where(abs(octaves) > 2, jnp.round(octaves), 0).astype(jnp.int32) << _AGE_BITS


def pack(
    adam: optax.ScaleByAdamState, age: jax.Array, width: int = 32, *, adapts: bool = False
) -> PackedAdamState:
    """`adapts` costs one more pass. It is for moments whose ratio may be far from Adam's usual."""
    age = _with_moved_knee(adam, age) if adapts else age & 2**_AGE_BITS - 1
    code = _code(age, width)

    def word(m: jax.Array, v: jax.Array) -> Any:
        if not _is_packed(m, v):
            return ExactMoments(m, v)
        return _encode_once(m.astype(jnp.float32), v.astype(jnp.float32), code, width)

    def cut(shift: int, dtype: Any, exact: Any = lambda x: x) -> Tree:
        return _each(lambda x: exact(x) if _is_exact(x) else (x >> shift).astype(dtype), words)

    words = jax.tree.map(word, adam.mu, adam.nu)
    if width == 24:
        words = SplitWords(cut(8, jnp.uint16), cut(0, jnp.uint8, lambda _: optax.MaskedNode()))
    elif width == 16:
        words = cut(0, jnp.uint16)
    narrow = [m.dtype for m in jax.tree.leaves(adam.mu) if m.dtype.itemsize < 4]
    return PackedAdamState(adam.count, age, words, jnp.zeros([], narrow[0]) if narrow else None)


def unpack(state: PackedAdamState) -> optax.ScaleByAdamState:
    width = _width(state.word)
    code = _code(state.age, width)

    def moments(word: Any, low: Any = None) -> ExactMoments:
        if _is_exact(word):
            return word
        word = word.astype(jnp.uint32)
        m, v = _decode(word if low is None else word << 8 | low, code, width)
        return ExactMoments(m if state.mu_dtype is None else m.astype(state.mu_dtype.dtype), v)

    pairs = _each(moments, *(state.word if width == 24 else [state.word]))
    mu, nu = (map_nodes(lambda pair, i=i: pair[i], pairs, ExactMoments) for i in (0, 1))  # type: ignore[misc]
    return optax.ScaleByAdamState(state.count, mu, nu)


def _width(words: Tree) -> int:
    leaves = jax.tree.leaves(words, is_leaf=_is_exact)
    dtypes = {x.dtype.name for x in leaves if not _is_exact(x)}
    if isinstance(words, SplitWords) and dtypes <= {"uint16", "uint8"}:
        return 24
    if dtypes - {"uint32"} and dtypes != {"uint16"}:
        raise TypeError(
            f"Adam's packed moments have been cast to {', '.join(sorted(dtypes))}, which destroys "
            "them. Keep the dtypes that `init` gave the state."
        )
    return 16 if dtypes == {"uint16"} else 32


def _is_exact(x: Any) -> bool:
    return isinstance(x, ExactMoments)


def _each(fn: Any, *trees: Tree) -> Tree:
    return jax.tree.map(fn, *trees, is_leaf=_is_exact)
