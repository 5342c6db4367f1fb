"""Splitting a batch into micro-batches, and joining their results, without moving data."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from accumax._step.growth import Growth
from accumax._trees import Tree
from accumax._xla.sharding import reshaped


def batch_axes(batch: Tree, axis: Tree = 0) -> Tree:
    """The batch axis of each array, or `None`, from one number or a prefix of the tree."""

    def checked(x: jax.Array, a: Any) -> int | None:
        if a is not None and not (isinstance(a, int) and -jnp.ndim(x) <= a < jnp.ndim(x)):
            raise _uneven(batch, axis)
        return a and a % jnp.ndim(x)

    try:
        axes = jax.tree.broadcast(axis, batch, is_leaf=lambda a: a is None)
    except ValueError:
        raise ValueError(
            "`batch_axis` must be one axis, or a tree like the batch with an axis or None for "
            f"each part, but is {axis} for a batch of {jax.tree.map(jnp.shape, batch)}."
        ) from None
    return jax.tree.map(checked, batch, axes)


def map_split(fn: Callable[[jax.Array, int], Any], batch: Tree, axes: Tree) -> Tree:
    """`fn(array, axis)` for the arrays that are split. The others stay as they are."""
    return jax.tree.map(lambda x, axis: x if axis is None else fn(x, axis), batch, axes)


def _split_arrays(batch: Tree, axis: Tree) -> list[tuple[jax.Array, int]]:
    found: list[tuple[jax.Array, int]] = []
    map_split(lambda *pair: found.append(pair), batch, batch_axes(batch, axis))
    return found


def batch_size(batch: Tree, axis: Tree = 0) -> int:
    sizes = {jnp.shape(x)[a] for x, a in _split_arrays(batch, axis)}
    if len(sizes) != 1 or 0 in sizes:
        raise _uneven(batch, axis)
    return sizes.pop()


def explicit_devices(batch: Tree, axis: Tree) -> int:
    """How many devices of an explicit mesh share the examples."""

    def devices(x: jax.Array, axis: int) -> int:
        sharding = jax.typeof(x).sharding
        return math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(sharding.spec[axis]))

    return math.lcm(*(devices(*pair) for pair in _split_arrays(batch, axis)))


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
        self._batch = map_split(lambda x, a: _unmerge(x, a, self._groups), batch, self.axes)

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

        return map_split(take, self._batch, self.axes)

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

    def growth(self, fn: Callable[..., Tree], *args: Tree) -> Growth:
        """How `fn(micro_batch, *args)` changes with the micro-batch's size."""

        def twice(micro: Tree) -> Tree:
            return map_split(lambda x, axis: jnp.concatenate([x, x], axis), micro, self.axes)

        return Growth(fn, self.take(0, self.size), twice, self.size, *args)


def merge(x: jax.Array, axis: int) -> jax.Array:
    """Makes one axis of `axis` and the next."""
    shape = *x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]
    return reshaped(x, shape, lambda s: (*s[:axis], s[axis] or s[axis + 1], *s[axis + 2 :]))


def _unmerge(x: jax.Array, axis: int, groups: int) -> jax.Array:
    shape = *x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]
    return reshaped(x, shape, lambda spec: (*spec[: axis + 1], None, *spec[axis + 1 :]))
