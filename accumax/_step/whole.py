"""One call per window: split the batch, add the gradients in place, update once."""

from collections.abc import Callable
from typing import Any

import optax

from accumax._step.job import Job, Outcome
from accumax._step.models import Problem, on_arrays, taking_any_model
from accumax._step.objective import Inputs, Objective
from accumax._step.replicas import AxisName
from accumax._step.split import batch_size, explicit_devices
from accumax._step.wrappers import through_wrappers
from accumax._trees import Tree, find, is_traced
from accumax._window import refusals
from accumax._window.state import as_state
from accumax._window.window import window_of
from accumax._xla.eager import compiled_when_eager


def make_step(
    loss_fn: Callable[..., Any],
    tx: optax.GradientTransformation,
    *,
    weight_fn: Callable[[Tree], Any] | None = None,
    micro_batch_size: int | None = None,
    has_aux: bool = False,
    has_state: bool = False,
    reduce_aux: Tree = None,
    batch_axis: Tree = 0,
    per_example: Callable[[Tree], Tree] | None = None,
    axis_name: AxisName | None = None,
    measure_noise: bool = False,
) -> Callable[..., tuple[Any, ...]]:
    """Builds a training step that takes a whole batch and makes one update.

        params, state, metrics = step(params, state, batch, *args, **kwargs)
        params, state, metrics, model_state = step(..., model_state=model_state)  # has_state
        model, optimizer, metrics = step(model, optimizer, batch)  # NNX's, updated in place
        train_state, metrics = step(train_state, batch)  # Linen's; the loss gets its `params`

    The step splits `batch` and calls `loss_fn(params, micro_batch, *args, **kwargs)` on each part;
    a remainder runs as one more, smaller micro-batch. The other arguments are neither split nor
    differentiated. Jit the step with `donate_argnums=(0, 1)`: it then needs no copy of the
    parameters, the state or the gradient.

    `params` may be a whole Equinox model, of which the leaves that `tx.init` was given are trained.
    Of an NNX module, those are that its `nnx.Optimizer` picks. Its random streams and statistics
    advance with each micro-batch, and so do those of NNX objects among the other arguments. Flax's
    fp8 statistics are written over with their maximum over the micro-batches.

    Two more keywords are the step's own. With `key=`, micro-batch i gets `key=fold_in(key, i)`.
    `loss_scale=`, a number or Flax's `DynamicScale`, scales the backward pass for float16. A step
    whose gradient overflows then changes nothing, and the metrics gain `"finite"` and, for a
    `DynamicScale`, the next `"loss_scale"`.

    `metrics` is a dict: `"loss"`, `"weight"` (Σw, or the number of examples), `"grad_norm"` if the
    method sees the mean gradient, `"terms"` if the loss has several counts, and `"aux"`. The
    optimizer gets the loss as `value=`. A batch of no weight changes nothing, and its loss is NaN.

    If `state` is inside a window, the batch ends that window at the mean of all its gradients,
    counting a full micro-batch as 1 unless `weight_fn` is given. `gated_sgd`, `gated_muon` and the
    estimators can do so only if the batch is just what the window lacks. Otherwise the step raises,
    or under `jit` returns NaN.

    Args:
        loss_fn: Returns the micro-batch's mean loss: `loss`, `(loss, aux)`, `(loss, model_state)`
            or `(loss, (aux, model_state))`. `loss` may be a tree of means, which are added up.
        tx: An accumax transformation, or with `micro_batch_size` any optax transformation.
        weight_fn: Gives the count that a micro-batch's mean is taken over, such as its unmasked
            tokens; for a tree of means, the same tree of counts. By default, its examples.
        micro_batch_size: Examples in a micro-batch. By default, the batch's size over `every`.
        has_aux: Whether `loss_fn` also returns a tree of other values. Those with one entry per
            example come back whole and in order, and other floats as their means.
        has_state: Whether `loss_fn` takes `model_state=` and returns it, as BatchNorm needs.
        reduce_aux: How to combine the aux: `"mean"`, by weight; `"example_mean"`; `"sum"`, `"max"`
            or `"min"`. Give one rule for all of it, or a tree of rules for some leaves. An integer
            needs one, as does what is plainly no mean, and with `weight_fn` any float.
        batch_axis: The axis to split: one for all arrays of the batch, or a tree of them, with
            `None` for what every micro-batch gets whole.
        per_example: Is applied to each example's gradient before the mean is taken, as DP-SGD's
            clip is. A micro-batch then holds a whole gradient for each of its examples.
        axis_name: The mesh axis over which the batch is divided, under `jit` or in a `shard_map`.
            Each device takes its own share as micro-batches of its own, and the gradients cross
            devices once. Floats in `model_state` are averaged over the devices, and each gets its
            own keys. `micro_batch_size` counts the examples that the step sees: those of all
            devices under `jit`, and of one in a `shard_map`.
        measure_noise: Add `"micro_grad_norm"` and `"micro_weight"`, those of the first
            micro-batch, to the metrics. See `noise_scale`.

    Example:
        >>> import accumax, jax, jax.numpy as jnp, optax
        >>> tx = accumax.accumulate(optax.sgd(1.0), every=4)
        >>> step = jax.jit(accumax.make_step(lambda w, x: jnp.mean(w * x), tx))
        >>> w, state, metrics = step(0.0, tx.init(0.0), jnp.array([2.0, 4.0, 1.0, 5.0]))
        >>> print(w, metrics["grad_norm"])
        -3.0 3.0
    """
    objective = Objective(
        loss_fn, weight_fn, has_aux, has_state, reduce_aux, batch_axis, per_example, axis_name
    )
    window = window_of(tx)
    if micro_batch_size is not None:
        refusals.check_count("micro_batch_size", micro_batch_size)
    elif window is None or callable(window.every) or is_traced(window.every):
        raise ValueError(
            "`make_step` needs `micro_batch_size` to split the batch, unless `tx` comes straight "
            "from an accumax factory or `accumax.chain` and its `every` is a fixed integer."
        )
    if window and (weight_fn or axis_name):
        window.method.check_weighs("`weight_fn`" if weight_fn else "`axis_name`")
    if window and measure_noise and not window.method.holds_mean:
        raise ValueError(
            f"`measure_noise` needs the mean gradient, which {window.method.name} never holds. "
            "Use `accumax.accumulate` or `gated_adam`."
        )

    @compiled_when_eager
    def run(objective: Objective, inputs: Inputs, params: Tree, state: Tree, size: int) -> Outcome:
        job = Job(objective, inputs, size, measure_noise)
        shards, gathered = job.replicas.cut_to_state(params, state)
        # An overflow could not be taken out of a gated buffer again.
        if window and (inputs.loss_scale is None or window.method.holds_mean):
            outcome = job.run(window, params, shards, window.read(state))
            outcome = outcome._replace(state=as_state(outcome.state))
        else:
            outcome = through_wrappers(tx, job, params, shards, state)
        return outcome._replace(params=gathered(outcome.params))

    def step(params: Tree, state: Tree, batch: Tree, *args: Any, **kwargs: Any) -> Outcome:
        if find(state, (optax.MultiStepsState, optax.ApplyEvery)):
            raise ValueError(
                "`make_step` makes one update per batch, so an `optax.MultiSteps` or `apply_every` "
                "in `tx` would hold it back. Write `accumax.accumulate(optimizer, every)` instead."
            )
        inputs = Inputs.of(batch, args, kwargs)
        examples, size = batch_size(inputs.batch, batch_axis), micro_batch_size
        if size is None:
            devices = explicit_devices(inputs.batch, batch_axis)
            size = max(examples // int(window.every) // devices, 1) * devices  # type: ignore[union-attr, arg-type]
        size = min(int(size), examples)
        problem = on_arrays(Problem(objective, inputs, params, state), size)
        outcome = run(*problem[:4], size)
        may_misfit = not (window and window.method.rescales)
        if may_misfit and not is_traced(outcome.fitted) and not outcome.fitted:
            raise ValueError(
                "The state is inside a window that this batch cannot end at the mean: a gated "
                "method has fixed the pending gradients' shares, or optax members ahead have "
                "changed them. Finish the window with `tx.update`, or use `accumax.accumulate` "
                "and `accumax.chain`."
            )
        return problem.restore(outcome)

    return taking_any_model(step, has_state)
