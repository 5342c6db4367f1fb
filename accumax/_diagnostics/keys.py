"""Keys whose draws are all the same, so that a loss with dropout can be compared across splits."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl

from accumax._trees import Tree, is_key
from accumax._xla.graph import equations

# Every uniform draw is a quarter, so dropout below a rate of three quarters keeps all units.
_CONSTANT = define_prng_impl(
    key_shape=(1,),
    seed=lambda seed: jnp.zeros(1, jnp.uint32),
    split=lambda key, shape: jnp.broadcast_to(key, (*shape, 1)),
    random_bits=lambda key, width, shape: jnp.full(shape, 2 ** (width - 2), f"uint{width}"),
    fold_in=lambda key, data: key,
    name="accumax_constant",
    tag="constant",
)


def constant_key(shape: tuple[int, ...] = ()) -> jax.Array:
    return jax.random.wrap_key_data(jnp.zeros((*shape, 1), jnp.uint32), impl=_CONSTANT)


def with_constant_keys(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: constant_key(x.shape) if is_key(x) else x, tree)


def draws(program: Any) -> bool:
    """Whether the program draws from any other key."""
    keys = (e.invars[0].aval for e in equations(program) if e.primitive.name == "random_bits")
    return any(key.dtype != constant_key().dtype for key in keys)  # type: ignore[attr-defined]
