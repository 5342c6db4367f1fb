"""Running a function on each device's share of a batch, from inside plain `jit`."""

from collections.abc import Callable
from typing import Any

import jax

from accumax._trees import Tree

# Before JAX 0.12.2, collectives cannot be compiled in a program that changes its mesh.
CAN_CHANGE_MESH = jax.__version_info__ >= (0, 12, 2)

Axes = tuple[str, ...]


def mesh_with(axes: Axes, tree: Tree) -> Any:
    """The mesh that has `axes`: the one that is set, or else that of an array in `tree`."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree))
    for mesh in (jax.sharding.get_abstract_mesh(), *meshes):
        if set(axes) <= set(mesh.axis_names):
            return mesh
    raise ValueError(
        f"`axis_name` is {', '.join(map(repr, axes))}, but no mesh here has it. Call the step "
        "under `jax.set_mesh` or `jax.shard_map` with that axis, or leave `axis_name` out."
    )


def divided_at(x: jax.Array, axes: Axes) -> int | None:
    """The axis of `x` that an explicit mesh divides over just `axes`, if there is one."""
    parts = [tuple(jax.tree.leaves(part)) for part in jax.typeof(x).sharding.spec]
    return parts.index(axes) if axes in parts else None


def on_each_device(
    fn: Callable[[Axes, list[Any]], tuple[list[Any], Tree]],
    mesh: Any,
    axes: Axes,
    arrays: list[Any],
    places: list[int | None],
    changed: int,
) -> tuple[list[Any], Tree]:
    """`fn(names, arrays)` under a `shard_map` over `axes`, which divide each array at its place.

    `fn` returns the successors of the first `changed` arrays, and results that all devices share.

    Inside, a loss could no longer name `axes` in a sharding, as an embedding must. So where JAX
    allows, each axis is first split in two: a new one for the `shard_map`, and one of size 1 under
    the old name.
    """
    is_explicit = set(axes) <= set(mesh.explicit_axes)
    inner, names = _split(mesh, axes) if is_explicit and CAN_CHANGE_MESH else (mesh, axes)

    def moved(x: jax.Array, to: Any, place: int | None, over: Axes) -> jax.Array:
        if not is_explicit:
            return x
        parts = (jax.tree.leaves(part) for part in jax.typeof(x).sharding.spec)
        spec = [tuple(axis for axis in part if axis not in (*axes, *names)) for part in parts]
        if place is not None:
            spec[place] += over
        return jax.reshard(x, jax.NamedSharding(to, jax.P(*spec)))

    specs = [jax.P() if place is None else jax.P(*[None] * place, names) for place in places]
    with jax.sharding.use_abstract_mesh(inner):
        # A loss that was written for plain `jit` does not say which of its values vary.
        mapped = jax.shard_map(
            lambda arrays: fn(names, arrays),
            mesh=inner,
            in_specs=(specs,),
            out_specs=(specs[:changed], jax.P()),
            axis_names=set(names),
            check_vma=False,
        )
        new, rest = mapped(
            [moved(x, inner, at, names) for x, at in zip(arrays, places, strict=True)]
        )
    with jax.sharding.use_abstract_mesh(mesh):
        for i, old in enumerate(arrays[:changed]):
            new[i] = moved(new[i], mesh, places[i], axes)
            if is_explicit:
                new[i] = jax.reshard(new[i], jax.NamedSharding(mesh, jax.typeof(old).sharding.spec))
        return new, jax.tree.map(lambda x: moved(x, mesh, None, ()), rest)


def _split(mesh: Any, axes: Axes) -> tuple[Any, Axes]:
    layout: list[tuple[Any, ...]] = []
    for size, name, kind in zip(mesh.axis_sizes, mesh.axis_names, mesh.axis_types, strict=True):
        layout += [(size, f"{name}_replicas", kind)] * (name in axes)
        layout += [(1 if name in axes else size, name, kind)]
    split = jax.sharding.AbstractMesh(
        *zip(*layout, strict=True), abstract_device=mesh.abstract_device
    )  # type: ignore[misc]
    return split, tuple(f"{axis}_replicas" for axis in axes)
