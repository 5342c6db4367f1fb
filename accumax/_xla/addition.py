"""The one place where a gradient, or a part of one, is added to a sum."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from accumax._trees import Scalar, cast_like, scaled, widened
from accumax._xla.dither import GOLDEN, bits_of, noise, to_bfloat16
from accumax._xla.gates import Gate, masked
from accumax._xla.sharding import place_like


@dataclasses.dataclass(frozen=True)
class Addition:
    """Adds `factor` times a gradient. Unless `keep`, it adds zeros, even if the gradient is NaN."""

    factor: Scalar = 1.0
    keep: Gate = True
    salt: Any = 0  # For the dither of a bfloat16 sum. It must differ between micro-steps.

    @property
    def is_plain(self) -> bool:
        """Whether a gradient is known to be added as it is."""
        return self.keep is True and isinstance(self.factor, float) and self.factor == 1

    def term(self, gradient: jax.Array) -> jax.Array:
        return (
            widened(gradient) if self.is_plain else masked(self.keep, scaled(self.factor, gradient))
        )

    def __call__(self, total: jax.Array, gradient: jax.Array) -> jax.Array:
        term = place_like(self.term(gradient), total)
        new = widened(total) + term
        if total.dtype == jnp.bfloat16 and new.dtype == jnp.float32:
            # Rounded to nearest, a sum would stop growing at 256 times its terms. With the term's
            # bits in the noise, two additions in one micro-step round apart.
            return to_bfloat16(new, noise(term, self.salt) + bits_of(term) * jnp.uint32(GOLDEN))
        return cast_like(new, total)

    def scattered(
        self, total: jax.Array, indices: jax.Array, rows: jax.Array, options: dict[str, Any]
    ) -> jax.Array | None:
        """`total` after a `scatter_add` with these `options`, or `None` if that cannot be done."""
        numbers, mode = options["dimension_numbers"], options["mode"]
        if total.dtype != jnp.bfloat16:
            hints = {name: options[name] for name in ("indices_are_sorted", "unique_indices")}
            rows = self.term(rows).astype(total.dtype)
            return lax.scatter_add(total, indices, rows, numbers, mode=mode, **hints)
        # A scatter would round each of its additions to nearest. An embedding's rows can be summed
        # first, and then be added like any other part.
        by_row = tuple(range(indices.ndim - 1, rows.ndim)), (0,), (0,), (), ()
        if numbers != by_row or rows.shape[indices.ndim - 1 :] != total.shape[1:]:
            return None
        ids, count = indices.ravel().astype(int), len(total)
        ids = jnp.clip(ids, 0, count - 1) if mode == lax.GatherScatterMode.CLIP else ids
        ids = jnp.where(ids < 0, count, ids)
        ids, inverse = jnp.unique(ids, return_inverse=True, size=ids.size, fill_value=count)
        sums = jax.ops.segment_sum(widened(rows).reshape(-1, *total.shape[1:]), inverse, ids.size)
        return total.at[ids].set(self(total.at[ids].get(mode="clip"), sums), mode="drop")
