"""Window means of scalar extra arguments, such as `value=`.

`init` cannot know their names, and state cannot grow. So it holds a small table with a row per
argument: a tag made from the name, the weighted sum and the weight.
"""

import zlib
from typing import Any

import jax
import jax.numpy as jnp

from accumax._trees import Scalar

ROWS = 8
SIZE = ROWS * 3


def record(
    table: jax.Array, extras: dict[str, Any], weight: Scalar
) -> tuple[jax.Array, dict[str, Any]]:
    """Adds the scalars of `extras` to `table`, and replaces each with its mean so far."""
    leaves, structure = jax.tree.flatten_with_path(extras)
    if (count := sum(_is_real_scalar(x) for _, x in leaves)) > ROWS:
        raise ValueError(
            f"At most {ROWS} scalar extra arguments can be averaged over a window, but there are "
            f"{count}. Pass those that need no averaging as one array."
        )
    table, means = table.reshape(ROWS, 3), []
    for path, x in leaves:
        if _is_real_scalar(x):
            # 24 bits are exact in float32, and 0 marks a free row.
            tag = zlib.crc32(jax.tree_util.keystr(path).encode()) % (2**24 - 1) + 1
            row = jnp.argmax((table[:, 0] == tag) | (table[:, 0] == 0))
            total = table[row, 1] + weight * jnp.where(weight != 0, x, 0).astype(table.dtype)
            seen = table[row, 2] + weight
            table = table.at[row].set(jnp.array([tag, total, seen], table.dtype))
            dtype = jnp.result_type(x, float)
            x = (total / jnp.where(seen != 0, seen, 1)).astype(dtype)
        means.append(x)
    return table.ravel(), jax.tree.unflatten(structure, means)


def _is_real_scalar(x: Any) -> bool:
    return (
        isinstance(x, jax.Array)
        and x.ndim == 0
        and any(jax.dtypes.issubdtype(x.dtype, kind) for kind in (jnp.floating, jnp.integer))
    )
