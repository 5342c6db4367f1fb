"""Adam on the square of the mean gradient, with no accumulator.

A word holds v and an anchor m̂ close to the momentum m. The buffer starts each window at
β₁/(1 − β₁)·(m − m̂). Adam, run on the full buffer from (m̂, v), then gets the true momentum
β₁·m + (1 − β₁)·ḡ, and a gradient that differs from ḡ only by the code's small error.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from accumax._methods import packing as _word
from accumax._trees import Scalar, Tree, zero_sums, zero_unless
from accumax._window.gradients import share
from accumax._window.method import Call, Method, Stages, run
from accumax._xla.gates import when


class AnchoredAdamState(NamedTuple):
    """Each leaf has either a word or, on the exact path, both moments. The others are `None`."""

    count: jax.Array  # type: ignore[assignment]
    bound: jax.Array  # R, so that a checkpoint decodes itself.
    gain: jax.Array | None  # Per leaf, how much the members ahead enlarged the last gradient.
    word: Tree
    mu: Tree
    nu: Tree


def _moments(buffer: Tree, state: AnchoredAdamState) -> tuple[Tree, Tree]:
    def read(which: int, exact: Tree) -> Tree:
        return jax.tree.map(
            lambda _, word, x: x if word is None else _word.unpack(word, state.bound)[which],
            buffer,
            state.word,
            exact,
        )

    return read(0, state.mu), read(1, state.nu)


def _without_words(tree: Tree, state: AnchoredAdamState) -> Tree:
    return jax.tree.map(lambda x, word: x if word is None else None, tree, state.word)


def _numbered(tree: Tree) -> Tree:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, range(len(leaves)))


def scale_by_anchored_adam(
    adam: optax.GradientTransformation, b1: Scalar, b2: Scalar, *, packed: bool
) -> optax.GradientTransformation:
    """Runs optax's `adam` from the stored moments. `Anchored.reopen` advances them."""

    def init(buffer: Tree) -> AnchoredAdamState:
        def zeros(dtype: Any, words: bool) -> Tree:
            def leaf(b: jax.Array) -> jax.Array | None:
                has_word = packed and b.dtype == jnp.float32
                return jnp.zeros_like(b, dtype) if has_word == words else None

            return jax.tree.map(leaf, buffer)

        return AnchoredAdamState(
            count=jnp.zeros([], jnp.int32),
            bound=_word.bound(b1, b2) if packed else jnp.ones([], jnp.float32),
            gain=None,
            word=zeros(jnp.uint32, words=True),
            mu=zeros(None, words=False),
            nu=zeros(None, words=False),
        )

    def update(buffer: Tree, state: Any, params: Tree = None) -> tuple[Tree, AnchoredAdamState]:
        plain = optax.ScaleByAdamState(state.count, *_moments(buffer, state))
        direction, plain = adam.update(buffer, plain, params)
        return direction, state._replace(count=plain.count)

    return optax.GradientTransformation(init, update)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Anchored(Method):
    """`optimizer` is a chain that starts with `scale_by_anchored_adam`."""

    b1: Scalar
    b2: Scalar

    sees_mean = True

    def init_optimizer(self, params: Tree) -> tuple[Tree, optax.OptState]:
        adam, *rest = self.optimizer.init(zero_sums(params))
        # The carried error passes through `before` too, and must not come out enlarged. Clips
        # cannot enlarge it; for anything else it is measured and undone.
        if any(
            getattr(tx.update, "__module__", None) != optax.clip.__module__ for tx in self.before
        ):
            adam = adam._replace(gain=jnp.ones(len(jax.tree.leaves(params)), jnp.float32))
        return zero_sums(params), (adam, *rest)

    def close(
        self, gate: jax.Array, buffer: Tree, stages: Stages, scale: jax.Array, call: Call
    ) -> tuple[Tree, Tree, Stages]:
        adam, *rest = stages.optimizer

        def norms(tree: Tree) -> jax.Array:
            return jnp.array([optax.tree.norm(x) for x in jax.tree.leaves(tree)], jnp.float32)

        def prepare(carry: Tree) -> Tree:
            mean, before, raw = carry
            return *run(self.before, mean, before, call), None if raw is None else norms(mean)

        if self.before:
            buffer, before, raw = when(gate, prepare, (buffer, stages.before, adam.gain))
            if raw is not None:
                gain = when(gate, lambda _: jnp.fmax(share(norms(buffer), raw), 1), adam.gain)
                adam = adam._replace(gain=gain)
            stages = Stages(before, (adam, *rest), stages.after)
        return super().close(gate, buffer, stages, scale, call)

    def reopen(
        self, gate: jax.Array, buffer: Tree, state: optax.OptState, like: Tree
    ) -> tuple[Tree, optax.OptState]:
        # In passes that each write one tree in place. As one expression, XLA would copy them all.
        adam, *rest = state
        b1, b2 = self.b1, self.b2

        def exact(adam: AnchoredAdamState) -> AnchoredAdamState:
            mean = _without_words(buffer, adam)
            return adam._replace(
                mu=optax.tree.update_moment(mean, adam.mu, b1, 1),
                nu=optax.tree.update_moment_per_elem_norm(mean, adam.nu, b2, 2),
            )

        def momentum(buffer: Tree) -> Tree:
            return optax.tree.update_moment(buffer, _moments(buffer, adam)[0], b1, 1)

        def words(adam: AnchoredAdamState) -> AnchoredAdamState:
            anchor, v = _moments(buffer, adam)
            mean = jax.tree.map(lambda m, anchor: (m - b1 * anchor) / (1 - b1), buffer, anchor)
            return self._pack(buffer, optax.tree.update_moment_per_elem_norm(mean, v, b2, 2), adam)

        if jax.tree.leaves(adam.mu):
            # Taking the gate from this loop orders it before the buffer is overwritten.
            adam, gate = when(gate, lambda c: (exact(c[0]), True), (adam, False))
        if not jax.tree.leaves(adam.word):
            return zero_unless(~gate, buffer), (adam, *rest)
        buffer = when(gate, momentum, buffer)
        adam = when(gate, words, adam)
        return when(gate, lambda m: self._carried(m, adam), buffer), (adam, *rest)

    def _pack(self, m: Tree, v: Tree, adam: AnchoredAdamState) -> AnchoredAdamState:
        bound = _word.bound(self.b1, self.b2)

        def pack(m: jax.Array, v: jax.Array, word: Any) -> jax.Array | None:
            if word is None:
                return None
            return _word.pack(m.astype(jnp.float32), v.astype(jnp.float32), bound, adam.count)

        return adam._replace(bound=bound, word=jax.tree.map(pack, m, v, adam.word))

    def _units(self, tree: Tree, adam: AnchoredAdamState) -> Tree:
        """For each leaf, what turns momentum into the buffer's units."""
        unit = self.b1 / (1 - self.b1)
        return jax.tree.map(
            lambda i: unit if adam.gain is None else unit / adam.gain[i], _numbered(tree)
        )

    def _carried(self, m: Tree, adam: AnchoredAdamState) -> Tree:
        """The next buffer: what the anchor misses of `m`."""

        def carried(m: jax.Array, anchor: jax.Array, unit: Scalar, word: Any) -> jax.Array:
            return jnp.zeros_like(m) if word is None else unit * (m - anchor)

        return jax.tree.map(carried, m, _moments(m, adam)[0], self._units(m, adam), adam.word)

    def to_plain(self, buffer: Tree, state: optax.OptState) -> optax.OptState:
        adam, *rest = state
        anchor, v = _moments(buffer, adam)
        m = jax.tree.map(lambda a, b, u: a + share(b, u), anchor, buffer, self._units(buffer, adam))
        return optax.ScaleByAdamState(adam.count, m, v), *rest

    def from_plain(
        self, plain: optax.OptState, buffer: Tree, state: optax.OptState
    ) -> tuple[Tree, optax.OptState]:
        (count, m, v), *rest = plain
        adam = state[0]
        adam = adam._replace(count=count, mu=_without_words(m, adam), nu=_without_words(v, adam))
        adam = self._pack(m, v, adam) if jax.tree.leaves(adam.word) else adam
        return self._carried(m, adam), (adam, *rest)
