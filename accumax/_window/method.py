"""What a method tells the window: what the buffer starts at, and how it becomes an update."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from accumax._trees import Tree, floating, is_inexact, widened
from accumax._window.gradients import leave_integers
from accumax._window.state import Fields, Stages
from accumax._window.storage import as_plain, stored_like
from accumax._xla.addition import Addition
from accumax._xla.eager import init_in_one_program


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
    narrow: bool = False  # Whether the buffer is bfloat16.
    master: Any = None  # What `master_weights` has put around the whole pipeline.

    # Whether the buffer gives the window's mean gradient, and is free once it has.
    holds_mean: ClassVar[bool] = False
    # Whether a gradient can be added in parts. If not, each micro-gradient must be seen whole.
    adds_parts: ClassVar[bool] = True
    # Whether the buffer can be rescaled to the weight that a window turns out to have.
    rescales: ClassVar[bool] = True

    def init(self, params: Tree) -> tuple[Tree, Stages]:
        """The first buffer and the first states."""
        if self.master:
            return init_in_one_program(self._init_with_master, params)
        return self._init(floating(params))

    def _init(self, params: Tree) -> tuple[Tree, Stages]:
        buffer, state = self.init_optimizer(params)
        before, after = (pipeline(txs).init(params) for txs in (self.before, self.after))
        return buffer, Stages(before, state, after)

    def _init_with_master(self, params: Tree) -> tuple[Tree, Stages]:
        buffer, stages = self._init(widened(params))
        return buffer, stages._replace(
            after=self.master.init(params, stages)._replace(inner=stages.after)
        )

    def init_optimizer(self, params: Tree) -> tuple[Tree, optax.OptState]:
        raise NotImplementedError

    def gains(self) -> jax.Array:
        """γ in `m ← β·m + γ·ḡ`, for the first and the second moment of a gated method."""
        return jnp.ones(2, float)

    def gradient_shapes(self, buffer: Tree) -> Tree:
        """A tree with the structure and shapes that gradients must have."""
        return buffer

    def shapes(self, state: Fields, grads: Tree) -> Tree:
        """`gradient_shapes`, or those of `grads` if the state keeps no buffer."""
        return grads if state.buffer is None else self.gradient_shapes(state.buffer)

    def reopen(self, old: Fields, new: Fields, template: Tree) -> Tree:
        """The buffer of `old`, ready for a gradient in the units of `new`.

        If the last call updated, the next window starts here. Starting it at the close would
        overwrite a buffer that the updates are still to be read from, and XLA would copy it.
        """
        raise NotImplementedError

    def add(self, buffer: Tree, grads: Tree, add: Addition, call: Call) -> Tree:
        """Adds a whole micro-gradient."""
        return jax.tree.map(add, buffer, grads)

    def reweigh(self, buffer: Tree, grads: Tree, old: Any, add: Addition, call: Call) -> Tree:
        """Changes the factor at which a micro-gradient has been added, from `old` to `add`'s."""
        return self.add(buffer, grads, dataclasses.replace(add, factor=add.factor - old), call)

    def filled(self, state: Fields, buffer: Tree) -> Fields:
        """`state`, with what `reopen` gave and `add` has added to."""
        return state._replace(buffer=buffer)

    def mean(self, state: Fields) -> Tree:
        """The mean of the window's gradients, if the buffer holds it."""
        return None

    def gradient(self, state: Fields, template: Tree) -> Tree:
        """What the pipeline gets at the close."""
        return state.buffer

    def update(self, state: Fields, call: Call) -> tuple[Tree, Stages]:
        """Runs the whole pipeline once, on a full window."""
        if not self.master:
            return self._update(state, call)

        def update(weights: Tree, after: optax.OptState) -> tuple[Tree, Stages]:
            inner = state._replace(stages=state.stages._replace(after=after))
            return self._update(inner, Call(weights, widened(call.template), call.extras))

        updates, master = self.master.update(update, state.stages.after, call.params)
        return updates, master.inner._replace(after=master._replace(inner=master.inner.after))

    def _update(self, state: Fields, call: Call) -> tuple[Tree, Stages]:
        stages, grads = state.stages, self.gradient(state, call.template)
        grads, before = run(self.before, grads, stages.before, call)
        updates, (optimizer,) = run([self.optimizer], grads, (stages.optimizer,), call)
        if not self.holds_mean:  # The optimizer has seen the buffer's own dtypes.
            updates = narrowed(updates, call.template)
        updates, after = run(self.after, updates, stages.after, call)
        return leave_integers(updates, call.template), Stages(before, optimizer, after)

    def first_unit(self, total: jax.Array) -> Any:
        """The weight at which `tx.update` adds a gradient as it is."""
        return 1

    def check_weighs(self, feature: str) -> None:
        """Refuses a `feature` that gives micro-batches unequal weights, if the method must."""

    def check_total(self, *, needed: bool, declared: bool, skips: bool) -> None:
        """Refuses a call whose window's total weight the method could not honour."""

    def verified(self, state: Fields, closing: jax.Array) -> Fields:
        """`state`, once a window that is `closing` is seen to have the weight that it must."""
        return state

    def can_end(self, old: Fields, weight: jax.Array) -> jax.Array:
        """Whether a batch of `weight` can end the window `old` at the mean."""
        return jnp.array(True)

    def to_plain(self, state: Fields) -> optax.OptState:
        """The plain optax optimizer's state, between two windows."""
        return as_plain(state.stages.optimizer)

    def from_plain(self, plain: optax.OptState, first: Fields) -> tuple[Tree, optax.OptState]:
        """The inverse of `to_plain`: a buffer and a state to put in those of `init`."""
        return first.buffer, stored_like(plain, first.stages.optimizer)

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
