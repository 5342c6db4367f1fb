"""The gradient noise scale."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from accumax._trees import is_traced


def noise_scale(
    micro_grad_norm: ArrayLike, micro_weight: ArrayLike, grad_norm: ArrayLike, weight: ArrayLike
) -> jax.Array:
    """The batch at which the gradient's noise equals its signal: `tr(Σ) / |G|²`.

    Below this size, doubling the batch nearly halves the updates needed; above it, little is
    gained. So a K of about `noise_scale / micro_weight` is worth having. The result has the unit of
    the weights, examples or tokens, and is infinite while the noise hides the signal.

    A mean over n has `E|g|² = |G|² + tr(Σ)/n`, so norms at two sizes give both terms (McCandlish
    and others, 2018). The arguments are the metrics of `make_step(..., measure_noise=True)`. One
    update is too noisy: pass arrays over some tens of updates.

    Example:
        >>> import accumax
        >>> print(accumax.noise_scale(3.0, 1, 3.0**0.5, 4).round(3))  # 1 + 8/1 and 1 + 8/4
        8.0
    """
    small, b, large, n = (
        jnp.asarray(x, float) for x in (micro_grad_norm, micro_weight, grad_norm, weight)
    )
    usable = (b > 0) & (n > b)
    if not is_traced(usable) and not usable.any():
        raise ValueError(
            "The noise scale compares two batch sizes, so it needs 0 < micro_weight < weight. "
            "Accumulate over at least two micro-batches."
        )
    signal = jnp.where(usable, (n * large**2 - b * small**2) / (n - b), 0).sum()
    noise = jnp.where(usable, (small**2 - large**2) / (1 / b - 1 / n), 0).sum()
    return jnp.where(signal <= 0, jnp.inf, jnp.maximum(noise, 0) / signal)
