"""Per-example outputs of a whole batch in a micro-batch's memory, for coupled losses."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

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

    `fn(params, micro_batch, *args, **kwargs)` returns arrays with a value per example. They come
    back for the whole batch, in its order, so a contrastive, Dice or load-balancing loss can be
    taken of them. Its gradient is the big batch's: the backward pass runs `fn` again on each
    micro-batch (GradCache, arXiv 2101.06983), which costs one more forward pass.

    A remainder runs as one more, smaller micro-batch. With `key`, micro-batch i gets
    `key=fold_in(key, i)` in both passes, and so the same dropout. `batch_axis` is that of
    `make_step`.

    Example:
        >>> import accumax, jax, jax.numpy as jnp
        >>> features = accumax.map_batch(lambda w, x: w * x, micro_batch_size=2)
        >>> variance = lambda w, x: jnp.var(features(w, x))
        >>> print(jax.grad(variance)(1.0, jnp.array([2.0, 4.0, 1.0, 5.0])))
        5.0
    """
    check_count("micro_batch_size", micro_batch_size)

    @compiled_when_eager
    def run(params: Tree, batch: Tree, args: Tree, kwargs: Tree, key: jax.Array | None) -> Tree:
        split = Split(batch, int(micro_batch_size), batch_axis)
        arrays, rebuild = split_arrays(params)

        def outputs(index: Any, micro: Tree) -> Tree:
            keyed = {} if key is None else {"key": jax.random.fold_in(key, index)}
            fresh = anew_each_trip(arrays, index) if split.count > 1 else arrays
            return fn(rebuild(fresh), micro, *args, **kwargs | keyed)

        shapes, axes = split.example_axes(lambda micro: outputs(0, micro))
        for (path, x), axis in zip(jax.tree.leaves_with_path(shapes), axes, strict=True):
            if axis is None:
                raise ValueError(
                    f"`fn` must return values per example. `output{jax.tree_util.keystr(path)}` "
                    f"has shape {x.shape} whatever the batch. Take means of the result of "
                    "`map_batch`, not inside `fn`."
                )

        def visit(_: None, index: Any, micro: Tree) -> tuple[None, Tree]:
            # Outside a loop, XLA would notice that both passes compute the same, and keep it all.
            in_loop = not isinstance(index, int)
            return None, jax.checkpoint(outputs, prevent_cse=not in_loop)(index, micro)

        parts = [jax.tree.leaves(part) for part in split.scan(visit, None)[1]]
        joined = (split.join(list(xs), axis) for axis, *xs in zip(axes, *parts, strict=True))  # type: ignore[arg-type]
        return jax.tree.unflatten(jax.tree.structure(shapes), joined)

    def mapped(params: Tree, batch: Tree, *args: Any, key: Any = None, **kwargs: Any) -> Tree:
        return run(params, jax.tree.map(jnp.asarray, batch), args, kwargs, key)

    return mapped
