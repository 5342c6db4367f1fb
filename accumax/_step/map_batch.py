"""Per-example outputs of a whole batch in a micro-batch's memory, for coupled losses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from accumax._step.growth import UNKNOWN, Growth
from accumax._step.nnx import Objects, Values
from accumax._step.objective import STATISTICS, has_statistics
from accumax._step.split import Split
from accumax._trees import Tree
from accumax._window.refusals import check_count
from accumax._xla.eager import compiled_when_eager, split_arrays
from accumax._xla.sharding import anew_each_trip


def map_batch(
    fn: Callable[..., Tree], *, micro_batch_size: int, batch_axis: Tree = 0
) -> Callable[..., Tree]:
    """`fn` over a whole batch, computed a micro-batch at a time, forwards and backwards.

        outputs = mapped(params, batch, *args, key=None, **kwargs)

    `fn(params, micro_batch, *args, **kwargs)` returns arrays with one entry per example on an axis.
    They come back for the whole batch, in its order, so a contrastive, Dice or load-balancing loss
    can be taken of them. Its gradient is the big batch's: the backward pass runs `fn` again on each
    micro-batch (GradCache, arXiv 2101.06983), which costs one more forward pass.

    A remainder runs as one more, smaller micro-batch. With `key`, micro-batch i gets
    `key=fold_in(key, i)` in both passes, and so the same dropout. `batch_axis` is that of
    `make_step`. NNX objects among the arguments advance with each micro-batch.

    Example:
        >>> import accumax, jax, jax.numpy as jnp
        >>> features = accumax.map_batch(lambda w, x: w * x, micro_batch_size=2)
        >>> variance = lambda w, x: jnp.var(features(w, x))
        >>> print(jax.grad(variance)(1.0, jnp.array([2.0, 4.0, 1.0, 5.0])))
        5.0
    """
    check_count("micro_batch_size", micro_batch_size)

    @compiled_when_eager
    def run(objects: Objects, rest: Tree, values: Values, batch: Tree, key: Any) -> Tree:
        split = Split(batch, int(micro_batch_size), batch_axis)
        arrays, rebuild = split_arrays((rest[0], values))
        copies = None
        if has_statistics(rest[0]):
            copies = jax.tree.map(lambda x: _copies(x, len(split.sizes)), rest[0][STATISTICS])

        def outputs(earlier: Values, index: Any, micro: Tree) -> tuple[Values, Tree]:
            keyed = {} if key is None else {"key": jax.random.fold_in(key, index)}
            params, values = rebuild(anew_each_trip(arrays, index) if split.count > 1 else arrays)
            if copies is not None:
                params = type(params)(
                    {**params, STATISTICS: jax.tree.map(lambda x: x[index], copies)}
                )
            result, written = objects.call(
                lambda all: fn(all[0], micro, *all[1], **all[2] | keyed),
                (params, *rest[1:]),
                values | earlier,
            )
            return earlier | written, result

        written: Values = {}

        def first(micro: Tree) -> Tree:
            own, result = outputs({}, 0, micro)
            written.update(dict.fromkeys(own))
            return result

        growth = split.growth(first)
        named, structure = jax.tree.flatten_with_path(growth.graph.outputs)
        axes = [
            _axis(growth, i, f"output{jax.tree_util.keystr(path)}")
            for i, (path, _) in enumerate(named)
        ]

        def visit(earlier: Values, index: Any, micro: Tree) -> tuple[Values, Tree]:
            # Outside a loop, XLA would notice that both passes compute the same, and keep it all.
            in_loop = not isinstance(index, int)
            return jax.checkpoint(outputs, prevent_cse=not in_loop)(earlier, index, micro)

        last, parts = split.scan(visit, {i: values[i] for i in written})
        columns = zip(axes, *map(jax.tree.leaves, parts), strict=True)
        return jax.tree.unflatten(structure, [split.join(xs, axis) for axis, *xs in columns]), last

    def mapped(params: Tree, batch: Tree, *args: Any, key: Any = None, **kwargs: Any) -> Tree:
        objects, batch = Objects((params, args, kwargs)), jax.tree.map(jnp.asarray, batch)
        result, written = run(objects, objects.rest, objects.values, batch, key)
        objects.update(jax.lax.stop_gradient(written))
        return result

    return mapped


def _axis(growth: Growth, i: int, name: str) -> int:
    axis, shape = growth.axis(i, name), growth.outputs[i].shape
    if axis == UNKNOWN and shape.count(growth.size) == 1:
        return shape.index(growth.size)
    if axis is None or axis == UNKNOWN:
        fault = "whatever the batch" if axis is None else "and `fn` takes no other size to tell by"
        raise ValueError(
            f"`fn` must return values with one axis of examples, but `{name}` has shape {shape} "
            f"{fault}. Take means of the result of `map_batch`, not inside `fn`."
        )
    return axis


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def _copies(statistic: jax.Array, count: int) -> jax.Array:
    """One for each micro-batch. Their gradients are combined by maximum, not summed."""
    return jnp.broadcast_to(statistic, (count, *statistic.shape))


_copies.defvjp(lambda x, count: (_copies(x, count), None), lambda count, _, grads: (grads.max(0),))
