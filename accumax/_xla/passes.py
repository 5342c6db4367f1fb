"""Running any optax update with no copy of its parameters, its gradient or its state.

An optimizer's results all read its old arrays. Given them as one expression, XLA's CPU compiler
makes a kernel for each, and copies every array that one kernel overwrites while another may still
read it. So the update is traced once and then computed in passes, with barriers between them. Each
pass writes one array per leaf, and recomputes the cheap elementwise steps that lead to it. Norms,
and costly work such as Muon's iteration, are computed once. A GPU has kernels with several results,
and on its own needs none of this.
"""

import functools
import itertools
from collections import ChainMap, defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from accumax._trees import Tree, is_traced
from accumax._xla.gates import Gate, in_turns, masked, when
from accumax._xla.graph import Graph, Operation, Value, is_cheap_branch, is_costly
from accumax._xla.sharding import barrier, typed_like, zeros_of
from accumax._xla.stacks import compute_in_stacks
from accumax._xla.switch import is_plain

# An array up to this size counts as a scalar: it is computed once, and may be copied.
_SCALAR = 16
# The leaves take turns in about this many groups, so that only one group's temporaries are alive.
_GROUPS = 16
# The fewest elements that are worth a group of their own.
_SMALLEST_GROUP = 2**16

Update = Callable[[Tree, Tree], tuple[Tree, Tree]]


def overwrite_when(
    gate: Gate, update: Update, target: Tree, state: Tree, *, just_summed: bool = False
) -> tuple[Tree, Tree]:
    """`target, state = update(target, state)` if `gate`, each array in the old one's memory.

    `just_summed` says that the gradient comes straight from an all-reduce. XLA makes that a
    reduce-scatter only if it sees a sharded state read it, which the passes would hide.
    """

    def typed(*old: Tree) -> Tree:
        return typed_like(update(*old), old)

    def body(old: Tree) -> Tree:
        if is_plain() or not any(map(is_traced, jax.tree.leaves(old))):
            return typed(*old)
        plain = jax.jit(typed)  # So that both platforms share one trace.

        def in_passes() -> Tree:
            # Branches end in whole arrays, as those of `apply_if_finite` do. A choice between
            # their elements fuses with what follows, and needs no memory.
            return _Passes(Graph.of(plain, *old, unfolds=is_cheap_branch), old).run()

        # On an automatic mesh, a GPU would gather the updates of all leaves before it applies any.
        meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(old))
        if not just_summed and any(mesh.auto_axes and mesh.size > 1 for mesh in meshes):
            return in_passes()
        return lax.platform_dependent(cpu=in_passes, default=lambda: plain(*old))

    return when(gate, body, (target, state), loop=True)


def updates_when(
    gate: Gate, update: Update, buffer: Tree, state: Tree, *, keep: bool
) -> tuple[Tree, Tree, Tree]:
    """`updates, state = update(buffer, state)` if `gate`; otherwise the updates are zeros.

    Returns the updates, the buffer and the state. Unless told to `keep` the buffer, the updates
    leave the gate in its memory, so that a call which does not update touches no temporary.
    """
    update = jax.jit(update)  # So that it is traced once.
    graph = Graph.of(update, buffer, state)
    results, structure = jax.tree.flatten_with_path(graph.outputs[0])
    homes = {path: i for i, (path, _) in enumerate(jax.tree.leaves_with_path(buffer))}
    held = jax.tree.leaves(buffer)
    slots: dict[int, int] = {}
    for i, (path, result) in enumerate(results):
        if not keep and path in homes and _fits(result.aval, jax.typeof(held[homes[path]])):
            slots[i] = homes[path]
        elif _reads_input(graph, result):
            slots[i] = len(held)
            held.append(zeros_of(result.aval))

    def as_buffer(held: list[Any]) -> Tree:
        return jax.tree.unflatten(jax.tree.structure(buffer), held[: len(homes)])

    def into_buffer(held: list[Any], state: Tree) -> tuple[Tree, Tree]:
        updates, state = update(as_buffer(held), state)
        held, updates = list(held), jax.tree.leaves(updates)
        for i, slot in slots.items():
            held[slot] = updates[i]
        return held, state

    held, new_state = overwrite_when(gate, into_buffer, held, state)
    # What is left are constants, such as the zeros of frozen leaves.
    fixed = [result for i, (_, result) in enumerate(results) if i not in slots]
    known = graph.constants | graph.compute(graph.needed(fixed), graph.constants)
    updates = [
        held[slots[i]].astype(result.aval.dtype) if i in slots else known[result]
        for i, (_, result) in enumerate(results)
    ]
    return masked(gate, jax.tree.unflatten(structure, updates)), as_buffer(held), new_state


def _fits(result: Any, home: Any) -> bool:
    """Whether an array of the type `result` can pass through one of the type `home` unchanged."""
    half = (
        jnp.issubdtype(result.dtype, jnp.floating)
        and result.dtype.itemsize < 4
        and home.dtype == jnp.float32
    )
    return result.update(dtype=home.dtype if half else result.dtype, weak_type=False) == home


def _reads_input(graph: Graph, value: Value) -> bool:
    return any(not x.operation and x not in graph.constants for x in graph.sources(value))


class _Passes:
    """Computes a graph from `(target, state)` to their successors."""

    def __init__(self, graph: Graph, args: Tree) -> None:
        self.graph, self.known = graph, graph.known(*args)
        self.old = dict(zip(*map(jax.tree.leaves, (graph.outputs, graph.inputs)), strict=True))

    def run(self) -> Tree:
        graph, changed = self.graph, [x for x in self.old if x.operation]
        graph.share_repeats()  # Such as a clip's norm and the step's, which barriers would part.
        leaves, shared = _leaves(graph, [x for x in changed if x.size > _SCALAR])
        # Scalars come first, while the arrays that they are read from still exist.
        scalars = [x for x in changed if x.size <= _SCALAR] + shared
        done: list[Value] = []
        for group in _groups(self._reductions(scalars)):
            self._wait(done, results := [result for _, result in group])
            done = self._compute(results, [])
        effects = [op for op in graph.operations if op.has_effects]
        done += self._compute(scalars, effects)
        known, groups = self.known, _groups(leaves)
        written = [list(itertools.chain(*group)) for group in groups]
        olds = [[known[self.old[x]] for x in own] for own in written]
        bodies = [functools.partial(self._write, group, known) for group in groups]
        news = [bodies[0](olds[0], done)] if len(groups) == 1 else in_turns(bodies, olds)
        known.update(zip(itertools.chain(*written), itertools.chain(*news), strict=True))
        return jax.tree.map(known.__getitem__, graph.outputs)

    def _write(
        self, group: list[list[Value]], known: dict[Value, Any], olds: list[Any], done: Any = ()
    ) -> list[jax.Array]:
        """The results of a group of leaves, from the arrays that they replace."""
        results = list(itertools.chain(*group))
        self.known = known | dict(zip((self.old[x] for x in results), olds, strict=True))
        group = compute_in_stacks(self.graph, group, self.known)
        start = dict(self.known)
        orders = [self._order(leaf) for leaf in group]
        passes = [[x for x in xs if x] for xs in itertools.zip_longest(*orders)]
        for i, wanted in enumerate(passes):
            self.known |= start
            self._wait(done, list(itertools.chain(*passes[i:])))
            done = self._compute(wanted, [])
        return [self.known[x] for x in results]

    def _reductions(self, scalars: list[Value]) -> list[list[Value]]:
        """Each temporary array that `scalars` are reduced from, with its result."""
        return [
            [op.inputs[0], op.outputs[0]]
            for op in self.graph.needed(scalars)
            if op.name.startswith("reduce")
            and op.inputs[0].size > _SCALAR
            and op.inputs[0].operation
        ]

    def _order(self, results: list[Value]) -> list[Value]:
        """The order in which to write a leaf's results, so that XLA has least to copy.

        It copies an array that is overwritten while a later pass still reads it. A result that
        others are made from, as the update is from Adam's moments, goes ahead of those.
        """
        known, order, left = ChainMap({}, self.known), [], list(results)

        def copied(result: Value) -> tuple[int, int]:
            others = [x for x in left if x is not result]
            later = self.graph.needed(others, known.new_child({result: None}))
            is_read = any(self.old[result] in op.inputs for op in later)
            return is_read * result.size * result.aval.dtype.itemsize, len(later)

        while left:
            order.append(result := min(left, key=copied))
            known |= {
                x: None
                for op in self.graph.needed([result], known)
                if _runs_once(op)
                for x in op.outputs
            }
            known[result] = None
            left.remove(result)
        return order

    def _compute(self, results: list[Value], effects: list[Operation]) -> list[Value]:
        """One pass. Returns what the next one has to wait for."""
        wanted = [*results, *(x for operation in effects for x in operation.inputs)]
        operations = {*self.graph.needed(wanted, self.known), *effects}
        new = self.graph.compute(sorted(operations, key=lambda op: op.position), self.known)
        kept = [x for op in operations if _runs_once(op) for x in op.outputs]
        self.known |= {x: new[x] for x in (*results, *kept) if x in new}
        return results

    def _wait(self, done: list[Value], remaining: list[Value]) -> None:
        """Lets nothing that `remaining` is made from be read before `done` has been written.

        Scalars wait too. XLA would otherwise share their broadcasts between passes, and store them.
        """
        reads = (x for op in self.graph.needed(remaining, self.known) for x in op.inputs)
        arrays = (x for x in reads if x in self.known)
        values = list(dict.fromkeys([*done, *(x for x in arrays if x not in self.graph.constants)]))
        self.known.update(zip(values, barrier(self.known[x] for x in values), strict=True))


def _runs_once(operation: Operation) -> bool:
    size = max((x.size for x in operation.outputs), default=0)
    is_stored = operation.name.startswith(("reduce", "optimization_barrier"))
    return (
        size <= _SCALAR or is_stored or bool(operation.equation and is_costly(operation.equation))
    )


def _leaves(graph: Graph, results: list[Value]) -> tuple[list[list[Value]], list[Value]]:
    """`results` by the leaf that they belong to, and the scalars that several leaves read.

    Two results belong to the same leaf if anything larger than a scalar connects them.
    """
    parents: dict[Value, Value] = {}

    def root(value: Value) -> Value:
        while value in parents:
            parents[value] = value = parents.get(parents[value], parents[value])
        return value

    operations = graph.needed(results)
    for operation in operations:
        arrays = [x for x in (*operation.inputs, *operation.outputs) if x.size > _SCALAR]
        for first, second in itertools.pairwise(arrays):
            if (first := root(first)) is not (second := root(second)):
                parents[second] = first
    leaves = defaultdict(list)
    for result in results:
        leaves[root(result)].append(result)
    readers: dict[Value, set[Value]] = defaultdict(set)
    for operation in operations:
        for scalar in (x for x in operation.inputs if x.size <= _SCALAR and x.operation):
            readers[scalar].update(root(x) for x in operation.outputs if x.size > _SCALAR)
    return list(leaves.values()), [x for x, roots in readers.items() if len(roots) > 1]


def _groups(leaves: list[list[Value]]) -> list[list[list[Value]]]:
    sizes = [max(x.size for x in leaf) for leaf in leaves]
    limit, used = max(sum(sizes) // _GROUPS, _SMALLEST_GROUP, *sizes), 0
    groups: list[list[list[Value]]] = []
    for leaf, size in zip(leaves, sizes, strict=True):
        if not groups or used + size > limit:
            groups.append([])
            used = 0
        groups[-1].append(leaf)
        used += size
    return groups
