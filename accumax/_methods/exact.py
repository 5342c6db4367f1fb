"""Exact accumulation around any optimizer."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from accumax._methods.master import is_master
from accumax._trees import (
    Tree,
    cast_like,
    differentiated,
    floating,
    is_absent,
    is_inexact,
    ratio,
    scaled,
    sum_dtype,
    widened,
)
from accumax._window.gradients import without_frozen
from accumax._window.method import Call, Method, narrowed
from accumax._window.refusals import Every
from accumax._window.state import Fields, Stages
from accumax._window.window import Window
from accumax._xla.gates import masked


class Exact(Method):
    """The buffer is an accumulator, and starts each window at zero."""

    holds_mean = True

    def init_optimizer(self, params: Tree) -> tuple[Tree, optax.OptState]:
        def zeros(p: jax.Array) -> jax.Array:
            is_narrow = self.narrow and sum_dtype(p) == jnp.float32
            return jnp.zeros_like(p, jnp.bfloat16 if is_narrow else sum_dtype(p))

        return jax.tree.map(zeros, differentiated(params)), self.optimizer.init(params)

    def init(self, params: Tree) -> tuple[Tree, Stages]:
        buffer, stages = super().init(params)
        first = Fields.first(self.gains(), buffer, stages)
        call = Call(params, floating(differentiated(params)), {"value": jnp.zeros([])})

        def update(buffer: Tree) -> Tree:
            return self.update(first._replace(buffer=buffer), call)

        return without_frozen(buffer, stages, update), stages

    def reopen(self, old: Fields, new: Fields, template: Tree) -> Tree:
        return carried_over(old, new.unit)

    def mean(self, state: Fields) -> Tree:
        return scaled(ratio(state.unit, state.weight), state.buffer)

    def gradient(self, state: Fields, template: Tree) -> Tree:
        def gradient(mean: jax.Array, zeros: jax.Array) -> Tree:
            if not is_absent(mean):
                return narrowed(mean, zeros)
            # `init` saw that nothing reads this frozen leaf. NaN shows if something does after all.
            return jax.tree.map(lambda x: x + jnp.nan if is_inexact(x) else floating(x), zeros)

        template = widened(template) if is_master(state.stages) else template
        return jax.tree.map(gradient, self.mean(state), template, is_leaf=is_absent)

    def format_1(self, first: Fields) -> tuple[Tree, optax.OptState]:
        return first.buffer, self.to_plain(first)

    def from_format_1(self, stored: Fields, first: Fields) -> Fields:
        _, optimizer = self.from_plain(stored.stages.optimizer, first)
        return stored._replace(stages=stored.stages._replace(optimizer=optimizer))


def carried_over(state: Fields, unit: jax.Array) -> Tree:
    """An accumulator's pending gradients in a new unit, or zeros if there are none."""
    return cast_like(masked(state.pending, scaled(state.unit / unit, state.buffer)), state.buffer)


def accumulate(
    inner: optax.GradientTransformation,
    every: Every,
    *,
    accumulator_dtype: Any = None,
    skip_nonfinite: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` once per window, on the mean of the window's gradients.

    The mean is `ḡ = Σ wᵢgᵢ / Σ wᵢ`, summed in float32 or wider. Between updates, `update` returns
    zeros and `inner` does not run. The result is the big batch's, up to the order of summation.
    Leaves that `inner` freezes get no buffer, and integer leaves are left as they are.

    Args:
        inner: Any optax optimizer that needs only the gradient.
        every: K, the micro-batches in a window: an integer, or a schedule of the update count.
        accumulator_dtype: `jnp.bfloat16` halves the sum's memory. Each addition is then rounded
            without bias, and the mean errs by about 0.15% times √K.
        skip_nonfinite: Drop each micro-gradient that holds NaN or infinity, and count it.

    Example:
        >>> import accumax, optax
        >>> tx = accumax.accumulate(optax.sgd(1.0), every=4)
        >>> state = tx.init(0.0)
        >>> for gradient in (2.0, 4.0, 1.0, 5.0):
        ...     update, state = tx.update(gradient, state)
        ...     print(update)
        0.0
        0.0
        0.0
        -3.0
    """
    narrow = accumulator_dtype is not None and jnp.dtype(accumulator_dtype) != jnp.float32
    if narrow and jnp.dtype(accumulator_dtype) != jnp.bfloat16:
        raise ValueError(
            f"`accumulator_dtype` must be float32 or bfloat16, not {jnp.dtype(accumulator_dtype)}. "
            "Narrower types lack the range for a sum, and wider parameters get a sum of their own."
        )
    method = Exact(name="accumulate", optimizer=inner, narrow=narrow)
    return Window(method, every, skip_nonfinite).transformation()
