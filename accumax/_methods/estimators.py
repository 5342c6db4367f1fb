"""The two published second moments, which estimate ḡ² from the micro-gradients' squares."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from accumax._trees import Scalar, Tree, cast_like, select, zero_sums
from accumax._window.gradients import share
from accumax._window.method import Method


def scale_by_estimated_adam(
    b1: Scalar, b2: Scalar, eps: Scalar, eps_root: Scalar
) -> optax.GradientTransformation:
    """Adam's direction from a buffer that holds `(m / (1 − β₁), v / (1 − β₂))`."""

    def init(params: Tree) -> optax.ScaleByAdamState:
        return optax.ScaleByAdamState(jnp.zeros([], jnp.int32), None, None)

    def update(buffer: Tree, state: Any, params: Tree = None) -> tuple[Tree, Tree]:
        count = optax.safe_increment(state.count)
        m, v = (
            optax.tree.bias_correction(optax.tree.scale(1 - beta, sums), beta, count)
            for beta, sums in zip((b1, b2), buffer, strict=True)
        )
        direction = jax.tree.map(lambda m, v: m / (jnp.sqrt(v + eps_root) + eps), m, v)
        return direction, state._replace(count=count)

    return optax.GradientTransformation(init, update)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Estimated(Method):
    """Both moments are gated. `optimizer` is a chain that starts with `scale_by_estimated_adam`."""

    b1: Scalar
    b2: Scalar
    power: int  # Of the share in q = Σ shareᵖ·g²: 1 for Su's, 2 for AdamA's.

    linear = False

    def init_optimizer(self, params: Tree) -> tuple[Tree, optax.OptState]:
        return (zero_sums(params), zero_sums(params)), self.optimizer.init(params)

    def shapes(self, buffer: Tree, grads: Tree) -> Tree:
        return buffer[0]

    def terms(self, grads: Tree, share: Scalar) -> Tree:
        squares = jax.tree.map(lambda g: share**self.power * (g * g.conj()), grads)
        return super().terms(grads, share), squares

    def _scaled(self, trees: Tree, factor: Any) -> tuple[Tree, ...]:
        betas = (jnp.asarray(self.b1), jnp.asarray(self.b2))
        return tuple(optax.tree.scale(factor(b), x) for b, x in zip(betas, trees, strict=True))

    def reopen(
        self, gate: jax.Array, buffer: Tree, state: optax.OptState, like: Tree
    ) -> tuple[Tree, optax.OptState]:
        return select(gate, cast_like(self._scaled(buffer, lambda b: b), buffer), buffer), state

    def to_plain(self, buffer: Tree, state: optax.OptState) -> optax.OptState:
        mu, nu = self._scaled(buffer, lambda b: share(1 - b, b))
        return state[0]._replace(mu=mu, nu=nu), *state[1:]

    def from_plain(
        self, plain: optax.OptState, buffer: Tree, state: optax.OptState
    ) -> tuple[Tree, optax.OptState]:
        adam, *rest = plain
        buffer = self._scaled((adam.mu, adam.nu), lambda b: b / (1 - b))
        return buffer, (adam._replace(mu=None, nu=None), *rest)
