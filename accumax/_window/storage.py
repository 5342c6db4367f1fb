"""States that hold an optax state in another form, as `pack_moments` and `master_weights` do.

Such a class has two methods: `as_plain()` gives optax's state, and `holding(plain)` stores one.
"""

from typing import Any

import jax
import optax


def _is_stored(node: Any) -> bool:
    return hasattr(type(node), "as_plain")


def as_plain(state: optax.OptState) -> optax.OptState:
    """`state` as plain optax would hold it."""
    return jax.tree.map(lambda x: x.as_plain() if _is_stored(x) else x, state, is_leaf=_is_stored)


def stored_like(plain: optax.OptState, old: optax.OptState) -> optax.OptState:
    """The inverse of `as_plain(old)`."""
    return jax.tree.map(
        lambda x, new: x.holding(new) if _is_stored(x) else new, old, plain, is_leaf=_is_stored
    )
