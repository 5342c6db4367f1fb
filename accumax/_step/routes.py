"""The way from a batch to an update, through a window of ours."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from accumax._step.close import close
from accumax._step.objective import Inputs, Objective
from accumax._step.sweep import Sums, Sweep
from accumax._trees import (
    Tree,
    all_finite,
    differentiated,
)
from accumax._window import refusals
from accumax._window.method import GATED, Call, Kind
from accumax._window.state import Fields, WindowState, as_fields, as_state
from accumax._window.window import Window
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
    method, old = window.method, as_fields(stored)
    sweep = job.sweep(params, method.gradient_shapes(old.buffer, differentiated(params)), old)
    state = window.open(old, sweep.template, unit=sweep.unit, total=sweep.total)
    state, sums = add_batch(window, sweep, state, measure_noise=job.measure_noise)
    state = state._replace(weight=state.weight + sums.weight, skipped=state.skipped + sums.skipped)

    closing, gate, metrics = job.gates(sweep, sums, window.skip_nonfinite)
    fitted = can_end(old, sums) if method.kind in GATED else jnp.array(True)
    state = state._replace(unit=jnp.where(fitted, state.unit, jnp.nan))
    call = Call(params, sweep.template, {"value": metrics["loss"]})
    state, call = window.record(state, call, sums.weight)
    params, state, norm = close(window, state, call, gate, sweep.replicas)
    state = window.closed(state, closing, gate)
    return Outcome(params, as_state(state), metrics | norm, sums.model_state, fitted)


def add_batch(window: Window, sweep: Sweep, state: Fields, **options: Any) -> tuple[Fields, Sums]:
    is_lazy = window.method.kind is Kind.LAZY
    optimizer = state.stages.optimizer if is_lazy else None
    sums = sweep.run(window.method, state.buffer, optimizer, skips=window.skip_nonfinite, **options)
    stages = state.stages._replace(optimizer=sums.optimizer) if is_lazy else state.stages
    return state._replace(buffer=sums.buffer, stages=stages), sums


def can_end(gated: Fields, sums: Sums) -> jax.Array:
    """Whether the batch is what a gated window lacks, whose gradients have fixed shares."""
    differ = refusals.totals_differ(gated.weight + sums.weight, gated.total)
    return ~(gated.pending & (sums.weight != 0) & differ)
