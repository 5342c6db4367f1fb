"""What a method tells the window: how to close, and what the next buffer starts at."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from accumax._trees import Scalar, Tree, cast_like, is_inexact, is_number, select, zero_unless
from accumax._xla.passes import update_when


class Call(NamedTuple):
    """What an optimizer gets besides gradients and state."""

    params: Tree
    like: Tree  # The dtypes of the big batch's gradient.
    extras: dict[str, Any]


class Stages(NamedTuple):
    """The states of the optimizer and of its neighbours in `accumax.chain`."""

    before: optax.OptState
    optimizer: optax.OptState
    after: optax.OptState


def floating(params: Tree) -> Tree:
    """Integer leaves as float32, since optax would give them integer moments."""
    return jax.tree.map(
        lambda p: jnp.asarray(p, jnp.float32) if is_number(p) and not is_inexact(p) else p, params
    )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Method:
    """A buffer that gradients are added to, and an optimizer that turns it into updates.

    The defaults describe a gated method: one whose buffer is part of the optimizer's state.
    """

    name: str
    optimizer: optax.GradientTransformation
    before: tuple[optax.GradientTransformation, ...] = ()
    after: tuple[optax.GradientTransformation, ...] = ()
    # Whether `optimizer` is so cheap that masking its result beats gating it.
    elementwise: bool = False

    # Whether the buffer holds the window's mean gradient at the close.
    sees_mean: ClassVar[bool] = False
    # Whether it holds nothing else, so that it can be divided by a total learnt late.
    rescales: ClassVar[bool] = False
    # Whether `add` is `buffer + share * gradient`, which the backward pass can do in place.
    linear: ClassVar[bool] = True
    # Whether `add` is a sum at all, which is what weights and replicas need.
    sums: ClassVar[bool] = True

    def init(self, params: Tree) -> tuple[Tree, Stages]:
        buffer, state = self.init_optimizer(floating(params))
        before, after = (pipeline(txs).init(floating(params)) for txs in (self.before, self.after))
        return buffer, Stages(before, state, after)

    def init_optimizer(self, params: Tree) -> tuple[Tree, optax.OptState]:
        """The first buffer and the optimizer's first state."""
        raise NotImplementedError

    def shapes(self, buffer: Tree, grads: Tree) -> Tree:
        """A tree with the structure and shapes that gradients must have."""
        return buffer

    def reopen(
        self, gate: jax.Array, buffer: Tree, state: optax.OptState, like: Tree
    ) -> tuple[Tree, optax.OptState]:
        """If `gate`, turns what `close` left in the buffer into the next window's start."""
        raise NotImplementedError

    def terms(self, grads: Tree, share: Scalar) -> Tree:
        """What a micro-gradient adds to the buffer."""
        return jax.tree.map(lambda g: share * g, grads)

    def add(
        self, buffer: Tree, state: optax.OptState, grads: Tree, share: Scalar, call: Call
    ) -> tuple[Tree, optax.OptState]:
        return cast_like(optax.tree.add(buffer, self.terms(grads, share)), buffer), state

    def close(
        self, gate: jax.Array, buffer: Tree, stages: Stages, scale: jax.Array, call: Call
    ) -> tuple[Tree, Tree, Stages]:
        """The window's updates if `gate`, else zeros; then the buffer and the states."""

        def update(buffer: Tree, stages: Stages) -> tuple[Tree, Stages]:
            updates, (state,) = run([self.optimizer], buffer, (stages.optimizer,), call)
            updates = jax.tree.map(
                lambda u, like: u.astype(like.dtype) if is_inexact(like) else u, updates, call.like
            )
            updates, after = run(self.after, updates, stages.after, call)
            return updates, Stages(stages.before, state, after)

        if self.elementwise and not self.after:
            updates, advanced = update(buffer, stages)
            return zero_unless(gate, updates), buffer, select(gate, advanced, stages)
        return update_when(gate, update, buffer, stages, overwrite=False)

    def to_plain(self, buffer: Tree, state: optax.OptState) -> optax.OptState:
        """The plain optax optimizer's state, from a buffer at the start of a window."""
        return state

    def from_plain(
        self, plain: optax.OptState, buffer: Tree, state: optax.OptState
    ) -> tuple[Tree, optax.OptState]:
        """The inverse of `to_plain`, given what `init_optimizer` returned."""
        return buffer, plain


def pipeline(txs: Any) -> optax.GradientTransformationExtraArgs:
    """`optax.chain`, also of nothing."""
    return optax.chain(*txs) if txs else optax.with_extra_args_support(optax.identity())


def run(txs: Any, updates: Tree, state: optax.OptState, call: Call) -> tuple[Tree, optax.OptState]:
    return pipeline(txs).update(updates, state, call.params, **call.extras)
