"""A traced function as a flat graph. All of accumax reads programs through this."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from accumax._trees import Tree
from accumax._xla.sharding import barrier

# Operations that cost much more than reading their operands.
_COSTLY = frozenset({"dot_general", "conv_general_dilated", "while", "scan", "sort", "random_bits"})

# Says whether to unfold a `cond` or a function with a custom derivative.
Unfolds = Callable[[JaxprEqn], bool]


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array of the graph. Inputs and constants have no operation."""

    aval: Any
    operation: "Operation | None" = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def maker(self) -> str | None:
        return self.operation.name if self.operation else None


@dataclasses.dataclass(eq=False, slots=True)
class Operation:
    position: int
    name: str
    run: Callable[..., Sequence[Any]]
    inputs: list[Value]
    outputs: list[Value]
    equation: JaxprEqn | None

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params if self.equation else {}

    @property
    def has_effects(self) -> bool:
        return bool(self.equation and self.equation.effects)


class Graph:
    """A program, with each `jit` and `checkpoint` in it unfolded.

    Where `unfolds` says so, a `cond` becomes a choice between the results of all its branches, and
    a function loses its custom derivative. `inputs` and `outputs` hold `Value`s.
    """

    def __init__(self, program: Any, unfolds: Unfolds = lambda _: False) -> None:
        self._unfolds = unfolds
        self.operations: list[Operation] = []
        self.constants: dict[Value, Any] = {}
        self.inputs: Tree = [Value(var.aval) for var in jaxpr_of(program).invars]
        self.outputs: Tree = self._unfold(program, self.inputs)

    @classmethod
    def of(
        cls, fn: Callable[..., Tree], *args: Tree, unfolds: Unfolds = lambda _: False
    ) -> "Graph":
        """`fn(*args)`, traced. Its inputs and outputs are trees like `args` and the result."""
        program, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        graph = cls(program, unfolds)
        graph.inputs = jax.tree.unflatten(jax.tree.structure(args), graph.inputs)
        graph.outputs = jax.tree.unflatten(jax.tree.structure(shapes), graph.outputs)
        return graph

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

    def sources(self, wanted: Tree) -> set[Value]:
        """The values in `wanted`, and all that they are made from."""
        values = jax.tree.leaves(wanted)
        return {*values, *(x for operation in self.needed(values) for x in operation.inputs)}

    def made_from(self, values: Iterable[Value]) -> set[Value]:
        """`values`, and all that is made from any of them."""
        found = set(values)
        for operation in self.operations:
            found.update(operation.outputs if found.intersection(operation.inputs) else ())
        return found

    @functools.cached_property
    def uses(self) -> collections.Counter[Value]:
        """How often each value is read, or returned."""
        operands = (x for operation in self.operations for x in operation.inputs)
        return collections.Counter([*operands, *jax.tree.leaves(self.outputs)])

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

    def share_repeats(self) -> None:
        """Has every operation read the first of the scalars that are computed alike."""
        first: dict[Any, Any] = {}
        same = {
            x: first.setdefault((x.aval, np.asarray(number).tobytes()), x)
            for x in self.constants
            if (number := self.literal(x)) is not None
        }
        for operation in self.operations:
            inputs = [same.get(x, x) for x in operation.inputs]
            operation.inputs = [x if x.shape else same.get(x, x) for x in operation.inputs]
            if operation.equation and not is_costly(operation.equation):
                key = operation.name, *operation.params.items(), *inputs
                same.update(
                    zip(operation.outputs, first.setdefault(key, operation.outputs), strict=True)
                )

    def literal(self, value: Value) -> Any:
        """The number that is written into the program for all of `value`, or `None`."""
        while value.maker in ("broadcast_in_dim", "convert_element_type", "pvary"):
            value = value.operation.inputs[0]  # type: ignore[union-attr]
        constant = self.constants.get(value)
        return None if value.shape or isinstance(constant, jax.Array) else constant

    def _unfold(self, program: Any, inputs: list[Value]) -> list[Value]:
        jaxpr = jaxpr_of(program)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, constant in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True):
            values[var] = self._constant(var.aval, constant)

        def read(x: Any) -> Value:
            return self._constant(x.aval, x.val) if isinstance(x, Literal) else values[x]

        for equation in jaxpr.eqns:
            results = self._equation(equation, [read(x) for x in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(x) for x in jaxpr.outvars]

    def _equation(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name == "jit" and not _is_placed(params):
            return self._unfold(params["jaxpr"], operands)
        if name == "remat2":
            return self._unfold(params["jaxpr"], self._guarded(params, operands))
        if name == "closed_call" or (name == "custom_jvp_call" and self._unfolds(equation)):
            return self._unfold(params["call_jaxpr"], operands)
        if name == "cond" and self._unfolds(equation):
            branches = [self._unfold(branch, operands[1:]) for branch in params["branches"]]
            return [
                self._add("select_n", _choose, [operands[0], *cases], [var])[0]
                for var, *cases in zip(equation.outvars, *branches, strict=True)
            ]
        run = functools.partial(_bind, equation)
        return self._add(name, run, operands, equation.outvars, equation)

    def _guarded(self, params: dict[str, Any], operands: list[Value]) -> list[Value]:
        """The barrier with which `jax.checkpoint` keeps XLA from sharing the two forward passes."""
        flags = params["prevent_cse"] if params["differentiated"] else False
        flags = flags if isinstance(flags, tuple) else [flags] * len(operands)
        arrays = [x for x, flag in zip(operands, flags, strict=True) if flag and is_plain_array(x)]
        fenced = self._add("optimization_barrier", lambda *xs: barrier(xs), arrays, arrays)
        replaced = dict(zip(arrays, fenced, strict=True))
        return [replaced.get(x, x) for x in operands]

    def _constant(self, aval: Any, constant: Any) -> Value:
        value = Value(aval)
        self.constants[value] = constant
        return value

    def _add(
        self, name: str, run: Any, inputs: list[Value], outputs: Any, equation: Any = None
    ) -> list[Value]:
        operation = Operation(len(self.operations), name, run, inputs, [], equation)
        operation.outputs = [Value(x.aval, operation) for x in outputs]
        self.operations.append(operation)
        return operation.outputs


def influences(fn: Callable[[Tree], Tree], argument: Tree) -> Tree:
    """For each leaf of `argument`, whether the result of `fn(argument)` can depend on it."""
    graph = Graph.of(fn, argument, unfolds=lambda _: True)
    return jax.tree.map(graph.sources(graph.outputs).__contains__, graph.inputs[0])


def is_plain_array(value: Value) -> bool:
    """False for a mutable reference or a token."""
    return isinstance(value.aval, jax.core.ShapedArray)


def inner_programs(equation: JaxprEqn | None) -> list[Any]:
    """Those among an equation's parameters, with their constants."""
    params = equation.params.values() if equation else ()
    candidates = (x for value in params for x in (value if type(value) is tuple else [value]))
    return [x for x in candidates if any(jaxprs_in_params({"": x}))]


def equations(program: Any) -> Iterator[JaxprEqn]:
    """Every equation, those of inner programs too."""
    for equation in jaxpr_of(program).eqns:
        yield equation
        for inner in inner_programs(equation):
            yield from equations(inner)


def is_costly(equation: JaxprEqn) -> bool:
    """Whether the equation must not run twice, or when it was not asked for."""

    def is_factorisation_or_callback(e: JaxprEqn) -> bool:
        harmless = e.primitive.name in ("split", "unstack", "optimization_barrier")
        return e.primitive.multiple_results and not harmless and not inner_programs(e)

    inner = (e for program in inner_programs(equation) for e in equations(program))
    return bool(equation.effects) or any(
        e.primitive.name in _COSTLY or is_factorisation_or_callback(e) for e in (equation, *inner)
    )


def is_cheap_branch(equation: JaxprEqn) -> bool:
    """A choice among platforms is none: its branches may not compile for one another's."""
    is_branch = equation.primitive.name == "cond" and not equation.params.get("branches_platforms")
    return is_branch and not is_costly(equation)


def jaxpr_of(program: Any) -> Any:
    """Earlier JAX wraps a program that has constants."""
    return getattr(program, "jaxpr", program)


def _is_placed(params: dict[str, Any]) -> bool:
    """Whether a `jit` has shardings of its own, which unfolding it would lose."""
    shardings = *params["in_shardings"], *params["out_shardings"]
    return any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def _bind(equation: JaxprEqn, *operands: Any) -> Sequence[Any]:
    primitive, source = equation.primitive, equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack  # For profiles.
    with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
        result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def _choose(index: jax.Array, *cases: Any) -> list[jax.Array]:
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = jnp.where(lax.eq(index, jnp.asarray(i, jax.typeof(index).dtype)), case, result)
    return [result]
