"""Keeping arrays where they belong on a mesh, under `jit` and under `shard_map`."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from accumax._trees import Tree, cast_like, is_number, is_traced


def varying_axes(x: Any) -> frozenset[str]:
    """The `shard_map` axes over which `x` differs between replicas."""
    return jax.typeof(x).manual_axis_type.varying


def vary(x: Any, axes: Iterable[str]) -> jax.Array:
    """Marks `x` as differing between the replicas of `axes`."""
    missing = tuple(axis for axis in axes if axis not in varying_axes(x))
    return lax.pcast(x, missing, to="varying") if missing else x


def explicit_axes(aval: Any) -> frozenset[str]:
    """The axes of an explicit mesh over which an array of this type is divided."""
    spec = aval.sharding.spec if hasattr(aval, "sharding") else ()
    return frozenset(jax.tree.leaves(tuple(spec)))


def has_explicit_axes(aval: Any) -> bool:
    return bool(explicit_axes(aval))


def zeros_of(aval: Any) -> jax.Array:
    """Zeros of a traced type, with its sharding."""
    sharding = aval.sharding if has_explicit_axes(aval) else None
    zeros = jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding)
    return vary(zeros, aval.manual_axis_type.varying)


def place_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """`x`, divided over an explicit mesh as `like` is."""
    have, want = jax.typeof(x), jax.typeof(like)
    if have.sharding.spec == want.sharding.spec or have.shape != want.shape:
        return x
    return jax.reshard(x, have.sharding.update(spec=want.sharding.spec))


def typed_like(new: Tree, old: Tree) -> Tree:
    """`new` with the dtypes and the sharding of `old`, so that it can take its place."""
    return jax.tree.map(
        lambda x, like: vary(place_like(x, like), varying_axes(like)), cast_like(new, old), old
    )


def shard_like_params(state: Tree, params: Tree) -> Tree:
    """The tie: makes each array of `state` seem to depend on its parameter.

    Under `jit` with automatic sharding, fresh zeros would otherwise be replicated on every device.
    """
    sharded = {
        path: p
        for path, p in jax.tree.leaves_with_path(params)
        if is_traced(p) and is_number(p) and jax.typeof(p).sharding.mesh.auto_axes
    }

    def tie(path: tuple[Any, ...], x: jax.Array) -> jax.Array:
        for start in range(len(path) + 1):
            if (p := sharded.get(path[start:])) is not None and p.shape == x.shape:
                never = lax.optimization_barrier(jnp.array(False))
                return jnp.where(never, jnp.isnan(p).astype(x.dtype), x)
        return x

    return jax.tree.map_with_path(tie, state) if sharded else state


def barrier(values: list[Any]) -> list[Any]:
    """`lax.optimization_barrier`, which would otherwise mark all values as varying if one is."""
    values = list(values)
    for axes in {varying_axes(x) for x in values}:
        alike = [i for i, x in enumerate(values) if varying_axes(x) == axes]
        for i, x in zip(alike, lax.optimization_barrier([values[i] for i in alike]), strict=True):
            values[i] = x
    return values


def pin_to_trip(params: Tree, index: jax.Array) -> Tree:
    """The pin: makes parameters on a mesh seem to change with a loop's index.

    XLA would otherwise move their all-gathers out of the loop, and so hold every layer of a sharded
    model whole on every device.
    """
    leaves, structure = jax.tree.flatten(params)
    if all(jax.typeof(x).sharding.mesh.size <= 1 for x in leaves):
        return params
    pinned = [lax.optimization_barrier((x, vary(index, varying_axes(x))))[0] for x in leaves]
    return structure.unflatten(pinned)
