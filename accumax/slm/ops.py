"""The model's operations, with backward passes written for speed and memory on a CPU."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

# Marks what a backward pass keeps: the results of products. All else is cheap to compute again.
_KEPT = "kept"
_QUERY_BLOCK, _MOST_BLOCKS = 128, 4


def scan_weights(body: Callable[..., Any], carry: Any, weights: Any, size: int, remat: bool) -> Any:
    """`lax.scan` of `body(carry, i, part)` over the parts of `weights` that have `size` rows."""
    count = len(jax.tree.leaves(weights)[0]) // size

    def step(carry: Any, i: jax.Array) -> Any:
        # Sliced in here, not by `scan`, a part's gradient is added in place by a single kernel.
        cut = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
        return body(carry, i, jax.tree.map(lambda w: cut(w, i * size, size), weights))

    policy = None if remat else jax.checkpoint_policies.save_only_these_names(_KEPT)
    return lax.scan(
        jax.checkpoint(step, prevent_cse=False, policy=policy), carry, jnp.arange(count)
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(spec: str, dtype: Any, a: jax.Array, b: jax.Array) -> jax.Array:
    """An einsum with inputs in `dtype` and a float32 result, forwards and backwards.

    JAX's own derivative would multiply float32 cotangents and round the weights' gradient.
    """
    return jnp.einsum(spec, a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


def _product_backward(spec: str, dtype: Any, saved: Any, dout: jax.Array) -> Any:
    (a, b), (x, y, out) = saved, spec.replace("->", ",").split(",")
    da = _product(f"{out},{y}->{x}", dtype, dout, b)
    # Fused with the product, the addition to the buffer could not be done in place.
    db = lax.optimization_barrier(_product(f"{out},{x}->{y}", dtype, dout, a))
    return da.astype(a.dtype), db.astype(b.dtype)


_product.defvjp(lambda spec, dtype, a, b: (_product(spec, dtype, a, b), (a, b)), _product_backward)


def linear(x: jax.Array, weight: jax.Array, dtype: str, out: str) -> jax.Array:
    return checkpoint_name(_product("td,ed->te", dtype, x, weight).astype(out), _KEPT)


def rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * scale.reshape(1, -1)


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate.astype(jnp.float32)) * up


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """RoPE on `[n, t, g, h]`. Channel i is paired with i + h/2, as in transformers."""
    cos, sin = angles[:, None, :, None]
    first, second = jnp.split(x, 2, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


def attend(queries: jax.Array, keys: jax.Array, values: jax.Array, past: Any = None) -> jax.Array:
    """Causal attention of `[n, t, g, h]` on `[n, s, h]`, where `past` keys precede the queries."""
    n, t, g, h = queries.shape
    blocks = max(min(t // _QUERY_BLOCK, _MOST_BLOCKS), 1) if past is None else 1
    results = []
    for start, stop in itertools.pairwise(t * i // blocks for i in range(blocks + 1)):
        # In blocks, so that most of the keys that the mask would hide are never multiplied.
        seen = stop if past is None else keys.shape[1]
        positions = jnp.arange(start * g, stop * g) // g + (0 if past is None else past)
        mask = jnp.where(jnp.arange(seen)[None] <= positions[:, None], 0, -1e30)[None]
        block = queries[:, start:stop].reshape(n, -1, h)
        results.append(_attend(block, keys[:, :seen], values[:, :seen], mask))
    return jnp.concatenate(results, axis=1).reshape(queries.shape)


def _attend_forward(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> Any:
    scores = _product("nth,nsh->nts", q.dtype, q, k) * q.shape[-1] ** -0.5 + mask
    weights = checkpoint_name(jax.nn.softmax(scores).astype(q.dtype), _KEPT)
    out = checkpoint_name(_product("nts,nsh->nth", q.dtype, weights, v).astype(q.dtype), _KEPT)
    return out, (q, k, v, weights, out)


def _attend_backward(saved: Any, dout: jax.Array) -> Any:
    q, k, v, weights, out = saved
    mean = jnp.sum(dout.astype(jnp.float32) * out, -1, keepdims=True)
    dscores = weights * (_product("nth,nsh->nts", q.dtype, dout, v) - mean) * q.shape[-1] ** -0.5
    dq = _product("nts,nsh->nth", q.dtype, dscores, k)
    dk = _product("nts,nth->nsh", q.dtype, dscores, q)
    dv = _product("nts,nth->nsh", q.dtype, weights, dout)
    return *(x.astype(q.dtype) for x in (dq, dk, dv)), None


_attend = jax.custom_vjp(lambda *args: _attend_forward(*args)[0])
_attend.defvjp(_attend_forward, _attend_backward)


def _reduce_forward(logits: jax.Array, targets: jax.Array) -> Any:
    """Each row's log-sum-exp, and its target's logit, or 0 if the target is in another chunk."""
    total = checkpoint_name(jax.nn.logsumexp(logits, -1), _KEPT)
    hit = jnp.take_along_axis(
        logits, targets[:, None], 1, fill_value=0, wrap_negative_indices=False
    )
    return (total, hit[:, 0]), (logits, total, targets)


def _reduce_backward(saved: Any, douts: Any) -> Any:
    (logits, total, targets), (dtotal, dhit) = saved, douts
    hit = jnp.arange(logits.shape[1])[None] == targets[:, None]
    return jnp.exp(logits - total[:, None]) * dtotal[:, None] + hit * dhit[:, None], None


reduce_logits = jax.custom_vjp(lambda *args: _reduce_forward(*args)[0])
reduce_logits.defvjp(_reduce_forward, _reduce_backward)
