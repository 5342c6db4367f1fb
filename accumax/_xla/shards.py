"""What a traced loss or optimizer does across devices."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from accumax._trees import Tree
from accumax._xla.graph import Graph, Operation
from accumax._xla.jaxprs import Marks, equations, inner_jaxprs, name_of, propagate, union
from accumax._xla.sharding import explicit_axes, vary, varying_axes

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
        if _is_collective(equation, axes):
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
        graph = Graph(update, *args, unfold_rules=True)
        if not any(op.equation and _is_collective(op.equation, axes) for op in graph.operations):
            for operation in graph.operations:
                _retype(operation)
                _complete(operation, graph, axes)
        return graph(*args)

    return completed


def _retype(operation: Operation) -> None:
    """Lets each operand vary only as far as it must.

    The trace took a norm to differ between replicas, and with it every leaf that the norm scales.
    """
    run, equation = operation.run, operation.equation

    def retyped(*operands: Any) -> Any:
        if equation and inner_jaxprs(equation):  # Its inner program is typed already.
            wanted = [x.aval.manual_axis_type.varying for x in operation.inputs]
        else:
            wanted = [frozenset().union(*map(varying_axes, operands))] * len(operands)
        return run(*map(vary, operands, wanted))

    operation.run = (lambda *operands: operands) if operation.name == "pvary" else retyped


def _complete(operation: Operation, graph: Graph, axes: Collection[str]) -> None:
    if not operation.name.startswith(_MIXING):
        return
    local, result = operation.run, operation.outputs[0]

    def completed(*operands: Any) -> Any:
        shards = [x for x in operands if jnp.ndim(x) and varying_axes(x) & set(axes)]
        if not shards:
            return local(*operands)
        if operation.name not in _COMPLETIONS or result.aval.shape:
            raise ValueError(
                f"The optimizer mixes the elements of a parameter (by `{operation.name}`), as Muon "
                "and Adafactor do, but under `shard_map` it would see one shard. Shard the "
                "parameters under plain `jax.jit` instead, and leave `axis_name` out."
            )
        is_mean = any(
            op.name == "div"
            and op.inputs[0] is result
            and _equals(graph, op.inputs[1], shards[0].size)
            for op in graph.operations[operation.position :]
        )
        combine: Any = lax.pmean if is_mean else _COMPLETIONS[operation.name]
        return [
            combine(local(*operands)[0], tuple(a for a in axes if a in varying_axes(shards[0])))
        ]

    operation.run = completed


def _equals(graph: Graph, value: Any, number: int) -> bool:
    while value.operation and value.operation.name in ("pvary", "convert_element_type"):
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
