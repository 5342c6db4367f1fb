"""Refusals: what accumax cannot do right, it names."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from accumax._trees import Tree, find, is_traced

Every = int | np.integer | jax.Array | Callable[[jax.Array], Any]

_NEED_THE_BIG_BATCH = {
    optax.ScaleByZoomLinesearchState: "A line search (optax.lbfgs, scale_by_zoom_linesearch)",
    optax.ScaleByBacktrackingLinesearchState: "A line search (scale_by_backtracking_linesearch)",
    optax.contrib.HutchinsonState: "optax.contrib.sophia (its Hutchinson estimator)",
    optax.contrib.DifferentiallyPrivateAggregateState: "optax.contrib.dpsgd",
}
_RUN_UNWRAPPED = "Run it unwrapped, on a loss that takes the batch through `accumax.map_batch`."


def check_count(name: str, value: Any) -> None:
    """Accepts Python, NumPy and JAX integers from 1 up."""
    array = value if is_traced(value) else np.asarray(value)
    whole = array.ndim == 0 and np.issubdtype(array.dtype, np.integer)
    if not whole or not (is_traced(value) or 1 <= array < 2**31):
        raise ValueError(f"`{name}` must be an integer from 1 to 2**31 - 1, but is {value!r}.")


def check_every(every: Every) -> None:
    if not callable(every):
        return check_count("every", every)
    with jax.ensure_compile_time_eval():
        first = every(jnp.zeros([], jnp.int32))
    if np.ndim(first) or not (is_traced(first) or (float(first) >= 1 and float(first) % 1 == 0)):
        raise ValueError(
            f"The schedule `every` must give whole numbers from 1 up, but every(0) is {first}."
        )


def check_decay(name: str, value: Any) -> None:
    if callable(value) or not (is_traced(value) or 0 <= float(value) < 1):
        raise ValueError(f"`{name}` must be a number in [0, 1), but is {value!r}.")


def checked_weight(value: Any, name: str) -> jax.Array | None:
    """`value` as a float. One that only run time shows to be invalid becomes NaN."""
    if value is None:
        return None
    if np.ndim(value) or (not is_traced(value) and not 0 <= float(value) < np.inf):
        raise ValueError(
            f"`{name}` must be one finite number, 0 or more, but is {value!r}. "
            "Pass the count of examples or tokens, such as `mask.sum()`."
        )
    weight = jnp.asarray(value, float)
    return nan_if_invalid(weight) if is_traced(value) else weight


def nan_if_invalid(weight: jax.Array) -> jax.Array:
    return jnp.where((weight >= 0) & (weight < np.inf), weight, np.nan)


def check_accumulable(state: Tree, *, per_example: bool = False) -> None:
    """Refuses optimizers that need more of the big batch than its mean gradient."""
    for node in find(state, tuple(_NEED_THE_BIG_BATCH)):
        remedy = _RUN_UNWRAPPED + " (`optax.lbfgs(rate, linesearch=None)` can be accumulated.)"
        if isinstance(node, optax.contrib.DifferentiallyPrivateAggregateState):
            if per_example:
                continue
            remedy = (
                "Clip each example's gradient with the `per_example=` of `accumax.make_step` or "
                "`accumax.value_and_grad`, and add the noise with `optax.add_noise`."
            )
        raise ValueError(
            f"{_NEED_THE_BIG_BATCH[type(node)]} needs the whole batch, not only its mean gradient, "
            f"so it cannot be accumulated. {remedy}"
        )


def check_extras(extras: dict[str, Any]) -> None:
    for name in {"value_fn", "grad_fn", "obj_fn"} & extras.keys():
        raise ValueError(
            f"`{name}=` would see one micro-batch, so a line search, Sophia or "
            f"`optax.contrib.sam(opaque_mode=True)` cannot be accumulated. {_RUN_UNWRAPPED}"
        )


def check_flush(flush: Any) -> None:
    if np.ndim(flush) or isinstance(flush, str):
        raise ValueError(f"`flush` must be one boolean, but is {flush!r}.")
