"""Keeping arrays where they belong on a mesh, under `jit` and under `shard_map`."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from accumax._trees import Tree, cast_like, is_number, is_traced, owners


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


def zeros_of(aval: Any) -> jax.Array:
    """Zeros of a traced type, with its sharding."""
    sharding = aval.sharding if explicit_axes(aval) else None
    zeros = jnp.zeros(aval.shape, aval.dtype, out_sharding=sharding)
    return vary(zeros, aval.manual_axis_type.varying)


def reshaped(x: jax.Array, shape: tuple[int, ...], respec: Callable[[Any], Any]) -> jax.Array:
    """A reshape that says where an explicit mesh's axes go. JAX cannot tell beside an axis of 1."""
    aval = jax.typeof(x)
    if not explicit_axes(aval):
        return jnp.reshape(x, shape)
    spec = jax.P(*respec(tuple(aval.sharding.spec)))
    return jnp.reshape(x, shape, out_sharding=aval.sharding.update(spec=spec))


def place_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """`x`, in the same kind of memory as `like`, and divided over an explicit mesh as that is."""
    have, want = jax.typeof(x), jax.typeof(like)
    if have.memory_space != want.memory_space:
        x = jax.device_put(x, want.memory_space)
    if have.sharding.spec == want.sharding.spec or have.shape != want.shape:
        return x
    return jax.reshard(x, have.sharding.update(spec=want.sharding.spec))


def on_device(x: jax.Array) -> jax.Array:
    """`x`, fetched if it lies in the host's memory."""
    device = jax.memory.Space.Device
    return x if jax.typeof(x).memory_space == device else jax.device_put(x, device)


def typed_like(new: Tree, old: Tree) -> Tree:
    """`new` with the dtypes and the sharding of `old`, so that it can take its place."""
    return jax.tree.map(
        lambda x, like: vary(place_like(x, like), varying_axes(like)), cast_like(new, old), old
    )


def shard_like_params(state: Tree, params: Tree) -> Tree:
    """The false dependency: makes each array of `state` seem to be made from its parameter.

    Under `jit` with automatic sharding, fresh zeros would otherwise be replicated on every device.
    """
    leaves, structure = jax.tree.flatten(state)
    arrays: Any = dict(enumerate(jax.tree.leaves(params)))
    for i, owner in enumerate(owners(state, params)):
        x, p = leaves[i], arrays.get(owner)
        if is_traced(p) and is_number(p) and jax.typeof(p).sharding.mesh.auto_axes:
            never = lax.optimization_barrier(jnp.array(False))
            leaves[i] = (
                jnp.where(never, jnp.isnan(p).astype(x.dtype), x) if p.shape == x.shape else x
            )
    return jax.tree.unflatten(structure, leaves)


def barrier(values: Iterable[Any]) -> list[Any]:
    """`lax.optimization_barrier`, which would otherwise mark all values as varying if one is."""
    values = list(values)
    for axes in {varying_axes(x) for x in values}:
        alike = [i for i, x in enumerate(values) if varying_axes(x) == axes]
        for i, x in zip(alike, lax.optimization_barrier([values[i] for i in alike]), strict=True):
            values[i] = x
    return values


def anew_each_trip(params: Tree, index: jax.Array) -> Tree:
    """The gather in the loop: makes parameters on a mesh seem to change with a loop's index.

    XLA would otherwise move their all-gathers out of the loop, and so hold every layer of a sharded
    model whole on every device.
    """
    leaves, structure = jax.tree.flatten(params)
    if all(jax.typeof(x).sharding.mesh.size <= 1 for x in leaves):
        return params
    fresh = [lax.optimization_barrier((x, vary(index, varying_axes(x))))[0] for x in leaves]
    return jax.tree.unflatten(structure, fresh)
