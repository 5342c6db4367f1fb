"""One call per window: split the batch, add the gradients in place, update once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from accumax._methods.exact import Exact
from accumax._step.replicas import AxisName, Replicas
from accumax._step.split import Split, batch_size
from accumax._step.sweep import Sums, Sweep
from accumax._trees import (
    Tree,
    cast_like,
    differentiated,
    find,
    select,
    sum_dtype,
    zero_unless,
)
from accumax._window.gradients import read_gradients, share
from accumax._window.method import Call
from accumax._window.refusals import check_accumulable, check_count, is_traced
from accumax._window.state import WindowState, pack, unpack
from accumax._window.window import WHOLE, Window


def make_step(
    loss_fn: Callable[..., Any],
    tx: optax.GradientTransformation,
    *,
    weight_fn: Callable[[Tree], Any] | None = None,
    micro_batch_size: int | None = None,
    has_aux: bool = False,
    has_state: bool = False,
    axis_name: AxisName | None = None,
    measure_noise: bool = False,
) -> Callable[..., tuple[Any, ...]]:
    """Builds a training step that takes a whole batch and makes one update.

        params, state, metrics = step(params, state, batch, *args, key=None)
        params, state, metrics, model_state = step(..., model_state=model_state)  # has_state

    The step splits `batch` along its first axis and calls `loss_fn(params, micro_batch, *args)` on
    each part; a remainder runs as one more, smaller micro-batch. `*args` are neither split nor
    differentiated. With `key`, micro-batch i also gets `key=fold_in(key, i)`. Jit the step with
    `donate_argnums=(0, 1)`: it then needs no copy of the parameters or the state, and from JAX 0.11
    no copy of the gradient either.

    `metrics` is a dict: `"loss"`, `"weight"` (Σw, or the number of examples), `"grad_norm"` if the
    method sees the mean gradient, and `"aux"`. The loss and the aux are means by weight. The
    optimizer gets the loss as `value=`. A batch of no weight changes nothing.

    If `state` is inside a window, the batch ends that window. `accumulate` takes the mean of all
    its gradients, counting a full micro-batch as 1 unless `weight_fn` is given. A gated method
    keeps the pending gradients at their shares and gives the batch the rest.

    Args:
        loss_fn: Returns the micro-batch's mean loss: `loss`, `(loss, aux)`, `(loss, model_state)`
            or `(loss, (aux, model_state))`.
        tx: An accumax transformation, or with `micro_batch_size` any optax transformation.
        weight_fn: Gives the count that a micro-batch's mean is taken over, such as its unmasked
            tokens. By default, its examples.
        micro_batch_size: Examples in a micro-batch. By default, the batch's size over `every`.
        has_aux: Whether `loss_fn` also returns a tree of values to average.
        has_state: Whether `loss_fn` takes `model_state=` and returns it, as BatchNorm needs.
        axis_name: The `shard_map` axis over which the batch is divided. Each replica splits its own
            share, and the gradients are summed across replicas once. Floats in `model_state` are
            averaged across replicas.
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
    own = Window.of(tx)
    # Any other transformation gets its mean gradient from a window that lasts for one call.
    window = own or Window(Exact(name="make_step", optimizer=optax.identity()), 1)
    method = window.method
    if micro_batch_size is not None:
        check_count("micro_batch_size", micro_batch_size)
    elif own is None or callable(own.every) or is_traced(own.every):
        raise ValueError(
            "`make_step` needs `micro_batch_size` to split the batch, unless `tx` comes straight "
            "from an accumax factory or `accumax.chain` and its `every` is a fixed integer."
        )
    if weight_fn is not None:
        window.require_sums("`weight_fn`")
    if axis_name is not None:
        window.require_sums("`axis_name`")
    if measure_noise and not method.sees_mean:
        raise ValueError(
            f"`measure_noise` needs the mean gradient, which {method.name} never holds. "
            "Use `accumax.accumulate` or `gated_adam`."
        )
    replicas = Replicas(axis_name)

    def step(
        params: Tree,
        state: optax.OptState,
        batch: Tree,
        *args: Any,
        key: jax.Array | None = None,
        model_state: Tree = None,
    ) -> tuple[Any, ...]:
        if model_state is not None and not has_state:
            raise ValueError("`model_state` was given, so pass `has_state=True` to `make_step`.")
        params, batch = jax.tree.map(jnp.asarray, (params, batch))
        size = micro_batch_size or max(batch_size(batch) // int(window.every), 1)  # type: ignore[arg-type]
        split = Split(batch, int(size))
        weights = replicas.local(split.weights(weight_fn))

        def loss(params: Tree, micro: Tree, index: Any, model_state: Tree) -> tuple[Any, Tree]:
            kwargs = {"model_state": model_state} if has_state else {}
            if key is not None:
                kwargs["key"] = jax.random.fold_in(key, replicas.index() * weights.size + index)
            return _read_loss(loss_fn(params, micro, *args, **kwargs), has_aux, has_state)

        _, like = read_gradients(differentiated(params), params, differentiated(params))
        start = window.reopen(unpack(state if own else window.init(params)), like)
        start, unit = window.open_whole(start, replicas.sum(weights.sum()))

        local = replicas.local(params)
        aux = None
        if has_aux:
            first = (differentiated(local), split.take(0, split.size), 0, model_state)
            _, (aux, _) = jax.eval_shape(loss, *first)
        zero = jnp.zeros([], float)
        sums = Sums(
            buffer=replicas.once(start.buffer),
            optimizer=None if method.sums else start.stages.optimizer,
            model_state=model_state,
            loss=zero,
            aux=jax.tree.map(lambda x: jnp.zeros_like(x, sum_dtype(x)), aux),
            weight=zero,
            skipped=jnp.int32(0),
            probe=(zero, zero) if measure_noise else None,
        )
        sweep = Sweep(window, loss, local, split, weights, may_be_empty=weight_fn is not None)
        if window.skip_nonfinite and method.sums and not method.rescales:
            sums = sweep.run_and_mend(replicas.local(sums), unit, replicas.sum)
        else:
            sums = sweep.run(replicas.local(sums), unit)
        sums = replicas.combine(sums, model_state)

        end = start._replace(
            buffer=sums.buffer,
            weight=start.weight + sums.weight,
            skipped=start.skipped + sums.skipped,
        )
        if not method.sums:
            end = end._replace(stages=end.stages._replace(optimizer=sums.optimizer))
        examples = 1 if weight_fn else split.size
        metrics = {"loss": share(sums.loss, sums.weight), "weight": sums.weight * examples}
        if has_aux:
            metrics["aux"] = jax.tree.map(lambda x: share(x, sums.weight).astype(x.dtype), sums.aux)
        if measure_noise:
            norm, weight = sums.probe
            metrics["micro_grad_norm"] = norm * share(unit, weight)
            metrics["micro_weight"] = weight * examples
        closing = sums.weight != 0
        if method.sees_mean:
            scale = share(end.total, end.weight) if method.rescales else 1
            metrics["grad_norm"] = scale * optax.tree.norm(end.buffer)
            # Always true. It orders the norm before the close, which can then write in place.
            closing &= ~(metrics["grad_norm"] < 0)

        # SAM is the one optimizer in optax that rejects extra arguments.
        extras = {} if find(state, optax.contrib.SAMState) else {"value": metrics["loss"]}
        call = Call(params, like, extras)
        updates, end = window.close(end, closing, call, sums.weight)
        if own:
            state = pack(end)
        else:
            updates, state = _update_once(tx, updates, state, call, sums.weight)
        result = (optax.apply_updates(params, updates), state, metrics)
        return (*result, sums.model_state) if has_state else result

    jitted = jax.jit(step, inline=True)

    @functools.wraps(step)
    def cached(params: Tree, state: optax.OptState, batch: Tree, *args: Any, **kwargs: Any) -> Any:
        # Outside `jit`, the scan would be compiled anew on every call. Python values stay static.
        arrays = all(isinstance(x, jax.Array | np.ndarray) for x in jax.tree.leaves(args))
        return (jitted if arrays else step)(params, state, batch, *args, **kwargs)

    return cached


def _read_loss(output: Any, has_aux: bool, has_state: bool) -> tuple[jax.Array, tuple[Tree, Tree]]:
    loss, rest = output if (has_aux or has_state) and isinstance(output, tuple) else (output, None)
    paired = isinstance(rest, tuple) and len(rest) == 2
    if (
        not isinstance(loss, jax.Array)
        or loss.ndim
        or ((has_aux or has_state) and loss is output)
        or (has_aux and has_state and not paired)
    ):
        raise TypeError(
            "`loss_fn` must return a scalar mean loss: `loss`; `(loss, aux)` with `has_aux`; "
            "`(loss, model_state)` with `has_state`; or `(loss, (aux, model_state))` with both. "
            f"It returned the shapes {jax.tree.map(jnp.shape, output)}."
        )
    if has_aux and has_state:
        return loss, rest  # type: ignore[return-value]
    return loss, ((None, rest) if has_state else (rest, None))


def _update_once(
    tx: optax.GradientTransformation,
    mean: Tree,
    state: optax.OptState,
    call: Call,
    weight: jax.Array,
) -> tuple[Tree, optax.OptState]:
    """Gives the mean gradient to a transformation that is not, but may hold, an accumax one."""
    check_accumulable(state)
    extras = call.extras | ({"weight": weight, "flush": WHOLE} if find(state, WindowState) else {})
    updates, new = optax.with_extra_args_support(tx).update(mean, state, call.params, **extras)
    return zero_unless(weight != 0, updates), select(weight != 0, cast_like(new, state), state)
