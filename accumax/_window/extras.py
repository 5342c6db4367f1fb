"""Scalars that are summed over a window, such as the `value=` that some optimizers take.

`init` cannot know their names, and state cannot grow. So it holds a small table with a row for each
name.
"""

import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from accumax._trees import Scalar, is_inexact, ratio

ROWS = 8


class Table(NamedTuple):
    tags: jax.Array  # A hash of each row's name. 0 marks a free row.
    sums: jax.Array  # Σ w·x
    seen: jax.Array  # Σ w

    @classmethod
    def empty(cls) -> "Table":
        return cls(jnp.zeros(ROWS, jnp.int32), jnp.zeros(ROWS, float), jnp.zeros(ROWS, float))

    def add(self, name: str, x: Scalar, weight: Scalar, how: str) -> tuple["Table", jax.Array]:
        """Records `x`. Also returns the "mean", "sum", "max" or "min" of its row so far."""
        is_count = how != "mean" and not is_inexact(x)
        tag = zlib.crc32((name + "#" * is_count).encode()) % (2**24 - 1) + 1
        mine = jnp.arange(ROWS) == jnp.argmax((self.tags == tag) | (self.tags == 0))
        combine: Any = {"sum": jnp.add, "max": jnp.maximum, "min": jnp.minimum}.get(how)
        if is_count:
            # Float32 holds only 24 bits, so a row keeps an integer as its high and its low part.
            old, x = self.sums.astype(int) * 2**16 + self.seen.astype(int), jnp.asarray(x, int)
            result = jnp.where(self.tags == 0, x, combine(old, x))
            sums, seen = jnp.divmod(result, 2**16)
        else:
            x, weight = (jnp.asarray(value, self.sums.dtype) for value in (x, weight))
            seen = self.seen + weight
            if how == "mean":
                sums = self.sums + weight * jnp.where(weight != 0, x, 0)
                result = ratio(sums, seen, jnp.nan)
            else:
                result = sums = jnp.where(self.tags == 0, x, combine(self.sums, x))
        new: Any = zip((tag, sums, seen), self, strict=True)
        return Table(*(jnp.where(mine, row, others) for row, others in new)), jnp.sum(
            result, where=mine
        )


def record(table: Table, extras: dict[str, Any], weight: Scalar) -> tuple[Table, dict[str, Any]]:
    """Adds the scalar floats of `extras` to `table`, and replaces each with its mean so far."""
    if isinstance(extras.get("value"), int):  # A loss that happens to be whole is still a float.
        extras = extras | {"value": float(extras["value"])}
    leaves, structure = jax.tree.flatten_with_path(extras)
    check_room(sum(_is_scalar_float(x) for _, x in leaves))
    means = []
    for path, x in leaves:
        if _is_scalar_float(x):
            table, mean = table.add(jax.tree_util.keystr(path), x, weight, "mean")
            x = mean.astype(jnp.result_type(x))
        means.append(x)
    return table, jax.tree.unflatten(structure, means)


def check_room(count: int) -> None:
    if count > ROWS:
        raise ValueError(
            f"At most {ROWS} scalars can be averaged over a window, but there are {count}. Pass "
            "those that need no averaging as one array."
        )


def _is_scalar_float(x: Any) -> bool:
    numeric = isinstance(x, jax.Array | np.ndarray | np.floating | float)
    return numeric and not np.ndim(x) and jax.dtypes.issubdtype(jax.typeof(x).dtype, jnp.floating)
