"""What each micro-batch of a batch weighs, in each term of the loss."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from accumax._step.objective import Objective
from accumax._step.replicas import Replicas
from accumax._step.split import Split
from accumax._trees import Tree, ratio
from accumax._window.refusals import nan_if_invalid


class Weights:
    """`counts[i, t]` is the count that term t of micro-batch i is a mean over.

    Without `weight_fn` there is one term, and a full micro-batch counts 1. With several terms, each
    has the same part in the batch's gradient, whatever its count.
    """

    def __init__(self, objective: Objective, split: Split, replicas: Replicas) -> None:
        self.weight_fn, self.replicas, self.terms = objective.weight_fn, replicas, None
        # Known to be equal while tracing, so that no gradient needs a factor.
        self.even = self.weight_fn is None and not split.remainder
        if self.weight_fn is None:
            counts = jnp.array([[size / split.size] for size in split.sizes], float)
        else:
            counts = jnp.concatenate(
                split.scan(lambda _, i, micro: (None, self.of(micro)), None)[1]
            )
        self.counts = replicas.local(counts)
        self.total = replicas.sum(self.counts.sum())
        # The heaviest micro-batch is added with a factor of 1. Equal ones then all are.
        self.unit = replicas.combine(lax.pmax, self._levelled(self.counts).max())

    def of(self, micro: Tree) -> jax.Array:
        """A micro-batch's count for each term."""
        assert self.weight_fn is not None
        counts, self.terms = jax.tree.flatten(self.weight_fn(micro))
        if not counts or any(jnp.ndim(count) for count in counts):
            raise ValueError(
                "`weight_fn` must return one number for each term of the loss, but returned the "
                f"shapes {list(map(jnp.shape, counts))}. Return the count that the loss's mean was "
                "taken over, such as `mask.sum()`."
            )
        return nan_if_invalid(jnp.stack([jnp.asarray(count, float) for count in counts]))

    @property
    def several(self) -> bool:
        return self.counts.shape[1] > 1

    def match(self, loss: Tree) -> list[jax.Array]:
        """The terms of `loss`, one for each count. Those that share a count are added up."""
        terms, structure = jax.tree.flatten(loss)
        if not self.several:
            return [functools.reduce(jnp.add, terms)]
        if structure != self.terms:
            raise ValueError(
                f"`loss_fn` returned the terms {structure}, but `weight_fn` {self.terms}. "
                "Return the same tree from both."
            )
        return terms

    def factors(self, counts: jax.Array) -> jax.Array:
        """Each term's factor, for the buffer to gain `total / unit` times the mean gradient."""
        return ratio(self._levelled(counts), self.unit)

    def _levelled(self, counts: jax.Array) -> jax.Array:
        """`counts`, scaled so that each term's add up to the batch's total."""
        return counts * ratio(self.total, self._sum(counts))[None]

    def _sum(self, rows: jax.Array) -> jax.Array:
        """For each term, the sum over all micro-batches of all replicas."""
        return jnp.stack(self.replicas.sum(list(rows.sum(0))))

    def means(self, losses: jax.Array, counts: jax.Array) -> tuple[jax.Array, Any]:
        """The batch's loss, and its terms if it has several. A term with no count is left out."""
        totals = self._sum(counts)
        terms = ratio(self._sum(jnp.where(counts != 0, counts * losses, 0)), totals)
        loss = jnp.where(totals.sum() != 0, terms.sum(), jnp.nan)
        return loss, jax.tree.unflatten(self.terms, list(terms)) if self.several else None  # type: ignore[arg-type]
