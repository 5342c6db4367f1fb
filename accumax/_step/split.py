"""Splitting a batch into micro-batches without moving data between devices."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from accumax._trees import Tree


def batch_size(batch: Tree) -> int:
    sizes = {jnp.shape(x)[:1] for x in jax.tree.leaves(batch)}
    if len(sizes) != 1 or sizes & {(), (0,)}:
        raise ValueError(
            "Every array of the batch must have the same, non-empty first axis, but the shapes are "
            f"{jax.tree.map(jnp.shape, batch)}. Pass what is not to be split in `*args`."
        )
    return sizes.pop()[0]


class Split:
    """`count` micro-batches of `size` examples, then one of `remainder` if that is not 0.

    Micro-batches are consecutive slices. Under a mesh, each takes a slice of every device's share.
    """

    def __init__(self, batch: Tree, size: int) -> None:
        examples = batch_size(batch)
        self.size = min(size, examples)
        self.count, self.remainder = divmod(examples, self.size)
        explicit, automatic = 1, 1
        for x in jax.tree.leaves(batch):
            mesh, spec = jax.typeof(x).sharding.mesh, jax.typeof(x).sharding.spec
            explicit = math.lcm(
                explicit, math.prod(mesh.shape[a] for a in jax.tree.leaves(spec[0]))
            )
            automatic = math.lcm(automatic, math.prod(mesh.shape[a] for a in mesh.auto_axes))
        if self.size % explicit:
            raise ValueError(
                f"A micro-batch of {self.size} cannot be spread over the {explicit} devices that "
                f"share the batch. Make `micro_batch_size` a multiple of {explicit}."
            )
        # Automatic sharding is not known while tracing; any multiple of it keeps the data in place.
        self._groups = math.gcd(explicit * automatic, self.size, self.remainder)
        self._batch = jax.tree.map(
            lambda x: jnp.reshape(x, (self._groups, examples // self._groups, *jnp.shape(x)[1:])),
            batch,
        )

    def take(self, index: jax.Array | int, size: int) -> Tree:
        """Micro-batch number `index`, which holds `size` examples."""

        def take(x: jax.Array) -> jax.Array:
            start = index * (self.size // self._groups)
            x = lax.dynamic_slice_in_dim(
                x, start, size // self._groups, 1, allow_negative_indices=False
            )
            return x.reshape(size, *x.shape[2:])

        return jax.tree.map(take, self._batch)

    def weights(self, weight_fn: Callable[[Tree], jax.Array] | None) -> jax.Array:
        """Each micro-batch's weight. Without `weight_fn`, a full micro-batch weighs 1."""
        if weight_fn is None:
            last = [self.remainder / self.size] if self.remainder else []
            return jnp.array([1.0] * self.count + last, float)

        def weigh(index: jax.Array | int, size: int) -> jax.Array:
            weight = jnp.asarray(weight_fn(self.take(index, size)), float)
            if weight.ndim:
                raise ValueError(
                    f"`weight_fn` must return one number, but returned shape {weight.shape}. "
                    "Return the count that the loss's mean was taken over, such as `mask.sum()`."
                )
            return weight

        weights = lax.map(lambda i: weigh(i, self.size), jnp.arange(self.count))
        return jnp.append(weights, weigh(self.count, self.remainder)) if self.remainder else weights
