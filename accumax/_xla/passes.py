"""Running any optax update behind a gate, with no copy of its gradient or its state."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from accumax._trees import Tree, cast_like, is_inexact, varying_axes, zero_unless
from accumax._xla.gates import loop_when, when


def update_when(
    gate: jax.Array,
    update: Callable[[Tree, Tree], tuple[Tree, Tree]],
    buffer: Tree,
    state: Tree,
    *,
    overwrite: bool,
) -> tuple[Tree, Tree, Tree]:
    """Runs `updates, state = update(buffer, state)` if `gate`; otherwise the updates are zeros.

    Returns the updates, the buffer and the state. With `overwrite` the updates leave the loop in
    the buffer's memory, so that a closed gate touches no temporary.
    """
    update, shapes = _in_passes(update, buffer, state)
    outputs, structure = jax.tree.flatten(shapes)
    sums, buffer_structure = jax.tree.flatten(buffer)
    reused = {
        i
        for i, (out, held) in enumerate(zip(outputs, sums, strict=False))
        if overwrite and len(outputs) == len(sums) and _fits(out, held)
    }
    spare = {i: jnp.zeros_like(out) for i, out in enumerate(outputs) if i not in reused}

    def body(carry: Tree) -> Tree:
        sums, state, _, marks = carry
        updates, state = update(jax.tree.unflatten(buffer_structure, sums), state)
        updates = jax.tree.leaves(updates)
        sums = [updates[i] if i in reused else x for i, x in enumerate(sums)]
        # On a CPU, XLA would compile the whole loop as one kernel, slowly and for one thread,
        # unless it holds an operation that such a kernel cannot.
        return sums, state, {i: updates[i] for i in spare}, jnp.sort(marks + 1)

    carry = sums, state, spare, jnp.zeros(2, jnp.int32)
    sums, state, spare, marks = (loop_when if reused else when)(gate, body, carry)
    gate = marks[0] > 0
    updates = [
        zero_unless(gate, sums[i].astype(out.dtype)) if i in reused else spare[i]
        for i, out in enumerate(outputs)
    ]
    return jax.tree.unflatten(structure, updates), jax.tree.unflatten(buffer_structure, sums), state


def _fits(out: jax.ShapeDtypeStruct, held: jax.Array) -> bool:
    """Whether `out` can pass through `held` unchanged."""
    half = is_inexact(out) and out.dtype.itemsize < 4 and held.dtype == jnp.float32
    return (
        out.shape == held.shape
        and (half or out.dtype == held.dtype)
        and varying_axes(out) == varying_axes(held)
    )


def _in_passes(
    update: Callable[[Tree, Tree], tuple[Tree, Tree]], buffer: Tree, state: Tree
) -> tuple[Callable[[Tree, Tree], tuple[Tree, Tree]], Tree]:
    """`update` cut into passes that can each write in place, and the shapes of its updates.

    Left alone, XLA recomputes Adam's new moments inside the kernel that makes the updates, and the
    clipped gradient inside those of the moments. Old arrays then outlive their successors and are
    copied. A barrier behind each new state array, and each array that is read twice, prevents it.
    """

    def typed(buffer: Tree, state: Tree) -> tuple[Tree, Tree]:
        updates, new_state = update(buffer, state)
        return updates, cast_like(new_state, state)

    traced: Any
    traced, shapes = jax.make_jaxpr(typed, return_shape=True)(buffer, state)
    first = len(jax.tree.leaves(shapes[0]))
    cuts = {id(var) for var in traced.jaxpr.outvars[first:] if var.aval.shape}
    readers = Counter(id(var) for e in traced.jaxpr.eqns for var in e.invars if var.aval.shape)
    cuts |= {var for var, count in readers.items() if count > 1}
    equations = []
    for equation in traced.jaxpr.eqns:
        if len(equation.outvars) == 1 and id(equation.outvars[0]) in cuts:
            aval = equation.outvars[0].aval
            (barrier,) = jax.make_jaxpr(lax.optimization_barrier)(aval).eqns
            fresh: list[Any] = [Var(aval)]
            equations.append(equation.replace(outvars=fresh))
            equation = barrier.replace(invars=fresh, outvars=equation.outvars)
        equations.append(equation)
    jaxpr = traced.jaxpr.replace(eqns=equations)

    def ordered(*args: Tree) -> tuple[Tree, Tree]:
        outputs = jax.core.eval_jaxpr(jaxpr, traced.consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return ordered, shapes[0]
