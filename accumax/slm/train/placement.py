"""Where a run's arrays lie on its devices, which may be those of several processes."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, Sharding

from accumax.slm.ops import DEVICES


def data_sharding(devices: int) -> NamedSharding:
    """Divides rows over the first `devices`. Those of one process follow each other."""
    chosen = sorted(jax.devices()[:devices], key=lambda device: device.process_index)
    return NamedSharding(Mesh(np.array(chosen), (DEVICES,)), jax.P(DEVICES))


def placed(tree: Any, mesh: Mesh | AbstractMesh, divides: Callable[[Any], bool]) -> Any:
    """The shapes of `tree`, on `mesh`.

    A matrix or a stack at a path that it `divides` is divided along its last axis, if that comes
    out even. All else is on every device.
    """

    def place(path: Any, x: Any) -> jax.ShapeDtypeStruct:
        can_divide = mesh.size > 1 and x.ndim > 1 and x.shape[-1] % mesh.size == 0
        spec = (*[None] * (x.ndim - 1), DEVICES) if can_divide and divides(path) else ()
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, jax.P(*spec)))

    return jax.tree.map_with_path(place, tree)


def shardings_of(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding, tree)


def put(array: Any, sharding: Sharding) -> jax.Array:
    """Sends each device its part of an array that every process has whole."""
    if sharding.is_fully_addressable or getattr(array, "sharding", None) == sharding:
        return jax.device_put(array, sharding)
    # `device_put` would first send the array to all other processes, to compare it.
    return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)


def own_rows(sharding: NamedSharding, rows: int) -> range:
    """Those that the devices of this process take."""
    indices = sharding.addressable_devices_indices_map((rows,)).values()
    parts = [range(rows)[index[0]] for index in indices if index]
    return range(min(part.start for part in parts), max(part.stop for part in parts))


def bytes_on_a_device(shapes: Any) -> int:
    parts = ((x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(shapes))
    return sum(int(np.prod(shape)) * dtype.itemsize for shape, dtype in parts)
