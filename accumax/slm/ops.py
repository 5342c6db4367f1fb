"""The model's products and small operations, written for speed and memory on a CPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

DEVICES = "data"  # The one axis of a run's mesh.
_KEPT = "kept"
_ROW_STEPS = 8


def keep(x: jax.Array) -> jax.Array:
    """Marks a product's result for the backward pass to keep. All else is computed again."""
    return checkpoint_name(x, _KEPT)


def scan_weights(
    body: Callable[..., Any], carry: Any, weights: Any, size: int, remat: bool
) -> tuple[Any, Any]:
    """`lax.scan` of `body(carry, start, part)` over the parts of `weights` that have `size` rows.

    If `size` does not divide the rows, the last part starts early and overlaps the one before.
    """
    rows = len(jax.tree.leaves(weights)[0])

    def step(carry: Any, start: jax.Array) -> Any:
        # Sliced in here, not by `scan`, a part's gradient is added in place by a single kernel.
        cut = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
        return body(carry, start, jax.tree.map(lambda w: cut(w, start, size), weights))

    policy = None if remat else jax.checkpoint_policies.save_only_these_names(_KEPT)
    starts = np.minimum(np.arange(0, rows, size, dtype=np.int32), rows - size)
    return lax.scan(jax.checkpoint(step, prevent_cse=False, policy=policy), carry, starts)


def whole(weight: jax.Array, columns: int) -> jax.Array:
    """A weight with all its `columns`, which the devices of a `shard_map` may have divided."""
    if weight.shape[-1] == columns:
        return weight
    return lax.all_gather(weight, DEVICES, axis=weight.ndim - 1, tiled=True)


def product(spec: str, a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
    """An einsum with inputs in `dtype` and a float32 result."""
    # By default a GPU would round float32 inputs to TF32's 10 bits, and a TPU to bfloat16.
    precision = lax.Precision.HIGHEST if jnp.dtype(dtype) == jnp.float32 else None
    a, b = a.astype(dtype), b.astype(dtype)
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def linear(
    x: jax.Array, weights: list[jax.Array], dtype: str, live: jax.Array | None = None
) -> list[jax.Array]:
    """`x @ weight.T` for each weight in float32, with both passes' products taking `dtype`.

    JAX's own derivative would multiply float32 cotangents and round the weights' gradients. The
    weights are joined, because cores share one large product better than several small ones.
    With `live`, only the first `live` rows of a result may be used, and most others are skipped.
    """
    joined = jnp.concatenate(weights).astype(dtype)

    def forward(rows: int) -> jax.Array:
        return _pad(product("td,ed->te", x[:rows], joined, dtype), len(x))

    return list(lax.split(_on_enough_rows(forward, len(x), live), [len(w) for w in weights], 1))


def _linear_backward(dtype: str, saved: Any, douts: list[jax.Array]) -> Any:
    x, weights, live = saved
    joined = jnp.concatenate(weights).astype(dtype)
    dout = jnp.concatenate([part.astype(dtype) for part in douts], 1)

    def backward(rows: int) -> tuple[jax.Array, jax.Array]:
        dx = _pad(product("te,ed->td", dout[:rows], joined, dtype), len(x))
        return dx, product("te,td->ed", dout[:rows], x[:rows], dtype)

    dx, djoined = _on_enough_rows(backward, len(x), live)
    # Fused with the product, the addition to the buffer could not be done in place.
    parts = lax.split(lax.optimization_barrier(djoined), [len(w) for w in weights])
    return (
        dx.astype(x.dtype),
        [d.astype(w.dtype) for d, w in zip(parts, weights, strict=True)],
        None,
    )


linear.defvjp(
    lambda x, weights, dtype, live: (linear(x, weights, dtype, live), (x, weights, live)),
    _linear_backward,
)


def _on_enough_rows(f: Callable[[int], Any], rows: int, live: jax.Array | None) -> Any:
    """`f(n)` for an n from `live` to `rows`. Shapes are static, so a few n are compiled."""
    if live is None:
        return f(rows)
    step = -(-rows // _ROW_STEPS)
    branches = [functools.partial(f, min(n, rows)) for n in range(step, rows + step, step)]
    # On an accelerator the host would wait at each branch, which costs more than the rows do.
    return lax.platform_dependent(
        cpu=lambda: lax.switch((live - 1) // step, branches), default=branches[-1]
    )


def _pad(x: jax.Array, rows: int) -> jax.Array:
    return jnp.pad(x, ((0, rows - len(x)), (0, 0)))


def rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    x = x.astype(jnp.float32)
    scale = lax.broadcast_to_rank(scale.astype(jnp.float32), x.ndim)
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * scale


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate.astype(jnp.float32)) * up


def rotate(x: jax.Array, angles: jax.Array) -> jax.Array:
    """RoPE on `[b, t, k, g, h]`. Channel i is paired with i + h/2, as in transformers."""
    cos, sin = angles[:, :, :, None, None]
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
