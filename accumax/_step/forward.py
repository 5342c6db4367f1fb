"""One micro-batch after its forward pass, ready to give its gradient."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.interpreters.ad import Zero

from accumax._step.objective import Objective
from accumax._step.outputs import Aux, weighted_mean
from accumax._step.split import batch_axes, map_split
from accumax._step.weights import Weights
from accumax._trees import Scalar, Tree, ratio, zero_buffer
from accumax._window.gradients import read_gradients
from accumax._xla.addition import Addition
from accumax._xla.carried import add_gradient
from accumax._xla.gates import Gate, when


class Forward:
    """`loss(trained, statistics, micro)`, with its backward pass.

    The loss gives `terms, (aux, model_state)`.

    Args:
        seed: The loss scale, or 1.
        present: With several terms, whether each has any count.
        weighs_first: Whether the backward pass sums over replicas, so that each replica's weight
            must go in ahead of it.
    """

    def __init__(
        self,
        loss: Callable[..., Any],
        trained: Tree,
        statistics: Tree,
        micro: Tree,
        seed: Scalar,
        present: jax.Array | None,
        *,
        weighs_first: bool,
    ) -> None:
        self.trained, self.seed = trained, seed
        self.statistics = optax.tree.zeros_like(statistics)  # Their gradient, once one is taken.
        self.present, self.weighs_first = present, weighs_first
        self.losses, self.backward, (self.aux, self.model_state) = jax.vjp(
            lambda *both: loss(*both, micro), trained, statistics, has_aux=True
        )

    def add_to(self, buffer: Tree, factors: Any, keep: Gate, salt: Any) -> Tree:
        """Adds each term's gradient times its factor, a part at a time."""
        seeds, factor = self._seeds(factors)
        return self._add(buffer, seeds, Addition(factor, keep, salt))

    def gradient(self, factors: Any) -> tuple[Tree, Scalar]:
        """The same gradient whole, as a tree and a factor that it still has to be multiplied by."""
        seeds, factor = self._seeds(factors)
        unscaled = Addition(1 / self.seed)
        if self.present is not None:
            return self._add(zero_buffer(self.trained), seeds, Addition()), factor
        grads, self.statistics = self._pull(seeds)
        return jax.tree.map(unscaled.term, read_gradients(grads, self.trained)), factor

    def _seeds(self, factors: Any) -> tuple[list[Any], Scalar]:
        """Splits the factors into a seed for each term, of which the largest is 1, and the rest.

        The rest multiplies the gradient afterwards, so no `custom_vjp` needs to be linear.
        """
        relative: list[Any]
        if self.present is None:
            relative, factor = [1.0], factors[0] if jnp.ndim(factors) else factors
        else:
            relative, factor = list(ratio(factors, factors.max())), factors.max()
        if self.weighs_first:
            return [self.seed * x * factor for x in relative], 1.0
        return [self.seed * x for x in relative], factor

    def _pull(self, seeds: list[Any]) -> Tree:
        """The gradient of `Σ seed·loss`. A seed of `None` leaves its loss out, with any NaN."""
        pairs = zip(self.losses, seeds, strict=True)
        return self.backward(
            [Zero(jax.typeof(x)) if seed is None else _seed(x, seed) for x, seed in pairs]
        )

    def _add(self, buffer: Tree, seeds: list[Any], addition: Addition) -> Tree:
        addition = dataclasses.replace(addition, factor=addition.factor / self.seed)

        def add(seeds: list[Any], old: Tree) -> Tree:
            buffer, statistics = add_gradient(old[0], partial(self._pull, seeds), addition)
            return buffer, jax.tree.map(jnp.maximum, old[1], statistics)

        both = buffer, self.statistics
        if self.present is None:
            both = add(seeds, both)
        else:
            # A term with no count is 0/0, and must be left out of the backward pass. So where one
            # is missing, each of the others gets a backward pass of its own.
            everyone = self.present.all()
            both = when(everyone, partial(add, seeds), both)
            for term in range(len(seeds)):
                alone = [seed if i == term else None for i, seed in enumerate(seeds)]
                both = when(self.present[term] & ~everyone, partial(add, alone), both)
        buffer, self.statistics = both
        return buffer


class PerExample:
    """In place of `Forward`: each example run alone, and its gradient changed before the mean."""

    model_state = None

    def __init__(
        self,
        loss: Callable[..., Any],
        trained: Tree,
        statistics: Tree,
        micro: Tree,
        seed: Scalar,
        weights: Weights,
        aux: Aux,
        objective: Objective,
    ) -> None:
        change: Any = objective.per_example
        axes = batch_axes(micro, objective.batch_axis)

        def one(example: Tree) -> Tree:
            batch = map_split(jnp.expand_dims, example, axes)
            own = partial(loss, example=lax.axis_index("example"))
            forward = Forward(own, trained, statistics, batch, seed, None, weighs_first=False)
            grads = change(forward.gradient(1.0)[0])
            weight = weights.of(batch)[0] if objective.weight_fn else jnp.ones([])
            return forward.losses, forward.aux, grads, weight, forward.statistics

        losses, auxes, grads, counts, peaks = jax.vmap(one, (axes,), axis_name="example")(micro)
        self.losses, self.mean = jax.tree.map(lambda x: weighted_mean(x, counts), (losses, grads))
        self.statistics = jax.tree.map(lambda x: x.max(0), peaks)
        self.aux = aux.of_examples(auxes, counts)

    def gradient(self, factors: Any) -> tuple[Tree, Scalar]:
        return self.mean, factors[0] if jnp.ndim(factors) else factors


def _seed(loss: jax.Array, seed: Scalar) -> jax.Array:
    return jnp.asarray(seed, loss.dtype) * jnp.ones_like(loss)
