"""The two ways from a batch to an update: through a window of ours, or through optax's wrappers."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from accumax._methods.exact import carried_over
from accumax._step.close import accepted, apply_when, close
from accumax._step.objective import Inputs, Objective
from accumax._step.sweep import ACCUMULATOR, Sums, Sweep
from accumax._trees import (
    Tree,
    all_finite,
    differentiated,
    find,
    map_nodes,
    ratio,
    scaled,
    zero_buffer,
)
from accumax._window import refusals
from accumax._window.method import GATED, Call, Kind
from accumax._window.state import Fields, WindowState, pack, unpack
from accumax._window.window import Window, init_with_windows
from accumax._window.wrapped import Visit, WholeBatch
from accumax._xla.gates import Gate


class Outcome(NamedTuple):
    params: Tree
    state: optax.OptState
    metrics: dict[str, Any]
    model_state: Tree
    # False if the batch met an open window that it could not end at the mean. The update is NaN.
    fitted: jax.Array


@dataclasses.dataclass(frozen=True)
class Job:
    """One call of a step."""

    objective: Objective
    inputs: Inputs
    size: int  # Of a micro-batch on one replica.
    nominal_size: int  # Of one that weighs 1, unless the open window says otherwise.
    measure_noise: bool

    def sweep(self, params: Tree, shapes: Tree, state: Fields | None) -> Sweep:
        examples: Any = self.nominal_size
        if state is not None:
            examples = jnp.where(state.examples > 0, state.examples, examples)
        return Sweep(self.objective, params, self.inputs, self.size, shapes, examples)

    def gates(self, sweep: Sweep, sums: Sums, skips: bool) -> tuple[Gate, Gate, dict[str, Any]]:
        """Whether the batch ends the window, whether it updates, and the sweep's metrics."""
        closing: Gate = sums.weight != 0 if skips or self.objective.weight_fn else True
        if self.inputs.loss_scale is None:
            return closing, closing, sums.metrics
        finite = ~sweep.replicas.any(~all_finite(sums.buffer))
        metrics = sums.metrics | {"finite": finite}
        if (scale := self.inputs.next_scale(finite & (sums.skipped == 0))) is not None:
            metrics["loss_scale"] = scale
        return closing, closing & finite, metrics


def through_window(window: Window, job: Job, params: Tree, stored: WindowState) -> Outcome:
    """Sums the gradients in the window's own buffer, and closes it."""
    method, old = window.method, unpack(stored)
    sweep = job.sweep(params, method.gradient_shapes(old.buffer, differentiated(params)), old)
    state = window.open(old, sweep.template, unit=sweep.unit, total=sweep.total)
    state, sums = add_batch(window, sweep, state, measure_noise=job.measure_noise)
    state = state._replace(weight=state.weight + sums.weight, skipped=state.skipped + sums.skipped)

    closing, gate, metrics = job.gates(sweep, sums, window.skip_nonfinite)
    fitted = _fits(old, sums) if method.kind in GATED else jnp.array(True)
    state = state._replace(unit=jnp.where(fitted, state.unit, jnp.nan))
    call = Call(params, sweep.template, {"value": metrics["loss"]})
    state, call = window.record(state, call, sums.weight)
    params, state, norm = close(window, state, call, gate, sweep.replicas)
    state = window.closed(state, closing, gate)
    return Outcome(params, pack(state), metrics | norm, sums.model_state, fitted)


def add_batch(window: Window, sweep: Sweep, state: Fields, **options: Any) -> tuple[Fields, Sums]:
    is_lazy = window.method.kind is Kind.LAZY
    optimizer = state.stages.optimizer if is_lazy else None
    sums = sweep.run(window.method, state.buffer, optimizer, skips=window.skip_nonfinite, **options)
    stages = state.stages._replace(optimizer=sums.optimizer) if is_lazy else state.stages
    return state._replace(buffer=sums.buffer, stages=stages), sums


def _fits(gated: Fields, sums: Sums) -> jax.Array:
    """A gated window has added its pending gradients at shares that cannot be changed."""
    differ = refusals.totals_differ(gated.weight + sums.weight, gated.total)
    return ~(gated.pending & (sums.weight != 0) & differ)


def through_wrappers(tx: Any, job: Job, params: Tree, state: optax.OptState) -> Outcome:
    """Gives the batch's mean gradient to a transformation that is not, but may hold, one of ours.

    The gradients are summed in the buffers of its accumulators where it has any, so that wrapping
    costs no memory.
    """
    refusals.check_accumulable(state, per_example=job.objective.per_example is not None)
    olds = [unpack(node) for node in find(state, WindowState)]
    windows = _windows(tx, params, len(olds))
    skips = bool(olds) and all(window and window.skip_nonfinite for window in windows)
    zeros = zero_buffer(params)
    lenders = _lenders(windows, olds, zeros)
    lends = [any(lender is old for lender in lenders.values()) for old in olds]

    sweep = job.sweep(params, zeros, olds[0] if olds else None)
    unit = jnp.where(sweep.unit != 0, sweep.unit, 1)
    held = {
        path: x
        for old, lent in zip(olds, lends, strict=True)
        for path, x in jax.tree.leaves_with_path(carried_over(old, unit) if lent else None)
    }
    buffer = jax.tree.map_with_path(held.get, zeros)
    sums = sweep.run(ACCUMULATOR, buffer, skips=skips, measure_noise=job.measure_noise)
    closing, gate, metrics = job.gates(sweep, sums, skips)

    def mean_at(path: Any, total: jax.Array) -> jax.Array:
        pending = lenders[path].weight if path in lenders else 0
        return scaled(ratio(unit, pending + sums.weight), total)

    # For each window, whether it could take the batch. An entry is set while `update` is traced.
    fits = [lambda: jnp.array(True)] * len(olds)

    def update(params: Tree, state: Tree) -> tuple[Tree, Tree, Tree]:
        mean = jax.tree.map_with_path(mean_at, sums.buffer)
        grads = jax.tree.map(lambda g, t: g.astype(t.dtype), mean, sweep.template)
        visits = [Visit(skips) for _ in olds]
        marked = _replace_windows(
            state, lambda i, node: WholeBatch(node, sums.weight, lends[i], visits[i])
        )
        extras = accepted({"value": metrics["loss"]}, state)
        updates, marked = optax.with_extra_args_support(tx).update(grads, marked, params, **extras)
        given = set(map(id, jax.tree.leaves(grads)))
        for i, (old, window, visit) in enumerate(zip(olds, windows, visits, strict=True)):
            if visit.grads is None:
                raise ValueError(
                    "A wrapper in `tx` never called the accumax transformation inside it with its "
                    "state, so the window did not close. Move the wrapper inside: "
                    "`accumax.accumulate(wrapper(optimizer), every)`."
                )
            if lends[i] and not given.issuperset(map(id, visit.grads)):
                # The members ahead have now seen the pending gradients twice.
                fits[i] = lambda old=old: ~(old.pending & (sums.weight != 0))  # type: ignore[misc]
            elif window is None or window.method.kind in GATED:
                fits[i] = lambda old=old: _fits(old, sums)  # type: ignore[misc]
        updates = scaled(jnp.where(_all(fits), 1, jnp.nan), updates) if olds else updates
        return updates, map_nodes(lambda whole: whole.state, marked, WholeBatch), mean

    def without_buffer(i: int, node: WindowState) -> WindowState:
        old = olds[i]._replace(skipped=olds[i].skipped + sums.skipped)
        return pack(old._replace(buffer=None, updated=False) if lends[i] else old)  # type: ignore[arg-type]

    def with_buffer(i: int, node: WindowState) -> WindowState:
        if not lends[i]:
            return node
        totals = dict(jax.tree.leaves_with_path(sums.buffer))
        buffer = jax.tree.map_with_path(lambda path, _: totals[path], olds[i].buffer)
        return pack(unpack(node).emptied(closing)._replace(buffer=buffer, unit=unit))

    state = _replace_windows(state, without_buffer)
    params, state, norm = apply_when(gate, update, params, state, sweep.replicas)
    state = _replace_windows(state, with_buffer)
    return Outcome(params, state, metrics | {"grad_norm": norm}, sums.model_state, _all(fits))


def _all(fits: list[Callable[[], jax.Array]]) -> jax.Array:
    return jnp.array([fit() for fit in fits], bool).all()


def _windows(tx: Any, params: Tree, count: int) -> list[Window | None]:
    found: list[Window | None] = []
    if count:
        jax.eval_shape(lambda params: found.extend(init_with_windows(tx, params)[1]), params)
    return found if len(found) == count else [None] * count


def _lenders(windows: list[Window | None], states: list[Fields], zeros: Tree) -> dict[Any, Fields]:
    """For each parameter's path, the accumulator whose buffer its gradient can be summed in."""
    types = {path: jax.typeof(x) for path, x in jax.tree.leaves_with_path(zeros)}
    lenders: dict[Any, Fields] = {}
    for window, state in zip(windows, states, strict=True):
        held = dict(jax.tree.leaves_with_path(state.buffer))
        if (window and window.method.kind is Kind.MEAN) and all(
            path not in lenders and path in types and types[path].shape == x.shape
            for path, x in held.items()
        ):
            lenders |= dict.fromkeys(held, state)
    return lenders


def _replace_windows(state: Tree, replace: Callable[[int, WindowState], Any]) -> Tree:
    numbers = iter(range(len(find(state, WindowState))))
    return map_nodes(lambda node: replace(next(numbers), node), state, WindowState)
