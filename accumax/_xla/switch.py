"""The switch that turns accumax's compiler tricks off."""

import os
from contextlib import AbstractContextManager

import jax

# A JAX context is part of the key under which `jit` keeps its programs, so a step that was traced
# on one path is never reused on the other.
_PLAIN = jax.make_user_context(os.environ.get("ACCUMAX_PLAIN", "0") not in ("", "0"))


def plain_path(plain: bool = True) -> AbstractContextManager[None]:
    """A context in which accumax runs without its compiler tricks.

    Each gradient is then computed whole, as `jax.grad` computes it, and added to the buffer; the
    optimizer runs as one expression. The results are the same up to rounding, in more memory. Use
    it to rule accumax's tricks out when a result looks wrong. Setting the environment variable
    `ACCUMAX_PLAIN=1` does the same for a whole program.

    Example:
        >>> import accumax, jax, jax.numpy as jnp
        >>> grad = jax.jit(accumax.value_and_grad(lambda w, x: jnp.mean(w * x), micro_batch_size=1))
        >>> with accumax.plain_path():
        ...     print(grad(0.0, jnp.array([1.0, 3.0]))[1])
        2.0
    """
    return _PLAIN(plain)


def is_plain() -> bool:
    return _PLAIN.value
