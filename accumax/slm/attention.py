"""Causal grouped-query attention, over packed rows in blocks or over a cache.

Axes: b batch, k key-value heads, t and s positions, g queries per such head, h a head's channels.
The g queries of a position are laid along t, so that one product serves them all.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from accumax.slm.ops import keep, product
from accumax.slm.packing import PADDING, SHARED

_HIDDEN = -1e30  # Finite, so that a block in which a query sees no key gives no NaN.
_SCORES, _MIX, _MIX_BACK = "bkth,bksh->bkts", "bkts,bksh->bkth", "bkth,bkts->bkhs"


def _scores(q: jax.Array, k: jax.Array, visible: jax.Array) -> jax.Array:
    """`visible` is `[b, t, s]`."""
    mask = jnp.repeat(jnp.where(visible, 0, _HIDDEN), q.shape[2] // visible.shape[1], axis=1)
    return product(_SCORES, q, k, q.dtype) * q.shape[-1] ** -0.5 + mask[:, None]


def attend_to_cache(q: jax.Array, k: jax.Array, v: jax.Array, past: jax.Array) -> jax.Array:
    """Attention of `[b, k, t, g, h]` on `[b, k, s, h]`, where `past` keys precede the queries."""
    visible = jnp.arange(k.shape[2])[None] <= past + jnp.arange(q.shape[2])[:, None]
    scores = _scores(q.reshape(*q.shape[:2], -1, q.shape[-1]), k, visible[None])
    return product(_MIX, jax.nn.softmax(scores), v, q.dtype).reshape(q.shape)


def attend_fused(q: jax.Array, k: jax.Array, v: jax.Array, implementation: Any) -> jax.Array:
    """What `attend` gives without segments, by JAX's own attention."""
    b, heads, t, g, h = q.shape
    q, k, v = (x.swapaxes(1, 2).reshape(b, t, -1, h) for x in (q, k, v))
    out = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)
    return out.reshape(b, t, heads, g, h).swapaxes(1, 2)


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None, is_accelerated: bool
) -> jax.Array:
    """Attention of `[b, k, t, g, h]` on `[b, k, t, h]`, within the `segments` of a `Layout`.

    As in FlashAttention, a block of queries meets a block of keys at a time. The scores then stay
    in the processor's cache, pairs that see nothing of each other are never multiplied, and the
    memory for the backward pass grows with t, not t².
    """
    b, heads, t, _, h = q.shape
    count = -(-t // _block_size(t, is_accelerated))
    size = -(-t // count)

    def blocks(x: jax.Array, axis: int, fill: int = 0) -> jax.Array:
        missing = [(0, (count * size - t) * (i == axis)) for i in range(x.ndim)]
        x = jnp.pad(x, missing, constant_values=fill)
        x = x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])
        return jnp.moveaxis(x, axis, 0)

    queries = blocks(q, 2).reshape(count, b, heads, -1, h)
    segments = None if segments is None else blocks(segments, 1, PADDING)
    out = _attend(queries, blocks(k, 2), blocks(v, 2), segments)
    return jnp.moveaxis(out, 0, 2).reshape(b, heads, count * size, -1, h)[:, :, :t]


def _block_size(t: int, is_accelerated: bool) -> int:
    if is_accelerated:  # There the host launches kernels for each pair of blocks, so few are best.
        return 1024
    return 128 if t <= 512 else 256


def _block_scores(q: jax.Array, k: jax.Array, segments: Any, i: Any, j: Any) -> jax.Array:
    """The scores of block i of the queries against block j of the keys."""
    size = k.shape[3]
    visible = (j * size + jnp.arange(size)[None] <= i * size + jnp.arange(size)[:, None])[None]
    if segments is not None:
        asking, asked = segments[i][:, :, None], segments[j][:, None]
        visible &= (asked == asking) | (asked == SHARED)
    return _scores(q[i], k[j], visible)


def _over_pairs(visit: Any, carry: Any, count: int, segments: Any) -> Any:
    """Folds `visit(carry, i, j)` over the pairs of blocks in which some query sees some key."""
    i, j = (jnp.asarray(x, jnp.uint32) for x in np.tril_indices(count))
    pairs: Any = len(i)
    if segments is not None:
        # Segments rise along a row, so a block's first and highest tell which it holds.
        first, last = segments[..., 0], segments.max(-1)
        meet = (first[i] != PADDING) & ((first[i] <= last[j]) | (first[j] == SHARED))
        (wanted,) = jnp.nonzero(meet.any(1), size=pairs)
        i, j, pairs = i[wanted], j[wanted], meet.any(1).sum()

    def step(state: Any) -> Any:
        n, carry = state
        return n + 1, visit(carry, i[n], j[n])

    # Not a `scan`: all layers have the same masks, so JAX would store all t² of their entries.
    return lax.while_loop(lambda state: state[0] < pairs, step, (0, carry))[1]


def _put(blocks: jax.Array, i: jax.Array, block: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(blocks, block, i, 0)


def _attend_forward(q: jax.Array, k: jax.Array, v: jax.Array, segments: Any) -> Any:
    def visit(carry: Any, i: jax.Array, j: jax.Array) -> Any:
        # The softmax's sums are kept relative to the highest score so far, and fade when it rises.
        peak, total, out = (x[i] for x in carry)
        scores = _block_scores(q, k, segments, i, j)
        higher = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - higher), jnp.exp(peak - higher)
        total = fade * total + weights.sum(-1, keepdims=True)
        out = fade * out + product(_MIX, weights, v[j], q.dtype)
        return tuple(_put(x, i, new) for x, new in zip(carry, (higher, total, out), strict=True))

    zeros = jnp.zeros_like(q, jnp.float32)
    # The first visit fades this sum of 1 away. In a block of padding it stays, and avoids 0 / 0.
    start = zeros[..., :1] + _HIDDEN, zeros[..., :1] + 1, zeros
    peak, total, out = _over_pairs(visit, start, len(q), segments)
    out, log_total = keep((out / total).astype(q.dtype)), keep(peak + jnp.log(total))
    return out, (q, k, v, segments, out, log_total)


def _attend_backward(saved: Any, dout: jax.Array) -> Any:
    q, k, v, segments, out, log_total = saved
    mean = jnp.sum(dout.astype(jnp.float32) * out, -1, keepdims=True)

    def visit(carry: Any, i: jax.Array, j: jax.Array) -> Any:
        dq, dk, dv = carry
        weights = jnp.exp(_block_scores(q, k, segments, i, j) - log_total[i])
        dweights = product(_SCORES, dout[i], v[j], q.dtype)
        dscores = weights * (dweights - mean[i]) * q.shape[-1] ** -0.5
        return (
            _put(dq, i, dq[i] + product(_MIX, dscores, k[j], q.dtype)),
            _put(dk, j, dk[j] + product(_MIX_BACK, q[i], dscores, q.dtype)),
            _put(dv, j, dv[j] + product(_MIX_BACK, dout[i], weights, q.dtype)),
        )

    # dk and dv are summed transposed, so that their products transpose the smaller operand.
    zeros = tuple(jnp.zeros_like(x, jnp.float32) for x in (q, k.mT, v.mT))
    dq, dk, dv = (x.astype(q.dtype) for x in _over_pairs(visit, zeros, len(q), segments))
    return dq, dk.mT, dv.mT, None


_attend = jax.custom_vjp(lambda *args: _attend_forward(*args)[0])
_attend.defvjp(_attend_forward, _attend_backward)
