"""What a traced loss or optimizer does across devices."""

from collections.abc import Callable, Collection
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from accumax._trees import Tree
from accumax._xla.graph import Graph, Operation
from accumax._xla.jaxprs import Marks, equations, inner_jaxprs, is_call, name_of, propagate, union
from accumax._xla.sharding import explicit_axes, vary

_COLLECTIVES = ("psum", "pmax", "pmin", "ppermute", "all_gather", "all_to_all", "reduce_scatter")
_COMPLETIONS = {
    "reduce_sum": lax.psum,
    "dot_general": lax.psum,
    "reduce_max": lax.pmax,
    "reduce_or": lax.pmax,
    "reduce_min": lax.pmin,
    "reduce_and": lax.pmin,
}
_MIXING = ("reduce_", "arg", "cum", "dot_", "conv_", "sort", "top_k", "scan", "while", "cond")


def _is_collective(equation: JaxprEqn, axes: Collection[str]) -> bool:
    named = equation.params.get("axes", equation.params.get("axis_name"))
    return name_of(equation).startswith(_COLLECTIVES) and any(
        axis in axes for axis in jax.tree.leaves(named)
    )


def collectives(
    fn: Callable[..., Tree], params: Tree, data: Tree, axes: Collection[str]
) -> set[str]:
    """What `fn(params, data)` exchanges over `axes`: "parameters", "data", both or neither."""
    jaxpr, found = jax.make_jaxpr(fn)(params, data).jaxpr, set()

    def rule(equation: JaxprEqn, marks: list[Marks]) -> None:
        inner = (e for j in inner_jaxprs(equation) for e in equations(j))
        hidden = not is_call(equation)  # `propagate` does not enter a `while`.
        if any(_is_collective(e, axes) for e in (equation, *(inner if hidden else ()))):
            found.add("data" if union(marks) else "parameters")

    count = len(jax.tree.leaves(params))
    propagate(jaxpr, [int(i >= count) for i in range(len(jaxpr.invars))], rule)
    return found


def over_whole_arrays(update: Callable[..., Tree], axes: Collection[str]) -> Callable[..., Tree]:
    """`update` for shards under `shard_map`: each norm in it is taken over all of them.

    An optimizer knows nothing of the mesh, so its clip would see one shard's norm. One that holds
    collectives of its own does know, and is left as it is.
    """

    def completed(*args: Tree) -> Tree:
        graph = Graph(update, *args)
        if not any(op.equation and _is_collective(op.equation, axes) for op in graph.operations):
            for operation in graph.operations:
                _complete(operation, graph, axes)
        return graph(*args)

    return completed


def _complete(operation: Operation, graph: Graph, axes: Collection[str]) -> None:
    shards = [x for x in operation.inputs if _varying(x.aval, axes) and x.aval.shape]
    stacked = shards and (source := shards[0].operation) and source.name in ("concatenate", "stack")
    if not shards or not operation.name.startswith(_MIXING):
        return
    if stacked and all(x.size == 1 for x in source.inputs):  # type: ignore[union-attr]
        return  # These are the leaves' own norms, which are complete already.
    result = operation.outputs[0]
    if operation.name not in _COMPLETIONS or result.aval.shape:
        raise ValueError(
            f"The optimizer mixes the elements of a parameter (by `{operation.name}`), as Muon and "
            "Adafactor do, but under `shard_map` it would see one shard. Shard the parameters "
            "under plain `jax.jit` instead, and leave `axis_name` out."
        )
    is_mean = any(
        op.name == "div" and op.inputs[0] is result and _equals(graph, op.inputs[1], shards[0].size)
        for op in graph.operations[operation.position :]
    )
    combine: Any = lax.pmean if is_mean else _COMPLETIONS[operation.name]
    local, over = operation.run, _varying(shards[0].aval, axes)
    operation.run = lambda *operands: [vary(combine(local(*operands)[0], over), over)]


def _varying(aval: Any, axes: Collection[str]) -> tuple[str, ...]:
    return tuple(axis for axis in axes if axis in aval.manual_axis_type.varying)


def _equals(graph: Graph, value: Any, number: int) -> bool:
    while value.operation and value.operation.name == "pvary":
        value = value.operation.inputs[0]
    return graph.is_literal(value, number)


def mixes_examples(jaxpr: Jaxpr, axes: frozenset[str]) -> bool:
    """Whether examples on different devices of an explicit mesh meet in anything but a scalar."""
    for equation in equations(jaxpr):
        divided = [x for x in equation.invars if explicit_axes(x.aval) & axes]
        if divided and not inner_jaxprs(equation):
            shapes = [getattr(x.aval, "shape", ()) for x in equation.outvars]
            gathers = any(
                shape and not explicit_axes(x.aval) & axes
                for x, shape in zip(equation.outvars, shapes, strict=True)
            )
            unbatched = name_of(equation) == "dot_general" and not any(
                equation.params["dimension_numbers"][1]
            )
            if gathers or (unbatched and len(divided) == 2 and any(shapes)):
                return True
    return False


def literals(jaxpr: Jaxpr) -> list[float]:
    """The floating-point numbers that are written into a program."""
    atoms = (x for equation in equations(jaxpr) for x in equation.invars if isinstance(x, Literal))
    return [float(x.val) for x in atoms if x.aval.dtype.kind in "fV" and x.val == x.val]  # type: ignore[attr-defined]
