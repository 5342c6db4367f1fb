"""The pass over a batch: each micro-batch's forward and backward, summed into the buffer."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from accumax._step.split import Split
from accumax._trees import (
    Tree,
    all_finite,
    cast_like,
    differentiated,
    select,
    sum_dtype,
    zero_unless,
)
from accumax._window.gradients import read_gradients, share
from accumax._window.method import Call
from accumax._window.window import Window
from accumax._xla.gates import when

# On JAX 0.10, `with_refs` through a scan returns wrong gradients and raises nothing (jax PR 38929).
REFS_ARE_CORRECT = jax.__version_info__ >= (0, 11)


class Sums(NamedTuple):
    """What the loop over micro-batches carries."""

    buffer: Tree
    optimizer: optax.OptState
    model_state: Tree
    loss: jax.Array  # Σ w·loss
    aux: Tree  # Σ w·aux
    weight: jax.Array  # Σ w
    skipped: jax.Array
    probe: Tree  # The norm of the buffer after one micro-batch, and that micro-batch's weight.


@dataclasses.dataclass(frozen=True)
class Sweep:
    """`loss(params, micro_batch, index, model_state)` returns `loss, (aux, model_state)`."""

    window: Window
    loss: Callable[[Tree, Tree, jax.Array, Tree], tuple[jax.Array, Tree]]
    params: Tree
    split: Split
    weights: jax.Array
    may_be_empty: bool

    def run(self, sums: Sums, unit: jax.Array, undo: jax.Array | None = None) -> Sums:
        """Adds each gradient at `w / unit`, after taking back an earlier run at `w / undo`."""
        split = self.split
        wanted = self.weights != 0
        if undo is not None:
            wanted &= unit != undo

        def visit(size: int, sums: Sums, index: jax.Array) -> tuple[Sums, None]:
            def add(sums: Sums) -> Sums:
                return cast_like(
                    self._visit(sums, split.take(index, size), index, unit, undo), sums
                )

            # Empty micro-batches are left out, since a zero cotangent would still spread their NaN.
            always = not self.may_be_empty and undo is None
            return add(sums) if always else when(wanted[index], add, sums), None

        sums, _ = lax.scan(partial(visit, split.size), sums, jnp.arange(split.count))
        return (
            visit(split.remainder, sums, jnp.asarray(split.count))[0] if split.remainder else sums
        )

    def _visit(
        self, sums: Sums, micro: Tree, index: jax.Array, unit: jax.Array, undo: jax.Array | None
    ) -> Sums:
        method, weight = self.window.method, self.weights[index]
        backward: Any
        loss, backward, (aux, model_state) = jax.vjp(
            lambda params: self.loss(params, micro, index, sums.model_state),
            differentiated(self.params),
            has_aux=True,
        )
        optimizer, skipped = sums.optimizer, sums.skipped
        if self._adds_in_place(sums.buffer, loss):
            refs = jax.tree.map(jax.new_ref, sums.buffer)
            backward.with_refs(refs)(jnp.ones_like(loss) * share(weight, unit).astype(loss.dtype))
            buffer = jax.tree.map(jax.freeze, refs)
        else:
            (grads,) = backward(jnp.ones_like(loss))
            grads, like = read_gradients(grads, self.params, differentiated(self.params))
            if self.window.skip_nonfinite:
                kept = all_finite(grads)
                weight, grads, loss, aux = zero_unless(kept, (weight, grads, loss, aux))
                model_state = select(kept, model_state, sums.model_state)
                skipped += ~kept
            call = Call(self.params, like, {"value": loss})
            buffer, optimizer = method.add(sums.buffer, optimizer, grads, share(weight, unit), call)
            if undo is not None:
                buffer = optax.tree.sub(buffer, method.terms(grads, share(weight, undo)))

        probe = sums.probe
        if probe is not None:
            first = (sums.weight == 0) & (weight != 0)
            buffer, probe = when(
                first, lambda c: (c[0], (optax.tree.norm(c[0]), weight)), (buffer, probe)
            )
        return Sums(
            buffer,
            optimizer,
            model_state,
            sums.loss + weight * loss,
            jax.tree.map(lambda total, x: _add_aux(total, weight, x), sums.aux, aux),
            sums.weight + weight,
            skipped,
            probe,
        )

    def _adds_in_place(self, buffer: Tree, loss: jax.Array) -> bool:
        """Whether the backward pass can add into the buffer, and so never hold a whole gradient."""
        params = jax.tree.leaves(differentiated(self.params))
        return (
            REFS_ARE_CORRECT
            and self.window.method.linear
            and not self.window.skip_nonfinite
            and loss.dtype == sum_dtype(loss)  # Half precision would round the share.
            and [p.dtype for p in params] == [b.dtype for b in jax.tree.leaves(buffer)]
        )

    def run_and_mend(self, sums: Sums, unit: jax.Array, total: Callable[[Any], Any]) -> Sums:
        """`run` for a buffer that cannot be rescaled when a micro-gradient is dropped.

        A second run then corrects the shares of the others. If none was dropped it has no trips.
        """

        def attempt(carry: Tree, _: None) -> tuple[Tree, None]:
            done, now, undo = carry
            again = self.run(sums._replace(buffer=done.buffer), now, undo)
            mended = unit * share(total(again.weight), total(self.weights.sum()))
            result = select(undo == 0, again._replace(buffer=None), done._replace(buffer=None))
            nothing_to_mend = (total(again.skipped) == 0) | (mended == 0)
            mended = jnp.where(nothing_to_mend, now, mended)
            return (result._replace(buffer=again.buffer), mended, now), None

        return lax.scan(attempt, (sums, unit, jnp.zeros_like(unit)), length=2)[0][0]


def _add_aux(total: jax.Array, weight: jax.Array, x: jax.Array) -> jax.Array:
    if jnp.shape(x) != total.shape:
        raise ValueError(
            f"The aux is averaged over micro-batches, but its shape changes from {total.shape} to "
            f"{jnp.shape(x)} with their size. Return means, not values per example."
        )
    return total + weight * jnp.asarray(x, total.dtype)
