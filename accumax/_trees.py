"""Small helpers for trees of arrays, and the rules for their dtypes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

Tree = Any
Scalar = jax.Array | float


def is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def is_absent(x: Any) -> bool:
    """Whether `x` stands in a tree where an array could, but holds none."""
    return x is None or isinstance(x, optax.MaskedNode)


def dtype_of(x: Any) -> Any:
    """Of an array, a Python number or a type."""
    return (
        x if isinstance(x, jax.core.ShapedArray | jax.ShapeDtypeStruct) else jax.typeof(x)
    ).dtype


def is_inexact(x: Any) -> bool:
    return jax.dtypes.issubdtype(dtype_of(x), jnp.inexact)


def is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)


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


def zero_buffer(params: Tree) -> Tree:
    """Zeros to sum gradients into, sharded like `params`."""
    return jax.tree.map(lambda p: jnp.zeros_like(p, sum_dtype(p)), differentiated(params))


def widened(tree: Tree) -> Tree:
    """`tree` with each number in float32 or wider."""
    return jax.tree.map(lambda x: jnp.asarray(x, sum_dtype(x)) if is_number(x) else x, tree)


def floating(params: Tree) -> Tree:
    """Integers and keys as float32, since optax would give them moments of their own types."""

    def number(p: Any) -> Any:
        return jnp.zeros(p.shape) if is_key(p) else p if is_inexact(p) else widened(p)

    return jax.tree.map(number, params)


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


def ratio(part: Scalar, whole: Scalar, otherwise: float = 0) -> jax.Array:
    """`part / whole`, or `otherwise` where `whole` is 0."""
    return jnp.where(whole != 0, part / jnp.where(whole != 0, whole, 1), otherwise)


def scaled(factor: Scalar, tree: Tree) -> Tree:
    """`factor * tree` in the dtypes of `widened(tree)`, also when `factor` is float64."""
    return jax.tree.map(lambda x: jnp.asarray(factor, x.dtype) * x, widened(tree))


def select(condition: jax.Array | bool, new: Tree, old: Tree) -> Tree:
    return jax.tree.map(lambda n, o: o if n is o else jnp.where(condition, n, o), new, old)


def zero_unless(condition: jax.Array, tree: Tree) -> Tree:
    """Exact zeros where `condition` is false, even if `tree` holds NaN."""
    return jax.tree.map(lambda x: jnp.where(condition, x, jnp.zeros_like(x)), tree)


def all_finite(tree: Tree) -> jax.Array:
    # A sum keeps NaN and infinity. With `isfinite(x).all()`, XLA would store a byte per element.
    checks = [jnp.isfinite(jnp.sum(widened(x))) for x in jax.tree.leaves(tree) if is_inexact(x)]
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


def owners(tree: Tree, params: Tree) -> list[int | None]:
    """For each leaf of a state, the number of the parameter whose path ends its own, if any."""
    numbers = {path: i for i, (path, _) in enumerate(jax.tree.leaves_with_path(params))}
    return [
        next((numbers[path[n:]] for n in range(len(path) + 1) if path[n:] in numbers), None)
        for path, _ in jax.tree.leaves_with_path(tree)
    ]


def pruned(params: Tree, like: Tree) -> Tree:
    """`params` without the leaves that are `None` in `like`, such as a whole Equinox model's."""
    if params is None or not any(x is None for x in jax.tree.leaves(like, is_leaf=is_absent)):
        return params
    if isinstance(params, optax.LookaheadParams):
        return optax.LookaheadParams(*(pruned(part, like) for part in params))
    return jax.tree.map(lambda x, p: None if x is None else p, like, params, is_leaf=is_absent)


def has_halves(tree: Tree) -> bool:
    return any(is_inexact(x) and dtype_of(x).itemsize < 4 for x in jax.tree.leaves(tree))


def updated(params: Tree, updates: Tree) -> Tree:
    """`optax.apply_updates`, for a tree that may also hold integers and keys."""
    return jax.tree.map(
        lambda p, u: optax.apply_updates(p, u) if is_inexact(p) else p, params, updates
    )
