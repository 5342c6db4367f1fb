"""The stack: small leaves whose updates are the same program are updated together, under `vmap`.

XLA's time and memory to compile go by the number of operations, and a small leaf's kernels take
longer to start than to run. A model of many small leaves would pay both once for each.
"""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp

from accumax._xla.graph import Graph, Operation, Value, is_costly
from accumax._xla.sharding import barrier

# In elements. Copying a larger leaf into a stack and out again would cost more than it saves.
_LARGEST_LEAF = 2**14
_FEWEST_LEAVES = 4


def compute_in_stacks(
    graph: Graph, leaves: list[list[Value]], known: dict[Value, Any]
) -> list[list[Value]]:
    """Adds the results of such leaves to `known`, and returns the other leaves."""
    alike, others = defaultdict(list), []
    for leaf in leaves:
        if all(x.size <= _LARGEST_LEAF and x.aval.sharding.mesh.size <= 1 for x in leaf):
            operations = graph.needed(leaf, known)
            program, operands = _program(operations, leaf)
            alike[program].append((leaf, operations, operands))
        else:
            others.append(leaf)
    for members in alike.values():
        operations = members[0][1]
        if len(members) < _FEWEST_LEAVES or any(
            op.equation and is_costly(op.equation) for op in operations
        ):
            others += [leaf for leaf, *_ in members]
        else:
            _compute(graph, members, known)
    return others


def _program(operations: list[Operation], results: list[Value]) -> Any:
    """A key that is equal only for the same computation, and the values that it starts from."""
    numbers: dict[Value, int] = {}
    operands, steps = [], []
    for operation in operations:
        for x in operation.inputs:
            if x not in numbers:
                numbers[x] = len(numbers)
                operands.append(x)
        reads = tuple((numbers[x], x.aval) for x in operation.inputs)
        steps.append((operation.name, tuple(operation.params.items()), reads))
        numbers |= {x: len(numbers) + i for i, x in enumerate(operation.outputs)}
    # A result that is known already has no number, and makes a key that is like no other.
    return (tuple(steps), tuple(numbers.get(x, x) for x in results)), operands


def _compute(graph: Graph, members: list[Any], known: dict[Value, Any]) -> None:
    leaf, operations, operands = members[0]
    shared, stacked = {}, []
    for first, column in zip(operands, zip(*(xs for *_, xs in members), strict=True), strict=True):
        number = None if first.shape else graph.literal(first)
        if all(x is first or (number is not None and graph.literal(x) == number) for x in column):
            shared[first] = known[first]
        else:
            stacked.append((first, jnp.stack([known[x] for x in column])))

    def one(arrays: list[jax.Array]) -> list[jax.Array]:
        given = shared | dict(zip((x for x, _ in stacked), arrays, strict=True))
        return list(map(graph.compute(operations, given).__getitem__, leaf))

    # Without the barriers, XLA would copy the whole program into each leaf's slice again.
    results = jax.vmap(one, axis_size=len(members))(barrier(array for _, array in stacked))
    # With their rows' numbers hidden, the slices are all one kernel, which is compiled once.
    rows = barrier(map(jnp.uint32, range(len(members))))
    for i, result in enumerate(barrier(results)):
        for (own, *_), row in zip(members, rows, strict=True):
            known[own[i]] = jax.lax.dynamic_index_in_dim(result, row, keepdims=False)
