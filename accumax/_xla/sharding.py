"""Keeping arrays where they belong on a mesh, under `jit` and under `shard_map`."""

from collections.abc import Callable, Iterable
from functools import partial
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


def reshaped(x: jax.Array, shape: tuple[int, ...], respec: Callable[[Any], Any]) -> jax.Array:
    """A reshape that says where an explicit mesh's axes go. JAX cannot tell beside an axis of 1."""
    aval = jax.typeof(x)
    if not has_explicit_axes(aval):
        return jnp.reshape(x, shape)
    spec = jax.P(*respec(tuple(aval.sharding.spec)))
    return jnp.reshape(x, shape, out_sharding=aval.sharding.update(spec=spec))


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
    return jax.tree.unflatten(structure, pinned)


# On JAX 0.10, a `shard_map` over some explicit axes gathers arrays that the others divide.
KEEPS_OTHER_AXES = jax.__version_info__ >= (0, 11)
# Before JAX 0.12.2, collectives cannot be compiled in a program that changes its mesh.
CAN_CHANGE_MESH = jax.__version_info__ >= (0, 12, 2)


def on_each_device(
    fn: Callable[..., Tree], axes: tuple[str, ...], batch: Tree, places: Tree, others: Tree
) -> Tree:
    """`fn(names, batch, others)` under a `shard_map` over `axes`, which divide `batch` at `places`.

    Inside it, a loss could no longer name `axes` in a sharding, as an embedding must. So where JAX
    allows, each axis is first split in two: a new one for the `shard_map`, and one of size 1 under
    the old name.
    """
    mesh = jax.typeof(jax.tree.leaves(batch)[0]).sharding.mesh

    def mapped(mesh: Any, names: tuple[str, ...]) -> Any:
        specs = jax.tree.map(lambda place: jax.P(*[None] * place, names), places), jax.P()
        return jax.shard_map(
            partial(fn, names), mesh=mesh, in_specs=specs, out_specs=jax.P(), axis_names=set(names)
        )

    if not CAN_CHANGE_MESH:
        return mapped(mesh, axes)(batch, others)
    names = tuple(f"{axis}_replicas" for axis in axes)
    layout: list[tuple[Any, ...]] = []
    for size, name, kind in zip(mesh.axis_sizes, mesh.axis_names, mesh.axis_types, strict=True):
        layout += (
            [(size, f"{name}_replicas", kind), (1, name, kind)]
            if name in axes
            else [(size, name, kind)]
        )
    split = jax.sharding.AbstractMesh(
        *zip(*layout, strict=True), abstract_device=mesh.abstract_device
    )  # type: ignore[misc]

    def moved(x: jax.Array, to: Any, place: int | None = None) -> jax.Array:
        parts = (jax.tree.leaves(part) for part in jax.typeof(x).sharding.spec)
        spec = [tuple(axis for axis in part if axis not in axes) for part in parts]
        if place is not None:
            spec[place] = (*names, *axes)
        return jax.reshard(x, jax.NamedSharding(to, jax.P(*spec)))

    with jax.sharding.use_abstract_mesh(split):
        batch = jax.tree.map(lambda x, place: moved(x, split, place), batch, places)
        result = mapped(split, names)(batch, jax.tree.map(lambda x: moved(x, split), others))
    return jax.tree.map(lambda x: moved(x, mesh), result)
