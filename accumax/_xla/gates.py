"""Conditional work that updates its operands in place."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from accumax._trees import Tree, cast_like, is_traced
from accumax._xla.graph import Graph
from accumax._xla.sharding import typed_like, vary, varying_axes
from accumax._xla.switch import is_plain

Gate = jax.Array | bool

_MOST_IN_ONE_KERNEL = 2**18  # In elements of a carry.


def when(gate: Gate, body: Callable[[Tree], Tree], carry: Tree, *, loop: bool = False) -> Tree:
    """`body(carry)` if `gate`, else `carry`. Outside `jit`, this is Python's own `if`.

    With `loop`, the gate is a one-trip loop. Use that where `body` overwrites large arrays with
    elementwise results.
    """
    leaves = jax.tree.leaves(carry)
    loop = loop and not is_plain()
    if loop and gate is True and _is_one_kernel(leaves):
        gate = lax.optimization_barrier(jnp.array(True))  # Hidden, or XLA would remove the loop.
    if not is_traced(gate):
        return typed_like(body(carry), carry) if gate else carry
    return _gated(_loop if loop else _branch, gate, body, carry)


def in_turns(bodies: Iterable[Callable[[Tree], Tree]], carries: Iterable[Tree]) -> list[Tree]:
    """The turns: each `body(carry)` in a one-trip loop of its own, which waits for the last one's.

    XLA makes the copies that it needs at the start or the end of a computation. Without the loops,
    the copies of all the bodies would be alive together.
    """
    results, marks = [], lax.optimization_barrier(jnp.zeros(2, jnp.int32))
    for body, carry in zip(bodies, carries, strict=True):

        def turn(both: Tree, body: Callable[[Tree], Tree] = body) -> Tree:
            return body(both[0]), _unfusable(both[1])

        carry, marks = _gated(partial(_loop, plain_end=True), marks[0] == 0, turn, (carry, marks))
        results.append(carry)
    return results


def _gated(
    control: Callable[..., Any], gate: Any, body: Callable[[Tree], Tree], carry: Tree
) -> Tree:
    leaves, structure = jax.tree.flatten(cast_like(carry, carry))  # A weak type would not survive.

    def flat_body(leaves: list[jax.Array]) -> list[jax.Array]:
        old = jax.tree.unflatten(structure, leaves)
        return jax.tree.leaves(typed_like(body(old), old))

    # Under shard_map the carry must already vary wherever the result will.
    while True:
        graph = Graph.of(flat_body, leaves)
        axes = [x.aval.manual_axis_type.varying | varying_axes(gate) for x in graph.outputs]
        if axes == [varying_axes(x) for x in leaves]:
            break
        leaves = [vary(x, wanted) for x, wanted in zip(leaves, axes, strict=True)]

    # What the body closes over becomes an argument, since a custom rule may hold no tracer.
    closed_over = [x for x, constant in graph.constants.items() if is_traced(constant)]
    constants = [graph.constants.pop(x) for x in closed_over]
    graph.inputs = closed_over, graph.inputs[0]
    return jax.tree.unflatten(structure, control(graph, gate, constants, leaves))


def masked(gate: Gate, tree: Tree) -> Tree:
    """`tree` if `gate`, else exact zeros, for a tree as large as the parameters.

    The zero is hidden behind a barrier. XLA's GPU compiler would otherwise take it from an array of
    zeros that the backward pass has started a gradient at, and keep that array alive.
    """
    if not is_traced(gate):
        return tree if gate else jax.tree.map(jnp.zeros_like, tree)
    zero = lax.optimization_barrier(jnp.zeros([], jnp.float32))

    def mask(x: jax.Array) -> jax.Array:
        # The wide zero. Compiling for a CPU with AVX2, LLVM can abort at a bfloat16 one.
        dtype = jnp.float32 if x.dtype == jnp.bfloat16 else x.dtype
        return jnp.where(gate, x.astype(dtype), zero.astype(dtype)).astype(x.dtype)

    return jax.tree.map(mask, tree)


def _branch(run: Callable[..., Any], gate: Any, constants: Any, leaves: Any) -> Any:
    return lax.cond(gate, lambda leaves: run(constants, leaves), lambda leaves: leaves, leaves)


def _loop(run: Any, gate: Any, constants: Any, leaves: Any, *, plain_end: bool = False) -> Any:
    """The one-trip loop: a `while` that runs once or not at all, in place of a `cond`.

    A loop's results must lie where its operands lay. A `cond` promises nothing of the kind, and
    XLA's GPU compiler copies the whole carry at one.
    """

    # The loop ends on a flag, not on a counter. With `plain_end` that is a constant. XLA then sees
    # that there is at most one trip, and does not move work ahead of the loop, to be stored there.
    def trip(constants: Any, carry: Any) -> Any:
        _, marks, leaves = carry
        if plain_end:
            return jnp.array(False), marks, run(constants, leaves)
        marks = marks if _is_one_kernel(leaves) else _unfusable(marks)
        return marks[0] < 0, marks, run(constants, leaves)

    # A loop has no reverse derivative, so it borrows the branch's.
    @jax.custom_jvp
    def loop(gate: jax.Array, constants: Any, leaves: Any) -> Any:
        start = gate, jnp.stack([gate, gate]).astype(jnp.int32), leaves
        return lax.while_loop(lambda carry: carry[0], partial(trip, constants), start)[2]

    loop.defjvp(lambda *args: _sparse_jvp(partial(_branch, run), *args), symbolic_zeros=True)
    return loop(gate, constants, leaves)


def _is_one_kernel(carry: list[Any]) -> bool:
    """The single kernel: whether a loop is small enough for XLA to compile it whole, on a CPU.

    Such a kernel uses one thread. For a small model that is faster than handing some dozens of tiny
    kernels from thread to thread, which would take longer than the update itself.
    """
    small = sum(map(jnp.size, carry)) <= _MOST_IN_ONE_KERNEL
    return small and jax.default_backend() == "cpu" and any(map(is_traced, carry))


def _unfusable(marks: jax.Array) -> jax.Array:
    """Sorts two numbers, which no fused kernel can do.

    On a CPU, XLA would otherwise compile even a large loop as one kernel, for one thread.
    """
    return jnp.sort(marks)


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
