"""What a step does across the replicas of a `shard_map`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from accumax._trees import Tree, is_inexact, is_key, owners, ratio, select, sum_dtype, zero_unless
from accumax._xla.sharding import vary, varying_axes

AxisName = str | tuple[str, ...]


class Replicas:
    """The collectives of a step. Without an axis, each is the identity."""

    def __init__(self, axis_name: AxisName | None) -> None:
        self.axes = (axis_name,) if isinstance(axis_name, str) else tuple(axis_name or ())

    @classmethod
    def around(cls, axis_name: AxisName | None) -> "Replicas":
        """Those of `axis_name` if a `shard_map` around the caller has it, and else none."""
        try:
            for axis in cls(axis_name).axes:
                lax.axis_size(axis)
        except NameError:
            return cls(None)
        return cls(axis_name)

    def of_data(self, batch: Tree, params: Tree) -> "Replicas":
        """Without the axes of tensor parallelism, which divide the parameters and not the batch."""
        data, model = (set().union(*map(varying_axes, jax.tree.leaves(x))) for x in (batch, params))
        return Replicas(tuple(axis for axis in self.axes if axis in data or axis not in model))

    def index(self) -> jax.Array | int:
        return lax.axis_index(self.axes) if self.axes else 0

    @property
    def count(self) -> int:
        return math.prod(map(lax.axis_size, self.axes))

    def combine(self, collective: Callable[..., Any], tree: Tree) -> Tree:
        return collective(self.local(tree), self.axes) if self.axes else tree

    def sum(self, tree: Tree) -> Tree:
        return self.combine(lax.psum, tree)

    def any(self, flag: jax.Array) -> jax.Array:
        return self.sum(flag.astype(jnp.int32)) > 0

    def gather(self, x: jax.Array, axis: int) -> jax.Array:
        if not self.axes:
            return x
        return lax.all_gather(self.local(x), self.axes, axis=axis, tiled=True, to="invarying")

    def local(self, tree: Tree) -> Tree:
        """Lets replicas differ. Otherwise JAX would sum every micro-gradient across them."""
        return jax.tree.map(lambda x: vary(x, self.axes), tree)

    @property
    def tracks_shards(self) -> bool:
        """False under `check_vma=False`, where a shard cannot be told from a copy."""
        return bool(varying_axes(self.local(jnp.zeros([]))))

    def shared(self, x: jax.Array) -> jax.Array:
        """A number that all replicas have alike, though its type may not say so."""
        return self.combine(lax.pmax, x) if self._copies(x) != self.axes else x

    def _copies(self, x: jax.Array) -> tuple[str, ...]:
        """The axes along which every replica has the same `x`. Along the others it has a shard."""
        return tuple(axis for axis in self.axes if axis not in varying_axes(x))

    def start(self, buffer: Tree, params: Tree) -> Tree:
        """Each replica's own sum. What the buffer holds is in them just once, or is added later."""

        def start(x: jax.Array, param: Any) -> jax.Array:
            if x.shape != param.shape:  # Only the state is sharded.
                return jnp.zeros_like(param, x.dtype)
            axes = self._copies(x)
            return zero_unless(lax.axis_index(axes) == 0, x) if axes else x

        if not self.axes:
            return buffer
        leaves, structure = jax.tree.flatten(buffer)
        arrays = jax.tree.leaves(params)
        starts = map(start, leaves, (arrays[i] for i in owners(buffer, params)))  # type: ignore[index]
        return self.local(jax.tree.unflatten(structure, starts))

    def finish(self, sums: Tree, buffer: Tree) -> Tree:
        """Adds the replicas' sums. A sharded parameter's has come by the loss's own collective."""
        leaves, structure = jax.tree.flatten(sums)
        groups: dict[tuple[str, ...], list[int]] = {}
        for i, old in enumerate(jax.tree.leaves(buffer) if self.axes else ()):
            axes = self._copies(old)
            for axis in (a for a, n in enumerate(old.shape) if n != leaves[i].shape[a]):
                over = tuple(name for name in self.axes if name not in axes) or self.axes
                leaves[i] = lax.psum_scatter(leaves[i], over, scatter_dimension=axis, tiled=True)
                rest = tuple(name for name in self.axes if name not in over)
                leaves[i], axes = old + (lax.psum(leaves[i], rest) if rest else leaves[i]), ()
            groups.setdefault(axes, []).append(i)
        for axes in sorted(groups.keys() - {()}):
            totals = lax.psum([leaves[i] for i in groups[axes]], axes)
            for i, total in zip(groups[axes], totals, strict=True):
                leaves[i] = total
        return jax.tree.unflatten(structure, leaves)

    def from_first(self, able: jax.Array, tree: Tree) -> Tree:
        """`tree` as the first replica that is `able` has it."""
        if not self.axes:
            return tree
        first = self.index() == lax.pmin(jnp.where(able, self.index(), 2**30), self.axes)

        def share(x: jax.Array) -> jax.Array:
            if is_key(x):
                data = share(jax.random.key_data(x))
                return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
            return self.sum(zero_unless(first, x)).astype(x.dtype)

        return jax.tree.map(share, tree)

    def own_streams(self, model_state: Tree) -> Tree:
        """Gives each replica but the first its own keys, or all would drop the same units."""

        def own(x: jax.Array) -> jax.Array:
            is_raw_key = x.dtype == jnp.uint32 and x.shape == (2,)
            if not self._copies(x) or not (is_key(x) or is_raw_key):
                return x
            fold = lambda key: jax.random.fold_in(key, self.index())  # noqa: E731
            for _ in range(x.ndim - is_raw_key):
                fold = jax.vmap(fold)
            return select(jnp.equal(self.index(), 0), self.local(x), fold(self.local(x)))

        return self.local(jax.tree.map(own, model_state))

    def merge_state(self, new: Tree, old: Tree, busy: jax.Array) -> Tree:
        """The mean of the busy replicas' floats, and the first one's counts and keys."""
        if not self.axes:
            return new
        count = self.sum(busy.astype(float))

        def merge(new: jax.Array, old: jax.Array) -> jax.Array:
            if not self._copies(old):
                return new  # The caller keeps this one for each replica.
            if is_inexact(new):
                merged = ratio(self.sum(zero_unless(busy, new.astype(sum_dtype(new)))), count)
                return jnp.where(count != 0, merged.astype(new.dtype), old)
            return jnp.where(count != 0, self.from_first(busy, new), old)

        return jax.tree.map(merge, new, old)

    def cut_to_state(self, params: Tree, state: Tree) -> tuple[Tree, Callable[..., Tree]]:
        """Where only the optimizer's state is sharded, the parameters' matching shards.

        Also returns the function that gathers them again.
        """
        leaves, structure = jax.tree.flatten(params)
        cuts: dict[int, tuple[tuple[str, ...], int]] = {}
        pairs = zip(jax.tree.leaves(state), owners(state, params), strict=True) if self.axes else ()
        for x, i in pairs:
            over = tuple(axis for axis in self.axes if axis in varying_axes(x))
            is_whole = i is not None and self._copies(leaves[i]) == self.axes
            if over and is_whole and i is not None and x.ndim == leaves[i].ndim:
                for axis in (a for a, n in enumerate(x.shape) if n != leaves[i].shape[a]):
                    start = lax.axis_index(over) * x.shape[axis]
                    leaves[i] = lax.dynamic_slice_in_dim(leaves[i], start, x.shape[axis], axis)
                    cuts[i] = over, axis

        def gathered(shards: Tree) -> Tree:
            if not cuts:
                return shards
            leaves = jax.tree.leaves(shards)
            for i, (over, axis) in cuts.items():
                leaves[i] = lax.all_gather(leaves[i], over, axis=axis, tiled=True, to="invarying")
            return jax.tree.unflatten(structure, leaves)

        return jax.tree.unflatten(structure, leaves), gathered
