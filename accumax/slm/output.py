"""The output layer and its cross-entropy, a chunk of the vocabulary at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from accumax.slm.ops import keep, linear, scan_weights

# On an accelerator a small chunk would leave most cores idle.
_VOCABULARY_CHUNK, _ACCELERATED_CHUNK = 2048, 16384


def logits(x: jax.Array, head: jax.Array) -> jax.Array:
    """Float32 logits, `[rows, v]`."""
    if head.dtype == jnp.float32:
        return linear(x, [head], "float32")[0]
    # Converted whole, a frozen half-precision head would take twice its size again.
    size = _chunk_size(len(head), _VOCABULARY_CHUNK)

    def chunk(out: jax.Array, start: jax.Array, rows: jax.Array) -> tuple[jax.Array, None]:
        return lax.dynamic_update_slice_in_dim(out, linear(x, [rows], "float32")[0], start, 1), None

    return scan_weights(chunk, jnp.zeros((len(x), len(head)), jnp.float32), head, size, False)[0]


def cross_entropy(
    x: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    counted: jax.Array | None,
    dtype: str,
    remat: bool,
    is_accelerated: bool,
) -> jax.Array:
    """Each row's loss in nats, or 0 where it is not `counted`.

    In chunks the logits stay in the processor's cache, and the head's gradient is never held whole.
    """
    size = _chunk_size(len(head), _ACCELERATED_CHUNK if is_accelerated else _VOCABULARY_CHUNK)
    if counted is None:
        return _cross_entropy(x, head, targets, None, dtype, remat, size)
    # With the rows that count in front, the products can stop after them.
    live = counted.sum()
    place = jnp.where(counted, jnp.cumsum(counted), live + jnp.cumsum(~counted)) - 1
    order = jnp.argsort(place)
    losses = _cross_entropy(x[order], head, targets[order], live, dtype, remat, size)
    return jnp.where(counted, losses[place], 0)


def _cross_entropy(
    x: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    live: jax.Array | None,
    dtype: str,
    remat: bool,
    size: int,
) -> jax.Array:
    def chunk(done: jax.Array, start: jax.Array, rows: jax.Array) -> tuple[jax.Array, Any]:
        scores = linear(x, [rows], dtype, live)[0]
        if len(head) % size:  # The last chunk then repeats some tokens of the one before.
            scores = jnp.where(start + jnp.arange(size)[None] < done, -jnp.inf, scores)
        return start + size, _reduce(scores, jnp.where(targets < done, -1, targets - start), dtype)

    _, (totals, hits) = scan_weights(chunk, jnp.int32(0), head, size, remat)
    return jax.nn.logsumexp(totals, 0) - hits.sum(0)


def _chunk_size(vocabulary: int, most: int) -> int:
    """Equal chunks of at most `most` tokens, in whole vectors of 16."""
    count = -(-vocabulary // most)
    return min(-(-vocabulary // (16 * count)) * 16, vocabulary)


def _reduce_forward(logits: jax.Array, targets: jax.Array, dtype: str) -> Any:
    """Each row's log-sum-exp, and its target's logit, or 0 if the target is in another chunk."""
    peak = logits.max(-1)
    odds = jnp.exp(logits - peak[:, None])
    total = odds.sum(-1)
    hit = jnp.take_along_axis(
        logits, targets[:, None], 1, fill_value=0, wrap_negative_indices=False
    )[:, 0]
    # The backward products round the odds anyway. Only the target's is kept exactly, since what it
    # lacks to 1 is the gradient.
    saved = keep(odds.astype(dtype)), keep(jnp.exp(hit - peak)), keep(total), targets
    return (peak + jnp.log(total), hit), saved


def _reduce_backward(dtype: str, saved: Any, douts: Any) -> Any:
    (odds, own, total, targets), (dtotal, dhit) = saved, douts
    is_target = jnp.arange(odds.shape[1])[None] == targets[:, None]
    scale = dtotal / total
    return jnp.where(is_target, (own * scale + dhit)[:, None], odds * scale[:, None]), None


_reduce = jax.custom_vjp(lambda *args: _reduce_forward(*args)[0], nondiff_argnums=(2,))
_reduce.defvjp(_reduce_forward, _reduce_backward)
