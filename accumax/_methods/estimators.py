"""The two published second moments, which estimate ḡ² from the micro-gradients' squares."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from accumax._methods.gated import Gated
from accumax._trees import Scalar, Tree, ratio, scaled, zero_buffer
from accumax._window.method import Call
from accumax._window.state import Fields
from accumax._xla.addition import Addition


def scale_by_estimated_adam(eps: Scalar, eps_root: Scalar) -> optax.GradientTransformation:
    """Adam's direction, from both moments with their bias corrected. Its state is the count."""

    def init(params: Tree) -> optax.ScaleByAdamState:
        return optax.ScaleByAdamState(jnp.zeros([], jnp.int32), None, None)

    def update(moments: Tree, state: Any, params: Tree = None) -> tuple[Tree, Tree]:
        direction = jax.tree.map(lambda m, v: m / (jnp.sqrt(v + eps_root) + eps), *moments)
        return direction, state._replace(count=optax.safe_increment(state.count))

    return optax.GradientTransformation(init, update)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Estimated(Gated):
    """The buffer holds both moments. `optimizer` starts with `scale_by_estimated_adam`."""

    b1: Scalar
    b2: Scalar
    power: int  # Of the share in q = Σ shareᵖ·g²: 1 for Su's, 2 for AdamA's.

    adds_parts = False

    def init_optimizer(self, params: Tree) -> tuple[Tree, optax.OptState]:
        return (zero_buffer(params), zero_buffer(params)), self.optimizer.init(params)

    def gains(self) -> jax.Array:
        return jnp.array([1 - self.b1, 1 - self.b2], float)

    def gradient_shapes(self, buffer: Tree) -> Tree:
        return buffer[0]

    @property
    def _decays(self) -> jax.Array:
        return jnp.array([self.b1, self.b2], float)

    def _to_moments(self, state: Fields) -> jax.Array:
        """What each half of the buffer is multiplied by to give its moment."""
        share = state.unit / state.total
        return state.gains * jnp.stack([share, share**self.power])

    def reopen(self, old: Fields, new: Fields, template: Tree) -> Tree:
        decays = jnp.where(old.updated, self._decays, 1)
        return _each_scaled(decays * (self._to_moments(old) / self._to_moments(new)), old.buffer)

    def add(self, buffer: Tree, grads: Tree, add: Addition, call: Call) -> Tree:
        return _added(buffer, grads, add, dataclasses.replace(add, factor=add.factor**self.power))

    def reweigh(self, buffer: Tree, grads: Tree, old: Any, add: Addition, call: Call) -> Tree:
        changes = (add.factor**p - old**p for p in (1, self.power))
        return _added(buffer, grads, *(dataclasses.replace(add, factor=x) for x in changes))

    def gradient(self, state: Fields, template: Tree) -> Tree:
        # If a β has been changed inside the window, the window ends with the one that it had.
        decays = jnp.where(state.gains == self.gains(), self._decays, 1 - state.gains)
        count = optax.safe_increment(state.stages.optimizer[0].count)
        return _each_scaled(self._to_moments(state) / (1 - decays**count), state.buffer)

    def to_plain(self, state: Fields) -> optax.OptState:
        decays = jnp.where(state.updated, 1, self._decays)
        mu, nu = _each_scaled(ratio(self._to_moments(state), decays), state.buffer)
        adam, *rest = state.stages.optimizer
        return adam._replace(mu=mu, nu=nu), *rest

    def from_plain(self, plain: optax.OptState, first: Fields) -> tuple[Tree, optax.OptState]:
        adam, *rest = plain
        buffer = _each_scaled(self._decays / self._to_moments(first), (adam.mu, adam.nu))
        return buffer, (adam._replace(mu=None, nu=None), *rest)


def _each_scaled(factors: jax.Array, moments: Tree) -> Tree:
    return scaled(factors[0], moments[0]), scaled(factors[1], moments[1])


def _added(moments: Tree, grads: Tree, add: Addition, add_square: Addition) -> Tree:
    squares = jax.tree.map(lambda g: g * g.conj(), grads)
    return jax.tree.map(add, moments[0], grads), jax.tree.map(add_square, moments[1], squares)
