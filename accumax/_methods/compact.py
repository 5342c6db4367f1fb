"""The preset of 8 bytes per parameter."""

import jax.numpy as jnp
import optax

from accumax._methods.exact import accumulate
from accumax._methods.master import master_weights
from accumax._methods.packed import pack_moments
from accumax._window.refusals import Every


def compact(
    inner: optax.GradientTransformation, every: Every, *, skip_nonfinite: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Accumulates for an Adam pipeline in 8 bytes for each bfloat16 parameter, its own 2 included.

    The weights have 24 bits, both moments together 24, and the sum 16. Each is rounded without
    bias, and a run stays within 1–2% of float32's. It is short for

        accumulate(master_weights(pack_moments(inner, bits=24), bits=24), every,
                   accumulator_dtype=jnp.bfloat16)

    A float32 parameter stays as it is, and takes 9 bytes.

    Example:
        >>> import accumax, jax, jax.numpy as jnp, optax
        >>> tx = accumax.compact(optax.adamw(1e-3), every=8)
        >>> params = jnp.zeros(1000, jnp.bfloat16)
        >>> sum(x.nbytes for x in jax.tree.leaves((params, tx.init(params)))) // 1000
        8
    """
    stored = master_weights(pack_moments(inner, bits=24), bits=24)
    return accumulate(stored, every, accumulator_dtype=jnp.bfloat16, skip_nonfinite=skip_nonfinite)
