"""A transformation that is not one of ours, as the method of a window that lasts one batch.

It gets the batch's mean gradient. If it holds accumulators of ours, the gradient is summed in their
buffers, so that wrapping costs no memory.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from accumax._methods.exact import Exact, carried_over
from accumax._step.job import Job, Outcome
from accumax._trees import Tree, find, map_nodes, ratio, scaled, zero_buffer
from accumax._window import refusals
from accumax._window.method import Call
from accumax._window.state import Fields, Stages, WindowState, as_fields, as_state
from accumax._window.window import Window, init_with_windows
from accumax._window.wrapped import Visit, WholeBatch


class _Inner(NamedTuple):
    """A window inside the transformation."""

    old: Fields
    shares_buffer: bool
    visit: Visit

    def can_end(self, weight: jax.Array) -> jax.Array:
        if self.shares_buffer and self.visit.changed:
            # The members ahead have seen the pending gradients, and would see them again.
            return ~(self.old.pending & (weight != 0))
        method = self.visit.method  # It is known once the wrappers have called the window.
        return method.can_end(self.old, weight) if method else jnp.array(True)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _Wrapped(Exact):
    inners: list[_Inner]

    def _by_owner(self, fn: Callable[[jax.Array, Fields | None], Any], buffer: Tree) -> Tree:
        """Maps `fn(leaf, window)`, for the inner window whose buffer the leaf is, if any."""
        owners = {
            path: inner.old
            for inner in self.inners
            for path, _ in jax.tree.leaves_with_path(inner.old.buffer)
            if inner.shares_buffer
        }
        return jax.tree.map_with_path(lambda path, x: fn(x, owners.get(path)), buffer)

    def reopen(self, old: Fields, new: Fields, template: Tree) -> Tree:
        def start(x: jax.Array, owner: Fields | None) -> jax.Array:
            return carried_over(owner._replace(buffer=x), new.unit) if owner else x

        return self._by_owner(start, old.buffer)

    def mean(self, state: Fields) -> Tree:
        def mean(x: jax.Array, owner: Fields | None) -> jax.Array:
            return scaled(ratio(state.unit, state.weight + (owner.weight if owner else 0)), x)

        return self._by_owner(mean, state.buffer)

    def update(self, state: Fields, call: Call) -> tuple[Tree, Stages]:
        def mark(inner: _Inner, node: WindowState) -> WholeBatch:
            return WholeBatch(node, state.weight, inner.visit)

        grads, marked = self.gradient(state, call.template), self.replace(mark, state.stages)
        tx = optax.with_extra_args_support(self.optimizer)
        updates, new = tx.update(grads, marked.optimizer, call.params, **call.extras)
        for inner in self.inners:
            inner.visit.compare(grads)
        if self.inners:
            fits = self.can_end(state, state.weight)
            updates = jax.tree.map(lambda u: u * jnp.where(fits, 1, jnp.nan), updates)
        return updates, Stages((), map_nodes(lambda whole: whole.state, new, WholeBatch), ())

    def can_end(self, old: Fields, weight: jax.Array) -> jax.Array:
        return jnp.array([inner.can_end(weight) for inner in self.inners], bool).all()

    def replace(self, fn: Callable[[_Inner, WindowState], Any], state: Tree) -> Tree:
        remaining = iter(self.inners)
        return map_nodes(lambda node: fn(next(remaining), node), state, WindowState)


def through_wrappers(tx: Any, job: Job, params: Tree, shards: Tree, state: Tree) -> Outcome:
    refusals.check_accumulable(state, per_example=job.objective.per_example is not None)
    zeros = zero_buffer(shards)
    inners, skips = _inner_windows(tx, shards, state, zeros)
    method = _Wrapped(name="make_step", optimizer=tx, inners=inners)
    shared = [inner.old.buffer for inner in inners if inner.shares_buffer]
    held = {path: x for buffer in shared for path, x in jax.tree.leaves_with_path(buffer)}

    def without_buffer(inner: _Inner, node: WindowState) -> WindowState:
        emptied = inner.old._replace(buffer=None, weight=0 * inner.old.weight)
        return as_state(emptied) if inner.shares_buffer else node

    stages = Stages((), method.replace(without_buffer, state), ())
    first = Fields.first(method.gains(), jax.tree.map_with_path(held.get, zeros), stages)
    first = first._replace(examples=inners[0].old.examples) if inners else first
    outcome = job.run(Window(method, 1, skips), params, shards, first)
    outer, totals = outcome.state, dict(jax.tree.leaves_with_path(outcome.state.buffer))

    def with_buffer(inner: _Inner, node: WindowState) -> WindowState:
        new = as_fields(node)
        new = new._replace(skipped=new.skipped + outer.skipped)
        if inner.shares_buffer:
            buffer = jax.tree.map_with_path(lambda path, _: totals[path], inner.old.buffer)
            new = new._replace(buffer=buffer, unit=outer.unit, weight=inner.old.weight)
            new = new._replace(updated=new.updated & outer.updated)
            new = new.emptied(outer.updated | ~outcome.metrics.get("finite", jnp.array(True)))
        return as_state(new)

    return outcome._replace(state=method.replace(with_buffer, outer.stages.optimizer))


def _inner_windows(tx: Any, params: Tree, state: Tree, zeros: Tree) -> tuple[list[_Inner], bool]:
    """The windows in `tx`, and whether they all skip what is not finite.

    An accumulator shares its buffer if that has the parameters' paths and shapes.
    """
    olds = [as_fields(node) for node in find(state, WindowState)]
    windows: list[Window | None] = []
    if olds:
        jax.eval_shape(lambda params: windows.extend(init_with_windows(tx, params)[1]), params)
    windows = windows if len(windows) == len(olds) else [None] * len(olds)
    skips = bool(windows) and all(window and window.skip_nonfinite for window in windows)

    unclaimed, inners = _shapes(zeros), []
    for window, old in zip(windows, olds, strict=True):
        own = _shapes((window.read(as_state(old)) if window else old).buffer)
        shares = window is not None and window.method.holds_mean and set() < own <= unclaimed
        unclaimed -= own if shares else set()
        inners.append(_Inner(old, shares, Visit(skips)))
    return inners, skips


def _shapes(tree: Tree) -> set[tuple[Any, tuple[int, ...]]]:
    return {(path, x.shape) for path, x in jax.tree.leaves_with_path(tree)}
