"""The big batch's gradient, for a training loop that makes its own updates."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from accumax._methods.exact import Exact
from accumax._step.devices import sweep_of
from accumax._step.job import Job, Outcome
from accumax._step.models import Problem, is_train_state, on_arrays
from accumax._step.objective import Inputs, Objective
from accumax._step.replicas import AxisName
from accumax._trees import Tree, cast_like, is_inexact, ratio, scaled, zero_buffer
from accumax._window.refusals import check_count
from accumax._xla.eager import compiled_when_eager

_SUM = Exact(name="value_and_grad", optimizer=optax.identity())


def value_and_grad(
    loss_fn: Callable[..., Any],
    *,
    micro_batch_size: int,
    weight_fn: Callable[[Tree], Any] | None = None,
    has_aux: bool = False,
    has_state: bool = False,
    reduce_aux: Tree = None,
    batch_axis: Tree = 0,
    per_example: Callable[[Tree], Tree] | None = None,
    axis_name: AxisName | None = None,
    skip_nonfinite: bool = False,
    wrt: Any = None,
) -> Callable[..., tuple[Any, ...]]:
    """`jax.value_and_grad` of a mean loss, in the memory of a micro-batch.

        loss, grads = fn(params, batch, *args, **kwargs)
        (loss, aux), grads = fn(...)  # has_aux
        scale, finite, loss, grads = fn(..., loss_scale=scale)  # Flax's DynamicScale

    The value has the form that `loss_fn` returns, with a tree of means added up. The options and
    the keywords `key=`, `model_state=` and `loss_scale=` are those of `make_step`, and
    `skip_nonfinite` is that of `accumulate`. Under a loss scale, the gradients come back unscaled
    and in float32. A batch of no weight gives a NaN loss and zero gradients.

    `params` may be a whole model, or a `TrainState`. An NNX module gives what `nnx.value_and_grad`
    gives, for the variables that the filter `wrt` picks, by default `nnx.Param`. An Equinox model
    gives what `eqx.filter_value_and_grad` gives. In any other tree, integer leaves get zeros. For
    these, `wrt` is a filter as `eqx.filter` takes it, and the other leaves get `None`.

    Example:
        >>> import accumax, jax.numpy as jnp
        >>> fn = accumax.value_and_grad(lambda w, x: jnp.mean(w * x), micro_batch_size=2)
        >>> print(*fn(2.0, jnp.array([2.0, 4.0, 1.0, 5.0])))
        6.0 3.0
    """
    check_count("micro_batch_size", micro_batch_size)
    objective = Objective(
        loss_fn, weight_fn, has_aux, has_state, reduce_aux, batch_axis, per_example, axis_name
    )

    @compiled_when_eager
    def run(objective: Objective, inputs: Inputs, params: Tree) -> Outcome:
        floats = jax.tree.map(lambda p: p if is_inexact(p) else None, params)
        job = Job(objective, inputs, int(micro_batch_size))
        sweep = sweep_of(objective, params, inputs, job.size, floats)
        sums = job.added(sweep.run(_SUM, zero_buffer(floats), skips=skip_nonfinite)).report
        grads = scaled(ratio(sweep.unit, sums.weight), sums.buffer)
        grads = cast_like(grads, floats) if inputs.loss_scale is None else grads
        return Outcome(grads, None, sums.metrics, sums.model_state, sums.statistics)

    def fn(params: Tree, batch: Tree, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        params = params.params if is_train_state(params) else params
        problem = Problem(objective, Inputs.of(batch, args, kwargs), params)
        problem = on_arrays(problem, int(micro_batch_size), wrt)
        grads, _, metrics, model_state, *_ = problem.restore(run(*problem[:3]))
        value = metrics["loss"]
        if has_aux:
            value = value, (metrics["aux"], model_state) if has_state else metrics["aux"]
        elif has_state:
            value = value, model_state
        scaling = (metrics["loss_scale"], metrics["finite"]) if "loss_scale" in metrics else ()
        return *scaling, value, grads

    return fn
