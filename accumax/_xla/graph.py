"""A traced function as a flat graph, of which any part can be computed on its own."""

import dataclasses
import math
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from accumax._trees import Tree
from accumax._xla.jaxprs import equations, inner_jaxprs, name_of

# Operations that cost much more than reading their operands.
_COSTLY = frozenset({"dot_general", "conv_general_dilated", "while", "scan", "sort", "random_bits"})


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array of the graph. Inputs and constants have no operation."""

    aval: Any
    operation: "Operation | None" = None

    @property
    def size(self) -> int:
        return math.prod(getattr(self.aval, "shape", ()))


@dataclasses.dataclass(eq=False, slots=True)
class Operation:
    position: int
    name: str
    run: Callable[..., Sequence[Any]]
    inputs: list[Value]
    outputs: list[Value]
    equation: JaxprEqn | None


class Graph:
    """`fn(*args)`, traced once. Inner `jit`s are unfolded, and so are `cond`s that cost little.

    With `unfold_rules`, so are functions with a custom derivative, which they then lose.
    `inputs` and `outputs` are trees of `Value`s, shaped like `args` and like the result.
    """

    def __init__(self, fn: Callable[..., Tree], *args: Tree, unfold_rules: bool = False) -> None:
        self._unfolded = ("jit", "custom_jvp_call") if unfold_rules else ("jit",)
        traced: Any
        traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        inputs = [Value(var.aval) for var in traced.jaxpr.invars]
        self.operations: list[Operation] = []
        self.constants: dict[Value, Any] = {}
        self.inputs = jax.tree.unflatten(jax.tree.structure(args), inputs)
        self.outputs = jax.tree.unflatten(jax.tree.structure(shapes), self._unfold(traced, inputs))

    def known(self, *args: Tree) -> dict[Value, Any]:
        """What is known before anything runs, if the function is called on `args`."""
        given = zip(jax.tree.leaves(self.inputs), jax.tree.leaves(args), strict=True)
        return self.constants | dict(given)

    def needed(self, wanted: Iterable[Value], known: Container[Value] = ()) -> list[Operation]:
        """The operations that lead from `known` to `wanted`, in order."""
        found, pending = set(), list(wanted)
        while pending:
            value = pending.pop()
            if value.operation and value.operation not in found and value not in known:
                found.add(value.operation)
                pending += value.operation.inputs
        return sorted(found, key=lambda operation: operation.position)

    def compute(self, operations: Iterable[Operation], known: dict[Value, Any]) -> dict[Value, Any]:
        """Runs `operations`, and returns all their results."""
        new: dict[Value, Any] = {}
        for operation in operations:
            results = operation.run(*(known[x] if x in known else new[x] for x in operation.inputs))
            new.update(zip(operation.outputs, results, strict=True))
        return new

    def __call__(self, *args: Tree) -> Tree:
        known = self.known(*args)
        known |= self.compute(self.operations, known)
        return jax.tree.map(known.__getitem__, self.outputs)

    def root_of(self, value: Value) -> Value | None:
        """The array that `value` is the square of, if it is one."""
        operation: Any = value.operation
        if operation is None:
            return None
        twice = operation.name == "mul" and operation.inputs[0] is operation.inputs[1]
        is_square = twice or operation.name == "square" or power_of(value) == 2
        return operation.inputs[0] if is_square else None

    def without_zero(self, value: Value) -> Value:
        """`value`, or `x` if it is `x + 0²`, as optax adds a real array's imaginary part."""
        if not value.operation or value.operation.name != "add":
            return value
        x, other = value.operation.inputs
        zero = self.root_of(other)
        while zero and zero.operation and zero.operation.name in ("broadcast_in_dim", "pvary"):
            zero = zero.operation.inputs[0]
        return x if zero and self.is_literal(zero, 0) else value

    def is_literal(self, value: Value, number: float) -> bool:
        constant = self.constants.get(value)
        is_plain = constant is not None and not isinstance(constant, jax.Array)
        return is_plain and not value.aval.shape and constant == number

    def _unfold(self, traced: Any, inputs: list[Value]) -> list[Value]:
        jaxpr = traced.jaxpr
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, constant in zip(jaxpr.constvars, traced.consts, strict=True):
            values[var] = self._constant(var.aval, constant)

        def read(atom: Any) -> Value:
            return (
                self._constant(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]
            )

        for equation in jaxpr.eqns:
            name, operands = name_of(equation), [read(atom) for atom in equation.invars]
            if name in self._unfolded:
                inner = equation.params["jaxpr" if name == "jit" else "call_jaxpr"]
                results = self._unfold(inner, operands)
            elif name == "cond" and not is_costly(equation):
                # Branches end in whole arrays, as those of `apply_if_finite` do. A choice between
                # their elements fuses with what follows, and needs no memory.
                branches = [self._unfold(b, operands[1:]) for b in equation.params["branches"]]
                results = [
                    self._add("select_n", _choose, [operands[0], *cases], [var])[0]
                    for var, *cases in zip(equation.outvars, *branches, strict=True)
                ]
            else:
                results = self._add(
                    name, partial(_bind, equation), operands, equation.outvars, equation
                )
            values.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, aval: Any, constant: Any) -> Value:
        value = Value(aval)
        self.constants[value] = constant
        return value

    def _add(
        self, name: str, run: Any, inputs: list[Value], outputs: Any, equation: Any = None
    ) -> list[Value]:
        operation = Operation(len(self.operations), name, run, inputs, [], equation)
        operation.outputs = [Value(var.aval, operation) for var in outputs]
        self.operations.append(operation)
        return operation.outputs


def power_of(value: Value) -> int | None:
    """n, if `value` is `x**n` for a fixed integer."""
    operation: Any = value.operation
    return operation.equation.params["y"] if operation and operation.name == "integer_pow" else None


def is_costly(equation: JaxprEqn) -> bool:
    """Whether the equation must not run twice, or when it was not asked for."""
    inner = (e for jaxpr in inner_jaxprs(equation) for e in equations(jaxpr))
    return bool(equation.effects) or any(
        name_of(e) in _COSTLY or (e.primitive.multiple_results and not _is_harmless(e))
        for e in (equation, *inner)
    )


def _is_harmless(equation: JaxprEqn) -> bool:
    # Of the operations with several results, this leaves factorisations and callbacks.
    return bool(inner_jaxprs(equation)) or name_of(equation) in (
        "split",
        "unstack",
        "optimization_barrier",
    )


def _bind(equation: JaxprEqn, *operands: Any) -> Sequence[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def _choose(index: jax.Array, *cases: Any) -> list[jax.Array]:
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = jnp.where(lax.eq(index, jnp.asarray(i, jax.typeof(index).dtype)), case, result)
    return [result]
