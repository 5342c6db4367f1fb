"""Splitting a batch into micro-batches, and joining their results, without moving data."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from accumax._trees import Tree
from accumax._xla.sharding import reshaped


def batch_axes(batch: Tree, axis: Tree = 0) -> Tree:
    """The batch axis of each array, from one number or a prefix of the tree."""
    axes = jax.tree.broadcast(axis, batch)
    if not all(
        isinstance(a, int) and -jnp.ndim(x) <= a < jnp.ndim(x)
        for x, a in zip(jax.tree.leaves(batch), jax.tree.leaves(axes), strict=True)
    ):
        raise _uneven(batch, axis)
    return jax.tree.map(lambda x, a: a % jnp.ndim(x), batch, axes)


def batch_size(batch: Tree, axis: Tree = 0) -> int:
    lengths = jax.tree.map(lambda x, a: jnp.shape(x)[a], batch, batch_axes(batch, axis))
    sizes = set(jax.tree.leaves(lengths))
    if len(sizes) != 1 or 0 in sizes:
        raise _uneven(batch, axis)
    return sizes.pop()


def explicit_devices(batch: Tree, axis: Tree) -> int:
    """How many devices of an explicit mesh share the examples."""

    def devices(x: jax.Array, axis: int) -> int:
        sharding = jax.typeof(x).sharding
        return math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(sharding.spec[axis]))

    return math.lcm(*jax.tree.leaves(jax.tree.map(devices, batch, batch_axes(batch, axis))))


def _uneven(batch: Tree, axis: Tree) -> ValueError:
    which = "first axis" if axis == 0 else f"axis {axis}"
    return ValueError(
        f"Every array of the batch must have the same, non-empty {which}, but the shapes are "
        f"{jax.tree.map(jnp.shape, batch)}. Pass what is not to be split in `*args`."
    )


class Split:
    """`count` micro-batches of `size` examples, then one of `remainder` if that is not 0.

    Micro-batches are consecutive slices. Under a mesh, each takes a slice of every device's share.
    """

    def __init__(self, batch: Tree, size: int, axis: Tree = 0) -> None:
        examples, self.axes = batch_size(batch, axis), batch_axes(batch, axis)
        self.size = min(size, examples)
        self.count, self.remainder = divmod(examples, self.size)
        explicit = explicit_devices(batch, axis)
        meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(batch))
        automatic = math.lcm(*(math.prod(m.shape[name] for name in m.auto_axes) for m in meshes))
        if self.size % explicit:
            raise ValueError(
                f"A micro-batch of {self.size} cannot be spread over the {explicit} devices that "
                f"share the batch. Make `micro_batch_size` a multiple of {explicit}."
            )
        # Automatic sharding is not known while tracing; any multiple of it keeps the data in place.
        self._groups = math.gcd(explicit * automatic, self.size, self.remainder)
        self._batch = jax.tree.map(lambda x, a: _unmerge(x, a, self._groups), batch, self.axes)

    @property
    def sizes(self) -> list[int]:
        return [self.size] * self.count + [self.remainder] * bool(self.remainder)

    def take(self, index: jax.Array | int, size: int) -> Tree:
        """Micro-batch number `index`, which holds `size` examples."""

        def take(x: jax.Array, axis: int) -> jax.Array:
            start, length = index * (self.size // self._groups), size // self._groups
            part = lax.dynamic_slice_in_dim(
                x, start, length, axis + 1, allow_negative_indices=False
            )
            return merge(part, axis)

        return jax.tree.map(take, self._batch, self.axes)

    def scan(self, visit: Callable[..., tuple[Tree, Tree]], carry: Tree) -> tuple[Tree, list[Tree]]:
        """Runs `carry, result = visit(carry, index, micro_batch)` on each micro-batch.

        The results come stacked: those of the full micro-batches, and then the remainder's, if any.
        """

        def once(carry: Tree, index: Any, size: int) -> tuple[Tree, Tree]:
            carry, result = visit(carry, index, self.take(index, size))
            return carry, jax.tree.map(lambda x: x[None], result)

        if self.count == 1:
            carry, full = once(carry, 0, self.size)
        else:
            carry, full = lax.scan(
                lambda c, i: visit(c, i, self.take(i, self.size)), carry, jnp.arange(self.count)
            )
        if not self.remainder:
            return carry, [full]
        carry, last = once(carry, self.count, self.remainder)
        return carry, [full, last]

    def join(self, parts: list[jax.Array], axis: int) -> jax.Array:
        """What `scan` has stacked, with the examples on `axis` in the batch's order."""
        grouped = [_unmerge(part, axis + 1, self._groups) for part in parts]
        shares = [merge(jnp.moveaxis(part, 0, axis + 1), axis + 1) for part in grouped]
        return merge(jnp.concatenate(shares, axis + 1), axis)

    def twice(self, micro: Tree) -> Tree:
        return jax.tree.map(lambda x, axis: jnp.concatenate([x, x], axis), micro, self.axes)

    def example_axes(self, fn: Callable[[Tree], Tree]) -> tuple[Tree, list[int | None]]:
        """The shapes of `fn(micro_batch)`, and in each the axis that grows with it, if one does."""
        micro = self.take(0, self.size)
        shapes = jax.eval_shape(fn, micro)
        leaves = jax.tree.leaves(shapes)
        if not any(n % self.size == 0 for x in leaves for n in x.shape):
            return shapes, [None] * len(leaves)

        try:
            larger = jax.tree.leaves(jax.eval_shape(lambda micro: fn(self.twice(micro)), micro))
        except (TypeError, ValueError):  # `fn` takes one size only, so the shapes must tell.
            return shapes, [0 if x.shape[:1] == (self.size,) else None for x in leaves]
        axes = []
        for one, two in zip(leaves, larger, strict=True):
            grown = [i for i, n in enumerate(two.shape) if one.shape[i : i + 1] != (n,)]
            if len(grown) > 1 or any(two.shape[i] != 2 * one.shape[i] for i in grown):
                raise ValueError(
                    f"An output has shape {one.shape} on {self.size} examples and {two.shape} on "
                    "twice as many, so it cannot be joined across micro-batches. Return values per "
                    "example, and compute what relates them from the result of `accumax.map_batch`."
                )
            axes.append(grown[0] if grown else None)
        return shapes, axes


def merge(x: jax.Array, axis: int) -> jax.Array:
    """Makes one axis of `axis` and the next."""
    shape = *x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]
    return reshaped(x, shape, lambda s: (*s[:axis], s[axis] or s[axis + 1], *s[axis + 2 :]))


def _unmerge(x: jax.Array, axis: int, groups: int) -> jax.Array:
    shape = *x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]
    return reshaped(x, shape, lambda spec: (*spec[: axis + 1], None, *spec[axis + 1 :]))
