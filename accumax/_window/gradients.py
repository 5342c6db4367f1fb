"""Reading a micro-gradient: its shapes, its dtypes and its share of the window."""

from typing import Any

import jax
import jax.numpy as jnp

from accumax._trees import Scalar, Tree, differentiated, is_inexact, is_number, sum_dtype


def share(weight: Scalar, total: Scalar) -> jax.Array:
    """`weight / total`, and 0 if there is no total."""
    return jnp.where(total != 0, weight / jnp.where(total != 0, total, 1), 0)


def read_gradients(grads: Tree, params: Tree, shapes: Tree) -> tuple[Tree, Tree]:
    """The gradients ready to be summed, and zeros of the dtypes that an optimizer should see.

    `None` and `float0` stand for zeros. Half-precision gradients of float32 parameters keep the
    precision of their sum.
    """

    def widen(path: Any, shape: jax.Array, g: Any) -> jax.Array:
        if g is None or not is_number(g):
            return jnp.zeros_like(shape, sum_dtype(shape))
        if jnp.shape(g) != shape.shape:
            raise ValueError(
                f"The gradient{jax.tree_util.keystr(path)} has shape {jnp.shape(g)}, but its "
                f"parameter has {shape.shape}. Pass the gradient of the micro-batch's mean loss."
            )
        return jnp.asarray(g, sum_dtype(g))

    def seen(shape: jax.Array, g: Any, p: Any) -> jax.Array:
        known = [x for x in (g, p) if x is not None and is_number(x)]
        floats = [x for x in known if is_inexact(x)]
        return jnp.zeros_like(shape, jnp.result_type(*(floats or known[:1] or [shape])))

    others = grads if params is None else differentiated(params)
    return jax.tree.map_with_path(widen, shapes, grads), jax.tree.map(seen, shapes, grads, others)
