"""Exact accumulation around any optimizer."""

import jax
import jax.numpy as jnp
import optax

from accumax._trees import Tree, is_inexact, zero_sums, zero_unless
from accumax._window.method import Call, Method, Stages, pipeline, run
from accumax._window.refusals import Every
from accumax._window.window import Window
from accumax._xla.gates import when
from accumax._xla.passes import update_when


class Exact(Method):
    """The buffer is an accumulator and starts each window at zero."""

    sees_mean = True
    rescales = True

    def init_optimizer(self, params: Tree) -> tuple[Tree, optax.OptState]:
        return zero_sums(params), self.optimizer.init(params)

    def reopen(
        self, gate: jax.Array, buffer: Tree, state: optax.OptState, like: Tree
    ) -> tuple[Tree, optax.OptState]:
        return zero_unless(~gate, buffer), state

    def close(
        self, gate: jax.Array, buffer: Tree, stages: Stages, scale: jax.Array, call: Call
    ) -> tuple[Tree, Tree, Stages]:
        def typed(mean: jax.Array, like: jax.Array) -> jax.Array:
            return (mean if is_inexact(like) else jnp.round(mean)).astype(like.dtype)

        def update(buffer: Tree, stages: Stages) -> tuple[Tree, Stages]:
            members = [pipeline(self.before), self.optimizer, pipeline(self.after)]
            updates, states = run(members, jax.tree.map(typed, buffer, call.like), stages, call)
            return updates, Stages(*states)

        buffer = when(gate & (scale != 1), lambda buffer: optax.tree.scale(scale, buffer), buffer)
        return update_when(gate, update, buffer, stages, overwrite=True)


def accumulate(
    inner: optax.GradientTransformation, every: Every, *, skip_nonfinite: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` once per window, on the mean of the window's gradients.

    The mean is `ḡ = Σ wᵢgᵢ / Σ wᵢ`, summed in float32 or wider. Between updates, `update` returns
    zeros and `inner` does not run. The result is the big batch's, up to the order of summation.

    Args:
        inner: Any optax optimizer that needs only the gradient.
        every: K, the micro-batches in a window: an integer, or a schedule of the update count.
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
    return Window(Exact(name="accumulate", optimizer=inner), every, skip_nonfinite).transformation()
