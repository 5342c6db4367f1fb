"""Reading a micro-gradient: its shapes, its dtypes, and the leaves that take no part."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from accumax._trees import (
    Tree,
    all_finite,
    differentiated,
    find,
    is_absent,
    is_inexact,
    is_number,
    sum_dtype,
)
from accumax._xla.graph import influences


def read_gradients(grads: Tree, buffer: Tree) -> Tree:
    """`grads`, ready to be added to `buffer`. `None` and `float0` stand for zeros."""

    def read(path: Any, held: Any, g: Any) -> Any:
        if is_absent(held):
            return held
        if g is None or not is_number(g):
            return jnp.zeros_like(held, sum_dtype(held))
        if jnp.shape(g) != jnp.shape(held):
            raise ValueError(
                f"The gradient{jax.tree_util.keystr(path)} has shape {jnp.shape(g)}, but its "
                f"parameter has {jnp.shape(held)}. Pass the gradient of a micro-batch's mean loss."
            )
        return jnp.asarray(g, sum_dtype(g))

    check_structure(buffer, grads, "gradients")
    return jax.tree.map_with_path(read, buffer, grads, is_leaf=is_absent)


def check_structure(buffer: Tree, tree: Tree, what: str) -> None:
    """Refuses a `tree` that is not the one which the state was made for."""
    try:
        jax.tree.map(lambda *_: None, buffer, tree, is_leaf=is_absent)
    except (ValueError, TypeError):
        had, has = (
            {jax.tree_util.keystr(p) for p, _ in jax.tree.leaves_with_path(x)}
            for x in (buffer, tree)
        )
        lone = (
            f"only the {what} have `{min(has - had)}`"
            if has - had
            else f"the {what} lack `{min(had - has)}`"
            if had - has
            else "their containers differ"
        )
        raise ValueError(
            f"The optimizer's state was made for another tree than the {what}: {lone}. Give "
            "`tx.init` the very tree that is trained, with the same filter and the same boxes."
        ) from None


def template_of(grads: Tree, params: Tree, buffer: Tree) -> Tree:
    """Zeros with the shapes and dtypes that the big batch's gradient would have.

    Half-precision gradients of float32 parameters keep the precision of their sum. A parameter that
    is no float gets integer zeros, and so will its update.
    """

    def zeros(held: Any, g: Any, p: Any) -> Any:
        arrays = [x for x in (p, g, held) if jax.tree.leaves(x)]
        if not arrays or isinstance(g, optax.MaskedNode):
            return g
        if (p is not None and not is_inexact(p)) or (g is not None and not is_number(g)):
            return jnp.zeros_like(arrays[0], jnp.int32 if p is None or not is_number(p) else None)
        floats = [x for x in (g, p) if x is not None and is_inexact(x)]
        return jnp.zeros_like(arrays[0], jnp.result_type(*floats or [float]))

    if params is None:
        return jax.tree.map(lambda b, g: zeros(b, g, None), buffer, grads, is_leaf=is_absent)
    check_structure(buffer, differentiated(params), "parameters")
    return jax.tree.map(zeros, buffer, grads, differentiated(params), is_leaf=is_absent)


def leave_integers(updates: Tree, template: Tree) -> Tree:
    """Zeros for parameters that are no floats. Weight decay would count an index down to 0."""
    if all(map(is_inexact, jax.tree.leaves(template))):
        return updates
    if isinstance(updates, optax.LookaheadParams):
        return optax.LookaheadParams(*(leave_integers(u, template) for u in updates))
    return jax.tree.map(lambda zeros, u: u if is_inexact(zeros) else zeros, template, updates)


def is_kept(grads: Tree, weight: jax.Array) -> jax.Array:
    """The rule of `skip_nonfinite`. A micro-batch of no weight may be NaN, and is not counted."""
    return all_finite(grads) | (weight == 0)


def without_frozen(buffer: Tree, state: Tree, update: Callable[[Tree], Tree]) -> Tree:
    """`buffer` without the leaves whose gradient `update(grads)` never reads."""
    if find(state, optax.MaskedState):  # Only `masked` and what is built on it can freeze a leaf.
        # An optimizer may need arguments or a mesh that `init` lacks. It then keeps every leaf.
        with contextlib.suppress(Exception):
            read = influences(update, buffer)
            return jax.tree.map(lambda b, used: b if used else optax.MaskedNode(), buffer, read)
    return buffer
