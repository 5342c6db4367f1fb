"""Conditional work that updates its operands in place."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from accumax._trees import Tree, cast_like, vary, varying_axes

Body = Callable[[Tree], Tree]


def when(gate: jax.Array, body: Body, carry: Tree) -> Tree:
    """`body(carry)` if `gate`, else `carry`. No fusion crosses its boundary, so it is one pass."""
    return _gated(_branch, gate, body, carry)


def loop_when(gate: jax.Array, body: Body, carry: Tree) -> Tree:
    """`when` as a loop of zero or one trips, in which temporaries can reuse the carry's memory."""
    return _gated(_loop, gate, body, carry)


def _gated(control: Callable[..., Any], gate: jax.Array, body: Body, carry: Tree) -> Tree:
    """Traces `body` so that it returns the types that it takes, and hands it to `control`."""
    leaves, structure = jax.tree.flatten(carry)
    leaves = cast_like(leaves, leaves)

    def flat_body(old: list[jax.Array]) -> list[jax.Array]:
        before = jax.tree.unflatten(structure, old)
        new = jax.tree.leaves(cast_like(body(before), before))
        return [vary(n, varying_axes(o)) for n, o in zip(new, old, strict=True)]

    # Under shard_map the carry must already vary wherever the result will.
    while True:
        traced = jax.make_jaxpr(flat_body)(leaves)
        axes = [aval.manual_axis_type.varying | varying_axes(gate) for aval in traced.out_avals]
        if axes == [varying_axes(x) for x in leaves]:
            break
        leaves = [vary(x, wanted) for x, wanted in zip(leaves, axes, strict=True)]

    def run(constants: list[Any], leaves: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(traced.jaxpr, constants, *leaves)

    return jax.tree.unflatten(structure, control(run, gate, list(traced.consts), leaves))


def _branch(run: Callable[..., Any], gate: jax.Array, constants: Any, leaves: Any) -> Any:
    return lax.cond(gate, lambda leaves: run(constants, leaves), lambda leaves: leaves, leaves)


def _loop(run: Callable[..., Any], gate: jax.Array, constants: Any, leaves: Any) -> Any:
    # A flag, not a counter: XLA then sees that there is at most one trip, and does not hoist work
    # such as weight decay out of the loop.
    def trip(constants: Any, carry: Any) -> Any:
        return jnp.zeros_like(carry[0]), run(constants, carry[1])

    # A loop has no reverse derivative, so it borrows the branch's. The constants are arguments,
    # since a custom rule cannot differentiate what it closes over.
    @jax.custom_jvp
    def loop(gate: jax.Array, constants: Any, leaves: Any) -> Any:
        return lax.while_loop(lambda c: c[0], partial(trip, constants), (gate, leaves))[1]

    loop.defjvp(lambda *args: _sparse_jvp(partial(_branch, run), *args), symbolic_zeros=True)
    return loop(gate, constants, leaves)


def _sparse_jvp(fn: Callable[..., Any], primals: Tree, tangents: Tree) -> Any:
    """Differentiates only the inputs that move: a zero tangent through `sqrt(0)` gives NaN."""
    leaves, structure = jax.tree.flatten(primals)
    moving = {
        i: tangent
        for i, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, SymbolicZero)
    }

    def of_moving(moved: dict[int, Any]) -> Any:
        return fn(*jax.tree.unflatten(structure, [moved.get(i, x) for i, x in enumerate(leaves)]))

    return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))
