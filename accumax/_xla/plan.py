"""Where the parts of a gradient are made, and where in the sum each belongs.

The plan starts at a leaf's gradient and goes by the operation that made it:

    a sum                              each term is a part
    a cast, transpose or reshape       its operand is, seen another way
    a concatenation, or padding by 0   each operand is a block of the leaf
    a slice or a scatter into zeros    only the entries that it writes are added
    a product in half precision        its result is not rounded before it is added
    a scan's stacked result            each trip's result is a slice of the leaf
    a scan's running sum               its start and each trip's term are parts
    a branch's result                  each branch adds its own

Each rule is an identity, up to the order and the precision of the additions. Anything else, and any
value that something else reads too, is added as it is. That costs memory, and is still right.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from accumax._trees import is_inexact
from accumax._xla.graph import Graph, Operation, Value, inner_programs, is_plain_array
from accumax._xla.sharding import explicit_axes

_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")
_ALGORITHMS = (lax.DotAlgorithm, lax.DotAlgorithmPreset)


class Place(NamedTuple):
    """A block of one leaf's sum."""

    leaf: int
    total: Any  # The type of the sum, in the shape in which it is seen here.
    dtype: Any  # Of the leaf's gradient.
    axes: tuple[
        int | None, ...
    ]  # The sum's axis for each of the block's; `None` for one of size 1.
    # Pairs of the sum's axis and a distance along it. A scan stands for its trip's number.
    offsets: tuple[tuple[int, Any], ...] = ()

    @classmethod
    def whole(cls, leaf: int, total: Any, dtype: Any) -> "Place":
        return cls(leaf, total, dtype, tuple(range(total.ndim)))

    def is_whole(self, value: Value) -> bool:
        """Whether `value` covers the sum, with its entries in the same order."""
        axes = [axis for axis in self.axes if axis is not None]
        return value.size == self.total.size and axes == sorted(axes)

    def can_cut(self, axes: Any) -> bool:
        """A slice of an axis that an explicit mesh divides would have to cross devices."""
        spec = self.total.sharding.spec
        return all(self.axes[i] is None or not spec[self.axes[i]] for i in axes)

    def moved(self, axis: int, distance: Any) -> "Place":
        own = self.axes[axis]
        return self if own is None else self._replace(offsets=(*self.offsets, (own, distance)))

    def without(self, axis: int) -> "Place":
        return self._replace(axes=self.axes[:axis] + self.axes[axis + 1 :])


class Plan:
    """What changes in one graph once its gradients go to the sum.

    Attributes:
        parts: The values to add as they are.
        writes: The slices, scatters and products whose results go straight to the sum.
        inner: For a scan or a branch that adds, the plan of each of its programs.
        gone: The values that are never computed.
        leaves: The leaves whose sums are added to.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.parts: dict[Value, list[Place]] = defaultdict(list)
        self.writes: dict[Operation, Place] = {}
        self.inner: dict[Operation, list[Plan]] = {}
        self.gone: set[Value] = set()
        self.leaves: set[int] = set()

    def send(self, gradient: Value, place: Place) -> None:
        self.leaves.add(place.leaf)
        pending = [(gradient, place)]  # No recursion: a weight may be used a thousand times.
        while pending:
            value, place = pending.pop()
            if not value.size or not is_inexact(value.aval) or self.graph.literal(value) == 0:
                continue
            # Looking through a view pays only if a rule then applies to what is behind it.
            seen = [(value, place)]
            while self._is_ours(seen[-1][0]) and (behind := _behind(*seen[-1])):
                seen.append(behind)
            parts = self._split(*seen[-1]) if self._is_ours(seen[-1][0]) else None
            if parts is None:
                self.parts[value].append(place)
            else:
                self.gone.update(x for x, _ in seen)
                pending += parts

    def whole(self) -> Iterator[tuple[int, Value]]:
        """The values that are as large as their leaf, each with that leaf's number."""
        products = (
            (op.outputs[0], at) for op, at in self.writes.items() if op.name == "dot_general"
        )
        parts = ((x, at) for x, places in self.parts.items() for at in places if x not in self.gone)
        yield from ((at.leaf, x) for x, at in (*products, *parts) if x.size == at.total.size)
        for plan in itertools.chain(*self.inner.values()):
            yield from plan.whole()

    def _is_ours(self, value: Value) -> bool:
        return value.operation is not None and self.graph.uses[value] == 1

    def _split(self, value: Value, place: Place) -> list[tuple[Value, Place]] | None:
        """Applies the rule for `value`, if there is one, and gives the operands that are parts."""
        operation: Any = value.operation
        name, inputs, params = operation.name, operation.inputs, operation.params
        if _is_sum(operation):
            return [(x, place) for x in inputs]
        if name == "scatter-add":
            self.writes[operation] = place
            return [(inputs[0], place)]
        if name == "dot_general" and _can_widen(value, place):
            self.writes[operation] = place
            return []
        if name == "scan" and all(map(is_plain_array, inputs)) and params["length"]:
            return self._scan(operation, operation.outputs.index(value), place)
        # A GPU may copy what passes through a branch, so the whole stack must not, for one layer.
        if name == "cond" and not place.offsets and not params.get("branches_platforms"):
            for plan in self._plans(operation):
                plan.send(plan.graph.outputs[operation.outputs.index(value)], place)
            return []
        if name in ("concatenate", "stack"):
            axis = params["axis" if name == "stack" else "dimension"]
            lengths = (1 if name == "stack" else x.shape[axis] for x in inputs)
            blocks = (place.moved(axis, at) for at in itertools.accumulate(lengths, initial=0))
            blocks = (block.without(axis) if name == "stack" else block for block in blocks)
            return list(zip(inputs, blocks, strict=False)) if place.can_cut([axis]) else None
        if name not in ("pad", "dynamic_update_slice"):
            return None
        block, rest = inputs[:2] if name == "pad" else inputs[1::-1]
        cut = [i for i, n in enumerate(block.shape) if n != value.shape[i]]
        if self.graph.literal(rest) != 0 or not place.can_cut(cut):
            return None
        if name == "dynamic_update_slice":
            self.writes[operation] = place
            return []
        for axis, (low, high, between) in enumerate(params["padding_config"]):
            if low < 0 or high < 0 or between:
                return None
            place = place.moved(axis, low) if low else place
        return [(block, place)]

    def _scan(self, scan: Operation, i: int, place: Place) -> list[tuple[Value, Place]] | None:
        (body,) = self._plans(scan)
        constants, carries = scan_counts(scan, body.graph)
        if i >= carries and place.can_cut([0]):
            body.send(body.graph.outputs[i], place.moved(0, scan).without(0))
            return []
        if not self._is_running_sum(scan, i):
            return None
        body.gone.add(body.graph.inputs[constants + i])
        body.send(body.graph.outputs[i], place)
        return [(scan.inputs[constants + i], place)]

    def _is_running_sum(self, scan: Operation, i: int) -> bool:
        """Whether result `i` is a carry that each trip adds to, and does nothing else with."""
        (body,) = self._plans(scan)
        constants, carries = scan_counts(scan, body.graph)
        pending = [body.graph.outputs[i]] if i < carries else []
        while pending:
            value = pending.pop()
            operation: Any = value.operation
            if value is body.graph.inputs[constants + i]:
                return body.graph.uses[value] == 1
            if body._is_ours(value) and _is_sum(operation):
                pending += operation.inputs
            elif body._is_ours(value) and operation.name == "scatter-add":
                pending.append(operation.inputs[0])
        return False

    def _plans(self, operation: Operation) -> list["Plan"]:
        if operation not in self.inner:
            programs = inner_programs(operation.equation)
            self.inner[operation] = [Plan(Graph(program)) for program in programs]
        return self.inner[operation]


def scan_counts(scan: Operation, body: Graph) -> tuple[int, int]:
    """Its constants and its carries: the operands that have the same rank inside and outside."""

    def unscanned(outer: list[Value], inner: list[Value]) -> int:
        return sum(len(a.shape) == len(b.shape) for a, b in zip(outer, inner, strict=True))

    carries = unscanned(scan.outputs, body.outputs)
    return unscanned(scan.inputs, body.inputs) - carries, carries


def _can_widen(product: Value, place: Place) -> bool:
    is_half = product.aval.dtype in (jnp.bfloat16, jnp.float16)
    is_ordinary = not isinstance(product.operation.params["precision"], _ALGORITHMS)  # type: ignore[union-attr]
    return (
        is_half
        and is_ordinary
        and place.total.dtype == jnp.float32
        and product.size == place.total.size
    )


def _is_sum(operation: Operation) -> bool:
    shape = operation.outputs[0].shape if operation.name in ("add_any", "add") else None
    return all(x.shape == shape for x in operation.inputs) and shape is not None


def _behind(value: Value, place: Place) -> tuple[Value, Place] | None:
    """The operand that `value` is only a view of, and its place."""
    operation: Any = value.operation
    source, params = operation.inputs[0] if operation.inputs else value, operation.params
    if operation.name == "convert_element_type":
        # A cast that rounds may be meant to, unless it is the one to the parameter's own type.
        old, new = source.aval.dtype, value.aval.dtype
        real = jnp.issubdtype(old, jnp.floating) and jnp.issubdtype(new, jnp.floating)
        passes = real and (old.itemsize < new.itemsize or new in (old, place.dtype))
        return (source, place) if passes else None
    if operation.name == "transpose":
        order = params["permutation"]
        axes = tuple(place.axes[order.index(i)] for i in range(len(order)))
        return source, place._replace(axes=axes)
    kept = params.get("broadcast_dimensions", ())
    shuffles = list(kept) != sorted(kept) or (operation.name == "reshape" and params["dimensions"])
    if operation.name not in _RESHAPES or source.size != value.size or shuffles:
        return None
    if [n for n in source.shape if n != 1] == [n for n in value.shape if n != 1]:
        long = (axis for axis, n in zip(place.axes, value.shape, strict=True) if n != 1)
        axes = tuple(None if n == 1 else next(long) for n in source.shape)
        return source, place._replace(axes=axes)
    if place.is_whole(value) and not explicit_axes(place.total):
        total = place.total.update(shape=source.shape, sharding=source.aval.sharding)
        return source, Place.whole(place.leaf, total, place.dtype)
    return None
