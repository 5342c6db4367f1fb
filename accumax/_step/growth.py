"""How a function's values grow with its batch, from a trace at one size and one at twice that."""

from collections.abc import Callable

import jax

from accumax._trees import Tree
from accumax._xla.graph import Graph, Value

# In place of an axis: the function takes one size only, and the output may have one.
UNKNOWN = -1

_VIEWS = frozenset(
    """convert_element_type reshape squeeze broadcast_in_dim transpose stop_gradient pvary
    neg""".split()  # noqa: SIM905
)
_REDUCTIONS = {
    "reduce_sum": "sum",
    "dot_general": "sum",
    "scatter-add": "sum",
    "reduce_max": "max",
    "reduce_min": "min",
}
_CURVED = frozenset("sqrt rsqrt exp exp2 log pow integer_pow square abs".split())  # noqa: SIM905


class Growth:
    """`fn(micro_batch, *args)`. What this says only ever refuses, except for `axis`."""

    def __init__(
        self,
        fn: Callable[..., Tree],
        micro: Tree,
        twice: Callable[[Tree], Tree],
        size: int,
        *args: Tree,
    ) -> None:
        self.size, self.graph = size, Graph.of(fn, micro, *args)
        self.outputs = jax.tree.leaves(self.graph.outputs)
        self.from_batch = self.graph.made_from(jax.tree.leaves(self.graph.inputs[0]))
        try:
            self.larger: Graph | None = Graph.of(fn, twice(micro), *args)
        except (TypeError, ValueError, AssertionError):
            self.larger = None

    def axis(self, i: int, name: str) -> int | None:
        """The axis on which output `i` has an entry for each example, if it has one."""
        one = self.outputs[i].shape
        if self.larger is None:
            may = self.outputs[i] in self.from_batch and any(n % self.size == 0 for n in one)
            return UNKNOWN if may else None
        two = jax.tree.leaves(self.larger.outputs)[i].shape
        grown = [axis for axis, n in enumerate(two) if one[axis : axis + 1] != (n,)]
        if len(grown) > 1 or len(one) != len(two):
            raise ValueError(
                f"`{name}` has shape {one} on {self.size} examples and {two} on twice as many, so "
                "it cannot be joined across micro-batches. Return values per example, and compute "
                "what relates them from the result of `accumax.map_batch`."
            )
        if grown and (one[grown[0]], two[grown[0]]) != (self.size, 2 * self.size):
            raise ValueError(
                f"`{name}` has shape {one} on {self.size} examples, so the order in which it is to "
                "be joined across micro-batches is not known. Give the examples an axis of their "
                "own: `jnp.stack` in place of `jnp.concatenate`, and no flattened tokens."
            )
        return grown[0] if grown else None

    def kind(self, i: int) -> str | None:
        """What output `i` plainly is, if no mean: "sum", "max", "min" or "curved"."""
        if self.larger is None:
            return None
        pending = [(self.outputs[i], jax.tree.leaves(self.larger.outputs)[i])]
        while pending:
            one, two = pending.pop()
            if self._is_size(one, two):
                return "sum"
            if (
                not (one.operation and two.operation)
                or one.maker != two.maker
                or one not in self.from_batch
            ):
                continue
            pairs = list(zip(one.operation.inputs, two.operation.inputs, strict=False))
            shrinks = any(a.shape != b.shape for a, b in pairs)
            if shrinks and one.maker in _REDUCTIONS:
                return _REDUCTIONS[one.maker]
            if one.maker in _CURVED:
                return "curved"
            is_scaled = one.maker in ("mul", "div") and pairs[-1][0] not in self.from_batch
            is_scaled |= one.maker == "mul" and pairs[0][0] not in self.from_batch
            if (
                (is_scaled and not any(self._is_size(*pair) for pair in pairs))
                or one.maker in _VIEWS
                or one.maker in ("add", "sub", "reduce_sum")
            ):
                pending += pairs
        return None

    def _is_size(self, one: Value, two: Value) -> bool:
        """Whether this is a number that is worked out from the batch's size."""
        assert self.larger is not None
        if one in self.from_batch:
            return False
        return _numbers(self.graph, one) != _numbers(self.larger, two)

    def couples_only_data(self) -> bool:
        """Whether statistics go back into the examples, and are all made of the batch alone."""
        if self.larger is None or len(self.graph.operations) != len(self.larger.operations):
            return False
        operations = list(zip(self.graph.operations, self.larger.operations, strict=True))
        grows = {
            a
            for one, two in operations
            for a, b in zip((*one.inputs, *one.outputs), (*two.inputs, *two.outputs), strict=True)
            if a.shape != b.shape
        }
        pooled = {
            x
            for op, _ in operations
            if grows.intersection(op.inputs)
            for x in op.outputs
            if x not in grows
        }
        returning = pooled & self.graph.sources(list(grows))
        from_params = self.graph.made_from(jax.tree.leaves(self.graph.inputs[1:]))
        return bool(returning) and not returning & from_params


def _numbers(graph: Graph, value: Value) -> list[str]:
    """The written numbers and the shapes that `value` is made from."""
    return sorted(f"{graph.literal(x)} {x.shape}" for x in graph.sources(value))
