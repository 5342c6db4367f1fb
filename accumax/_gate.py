"""Conditional work that updates its operands in place.

`lax.cond` copies every array that one branch passes through, so a gate is a loop of zero or one
trips instead. XLA keeps a loop's carry in the same memory, and no fusion crosses its boundary.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from accumax._trees import Tree, cast_like, vary, varying_axes


def repeat(
    trips: jax.Array, limit: int, body: Callable[[jax.Array, Tree], Tree], carry: Tree
) -> Tree:
    """`lax.fori_loop(0, trips, body, carry)` for `trips <= limit`, with a reverse derivative."""
    leaves, structure = jax.tree.flatten(carry)
    leaves = cast_like(leaves, leaves)
    trips = jnp.asarray(trips, jnp.int32)

    def flat_body(i: jax.Array, old: list[jax.Array]) -> list[jax.Array]:
        new = cast_like(structure.flatten_up_to(body(i, structure.unflatten(old))), old)
        return [vary(n, varying_axes(o)) for n, o in zip(new, old, strict=True)]

    # Under shard_map a loop's carry must already vary wherever its result will.
    while True:
        traced = jax.make_jaxpr(flat_body)(jnp.int32(0), leaves)
        results = [aval.manual_axis_type.varying for aval in traced.out_avals]
        results = [axes | varying_axes(trips) for axes in results]
        if results == [varying_axes(x) for x in leaves]:
            break
        leaves = [vary(x, axes) for x, axes in zip(leaves, results, strict=True)]

    def trip(constants: list[Any], i: jax.Array, old: list[Any]) -> list[Any]:
        return jax.core.eval_jaxpr(traced.jaxpr, constants, i, *old)

    def scanned(trips: jax.Array, constants: list[Any], leaves: list[Any]) -> list[Any]:
        def maybe(old: list[Any], i: jax.Array) -> tuple[list[Any], None]:
            return lax.cond(i < trips, lambda: trip(constants, i, old), lambda: old), None

        if limit == 1:
            return maybe(leaves, jnp.int32(0))[0]
        return lax.scan(maybe, leaves, jnp.arange(limit, dtype=jnp.int32))[0]

    # The constants are arguments, since a custom rule cannot differentiate what it closes over.
    @jax.custom_jvp
    def gated(trips: jax.Array, constants: list[Any], leaves: list[Any]) -> list[Any]:
        # A flag, not a counter: XLA then sees that there is at most one trip, and does not hoist
        # work such as weight decay out of the loop.
        def once(carry: Any) -> Any:
            return jnp.zeros_like(carry[0]), trip(constants, jnp.int32(0), carry[1])

        return lax.while_loop(lambda carry: carry[0], once, (trips > 0, leaves))[1]

    gated.defjvp(lambda *args: _sparse_jvp(scanned, *args), symbolic_zeros=True)
    run = gated if limit == 1 and not traced.effects else scanned
    return structure.unflatten(run(trips, list(traced.consts), leaves))


def _sparse_jvp(fn: Callable[..., Any], primals: Tree, tangents: Tree) -> Any:
    """Differentiates only the inputs that move: a zero tangent through `sqrt(0)` gives NaN."""
    leaves, structure = jax.tree.flatten(primals)
    moving = {
        i: tangent
        for i, tangent in enumerate(structure.flatten_up_to(tangents))
        if not isinstance(tangent, SymbolicZero)
    }

    def partial(moved: dict[int, Any]) -> Any:
        return fn(*structure.unflatten([moved.get(i, x) for i, x in enumerate(leaves)]))

    return jax.jvp(partial, ({i: leaves[i] for i in moving},), (moving,))


def when(gate: jax.Array, body: Callable[[Tree], Tree], carry: Tree) -> Tree:
    """`body(carry)` if `gate`, else `carry`."""
    return repeat(gate, 1, lambda _, carry: body(carry), carry)
