"""The way from a batch to an update, through a transformation that is not one of ours.

It gets the batch's mean gradient. If it holds accumulators of ours, they lend their buffers for the
sum, so that wrapping costs no memory.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from accumax._methods.exact import carried_over
from accumax._step.close import accepted, apply_when
from accumax._step.routes import Job, Outcome, can_end
from accumax._step.sweep import ACCUMULATOR, Sums
from accumax._trees import Tree, find, map_nodes, ratio, scaled, zero_buffer
from accumax._window import refusals
from accumax._window.method import GATED, Kind
from accumax._window.state import Fields, WindowState, as_fields, as_state
from accumax._window.window import Window, init_with_windows
from accumax._window.wrapped import Visit, WholeBatch


class _Inner(NamedTuple):
    """A window inside the transformation."""

    window: Window | None  # None if a wrapper hides it.
    old: Fields
    lends: bool
    visit: Visit

    def fits(self, sums: Sums) -> jax.Array:
        """Whether the batch can end this window at the mean."""
        if self.lends and self.visit.changed:
            # The members ahead have seen the pending gradients, and would see them again.
            return ~(self.old.pending & (sums.weight != 0))
        may_be_gated = self.window is None or self.window.method.kind in GATED
        return can_end(self.old, sums) if may_be_gated else jnp.array(True)


def through_wrappers(tx: Any, job: Job, params: Tree, state: optax.OptState) -> Outcome:
    refusals.check_accumulable(state, per_example=job.objective.per_example is not None)
    zeros = zero_buffer(params)
    inners = _inner_windows(tx, params, state, zeros)
    skips = bool(inners) and inners[0].visit.skips
    lenders = [inner.old for inner in inners if inner.lends]

    sweep = job.sweep(params, zeros, inners[0].old if inners else None)
    unit = jnp.where(sweep.unit != 0, sweep.unit, 1)
    held, pending = {}, {}
    for old in lenders:
        for path, x in jax.tree.leaves_with_path(carried_over(old, unit)):
            held[path], pending[path] = x, old.weight
    buffer = jax.tree.map_with_path(held.get, zeros)
    sums = sweep.run(ACCUMULATOR, buffer, skips=skips, measure_noise=job.measure_noise)
    closing, gate, metrics = job.gates(sweep, sums, skips)

    def fitted() -> jax.Array:
        return jnp.array([inner.fits(sums) for inner in inners], bool).all()

    def mean_at(path: Any, total: jax.Array) -> jax.Array:
        return scaled(ratio(unit, pending.get(path, 0) + sums.weight), total)

    def mark(inner: _Inner, node: WindowState) -> WholeBatch:
        return WholeBatch(node, sums.weight, inner.lends, inner.visit)

    def update(params: Tree, state: Tree) -> tuple[Tree, Tree, Tree]:
        mean = jax.tree.map_with_path(mean_at, sums.buffer)
        grads = jax.tree.map(lambda g, t: g.astype(t.dtype), mean, sweep.template)
        extras = accepted({"value": metrics["loss"]}, state)
        updates, marked = optax.with_extra_args_support(tx).update(
            grads, _replace_windows(mark, inners, state), params, **extras
        )
        for inner in inners:
            inner.visit.compare(grads)
        updates = scaled(jnp.where(fitted(), 1, jnp.nan), updates) if inners else updates
        return updates, map_nodes(lambda whole: whole.state, marked, WholeBatch), mean

    def without_buffer(inner: _Inner, node: WindowState) -> WindowState:
        old = inner.old._replace(skipped=inner.old.skipped + sums.skipped)
        return as_state(old._replace(buffer=None, updated=jnp.array(False)) if inner.lends else old)

    def with_buffer(inner: _Inner, node: WindowState) -> WindowState:
        if not inner.lends:
            return node
        totals = dict(jax.tree.leaves_with_path(sums.buffer))
        buffer = jax.tree.map_with_path(lambda path, _: totals[path], inner.old.buffer)
        return as_state(as_fields(node).emptied(closing)._replace(buffer=buffer, unit=unit))

    state = _replace_windows(without_buffer, inners, state)
    params, state, norm = apply_when(gate, update, params, state, sweep.replicas)
    state = _replace_windows(with_buffer, inners, state)
    return Outcome(params, state, metrics | {"grad_norm": norm}, sums.model_state, fitted())


def _inner_windows(tx: Any, params: Tree, state: Tree, zeros: Tree) -> list[_Inner]:
    """An accumulator lends its buffer if that has the parameters' paths and shapes."""
    olds = [as_fields(node) for node in find(state, WindowState)]
    windows: list[Window | None] = []
    if olds:
        jax.eval_shape(lambda params: windows.extend(init_with_windows(tx, params)[1]), params)
    windows = windows if len(windows) == len(olds) else [None] * len(olds)
    skips = all(window and window.skip_nonfinite for window in windows)

    unclaimed, inners = _shapes(zeros), []
    for window, old in zip(windows, olds, strict=True):
        own = _shapes(old.buffer)
        lends = window is not None and window.method.kind is Kind.MEAN and set() < own <= unclaimed
        unclaimed -= own if lends else set()
        inners.append(_Inner(window, old, lends, Visit(skips)))
    return inners


def _shapes(tree: Tree) -> set[tuple[Any, tuple[int, ...]]]:
    return {(path, x.shape) for path, x in jax.tree.leaves_with_path(tree)}


def _replace_windows(
    replace: Callable[[_Inner, WindowState], Any], inners: list[_Inner], state: Tree
) -> Tree:
    remaining = iter(inners)
    return map_nodes(lambda node: replace(next(remaining), node), state, WindowState)
