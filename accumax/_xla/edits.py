"""The three edits that are made to a backward pass which adds to refs.

The wraparound guard makes it right. The stored operand and the kept axis only make it faster on a
CPU: each adds a barrier, which changes no number.
"""

import collections
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from accumax._xla.jaxprs import inner_jaxprs, is_call, name_of


def edited(jaxpr: Any, sliced: Collection[Var] = ()) -> Any:
    """The program with all three edits, also in those that it calls.

    `sliced` are its inputs that a `scan` has cut out of a stacked array.
    """
    shared = _shared_operands(jaxpr)
    equations: list[JaxprEqn] = []
    for equation in jaxpr.eqns:
        if name_of(equation) == "addupdate":
            equations += _addition(equation, sliced)
        else:
            equation = _call(equation, sliced) if is_call(equation) else equation
            equations += _storing(equation, shared)
    return jaxpr.replace(eqns=equations)


def _call(equation: JaxprEqn, sliced: Collection[Var]) -> JaxprEqn:
    def edit(program: Any) -> Any:
        # From the end, since a `cond` has its index in front.
        pairs: Any = zip(reversed(equation.invars), reversed(program.invars), strict=False)
        refs = ((x, y) for x, y in pairs if isinstance(x.aval, jax.ref.AbstractRef))
        return edited(program, {y for x, y in refs if x in sliced or x.aval.ndim > y.aval.ndim})

    params = equation.params
    if name_of(equation) == "remat2" and params["prevent_cse"] is True:
        # `jax.checkpoint` puts a barrier on all that it reads. On the buffer's slice, that would
        # stand between the two reshapes that the kept axis cancels.
        guarded = tuple(isinstance(x, Literal) or x not in sliced for x in equation.invars)
        params = params | {"prevent_cse": guarded}
    if "branches" in params:
        return equation.replace(params=params | {"branches": tuple(map(edit, params["branches"]))})
    name = "jaxpr" if "jaxpr" in params else "call_jaxpr"
    return equation.replace(params=params | {name: edit(params[name])})


def _addition(equation: JaxprEqn, sliced: Collection[Var]) -> Iterator[JaxprEqn]:
    """`ref[indices] += value`, after the equations that prepare its operands."""
    operands: list[Any] = list(equation.invars)
    ref, _, *indices = operands
    changes = {i: _never_negative for i, x in enumerate(indices, 2) if _may_be_negative(x)}
    if ref in sliced and not indices:
        changes[1] = _with_axis_kept
    for i, change in changes.items():
        changed = _applied(change, operands[i])
        (operands[i],) = changed.outvars
        yield changed
    yield equation.replace(invars=operands)


def _may_be_negative(index: Any) -> bool:
    return not isinstance(index, Literal) or index.val < 0


@jax.jit
def _never_negative(index: jax.Array) -> jax.Array:
    """The wraparound guard: a gather's negative indices move past the end, and a slice's to 0.

    By the time that a gather or a slice is transposed, a negative index means "out of range", as
    for padding. `jax.grad` drops it in a gather and clamps it in a slice. A ref would count it from
    the end, and add the gradient to the wrong row. The guard can go when the "padding" and
    "raw slice" reads of the tests pass without it.
    """
    is_gather = index.ndim > 0
    return jnp.where(index < 0, jnp.iinfo(index.dtype).max if is_gather else 0, index)


@jax.jit
def _with_axis_kept(gradient: jax.Array) -> jax.Array:
    """The kept axis: a layer's gradient that seems to have just lost the layers' axis.

    A `scan` cuts the layer out of the stacked buffer, drops that axis, adds, restores the axis and
    writes the layer back. With reshapes in between, XLA copies the layer out and in again. If both
    terms of the sum have just lost the axis, the reshapes cancel, and one kernel adds in place.
    """
    return _stored(gradient[None])[0]


def _shared_operands(jaxpr: Jaxpr) -> set[Var]:
    """The operands of products that something else reads too."""
    operands = (x for equation in jaxpr.eqns for x in equation.invars if isinstance(x, Var))
    readers = collections.Counter(operands)
    return {x for x in _multiplied(jaxpr) if readers[x] > 1}


def _multiplied(jaxpr: Jaxpr) -> set[Var]:
    found: list[Any] = []
    for equation in jaxpr.eqns:
        if name_of(equation) == "dot_general":
            found += equation.invars
        elif name_of(equation) == "jit":  # As around every `einsum`.
            (inner,) = inner_jaxprs(equation)
            used = _multiplied(inner)
            found += [x for x, y in zip(equation.invars, inner.invars, strict=True) if y in used]
    return {x for x in found if isinstance(x, Var)}


def _storing(equation: JaxprEqn, shared: Collection[Var]) -> Iterator[JaxprEqn]:
    """The stored operand: all readers of a product's operand get the array that the product gets.

    A product needs its operand in memory anyway, but XLA computes it anew for each other reader.
    A weight's gradient often needs the cotangent transposed, and a kernel that computes it while
    transposing reads all of its sources across their rows, far slower than a plain transpose.
    """
    stored = {x: Var(x.aval) for x in equation.outvars if x in shared}
    yield equation.replace(outvars=[stored.get(x, x) for x in equation.outvars])
    for x, computed in stored.items():
        yield _applied(_stored, computed).replace(outvars=[x])


@jax.jit
def _stored(x: jax.Array) -> jax.Array:
    # A GPU fuses work into a product, and has kernels with several results.
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)


def _applied(jitted: Any, operand: Any) -> JaxprEqn:
    """The equation that applies a jitted function to `operand`."""
    (equation,) = jax.make_jaxpr(jitted)(operand.aval).eqns
    return equation.replace(invars=[operand], outvars=[Var(equation.outvars[0].aval)])
