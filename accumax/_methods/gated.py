"""What the gated methods share: each gradient's share of the window is fixed as it is added."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accumax._trees import is_traced
from accumax._window.method import Method
from accumax._window.state import Fields


class Gated(Method):
    """The gradients go on top of the old momentum, so their total weight must be known first."""

    rescales = False

    def first_unit(self, total: jax.Array) -> Any:
        return total

    def check_total(self, *, needed: bool, declared: bool, skips: bool) -> None:
        if needed and not declared:
            raise ValueError(
                f"{self.name} cannot rescale a window afterwards, so with `weight=` or `flush=` it "
                "needs `total_weight=`, the sum of the window's weights, on every call of that "
                "window. `accumax.accumulate`, `gated_adam` and `make_step` need no total."
            )
        if declared and skips:
            raise ValueError(
                f"{self.name} cannot correct `total_weight=` after `skip_nonfinite` drops a "
                "micro-gradient. Use `accumax.make_step` or `accumax.accumulate`, which can."
            )

    def verified(self, state: Fields, closing: jax.Array) -> Fields:
        weight = jnp.where(closing & state.pending, state.weight, state.total)
        return state._replace(step=_check_totals_agree(state.step, weight, state.total))

    def can_end(self, old: Fields, weight: jax.Array) -> jax.Array:
        return ~(old.pending & (weight != 0) & _differ(old.weight + weight, old.total))


def _differ(weight: Any, total: Any) -> Any:
    return abs(weight - total) > 1e-3 * total


def _check_totals_agree(token: jax.Array, weight: jax.Array, total: jax.Array) -> jax.Array:
    """Raises, at run time if traced, unless `weight` is `total`. Keep the returned `token`."""

    def check(token: Any, weight: Any, total: Any) -> Any:
        if np.any(_differ(np.asarray(weight), np.asarray(total))):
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
        _differ(weight, total),
        lambda: (
            token
            | jax.pure_callback(check, shape, token, weight, total, vmap_method="broadcast_all")
        ),
        lambda: token,
    )
