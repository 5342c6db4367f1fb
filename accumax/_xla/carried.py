"""The carried sum: adding each part of a gradient as soon as the backward pass has made it.

Without it, a scan over layers stacks a whole gradient before anything is added. Here the scan
carries the sum, and adds each layer's slice in place. The backward pass is `jax.grad`'s own, and
only the addition moves into it, as `plan.py` lays out.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.source_info_util import summarize

from accumax._trees import Tree, is_inexact
from accumax._xla.addition import Addition
from accumax._xla.graph import Graph, Operation, Value
from accumax._xla.plan import Place, Plan, scan_counts
from accumax._xla.sharding import explicit_axes, reshaped, zeros_of
from accumax._xla.switch import is_plain

Sums = dict[int, jax.Array]


# While `recording`, each leaf whose gradient is held whole: its name, its size and the reason. As a
# JAX context, it also makes `jit` trace anew.
_NOTES = jax.make_user_context(None)


class _Notes(list[tuple[str, int, str]]):
    __hash__, __eq__ = object.__hash__, object.__eq__  # type: ignore[assignment]


@contextlib.contextmanager
def recording() -> Iterator[_Notes]:
    with _NOTES(notes := _Notes()):
        yield notes


def note_whole(tree: Tree, reasons: Callable[[int], str | None]) -> None:
    for i, (path, x) in enumerate(
        jax.tree.leaves_with_path(tree) if _NOTES.value is not None else ()
    ):
        if reason := reasons(i):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            _NOTES.value.append((f"`{name}`" if path else "the parameters", jnp.size(x), reason))


def add_gradient(buffer: Tree, gradient: Callable[[], Tree], add: Addition) -> tuple[Tree, Tree]:
    """For `grads, others = gradient()`, returns `buffer` with `grads` added, and `others`."""
    if is_plain():
        note_whole(buffer, lambda _: "`plain_path` is on")
        grads, others = gradient()
        return jax.tree.map(lambda b, g: add(b, g) if is_inexact(g) else b, buffer, grads), others
    totals, structure = jax.tree.flatten(buffer)
    plan = planned(graph := Graph.of(gradient), buffer)
    whole = dict(plan.whole())
    note_whole(buffer, lambda i: _reason(whole[i]) if i in whole else None)
    known, sums = _Run(plan, add, {}, dict(enumerate(totals)))(graph.known())
    buffer = jax.tree.unflatten(structure, [sums[i] for i in range(len(totals))])
    return buffer, jax.tree.map(known.__getitem__, graph.outputs[1])


def planned(graph: Graph, buffer: Tree) -> Plan:
    structure: Any
    totals, structure = jax.tree.flatten(buffer)
    plan, grads = Plan(graph), structure.flatten_up_to(graph.outputs[0])
    for i, (total, x) in enumerate(zip(totals, grads, strict=True)):
        plan.send(x, Place.whole(i, jax.typeof(total), x.aval.dtype))
    return plan


def _reason(value: Value) -> str:
    while value.operation and value.maker in ("transpose", "reshape", "convert_element_type"):
        value = value.operation.inputs[0]
    if value.maker in ("dot_general", "conv_general_dilated"):
        return "one product makes it, and it is freed once it is added"
    if value.maker == "scan":
        return (
            "a scan makes it, and something besides the sum reads it, or a mesh divides its layers"
        )
    where = (
        value.operation.equation.source_info
        if value.operation and value.operation.equation
        else None
    )
    return (
        f"its last step is `{value.maker}`{f', from {summarize(where)}' if where else ''}. For "
        "stacked layers, do that to each layer inside the scan"
    )


class _Run:
    """One run of a plan's graph. `trips` has the trip's number for each scan around it."""

    def __init__(self, plan: Plan, add: Addition, trips: dict[Operation, Any], sums: Sums) -> None:
        self.plan, self.add, self.trips, self.sums = plan, add, trips, dict(sums)

    def __call__(self, known: dict[Value, Any]) -> tuple[dict[Value, Any], Sums]:
        """The graph's values, except those that are gone, and the sums."""
        plan, graph = self.plan, self.plan.graph
        products = (op for op in graph.operations if op.name == "dot_general")
        shared = {x for product in products for x in product.inputs if graph.uses[x] > 1}
        self._add_parts(known)
        for operation in graph.operations:
            operands = [known.get(x) for x in operation.inputs]
            if operation in plan.writes:
                self._write(operation, operands)
                continue
            if not plan.gone.intersection(operation.outputs):
                results = operation.run(*operands)
            elif operation in plan.inner:
                inside = self._scan if operation.name == "scan" else self._branch
                results = inside(operation, operands)
            else:
                continue
            new = zip(operation.outputs, results, strict=True)
            made = {x: _stored(result) if x in shared else result for x, result in new}
            self._add_parts(made)
            known |= made
        return known, self.sums

    def _add_parts(self, made: dict[Value, Any]) -> None:
        for value, part in made.items():
            for place in () if value in self.plan.gone else self.plan.parts.get(value, ()):
                self._add(part, place)

    def _add(self, part: jax.Array, place: Place) -> None:
        total = self.sums[place.leaf]
        seen, part = total.reshape(place.total.shape), _laid_out(jnp.asarray(part), place)
        if part.shape == seen.shape:
            self.sums[place.leaf] = self.add(seen, part).reshape(total.shape)
            return
        starts: list[Any] = [0] * seen.ndim
        for axis, distance in place.offsets:
            starts[axis] += self.trips[distance] if isinstance(distance, Operation) else distance
        starts = [jnp.asarray(start, jnp.int32) for start in starts]
        block = lax.dynamic_slice(seen, starts, part.shape, allow_negative_indices=False)
        seen = lax.dynamic_update_slice(
            seen, self.add(block, part), starts, allow_negative_indices=False
        )
        self.sums[place.leaf] = seen.reshape(total.shape)

    def _write(self, operation: Operation, operands: list[Any]) -> None:
        place, result, params = self.plan.writes[operation], operation.outputs[0], operation.params
        if operation.name == "dot_general":
            # The wide product: with a result in the sum's type, a GPU adds in the product's kernel.
            wide = {"preferred_element_type": place.total.dtype} if self.add.is_plain else {}
            with operation.equation.ctx.manager:  # type: ignore[union-attr]
                return self._add(lax.dot_general_p.bind(*operands, **params | wide), place)
        if operation.name == "dynamic_update_slice":
            _, part, *starts = operands
            for axis, start in enumerate(starts):
                if room := result.shape[axis] - part.shape[axis]:
                    # A start outside the array is moved into it, as the slice itself does.
                    start = jnp.minimum(jnp.maximum(start, 0).astype(jnp.uint32), room)
                    place = place.moved(axis, start.astype(jnp.int32))
            return self._add(part, place)
        _, indices, rows = operands
        avals = place.total, *(x.aval for x in operation.inputs)
        total, new = self.sums[place.leaf], None
        if place.is_whole(result) and not any(map(explicit_axes, avals)):
            new = self.add.scattered(total.reshape(result.shape), indices, rows, params)
        if new is not None:
            self.sums[place.leaf] = new.reshape(total.shape)
        else:
            zeros = zeros_of(result.aval)
            self._add(operation.run(zeros, indices, rows)[0], place)

    def _inside(self, plan: Plan, operands: list[Any], sums: Sums, trips: Any) -> Any:
        known = plan.graph.constants | dict(zip(plan.graph.inputs, operands, strict=True))
        known, sums = _Run(plan, self.add, self.trips | trips, sums)(known)
        return [known.get(x) for x in plan.graph.outputs], sums

    def _own_sums(self, operation: Operation) -> Sums:
        plans = self.plan.inner[operation]
        return {i: self.sums[i] for plan in plans for i in plan.leaves}

    def _wanted(self, operation: Operation, results: list[Any]) -> list[Any]:
        pairs = zip(operation.outputs, results, strict=False)
        return [None if x in self.plan.gone else result for x, result in pairs]

    def _scan(self, scan: Operation, operands: list[Any]) -> list[Any]:
        (body,) = self.plan.inner[scan]
        constants, carries = scan_counts(scan, body.graph)

        length, reverse = scan.params["length"], scan.params["reverse"]

        # The trip's number is carried. Read from an array, it would be two values to a GPU's
        # compiler, which would then copy a layer's sum out, add, and copy it back.
        def trip(carry: Any, xs: Any) -> Any:
            old, sums, number = carry
            inputs = [*operands[:constants], *old, *xs]
            results, sums = self._inside(body, inputs, sums, {scan: number})
            results = self._wanted(scan, results)
            return (results[:carries], sums, number + (-1 if reverse else 1)), results[carries:]

        first = jnp.int32(length - 1 if reverse else 0)
        start = self._wanted(scan, operands[constants:][:carries]), self._own_sums(scan), first
        xs = operands[constants + carries :]
        (last, sums, _), stacked = lax.scan(trip, start, xs, length, reverse, scan.params["unroll"])
        self.sums |= sums
        return [*last, *stacked]

    def _branch(self, branch: Operation, operands: list[Any]) -> list[Any]:
        def case(plan: Plan) -> Callable[[Sums], Any]:
            def run(sums: Sums) -> Any:
                results, sums = self._inside(plan, operands[1:], sums, {})
                return self._wanted(branch, results), sums

            return run

        cases = [case(plan) for plan in self.plan.inner[branch]]
        results, sums = lax.switch(operands[0], cases, self._own_sums(branch))
        self.sums |= sums
        return results


def _laid_out(part: jax.Array, place: Place) -> jax.Array:
    """`part` with the sum's axes, in their order."""
    if place.axes == tuple(range(place.total.ndim)):
        return part
    own = {axis: i for i, axis in enumerate(place.axes) if axis is not None}
    order = [own[axis] for axis in sorted(own)]
    order += [i for i in range(part.ndim) if i not in order]
    spec, axes = jax.typeof(part).sharding.spec, range(place.total.ndim)
    shape = tuple(part.shape[own[axis]] if axis in own else 1 for axis in axes)
    specs = [spec[own[axis]] if axis in own else None for axis in axes]
    return reshaped(part.transpose(order), shape, lambda _: specs)


@jax.jit
def _stored(x: jax.Array) -> jax.Array:
    """The stored operand: all readers of a product's operand get the array that the product gets.

    A product needs its operand in memory anyway, but a CPU computes it anew for each other reader.
    A weight's gradient often needs the cotangent transposed, and a kernel that computes it while
    transposing reads all of its sources across their rows, far slower than a plain transpose.
    A GPU fuses work into a product, and has kernels with several results.
    """
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)
