"""One call per micro-batch, with its gradient added in place."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from accumax._step.close import close
from accumax._step.models import arrays_of, on_arrays
from accumax._step.objective import Inputs, Objective
from accumax._step.replicas import AxisName
from accumax._step.routes import add_batch
from accumax._step.split import batch_size
from accumax._step.sweep import Sweep
from accumax._trees import Tree, differentiated, ratio
from accumax._window import extras, refusals
from accumax._window.method import Call, Kind
from accumax._window.state import Fields, WindowState, as_fields, as_state
from accumax._window.window import Window, window_of
from accumax._xla.eager import compiled_when_eager
from accumax._xla.gates import when
from accumax._xla.shards import over_whole_arrays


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
    those of `tx.update`, and the total is in those same units. The options, `key=` and
    `model_state=` are those of `make_step`. With one key for a whole window, the micro-batches get
    the keys that `make_step` gives them. With `axis_name`, the gradients cross devices on each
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
        refusals.check_sums(window.method, "`axis_name`")
    run = compiled_when_eager(_micro_step)

    def step(
        params: Tree,
        state: Tree,
        micro_batch: Tree,
        *args: Any,
        flush: Any = False,
        total_weight: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        refusals.check_weighing(window, weight_fn is not None, total_weight is not None, flush)
        total = refusals.checked_weight(total_weight, "total_weight")
        inputs = Inputs.of(micro_batch, args, kwargs)
        if inputs.loss_scale is not None:
            raise ValueError("A loss scale needs the whole window: use `accumax.make_step`.")
        arrays, rebuild = arrays_of(params)
        pure = on_arrays(objective, params)
        params, *rest, model_state = run(
            window, pure, inputs, arrays, state, jnp.asarray(flush), total
        )
        return rebuild(params), *rest, *([model_state] if has_state else [])

    return step


def _micro_step(
    window: Window,
    objective: Objective,
    inputs: Inputs,
    params: Tree,
    stored: WindowState,
    flush: jax.Array,
    total: jax.Array | None,
) -> tuple[Tree, WindowState, dict[str, Any], Tree]:
    method, old = window.method, as_fields(stored)
    size = batch_size(inputs.batch, objective.batch_axis)
    if objective.weight_fn is None:
        # The window's first micro-batch weighs 1, as it would through `tx.update`.
        old = old._replace(examples=jnp.where(old.examples > 0, old.examples, size))
    worth = 1 if objective.weight_fn else old.examples
    shapes = method.gradient_shapes(old.buffer, differentiated(params))
    sweep = Sweep(objective, params, inputs, size, shapes, worth, old.micro_step)
    if sweep.weights.several:
        raise ValueError(
            "Terms with several counts need each count's total before the first gradient. Use "
            "`accumax.make_step` or `accumax.value_and_grad`, which see the whole batch."
        )
    declared = total is not None
    if total is not None:
        total = total / worth
    elif objective.axis_name:
        total = window.opened(old).length * sweep.replicas.count

    state = window.opened(old, unit=jnp.where(old.pending, old.unit, sweep.unit), total=total)

    def reopen(buffer: Tree) -> Tree:
        return method.reopen(old._replace(buffer=buffer), state, sweep.template)

    # `tx.update` restarts the buffer in the kernel that adds to it. Here the backward pass adds, so
    # restarting is a pass of its own, which only a window's first call should pay for.
    buffer = (
        reopen(None)
        if method.kind is Kind.LAZY
        else when(~old.pending, reopen, old.buffer, loop=True)
    )
    state = state._replace(buffer=buffer)
    state, sums = add_batch(window, sweep, state, mends=False, boost=sweep.unit / state.unit)
    kept = (sums.weight != 0) | (sums.skipped == 0)
    state, closing = window.count(state, sums.weight, kept, declared, flush)
    state = window.check_total(state._replace(skipped=old.skipped + sums.skipped), closing)

    call = Call(params, sweep.template, {"value": sums.metrics["loss"]})
    state, call = window.record(state, call, sums.weight)
    gate = closing & state.pending
    metrics = {"loss": call.extras["value"], "weight": state.weight * worth, "updated": gate}
    if objective.has_aux:
        state, metrics["aux"] = _aux_so_far(state, sweep, sums.metrics["aux"], sums.weight)
    if method.kind is Kind.MEAN:
        metrics["grad_norm"] = _norm_so_far(state, sweep)
    params, state, _ = close(window, state, call, gate, sweep.replicas)
    return params, as_state(window.closed(state, closing, gate)), metrics, sums.model_state


def _norm_so_far(state: Fields, sweep: Sweep) -> jax.Array:
    norm: Any = optax.tree.norm
    if sweep.replicas.holds_shards(state.buffer):
        whole = over_whole_arrays(optax.tree.norm, sweep.replicas.axes)
        norm = lambda buffer: sweep.replicas.combine(jax.lax.pmax, whole(buffer))  # noqa: E731
    return ratio(state.unit, state.weight, jnp.nan) * norm(state.buffer)


def _aux_so_far(state: Fields, sweep: Sweep, aux: Tree, weight: jax.Array) -> tuple[Fields, Tree]:
    named, structure = jax.tree.flatten_with_path(aux)
    extras.check_room(1 + sum(not x.ndim for _, x in named))
    table, leaves = state.extras, []
    for (path, x), rule in zip(named, sweep.aux.rules, strict=True):
        if not x.ndim:
            table, so_far = table.add(f"aux{jax.tree_util.keystr(path)}", x, weight, rule)
            x = so_far.astype(x.dtype)
        leaves.append(x)
    return state._replace(extras=table), jax.tree.unflatten(structure, leaves)
