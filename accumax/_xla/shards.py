"""What a traced loss or optimizer does across the devices of a user's `shard_map`."""

import math
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from accumax._trees import Tree
from accumax._xla.dither import POSITIONS, positions
from accumax._xla.graph import Graph, Operation, Value, inner_programs, is_cheap_branch
from accumax._xla.sharding import vary, varying_axes
from accumax._xla.uniform import ELEMENTWISE, alike, run_uniform

_COLLECTIVES = ("psum", "pmax", "pmin", "ppermute", "all_gather", "all_to_all", "reduce_scatter")
_REDUCTIONS: dict[str, tuple[Any, Any]] = {
    "reduce_sum": (jnp.sum, lax.psum),
    "reduce_max": (jnp.max, lax.pmax),
    "reduce_min": (jnp.min, lax.pmin),
    "reduce_or": (jnp.max, lax.pmax),
    "reduce_and": (jnp.min, lax.pmin),
}


def _is_collective(equation: Any, axes: Collection[str]) -> bool:
    named = equation.params.get("axes", equation.params.get("axis_name"))
    return equation.primitive.name.startswith(_COLLECTIVES) and any(
        axis in axes for axis in jax.tree.leaves(named)
    )


def collectives(graph: Graph, data: Collection[Value], axes: Collection[str]) -> set[str]:
    """What a loss exchanges over `axes`: "data", if it is made from `data`, or "parameters"."""
    data, found = graph.made_from(data), set()
    for operation in graph.operations:
        reads = [x in data for x in operation.inputs]
        if operation.equation and _is_collective(operation.equation, axes):
            found.add("data" if any(reads) else "parameters")
        for inner in map(Graph, inner_programs(operation.equation)):
            # From the end, since a branch has its index in front.
            pairs = zip(reversed(inner.inputs), reversed(reads), strict=False)
            found |= collectives(inner, [x for x, read in pairs if read], axes)
    return found


def over_whole_arrays(update: Callable[..., Tree], axes: frozenset[str]) -> Callable[..., Tree]:
    """`update` for arrays of which each device along `axes` holds a shard.

    An optimizer knows nothing of the mesh, so its clip would see one shard's norm. Here it is
    traced at the whole arrays' size, and each operation is then done on the shards, or refused. One
    that holds collectives of its own does know, and is left as it is. `update` returns the
    successor of its first argument.
    """

    def whole(x: jax.Array, axis: int) -> Any:
        aval, over = jax.typeof(x), varying_axes(x) & axes
        shape = list(aval.shape)
        if shape:
            shape[min(axis, aval.ndim - 1)] *= math.prod(map(lax.axis_size, over))
        return vary(jnp.zeros(shape, aval.dtype), varying_axes(x) - axes) if over else x

    def traced(args: Tree, axis: int) -> Graph:
        wholes = jax.tree.map(lambda x: whole(x, axis), args)
        return Graph.of(
            update, *wholes, unfolds=lambda e: is_cheap_branch(e) or e.primitive.name != "cond"
        )

    def run(*args: Tree) -> Tree:
        graph = traced(args, 0)
        if collectives(graph, (), axes):
            return update(*args)
        known = graph.known(*args)
        for operation in graph.operations:
            operands = [known[x] for x in operation.inputs]
            results = _on_shards(operation, operands, axes)
            known.update(zip(operation.outputs, results, strict=True))
        # A shard does not say along which axis it was cut, so that must make no difference.
        for axis in range(1, max(map(jnp.ndim, jax.tree.leaves(args)))):
            if _numbers(traced(args, axis)) != _numbers(graph):
                _refuse("reads the shape of a parameter")
        return jax.tree.map(
            lambda x, old: jnp.broadcast_to(known[x], old.shape), graph.outputs, args[0]
        )

    return run


def _numbers(graph: Graph) -> list[Any]:
    literals = (graph.literal(x) for x in graph.constants)
    return [*(op.name for op in graph.operations), *(np.asarray(x).tobytes() for x in literals)]


def _on_shards(operation: Operation, operands: list[Any], axes: frozenset[str]) -> Any:
    """An array is held as its shard, as itself, or as a scalar if all its entries are the same."""
    name, inputs, size = operation.name, operation.inputs, operation.outputs[0].size
    shards = [x for x in operands if jnp.ndim(x) and varying_axes(x) & axes]
    if not shards or name in ("optimization_barrier", "pvary"):
        return run_uniform(operation, operands)
    if name == "reshape" and operation.params["dimensions"] is None:
        return operands  # Only elementwise work and whole reductions can follow.
    if name in ELEMENTWISE:
        for i, x in enumerate(inputs):
            if x.operation and x.operation.params.get("name") == POSITIONS:
                operands[i] = vary(positions(shards[0].shape), varying_axes(shards[0]))
        arrays = [x for x in operands if jnp.ndim(x)]
        if len({(x.shape, varying_axes(x) & axes) for x in arrays}) > 1:
            _refuse("draws random numbers, or joins a parameter to an array that is not sharded so")
        return operation.run(*alike([jnp.broadcast_to(x, shards[0].shape) for x in operands]))
    if name == "dot_general" and all(len(x.shape) == 1 for x in inputs) and size == 1:
        dtype = operation.outputs[0].aval.dtype
        name, shards = "reduce_sum", [jnp.multiply(*(x.astype(dtype) for x in operands))]
    if name not in _REDUCTIONS or operation.outputs[0].shape:
        _refuse(f"mixes the elements of a parameter (by `{name}`), as Muon and Adafactor do")
    local, across = _REDUCTIONS[name]
    result = across(local(shards[0]), tuple(sorted(varying_axes(shards[0]) & axes)))
    return [result.astype(operation.outputs[0].aval.dtype)]


def _refuse(cause: str) -> NoReturn:
    raise ValueError(
        f"The optimizer {cause}, but under `shard_map` it would see one shard. Call the step under "
        "plain `jax.jit` instead, where the optimizer sees whole arrays."
    )
