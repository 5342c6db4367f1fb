"""Reading traced programs: what flows where, through `jit`, `scan`, `cond` and `checkpoint`."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from accumax._trees import Tree

# Operations that run an inner program on their own operands. A `cond` has its index in front.
CALLS = frozenset(
    {"jit", "closed_call", "remat2", "scan", "cond", "custom_jvp_call", "custom_vjp_call"}
)

# A set of marks, one in each bit of an integer.
Marks = int
Rule = Callable[[JaxprEqn, list[Marks]], Sequence[Marks] | None]


def name_of(equation: JaxprEqn) -> str:
    # From JAX 0.12.2, a linearised `scan` is called `vjp_node[scan]`.
    return equation.primitive.name.removeprefix("vjp_node[").removesuffix("]")


def inner_jaxprs(equation: JaxprEqn) -> list[Jaxpr]:
    return list(jaxprs_in_params(equation.params))


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation, those of inner programs too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from equations(inner)


def is_call(equation: JaxprEqn) -> bool:
    """Whether the equation's operands and results line up with those of its inner programs."""
    ends = len(equation.invars) - (name_of(equation) == "cond"), len(equation.outvars)
    inner = inner_jaxprs(equation) if name_of(equation) in CALLS else []
    return bool(inner) and all((len(j.invars), len(j.outvars)) == ends for j in inner)


def union(marks: Iterable[Marks]) -> Marks:
    return functools.reduce(operator.or_, marks, 0)


def propagate(
    jaxpr: Jaxpr,
    inputs: Sequence[Marks],
    rule: Rule = lambda equation, marks: None,
    constant: Callable[[Any], Marks] = lambda atom: 0,
    control: Callable[[Marks], Marks] = lambda marks: marks,
) -> list[Marks]:
    """Follows marks from a program's inputs to its outputs.

    `rule(equation, marks)` gives the marks of an equation's results. Where it returns `None`, the
    inner program of a call is followed, and other results get all their operands' marks.
    `constant` marks literals and constants. `control` gives what the marks of a branch's index or a
    loop's condition add to its results.
    """
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Marks:
        return constant(atom) if isinstance(atom, Literal) or atom not in known else known[atom]

    for equation in jaxpr.eqns:
        marks = [read(atom) for atom in equation.invars]
        results = rule(equation, marks)
        follow = functools.partial(propagate, rule=rule, constant=constant, control=control)
        if results is None and name_of(equation) == "while":
            results = _through_while(equation.params, marks, follow, control)
        elif results is None and is_call(equation):
            results = _through_call(equation, marks, follow, control)
        elif results is None:
            results = [union(marks)] * len(equation.outvars)
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _through_while(params: dict[str, Any], marks: list[Marks], follow: Any, control: Any) -> Any:
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry = marks[second:]
    while True:
        (going,) = follow(params["cond_jaxpr"].jaxpr, marks[:first] + carry)
        results = follow(params["body_jaxpr"].jaxpr, marks[first:second] + carry)
        grown = [a | b | control(going) for a, b in zip(carry, results, strict=True)]
        if grown == carry:
            return carry
        carry = grown


def _through_call(equation: JaxprEqn, marks: list[Marks], follow: Any, control: Any) -> list[Marks]:
    inner = inner_jaxprs(equation)
    if name_of(equation) == "cond":
        branches = [follow(jaxpr, marks[1:]) for jaxpr in inner]
        return [control(marks[0]) | union(results) for results in zip(*branches, strict=True)]
    (jaxpr,) = inner
    if name_of(equation) != "scan":
        return follow(jaxpr, marks)

    def unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        ranks = ([len(getattr(x.aval, "shape", ())) for x in xs] for xs in (outer, inner))
        return sum(map(operator.eq, *ranks))

    # A scan takes constants, carries and scanned arrays, and returns carries and stacked arrays.
    stop = unscanned(equation.invars, jaxpr.invars)
    start = stop - unscanned(equation.outvars, jaxpr.outvars)
    while True:
        results = follow(jaxpr, marks)
        carried = [a | b for a, b in zip(marks[start:stop], results, strict=False)]
        if carried == marks[start:stop]:
            return carried + results[len(carried) :]
        marks = marks[:start] + carried + marks[stop:]


def influences(fn: Callable[[Tree], Tree], argument: Tree) -> Tree:
    """For each leaf of `argument`, whether the result of `fn(argument)` can depend on it."""
    leaves, structure = jax.tree.flatten(argument)
    jaxpr = jax.make_jaxpr(fn)(argument).jaxpr
    used = union(propagate(jaxpr, [1 << i for i in range(len(leaves))]))
    return jax.tree.unflatten(structure, [bool(used >> i & 1) for i in range(len(leaves))])
