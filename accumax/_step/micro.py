"""One call per micro-batch, with its gradient added in place."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from accumax._step.job import Job, Outcome
from accumax._step.models import Problem, on_arrays, taking_any_model
from accumax._step.objective import Inputs, Objective
from accumax._step.outputs import Rules
from accumax._step.replicas import AxisName
from accumax._step.split import batch_size
from accumax._trees import Tree, ratio, widened
from accumax._window import extras
from accumax._window.method import Method
from accumax._window.state import Fields, as_state
from accumax._window.window import Added, Source, Window, window_of
from accumax._xla.eager import compiled_when_eager
from accumax._xla.gates import Gate


def make_micro_step(
    loss_fn: Callable[..., Any],
    tx: optax.GradientTransformation,
    *,
    weight_fn: Callable[[Tree], Any] | None = None,
    has_aux: bool = False,
    has_state: bool = False,
    reduce_aux: Tree = None,
    batch_axis: Tree = 0,
    per_example: Callable[[Tree], Tree] | None = None,
    axis_name: AxisName | None = None,
) -> Callable[..., tuple[Any, ...]]:
    """Builds a training step that takes one micro-batch a call, and updates once per window.

        params, state, metrics = step(params, state, micro_batch, *args, flush=False, **kwargs)

    Use it when the batch stays on the host, or when micro-batches differ in shape. Unlike
    `tx.update`, it never holds a whole gradient. Jit it with `donate_argnums=(0, 1)`.

    Each micro-batch weighs its examples, or what `weight_fn` says. `flush=` and `total_weight=` are
    those of `tx.update`, and the total is in those same units. The models, the options, `key=`
    and `model_state=` are those of `make_step`. With one key for a whole window, the micro-batches
    get the keys that `make_step` gives them. With `axis_name`, the gradients cross devices on each
    call.

    `metrics` describes the window so far, and so the whole window when `"updated"` is true: its
    `"loss"`, `"weight"`, `"grad_norm"` if the method sees the mean gradient, and up to seven
    scalars of `"aux"`. Arrays in the aux are those of this micro-batch.

    Example:
        >>> import accumax, jax, jax.numpy as jnp, optax
        >>> tx = accumax.accumulate(optax.sgd(1.0), every=2)
        >>> step = jax.jit(accumax.make_micro_step(lambda w, x: jnp.mean(w * x), tx))
        >>> w, state = 0.0, tx.init(0.0)
        >>> for micro_batch in (jnp.array([2.0]), jnp.array([4.0, 1.0, 5.0])):
        ...     w, state, metrics = step(w, state, micro_batch)
        >>> print(w, metrics["weight"], metrics["updated"])
        -3.0 4.0 True
    """
    objective = Objective(
        loss_fn, weight_fn, has_aux, has_state, reduce_aux, batch_axis, per_example, axis_name
    )
    if (window := window_of(tx)) is None:
        raise ValueError(
            "`make_micro_step` needs a `tx` that comes straight from an accumax factory or "
            "`accumax.chain`. Wrap the whole pipeline: `accumax.accumulate(pipeline, every)`."
        )
    if axis_name:
        window.method.check_weighs("`axis_name`")

    @compiled_when_eager
    def run(objective: Objective, inputs: Inputs, params: Tree, state: Tree, *end: Any) -> Outcome:
        size, old = batch_size(inputs.batch, batch_axis), window.read(state)
        if weight_fn is None:
            # The window's first micro-batch weighs 1, as it would through `tx.update`.
            old = old._replace(examples=jnp.where(old.examples > 0, old.examples, size))
        job = _MicroJob(objective, inputs, size, False, *end)
        shards, gathered = job.replicas.cut_to_state(params, state)
        outcome = job.run(window, params, shards, old)
        return outcome._replace(params=gathered(outcome.params), state=as_state(outcome.state))

    def step(
        params: Tree,
        state: Tree,
        micro_batch: Tree,
        *args: Any,
        flush: Any = False,
        total_weight: Any = None,
        **kwargs: Any,
    ) -> Outcome:
        total = window.checked_total(weight_fn is not None, total_weight, flush)
        inputs = Inputs.of(micro_batch, args, kwargs)
        if inputs.loss_scale is not None:
            raise ValueError("A loss scale needs the whole window: use `accumax.make_step`.")
        size = batch_size(inputs.batch, batch_axis)
        problem = on_arrays(Problem(objective, inputs, params, state), size)
        return problem.restore(run(*problem[:4], jnp.asarray(flush), total))

    return taking_any_model(step, has_state)


@dataclasses.dataclass(frozen=True)
class _MicroJob(Job):
    """One micro-batch of a window. Its metrics are those of the window so far."""

    flush: Any = False
    total: Any = None

    closes_with_norm = False

    def source(self, window: Window, params: Tree, shards: Tree, old: Fields) -> Source:
        method, examples = window.method, self._examples(old)
        sweep = self.sweep(method, params, old, examples, old.micro_step)

        def add(state: Fields) -> Added:
            sums = sweep.run(
                method, state.buffer, skips=window.skip_nonfinite, unit=state.unit, salt=state.salt
            )
            if "terms" in sums.metrics:
                raise ValueError(
                    "Terms with several counts need each count's total before the first gradient. "
                    "Use `accumax.make_step` or `value_and_grad`, which get the whole batch."
                )
            return self.added(sums)

        declared = self.total is not None
        total = (
            self.total / examples if declared else window.opened(old).length * self.replicas.count
        )
        unit = jnp.where(old.pending, old.unit, sweep.unit)
        # `tx.update` restarts the buffer in the kernel that adds to it, as a whole gradient allows.
        template, apart = self.template(method, shards, old), method.adds_parts
        return Source(add, template, unit, total, declared, self.flush, restarts_apart=apart)

    def apply(
        self, method: Method, params: Tree, state: Fields, added: Added, gate: Gate
    ) -> tuple[Tree, Fields, dict[str, Any]]:
        weight, sums = state.weight * self._examples(state), added.report
        metrics = {"loss": added.extras["value"], "weight": weight, "updated": gate}
        if self.objective.has_aux:
            weights = {"mean": added.weight, "example_mean": self.size * (added.skipped == 0)}
            state, metrics["aux"] = _so_far(state, sums.metrics["aux"], sums.rules, weights)
        if method.holds_mean:
            norm = self.on_shards(lambda _, x: optax.tree.norm(widened(x)), state.buffer, added)
            factor = ratio(state.unit, state.weight, jnp.nan)
            metrics["grad_norm"] = factor * norm(factor, state.buffer)
        return *super().apply(method, params, state, added, gate)[:2], metrics

    def _examples(self, state: Fields) -> Any:
        """How many of the caller's units weigh 1 in the window."""
        return 1 if self.objective.weight_fn else state.examples


def _so_far(state: Fields, aux: Tree, rules: Rules, weights: Any) -> tuple[Fields, Tree]:
    named, structure = jax.tree.flatten_with_path(aux)
    extras.check_room(1 + sum(not x.ndim for _, x in named))
    table, leaves = state.extras, []
    for (path, x), rule in zip(named, rules, strict=True):
        if not x.ndim:
            how, name = rule.removeprefix("example_"), f"aux{jax.tree_util.keystr(path)}"
            table, so_far = table.add(name, x, weights.get(rule, 0), how)
            x = so_far.astype(x.dtype)
        leaves.append(x)
    return state._replace(extras=table), jax.tree.unflatten(structure, leaves)
