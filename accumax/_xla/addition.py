"""The one place where a gradient, or a part of one, is added to a sum."""

import dataclasses

import jax

from accumax._trees import Scalar, cast_like, scaled, widened
from accumax._xla.gates import Gate, masked
from accumax._xla.sharding import place_like


@dataclasses.dataclass(frozen=True)
class Addition:
    """Adds `factor` times a gradient. Unless `keep`, it adds zeros, even if the gradient is NaN."""

    factor: Scalar = 1.0
    keep: Gate = True

    def term(self, gradient: jax.Array) -> jax.Array:
        # With no factor between them, a GPU can add in the kernel of the gradient's product.
        is_one = isinstance(self.factor, float) and self.factor == 1
        return masked(self.keep, widened(gradient) if is_one else scaled(self.factor, gradient))

    def __call__(self, total: jax.Array, gradient: jax.Array) -> jax.Array:
        return cast_like(total + place_like(self.term(gradient), total), total)
