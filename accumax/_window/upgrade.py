"""Carrying a stored state of format 1 forward."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from accumax._trees import Tree, is_key, is_traced
from accumax._window.extras import Table
from accumax._window.state import Fields, WindowState, as_fields, as_state
from accumax._window.window import Window, init_with_windows


@dataclasses.dataclass(frozen=True)
class MaybeStored:
    """In a layout, an array that format 1 did not always store."""

    like: jax.Array


def upgrade(tx: optax.GradientTransformation, stored: Tree, params: Tree) -> optax.OptState:
    """The state with which `tx` continues a job that accumax 0.1 stored, inside a window too.

    Args:
        tx: The job's transformation, with the same hyperparameters. It may stand inside optax's
            wrappers, and the optimizer of an `accumulate` may since have gained `pack_moments`.
        stored: The old state as nested dicts and lists, as Orbax and `flax.serialization` restore
            it when they are given no target. `CHANGELOG.md` has the lines for each, and for pickle.
        params: The parameters.

    For a large model, jit it over `stored` and `params`, with `stored` donated.
    """
    arrays = {_name(path): x for path, x in jax.tree.leaves_with_path(stored)}
    first, windows = init_with_windows(tx, params)

    def read(path: Any, like: Any) -> Any:
        if not isinstance(like, WindowState):
            return _take(arrays, _name(path), like)
        if (window := windows.pop(0)) is None:
            raise ValueError("`upgrade` needs a `tx` whose `init` is not jitted.")
        return _read_window(window, as_fields(like), arrays, path, read)

    state = jax.tree.map_with_path(read, first, is_leaf=_is_window)
    if arrays:
        raise ValueError(
            f"The stored state holds `{next(iter(arrays))}`, for which `tx` has no place. Pass the "
            "transformation that the job ran with, and only the optimizer's state."
        )
    return state


def _read_window(
    window: Window, first: Fields, arrays: dict[str, Any], path: Any, read: Any
) -> WindowState:
    def read_under(name: str, layout: Tree) -> Tree:
        return jax.tree.map_with_path(
            lambda rest, x: read((*path, jax.tree_util.GetAttrKey(name), *rest), x), layout
        )

    counters = read_under("counters", jnp.zeros(5, jnp.int32))
    weights = read_under("weights", jnp.zeros(26, first.weight.dtype))
    buffer, optimizer = window.method.format_1(first)
    buffer, stages = (
        read_under("buffer", buffer),
        read_under("stages", first.stages._replace(optimizer=optimizer)),
    )
    for name in [name for name in arrays if name.startswith(_name((*path, "buffer")) + ".")]:
        del arrays[name]  # Format 1 had a buffer for frozen leaves too.

    micro_step, step, updated, skipped, length = counters
    tags, sums, seen = weights[2:].reshape(-1, 3).T
    # Its buffer held Σ w·g / total, so the total was the unit.
    total = jnp.where(weights[1] == 0, 1, weights[1])
    stored = Fields(
        *(micro_step, step, updated != 0, skipped, length, first.examples),
        *(weights[0], total, total, first.gains),
        *(Table(tags.astype(jnp.int32), sums, seen), buffer, stages),
    )
    return as_state(window.method.from_format_1(stored, first))


def _take(arrays: dict[str, Any], name: str, like: Any) -> jax.Array | None:
    if name not in arrays:
        if isinstance(like, MaybeStored):
            return None
        raise ValueError(
            f"The stored state has no `{name}`, so it is not what accumax 0.1 stored for `tx`. "
            "Pass the transformation that the job ran with, and only the optimizer's state. A "
            "state of today's format needs no upgrade: restore it into the result of `tx.init`."
        )
    like, x = like.like if isinstance(like, MaybeStored) else like, arrays.pop(name)
    if is_key(like) and not is_key(x):
        x = jax.random.wrap_key_data(x, impl=jax.random.key_impl(like))
    if jnp.shape(x) != jnp.shape(like):
        raise ValueError(
            f"The stored `{name}` has shape {jnp.shape(x)}, but `params` imply {jnp.shape(like)}. "
            "Pass the parameters that the job ran with."
        )
    x = jnp.array(x, jax.typeof(like).dtype)
    sharded = not is_traced(like) and len(like.sharding.device_set) > 1
    return jax.device_put(x, like.sharding) if sharded else x


def _is_window(x: Any) -> bool:
    return isinstance(x, WindowState)


def _name(path: Any) -> str:
    # Checkpoints differ on whether a field is an attribute, a key or a position, but not on this.
    return jax.tree_util.keystr(tuple(path), simple=True, separator=".")
