"""Dtype and sharding rules for the trees that a window carries."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax

Tree = Any
Scalar = jax.Array | float


def is_none(x: Any) -> bool:
    return x is None


def is_inexact(x: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(x).dtype, jnp.inexact)


def is_number(x: Any) -> bool:
    """False for the leaves that hold no arithmetic: PRNG keys and `float0` gradients."""
    dtype = jax.typeof(x).dtype
    return dtype == jnp.bool_ or jax.dtypes.issubdtype(dtype, jnp.number)


def sum_dtype(x: Any) -> jnp.dtype:
    """The dtype in which gradients of `x` are summed: float32 or wider."""
    dtype = jax.typeof(x).dtype
    return dtype if is_inexact(x) and dtype.itemsize >= 4 else jnp.dtype(jnp.float32)


def differentiated(params: Tree) -> Tree:
    """The part of `params` that gradients are shaped like."""
    return params.fast if isinstance(params, optax.LookaheadParams) else params


def zero_sums(params: Tree) -> Tree:
    """Zeros to sum gradients into, sharded like `params`."""
    return jax.tree.map(lambda p: jnp.zeros_like(p, sum_dtype(p)), differentiated(params))


def shard_like_params(state: Tree, params: Tree) -> Tree:
    """Ties each array of `state` to its parameter. `jit` would otherwise replicate fresh zeros."""
    sharded = {
        path: p
        for path, p in jax.tree.leaves_with_path(params)
        if isinstance(p, jax.core.Tracer) and is_number(p) and jax.typeof(p).sharding.mesh.auto_axes
    }

    def tie(path: tuple[Any, ...], x: jax.Array) -> jax.Array:
        for start in range(len(path) + 1):
            if (p := sharded.get(path[start:])) is not None and p.shape == x.shape:
                never = jax.lax.optimization_barrier(jnp.array(False))
                return jnp.where(never, jnp.isnan(p).astype(x.dtype), x)
        return x

    return jax.tree.map_with_path(tie, state) if sharded else state


def cast_like(new: Tree, old: Tree) -> Tree:
    """Gives `new` the dtypes of `old`, so that state never drifts."""

    def cast(x: Any, like: Any) -> jax.Array:
        source, target = jax.typeof(x).dtype, jax.typeof(like).dtype
        for kind in (jnp.inexact, jnp.complexfloating):
            if jax.dtypes.issubdtype(source, kind) and not jax.dtypes.issubdtype(target, kind):
                raise TypeError(
                    f"A {source} value cannot be stored in {target} state without loss. "
                    f"Initialise the parameters and the optimizer's state as {source}."
                )
        return jnp.asarray(x, target)

    return jax.tree.map(cast, new, old)


def select(condition: jax.Array, new: Tree, old: Tree) -> Tree:
    return jax.tree.map(lambda n, o: o if n is o else jnp.where(condition, n, o), new, old)


def zero_unless(condition: jax.Array, tree: Tree) -> Tree:
    """Exact zeros where `condition` is false, even if `tree` holds NaN."""
    return jax.tree.map(lambda x: jnp.where(condition, x, jnp.zeros_like(x)), tree)


def all_finite(tree: Tree) -> jax.Array:
    # A sum keeps NaN and infinity, and XLA would hold `isfinite(x)` whole.
    checks = [jnp.isfinite(jnp.sum(x)) for x in jax.tree.leaves(tree) if is_inexact(x)]
    return jnp.array(checks).all()


def find(tree: Tree, kind: type | tuple[type, ...]) -> list[Any]:
    """The outermost nodes of `tree` that are instances of `kind`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kind))
    return [node for node in nodes if isinstance(node, kind)]


def map_nodes(fn: Callable[[Any], Any], tree: Tree, kind: type | tuple[type, ...]) -> Tree:
    """Replaces each node of type `kind` with `fn(node)`."""
    return jax.tree.map(
        lambda x: fn(x) if isinstance(x, kind) else x, tree, is_leaf=lambda x: isinstance(x, kind)
    )


def varying_axes(x: Any) -> frozenset[str]:
    """The `shard_map` axes over which `x` differs between replicas."""
    return jax.typeof(x).manual_axis_type.varying


def vary(x: Any, axes: Iterable[str]) -> jax.Array:
    """Marks `x` as differing between the replicas of `axes`."""
    missing = tuple(axis for axis in axes if axis not in varying_axes(x))
    return jax.lax.pcast(x, missing, to="varying")
