"""What a method tells the window: what the buffer starts at, and how it becomes an update."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from accumax._trees import Scalar, Tree, cast_like, floating, is_inexact, scaled
from accumax._window.state import Fields, Stages


class Kind(enum.Enum):
    """What a method's buffer holds. All that the window allows or refuses follows from this."""

    # The sum of the gradients and nothing else. It gives their mean, whatever their total weight.
    MEAN = enum.auto()
    # The gradients on top of the old momentum. Their total weight must be known from the start.
    MOMENTUM = enum.auto()
    # The same, and their squares. So each micro-gradient must also be seen whole.
    MOMENTS = enum.auto()
    # The latest update of an optimizer that runs on every micro-gradient. Nothing is summed.
    LAZY = enum.auto()


GATED = (Kind.MOMENTUM, Kind.MOMENTS)
# The kinds to which a backward pass can add its gradient piece by piece.
LINEAR = (Kind.MEAN, Kind.MOMENTUM)


class Call(NamedTuple):
    """What an optimizer gets besides gradients and state."""

    params: Tree
    template: Tree  # Zeros with the dtypes of the big batch's gradient.
    extras: dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Method:
    """A buffer that gradients are added to, and an optimizer that turns it into updates."""

    name: str
    optimizer: optax.GradientTransformation
    before: tuple[optax.GradientTransformation, ...] = ()
    after: tuple[optax.GradientTransformation, ...] = ()
    # Whether `optimizer` is so cheap that running it on every call costs less than a gate.
    cheap: bool = False

    kind: ClassVar[Kind]

    def init(self, params: Tree) -> tuple[Tree, Stages]:
        """The first buffer and the first states."""
        params = floating(params)
        buffer, state = self.init_optimizer(params)
        before, after = (pipeline(txs).init(params) for txs in (self.before, self.after))
        return buffer, Stages(before, state, after)

    def init_optimizer(self, params: Tree) -> tuple[Tree, optax.OptState]:
        raise NotImplementedError

    def gains(self) -> jax.Array:
        """γ in `m ← β·m + γ·ḡ`, for the first and the second moment of a gated method."""
        return jnp.ones(2, float)

    def gradient_shapes(self, buffer: Tree, grads: Tree) -> Tree:
        """A tree with the structure and shapes that gradients must have."""
        return buffer

    def reopen(self, old: Fields, new: Fields, template: Tree) -> Tree:
        """The buffer of `old`, ready for a gradient in the units of `new`.

        If the last call updated, the next window starts here. Starting it at the close would
        overwrite a buffer that the updates are still to be read from, and XLA would copy it.
        """
        raise NotImplementedError

    def add(
        self, buffer: Tree, state: optax.OptState, grads: Tree, factor: Scalar, call: Call
    ) -> tuple[Tree, optax.OptState]:
        """Adds a micro-gradient that weighs `factor` units."""
        return cast_like(optax.tree.add(buffer, self.terms(grads, factor)), buffer), state

    def terms(self, grads: Tree, factor: Scalar) -> Tree:
        """What `add` adds."""
        return scaled(factor, grads)

    def gradient(self, state: Fields, template: Tree) -> Tree:
        """What the pipeline gets at the close."""
        return state.buffer

    def update(self, grads: Tree, stages: Stages, call: Call) -> tuple[Tree, Stages]:
        """Runs the whole pipeline once."""
        grads, before = run(self.before, grads, stages.before, call)
        updates, (state,) = run([self.optimizer], grads, (stages.optimizer,), call)
        if self.kind is not Kind.MEAN:  # The optimizer has seen the buffer's own dtypes.
            updates = narrowed(updates, call.template)
        updates, after = run(self.after, updates, stages.after, call)
        return updates, Stages(before, state, after)

    def to_plain(self, state: Fields) -> optax.OptState:
        """The plain optax optimizer's state, between two windows."""
        return state.stages.optimizer

    def from_plain(self, plain: optax.OptState, first: Fields) -> tuple[Tree, optax.OptState]:
        """The inverse of `to_plain`: a buffer and a state to put in those of `init`."""
        return first.buffer, plain

    def format_1(self, first: Fields) -> tuple[Tree, optax.OptState]:
        """A buffer and an optimizer's state with the structure that format 1 stored."""
        return first.buffer, first.stages.optimizer

    def from_format_1(self, stored: Fields, first: Fields) -> Fields:
        """Converts what was read into `format_1`."""
        return stored


def pipeline(txs: Sequence[Any]) -> optax.GradientTransformationExtraArgs:
    """`optax.chain`, also of nothing."""
    return optax.chain(*txs) if txs else optax.with_extra_args_support(optax.identity())


def run(txs: Sequence[Any], updates: Tree, state: Tree, call: Call) -> tuple[Tree, optax.OptState]:
    return pipeline(txs).update(updates, state, floating(call.params), **call.extras)


def narrowed(tree: Tree, template: Tree) -> Tree:
    """`tree` in the floating-point dtypes of `template`."""
    return jax.tree.map(lambda x, t: x.astype(t.dtype) if is_inexact(t) else x, tree, template)
