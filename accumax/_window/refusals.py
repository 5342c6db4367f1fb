"""Refusals: what accumax cannot do right, it names."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from accumax._trees import Tree, find

Every = int | np.integer | jax.Array | Callable[[jax.Array], Any]

_NEED_THE_BIG_BATCH = {
    optax.ScaleByZoomLinesearchState: "A line search (optax.lbfgs, scale_by_zoom_linesearch)",
    optax.ScaleByBacktrackingLinesearchState: "A line search (scale_by_backtracking_linesearch)",
    optax.contrib.HutchinsonState: "optax.contrib.sophia (its Hutchinson estimator)",
    optax.contrib.DifferentiallyPrivateAggregateState: "optax.contrib.dpsgd",
}


def is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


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


def check_weight(name: str, value: Any) -> None:
    if value is None:
        return
    if np.ndim(value) or (not is_traced(value) and not 0 <= float(value) < np.inf):
        raise ValueError(
            f"`{name}` must be one finite number, 0 or more, but is {value!r}. "
            "Pass the count of examples or tokens, such as `mask.sum()`."
        )


def check_accumulable(state: Tree) -> None:
    """Refuses optimizers that need more of the big batch than its mean gradient."""
    for node in find(state, tuple(_NEED_THE_BIG_BATCH)):
        raise ValueError(
            f"{_NEED_THE_BIG_BATCH[type(node)]} needs the whole batch, not only its mean gradient, "
            "so it cannot be accumulated. Run it unwrapped, on a loss or gradient function that "
            "uses `optax.microbatch`. (`optax.lbfgs(rate, linesearch=None)` can be accumulated.)"
        )


def check_no_outer_schedule() -> None:
    """Refuses to be built by an `optax.inject_hyperparams` that holds a schedule.

    That wrapper passes on only the schedule's current value, so the call stack is the one place
    where it can be told from a constant.
    """
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        in_wrapper = frame.f_globals.get("__name__") == optax.inject_hyperparams.__module__
        if in_wrapper and (schedules := frame.f_locals.get("sched_hps")):
            raise ValueError(
                "`optax.inject_hyperparams` around accumax would advance the schedule of "
                f"{', '.join(schedules)} on every micro-step, K times too fast. Put it inside: "
                "`accumax.accumulate(optax.inject_hyperparams(optax.adamw)(schedule), every)`, or "
                "`accumax.chain(accumax.gated_adamw(None, every), "
                "optax.inject_hyperparams(optax.scale_by_learning_rate)(schedule))`."
            )


def check_totals_agree(token: jax.Array, weight: jax.Array, total: jax.Array) -> jax.Array:
    """Raises, at run time if traced, unless `weight` is `total`. Keep the returned `token`."""

    def differ(weight: Any, total: Any) -> Any:
        return abs(weight - total) > 1e-3 * total

    def check(token: Any, weight: Any, total: Any) -> Any:
        if np.any(differ(np.asarray(weight), np.asarray(total))):
            raise ValueError(
                f"The window's weights sum to {weight}, but it opened with a total of {total}, and "
                "a gated method cannot rescale afterwards. Pass the window's true `total_weight=` "
                "on every call of the window, or use `accumax.accumulate`, which needs no total."
            )
        return token

    if not is_traced(weight):
        return check(token, weight, total)
    shape = jax.ShapeDtypeStruct(token.shape, token.dtype)
    weight, total = jax.lax.stop_gradient((weight, total))
    return jax.lax.cond(
        differ(weight, total),
        lambda: (
            token
            | jax.pure_callback(check, shape, token, weight, total, vmap_method="broadcast_all")
        ),
        lambda: token,
    )
