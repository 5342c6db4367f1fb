"""Running any optax update with no copy of its parameters, its gradient or its state.

An optimizer's results all read its old arrays. Given them as one expression, XLA's CPU compiler
makes a kernel for each, and copies every array that one kernel overwrites while another may still
read it. So the update is traced once and then computed in passes, with barriers between them. Each
pass writes one array per leaf, and recomputes the cheap elementwise steps that lead to it. Norms,
and costly work such as Muon's iteration, are computed once.
"""

import itertools
from collections import ChainMap, defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from accumax._trees import Tree, is_traced, zero_unless
from accumax._xla.gates import Gate, masked, when
from accumax._xla.graph import Graph, Operation, Value, is_costly
from accumax._xla.sharding import barrier, typed_like, zeros_of
from accumax._xla.switch import is_plain

# An array up to this size counts as a scalar: it is computed once, and may be copied.
_SCALAR = 16
# The leaves take turns in about this many groups, so that only one group's temporaries are alive.
_GROUPS = 16
# The fewest elements that are worth a group of their own.
_SMALLEST_GROUP = 2**16

Update = Callable[[Tree, Tree], tuple[Tree, Tree]]


def overwrite_when(gate: Gate, update: Update, target: Tree, state: Tree) -> tuple[Tree, Tree]:
    """`target, state = update(target, state)` if `gate`, each array in the old one's memory."""

    def typed(*old: Tree) -> Tree:
        return typed_like(update(*old), old)

    def body(old: Tree) -> Tree:
        if is_plain() or not any(map(is_traced, jax.tree.leaves(old))):
            return typed(*old)
        return _Passes(Graph(typed, *old), old).run()

    return when(gate, body, (target, state), loop=True)


def updates_when(
    gate: Gate, update: Update, buffer: Tree, state: Tree, *, keep: bool
) -> tuple[Tree, Tree, Tree]:
    """`updates, state = update(buffer, state)` if `gate`; otherwise the updates are zeros.

    Returns the updates, the buffer and the state. Unless told to `keep` the buffer, the updates
    leave the gate in its memory, so that a call which does not update touches no temporary.
    """
    graph = Graph(update, buffer, state)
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

    def into_buffer(held: list[Any], state: Tree) -> tuple[Tree, Tree]:
        updates, state = graph(held[: len(homes)], state)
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
    buffer = jax.tree.unflatten(jax.tree.structure(buffer), held[: len(homes)])
    return masked(gate, jax.tree.unflatten(structure, updates)), buffer, new_state


def _fits(result: Any, home: Any) -> bool:
    """Whether an array of the type `result` can pass through one of the type `home` unchanged."""
    half = (
        jnp.issubdtype(result.dtype, jnp.floating)
        and result.dtype.itemsize < 4
        and home.dtype == jnp.float32
    )
    return result.update(dtype=home.dtype if half else result.dtype, weak_type=False) == home


def _reads_input(graph: Graph, value: Value) -> bool:
    sources = [value, *(x for operation in graph.needed([value]) for x in operation.inputs)]
    return any(not x.operation and x not in graph.constants for x in sources)


class _Passes:
    """Computes a graph from `(target, state)` to their successors."""

    def __init__(self, graph: Graph, args: Tree) -> None:
        self.graph, self.known = graph, graph.known(*args)
        self.old = dict(zip(*map(jax.tree.leaves, (graph.outputs, graph.inputs)), strict=True))
        self.targets = set(jax.tree.leaves(graph.outputs[0]))

    def run(self) -> Tree:
        graph, changed = self.graph, [x for x in self.old if x.operation]
        _shorten_norms(graph)
        leaves, shared = _leaves(graph, [x for x in changed if x.size > _SCALAR])
        # Scalars come first, while the arrays that they are read from still exist.
        scalars = [x for x in changed if x.size <= _SCALAR] + shared
        done: list[Value] = []
        for group in _groups(self._reductions(scalars)):
            self._wait(done, results := [result for _, result in group])
            done = self._compute(results, [])
        effects = [op for op in graph.operations if op.equation and op.equation.effects]
        done += self._compute(scalars, effects)
        for group in _groups(leaves):
            orders = [self._order(results) for results in group]
            passes = [[x for x in xs if x] for xs in itertools.zip_longest(*orders)]
            staged = [x for order in orders for x in self._staged(order)]
            for i, results in enumerate(passes):
                self._wait(done, list(itertools.chain(*passes[i:])))
                done = self._compute(results, [])
            if staged:
                done = self._move_home(staged, done)
        return jax.tree.map(self.known.__getitem__, graph.outputs)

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
        """State that the target is made from, such as Adam's moments; the target; other state."""
        targets = [x for x in results if x in self.targets]
        sources = {x for op in self.graph.needed(targets, self.known) for x in op.outputs}
        return sorted(results, key=lambda x: (x not in sources, x.operation.position))  # type: ignore[union-attr]

    def _staged(self, order: list[Value]) -> list[Value]:
        """The results that need a temporary, because a later pass reads what they replace."""
        known = ChainMap({}, self.known)
        staged = []
        for i, result in enumerate(order[:-1]):
            known[result] = None
            if any(
                self.old[result] in op.inputs for op in self.graph.needed(order[i + 1 :], known)
            ):
                staged.append(result)
        return staged

    def _compute(self, results: list[Value], effects: list[Operation]) -> list[Value]:
        """One pass. Returns what the next one has to wait for."""
        wanted = [*results, *(x for operation in effects for x in operation.inputs)]
        operations = {*self.graph.needed(wanted, self.known), *effects}
        new = self.graph.compute(sorted(operations, key=lambda op: op.position), self.known)
        kept = [x for op in operations if _runs_once(op) for x in op.outputs]
        self.known |= {x: new[x] for x in (*results, *kept) if x in new}
        return results

    def _wait(self, done: list[Value], remaining: list[Value]) -> None:
        """Lets nothing that `remaining` is made from be read before `done` has been written."""
        reads = (x for op in self.graph.needed(remaining, self.known) for x in op.inputs)
        arrays = (x for x in reads if x.size > _SCALAR and x in self.known)
        self._fence(list(dict.fromkeys([*done, *arrays])))

    def _fence(self, values: list[Value], *others: jax.Array) -> list[jax.Array]:
        fenced = barrier([*(self.known[x] for x in values), *others])
        self.known.update(zip(values, fenced, strict=False))
        return fenced[len(values) :]

    def _move_home(self, staged: list[Value], done: list[Value]) -> list[Value]:
        """The early copy: moves results out of their temporaries before the next group begins.

        Left to XLA, all such copies would come last, and every temporary would live until then.
        The barrier hides that `always` is true, so the copy is not optimised away.
        """
        (always,) = self._fence(list(dict.fromkeys([*done, *staged])), jnp.array(True))
        self.known |= {x: zero_unless(always, self.known[x]) for x in staged}
        return staged


def _shorten_norms(graph: Graph) -> None:
    """The norm shortcut: computes `Σ(s·x)²` as `s²·Σx²`.

    The mean gradient is a scalar times the buffer. A CPU would write it out just to take its norm.
    """
    for operation in graph.operations:
        if operation.name == "reduce_sum" and not operation.outputs[0].aval.shape:
            root = graph.root_of(graph.without_zero(operation.inputs[0]))
            product = root.operation if root and root.aval.dtype == jnp.float32 else None
            if product and product.name == "mul" and not product.inputs[0].aval.shape:
                operation.name, operation.inputs = "scaled_norm", product.inputs
                operation.run = lambda s, x: [s * s * jnp.sum(x * x)]


def _runs_once(operation: Operation) -> bool:
    size = max((x.size for x in operation.outputs), default=0)
    reduces = operation.name.startswith("reduce")
    return size <= _SCALAR or reduces or bool(operation.equation and is_costly(operation.equation))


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
