"""What the processes of one run tell each other.

All must call these functions in the same order. For a single process they do next to nothing.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def several() -> bool:
    return jax.process_count() > 1


def leads() -> bool:
    """Whether this is the process that writes the run's folder."""
    return jax.process_index() == 0


def meet(place: str) -> None:
    if several():
        multihost_utils.sync_global_devices(place)


def of_all(number: int) -> list[int]:
    """Each process's `number`."""
    if not several():
        return [number]
    halves = np.array([number], np.int64).view(np.int32)  # JAX would cut it to 32 bits.
    return np.array(multihost_utils.process_allgather(halves)).view(np.int64).ravel().tolist()


def of_the_leader(text: str) -> str:
    if not several():
        return text
    own = np.array([ord(character) for character in text], np.int32)
    sent = np.resize(own, of_all(len(text))[0])
    return "".join(map(chr, multihost_utils.process_allgather(sent)[0]))


def highest_later(read: Callable[[], int], sharding: jax.NamedSharding) -> Callable[[], int]:
    """Asks for the highest `read()` of all processes. Only calling the result waits for it.

    `sharding` divides a vector over all devices.
    """
    if not several():
        return read
    own = np.full(1, read(), np.int32)
    highest = _highest(
        jax.make_array_from_callback((sharding.num_devices,), sharding, lambda _: own)
    )
    return lambda: int(highest)


_highest = jax.jit(lambda numbers: numbers.max())


def on_host(array: Any) -> np.ndarray:
    """The whole array, though other processes may hold parts of it."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def with_the_leader(tree: Any) -> Any:
    """For the leader, `tree` with arrays that it can read alone. The others keep none of it."""

    def collect(array: jax.Array) -> np.ndarray | None:
        whole = on_host(array)
        return whole if leads() else None

    return jax.tree.map(collect, tree) if several() else tree
