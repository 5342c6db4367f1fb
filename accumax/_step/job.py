"""One call of a step: sum the batch's gradients in a window, then apply the optimizer."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from accumax._step.devices import sweep_of
from accumax._step.objective import Inputs, Objective
from accumax._step.replicas import Replicas
from accumax._step.sweep import Sums
from accumax._trees import Tree, all_finite, differentiated, find, select, updated
from accumax._window.gradients import template_of
from accumax._window.method import Call, Method
from accumax._window.state import Fields
from accumax._window.window import Added, Source, Window
from accumax._xla.gates import Gate
from accumax._xla.passes import overwrite_when
from accumax._xla.sharding import on_device, varying_axes
from accumax._xla.shards import over_whole_arrays


class Outcome(NamedTuple):
    params: Tree
    state: Any
    metrics: dict[str, Any]
    model_state: Tree
    statistics: Tree
    # False if the batch met an open window that it could not end at the mean. The update is NaN.
    fitted: Any = True


@dataclasses.dataclass(frozen=True)
class Job:
    """A whole batch, in micro-batches of `size`."""

    objective: Objective
    inputs: Inputs
    size: int
    measure_noise: bool = False

    closes_with_norm: ClassVar[bool] = True

    @property
    def replicas(self) -> Replicas:
        """Those of the caller's own `shard_map`."""
        return Replicas.around(self.objective.axis_name)

    def run(self, window: Window, params: Tree, shards: Tree, old: Fields) -> Outcome:
        """`shards` is the part of `params` that this device's state is for."""
        source = self.source(window, params, shards, old)

        def apply(state: Fields, added: Added, gate: Gate) -> tuple[Any, Fields]:
            sums = added.report
            written = self.objective.written_to(shards, sums.model_state)
            new, state, metrics = self.apply(window.method, written, state, added, gate)
            fitted = window.method.can_end(old, added.weight)
            return Outcome(new, None, metrics, sums.model_state, sums.statistics, fitted), state

        outcome, state = window.take(old, source, apply)
        return outcome._replace(state=state)

    def source(self, window: Window, params: Tree, shards: Tree, old: Fields) -> Source:
        examples = jnp.where(old.examples > 0, old.examples, self.size)
        sweep = self.sweep(window.method, params, old, examples)

        def add(state: Fields) -> Added:
            options = {"skips": window.skip_nonfinite, "measure_noise": self.measure_noise}
            return self.added(sweep.run(window.method, state.buffer, salt=state.salt, **options))

        may_be_empty = window.skip_nonfinite or self.objective.weight_fn is not None
        template = self.template(window.method, shards, old)
        return Source(add, template, sweep.unit, sweep.total, may_be_empty=may_be_empty)

    def sweep(self, method: Method, params: Tree, state: Fields, *numbers: Any) -> Any:
        shapes = method.shapes(state, differentiated(params))
        return sweep_of(self.objective, params, self.inputs, self.size, shapes, *numbers)

    def template(self, method: Method, params: Tree, state: Fields) -> Tree:
        grads = differentiated(params)
        return template_of(grads, params, method.shapes(state, grads))

    def added(self, sums: Sums) -> Added:
        """What a sweep has added. Under a loss scale, that is checked for an overflow."""
        finite: Gate = True
        if self.inputs.loss_scale is not None:
            finite = ~self.replicas.any(~all_finite(sums.buffer))
            metrics = sums.metrics | {"finite": finite}
            if (scale := self.inputs.next_scale(finite & (sums.skipped == 0))) is not None:
                metrics["loss_scale"] = scale
            old = self.inputs.model_state, self.inputs.statistics
            model_state, statistics = select(finite, (sums.model_state, sums.statistics), old)
            sums = sums._replace(metrics=metrics, model_state=model_state, statistics=statistics)
        extras = {"value": sums.metrics["loss"]}
        return Added(sums.buffer, sums.weight, sums.skipped, extras, finite, sums)

    def apply(
        self, method: Method, params: Tree, state: Fields, added: Added, gate: Gate
    ) -> tuple[Tree, Fields, dict[str, Any]]:
        """The parameters and the state, moved in their own memory if `gate`, and the metrics."""
        # SAM is the one optimizer in optax that rejects extra arguments.
        extras = {} if find(state.stages, optax.contrib.SAMState) else added.extras

        def update(old: Tree, buffer: Tree) -> Tree:
            params, (stages, _) = jax.tree.map(on_device, old)
            full = state._replace(buffer=buffer, stages=stages)
            call = Call(params, self.template(method, params, full), extras)
            updates, stages = method.update(full, call)
            # In here, XLA can share the norm with a clip's.
            mean = method.mean(full) if self.closes_with_norm else None
            norm = jnp.asarray(optax.tree.norm(mean)).real
            return updated(params, updates), (stages, norm)

        update = self.on_shards(update, params, added)
        params, (stages, norm) = overwrite_when(
            gate,
            lambda *old: update(old, state.buffer),
            params,
            (state.stages, jnp.full([], jnp.nan, float)),
            just_summed=bool(self.objective.axis_name),
        )
        norm = self.replicas.shared(norm)
        metrics = added.report.metrics | ({"grad_norm": norm} if method.holds_mean else {})
        return params, state._replace(stages=stages), metrics

    def on_shards(self, update: Callable[..., Tree], arrays: Tree, added: Added) -> Any:
        """`update`, as it would run on whole arrays if `arrays` holds shards.

        Parameters that differ between devices that have one loss are parts of one model.
        """
        axes = frozenset().union(*map(varying_axes, jax.tree.leaves(arrays)))
        axes -= varying_axes(added.report.metrics["loss"])
        return over_whole_arrays(update, axes) if axes and self.replicas.axes else update
