"""What a step does across the replicas of a `shard_map`."""

import jax
import jax.numpy as jnp
from jax import lax

from accumax._step.sweep import Sums
from accumax._trees import Tree, is_inexact, is_number, sum_dtype, vary, zero_unless
from accumax._window.gradients import share

AxisName = str | tuple[str, ...]


class Replicas:
    """The collectives of a step. Without an axis, each is the identity."""

    def __init__(self, axis_name: AxisName | None) -> None:
        self.axes = (axis_name,) if isinstance(axis_name, str) else tuple(axis_name or ())

    def index(self) -> jax.Array | int:
        return lax.axis_index(self.axes) if self.axes else 0

    def sum(self, tree: Tree) -> Tree:
        return lax.psum(tree, self.axes) if self.axes else tree

    def local(self, tree: Tree) -> Tree:
        """Lets replicas differ. Otherwise JAX would sum every micro-gradient across them."""
        return jax.tree.map(lambda x: vary(x, self.axes), tree)

    def once(self, buffer: Tree) -> Tree:
        """Leaves the buffer's start on one replica, so that the sum counts it once."""
        return zero_unless(jnp.asarray(self.index() == 0), buffer) if self.axes else buffer

    def combine(self, sums: Sums, model_state: Tree) -> Sums:
        if not self.axes:
            return sums
        busy = sums.weight != 0
        total, count = self.sum((sums._replace(model_state=None, probe=None), busy.astype(float)))
        leader = self.index() == lax.pmin(jnp.where(busy, self.index(), 2**30), self.axes)

        def merge(new: jax.Array, old: jax.Array) -> jax.Array:
            if is_inexact(new):
                merged = share(self.sum(zero_unless(busy, new.astype(sum_dtype(new)))), count)
            elif is_number(new):
                merged = self.sum(zero_unless(leader, new))
            else:
                data = self.sum(zero_unless(leader, jax.random.key_data(new)))
                merged = jax.random.wrap_key_data(data, impl=jax.random.key_impl(new))
            return jnp.where(count != 0, merged.astype(new.dtype), old)

        return total._replace(
            model_state=jax.tree.map(merge, sums.model_state, model_state),
            probe=self.sum(zero_unless(leader, sums.probe)),
        )
