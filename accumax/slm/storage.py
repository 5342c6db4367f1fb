"""Weights that the model sees in bfloat16, and whose other bits `accumax.master_weights` keeps."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import accumax
from accumax.slm.catalog import is_multiplied


def narrowed(weights: Any) -> Any:
    """With the weights of products in bfloat16. The others are few, and are float32."""

    def cast(path: Any, weight: jax.Array) -> jax.Array:
        return weight.astype(jnp.bfloat16 if is_multiplied(path) else jnp.float32)

    return jax.tree.map_with_path(cast, weights)


@jax.jit
def dithered(weight: jax.Array) -> jax.Array:
    """In bfloat16, rounded up or down in proportion to how near each is.

    Pretrained weights are exact bfloat16 values, and a fine-tune moves most by less than half a
    last bit. Rounded to nearest they would all snap back.
    """
    nearest = weight.astype(jnp.bfloat16)
    state = accumax.master_weights(optax.identity()).init(nearest)
    return accumax.from_float32(weight, nearest, state)[0]


def in_place(convert: Callable[..., Any], shapes: Any, *arrays: Any) -> Any:
    """`convert(*arrays)`, placed as `shapes` are. Where it can, it takes the memory of `arrays`."""
    shardings = jax.tree.map(lambda x: x.sharding, shapes)
    compiled = jax.jit(convert, donate_argnums=range(len(arrays)), out_shardings=shardings)
    with warnings.catch_warnings():  # Some have no successor of their size.
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        # Whatever is compiled next would otherwise add its memory to that of both.
        return jax.block_until_ready(compiled(*arrays))


def _is_master(node: Any) -> bool:
    return isinstance(node, accumax.MasterState)


def masters_of(state: Any) -> list[Any]:
    """What `state` has of the weights, and nothing else."""
    nodes = jax.tree.leaves(state, is_leaf=_is_master)
    return [node._replace(inner=None) for node in nodes if _is_master(node)]


def holding(state: Any, masters: list[Any], plain: Any) -> Any:
    """`state`, with these `masters`. All else is taken from a float32 run's state, if given."""
    remaining = iter(masters)

    def take(node: Any, old: Any) -> Any:
        inner = old.inner if _is_master(old) else old
        return next(remaining)._replace(inner=inner) if _is_master(node) else old

    return jax.tree.map(take, state, state if plain is None else plain, is_leaf=_is_master)


def whole_weights(params: Any, state: Any) -> Any:
    """The float32 weights. To make room for them, this deletes the rest of `state`."""
    nodes, masters = jax.tree.leaves(state, is_leaf=_is_master), masters_of(state)
    for array in jax.tree.leaves([node.inner if _is_master(node) else node for node in nodes]):
        array.delete()
    return jax.jit(accumax.to_float32)(params, masters) if masters else params
