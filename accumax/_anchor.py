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

from accumax import _word
from accumax._gate import when
from accumax._method import Call, Method, Stages, run
from accumax._passes import update_when
from accumax._trees import Scalar, Tree, cast_like, zero_sums
from accumax._window import share


class AnchoredAdamState(NamedTuple):
    """Each leaf has either a word or, on the exact path, both moments. The others are `None`."""

    count: jax.Array
    bound: jax.Array  # R, so that a checkpoint decodes itself.
    gain: jax.Array  # Per leaf, how much what precedes Adam enlarged the last mean gradient.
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


def _numbered(tree: Tree) -> Tree:
    structure = jax.tree.structure(tree)
    return structure.unflatten(range(structure.num_leaves))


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
            gain=jnp.ones(len(jax.tree.leaves(buffer)), jnp.float32),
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
        return zero_sums(params), self.optimizer.init(zero_sums(params))

    def close(
        self, gate: jax.Array, buffer: Tree, stages: Stages, scale: jax.Array, call: Call
    ) -> tuple[Tree, Tree, Stages]:
        def norms(tree: Tree) -> jax.Array:
            return jnp.array([optax.tree.norm(x) for x in jax.tree.leaves(tree)], jnp.float32)

        def prepare(mean: Tree, carry: Tree) -> tuple[Tree, Tree]:
            prepared, before = run(self.before, mean, carry[0], call)
            return cast_like(prepared, mean), (before, norms(mean))

        if self.before:
            adam, *rest = stages.optimizer
            _, buffer, (before, raw) = update_when(
                gate, prepare, buffer, (stages.before, adam.gain), overwrite=True
            )
            # The carried error passes through `before` too, and must not come out enlarged.
            gain = when(gate, lambda _: jnp.fmax(share(norms(buffer), raw), 1), adam.gain)
            stages = Stages(before, (adam._replace(gain=gain), *rest), stages.after)
        return super().close(gate, buffer, stages, scale, call)

    def reopen(
        self, gate: jax.Array, buffer: Tree, state: optax.OptState, like: Tree
    ) -> tuple[Tree, optax.OptState]:
        # Three passes, each of which writes one tree in place. As one, XLA would copy both trees.
        adam, *rest = state
        b1, b2 = self.b1, self.b2

        def momentum(carry: Tree) -> Tree:
            buffer, adam = carry
            return optax.tree.update_moment(buffer, _moments(buffer, adam)[0], b1, 1), adam

        def moments(carry: Tree) -> Tree:
            m, adam = carry
            anchor, v = _moments(m, adam)
            mean = jax.tree.map(lambda m, anchor: (m - b1 * anchor) / (1 - b1), m, anchor)
            v = optax.tree.update_moment_per_elem_norm(mean, v, b2, 2)
            return m, self._store(m, v, adam)

        def start(carry: Tree) -> Tree:
            m, adam = carry
            return self._carried(m, adam), adam

        for body in (momentum, moments, start):
            buffer, adam = when(gate, body, (buffer, adam))
        return buffer, (adam, *rest)

    def _store(self, m: Tree, v: Tree, adam: AnchoredAdamState) -> AnchoredAdamState:
        bound = _word.bound(self.b1, self.b2) if jax.tree.leaves(adam.word) else adam.bound

        def pack(i: int, m: jax.Array, v: jax.Array, word: Any) -> jax.Array | None:
            if word is None:
                return None
            seed = adam.count * adam.gain.size + i
            return _word.pack(m.astype(jnp.float32), v.astype(jnp.float32), bound, seed)

        def exact(new: Tree) -> Tree:
            return jax.tree.map(lambda x, word: x if word is None else None, new, adam.word)

        word = jax.tree.map(pack, _numbered(m), m, v, adam.word)
        return adam._replace(bound=bound, word=word, mu=exact(m), nu=exact(v))

    def _carried(self, m: Tree, adam: AnchoredAdamState) -> Tree:
        """The next buffer: what the anchor misses of `m`, in units of the gradient."""

        def carried(i: int, m: jax.Array, anchor: jax.Array) -> jax.Array:
            return self.b1 / (1 - self.b1) / adam.gain[i] * (m - anchor)

        return jax.tree.map(carried, _numbered(m), m, _moments(m, adam)[0])

    def to_plain(self, buffer: Tree, state: optax.OptState) -> optax.OptState:
        adam, *rest = state
        anchor, v = _moments(buffer, adam)
        factor = share(jnp.asarray(1 - self.b1), jnp.asarray(self.b1)) * adam.gain
        m = jax.tree.map(lambda i, a, b: a + factor[i] * b, _numbered(buffer), anchor, buffer)
        return optax.ScaleByAdamState(adam.count, m, v), *rest

    def from_plain(
        self, plain: optax.OptState, buffer: Tree, state: optax.OptState
    ) -> tuple[Tree, optax.OptState]:
        (count, m, v), *rest = plain
        adam = self._store(m, v, state[0]._replace(count=count))
        return self._carried(m, adam), (adam, *rest)
