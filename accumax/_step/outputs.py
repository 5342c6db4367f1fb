"""Combining what a loss returns besides its value: means, sums, extremes and values per example."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from accumax._step.replicas import Replicas
from accumax._step.split import Split, merge
from accumax._trees import Tree, is_inexact, ratio, sum_dtype, zero_unless
from accumax._xla.sharding import zeros_of

_RULES = ("mean", "sum", "max", "min")


@jax.tree_util.register_static
class Rules(tuple[Any, ...]):
    """For each leaf of an aux. It holds no array, so it can leave a `shard_map`."""


class Aux:
    """A rule for each leaf: one of `_RULES`, or the axis on which it has a value per example.

    The leaves of the first kind are folded into `totals`, and the others are collected as `rows`.
    """

    def __init__(self, shapes: Tree, axes: list[int | None], wishes: Tree) -> None:
        structure: Any
        named, structure = jax.tree.flatten_with_path(shapes)
        self.structure = structure
        self.shapes = [x for _, x in named]
        wished = self.structure.flatten_up_to(
            jax.tree.broadcast(wishes, shapes, is_leaf=lambda x: x is None)
        )
        self.rules = Rules(
            _rule(jax.tree_util.keystr(path), x, axis, wish)
            for (path, x), axis, wish in zip(named, axes, wished, strict=True)
        )

    @property
    def needs_every_example(self) -> bool:
        """Whether micro-batches of no weight have a part in the result."""
        return any(rule != "mean" for rule in self.rules)

    def first_totals(self) -> list[Any]:
        def first(rule: Any, x: Any) -> Any:
            if rule in ("max", "min"):
                return jnp.full_like(x, _extreme(x.dtype, rule))
            summed = jnp.result_type(int) if rule == "sum" and not is_inexact(x) else sum_dtype(x)
            return jnp.zeros_like(x, summed) if rule in _RULES else None

        return list(map(first, self.rules, self.shapes))

    def rows(self, aux: Tree) -> list[Any]:
        pairs = zip(self.rules, jax.tree.leaves(aux), strict=True)
        return [None if rule in _RULES else jnp.asarray(x) for rule, x in pairs]

    def blank_rows(self, size: int, full_size: int) -> list[Any]:
        def blank(rule: Any, x: Any) -> Any:
            if rule in _RULES:
                return None
            shape = [n * size // full_size if i == rule else n for i, n in enumerate(x.shape)]
            return zeros_of(jax.typeof(x).update(shape=tuple(shape)))

        return list(map(blank, self.rules, self.shapes))

    def add(self, totals: list[Any], aux: Tree, weight: jax.Array, counts: jax.Array) -> list[Any]:
        """Folds in a micro-batch: its means by `weight`, and the other leaves if it `counts`."""

        def add(rule: Any, total: Any, x: Any) -> Any:
            if rule not in _RULES:
                return None
            x = jnp.asarray(x, total.dtype)
            if rule == "mean":
                return total + zero_unless(weight != 0, weight * x).astype(total.dtype)
            combine = {"sum": jnp.add, "max": jnp.maximum, "min": jnp.minimum}[rule]
            return jnp.where(counts, combine(total, x), total)

        return list(map(add, self.rules, totals, jax.tree.leaves(aux)))

    def of_examples(self, stacked: Tree, weights: jax.Array) -> Tree:
        """A micro-batch's aux, from those of its examples, each run as a batch of one."""

        def fold(rule: Any, x: jax.Array) -> jax.Array:
            if rule == "mean":
                return weighted_mean(x, weights)
            if rule in _RULES:
                return getattr(jnp, rule)(x, 0)
            return merge(jnp.moveaxis(x, 0, rule), rule)

        return jax.tree.unflatten(self.structure, map(fold, self.rules, jax.tree.leaves(stacked)))

    def result(
        self,
        totals: list[Any],
        rows: list[Any],
        weight: jax.Array,
        split: Split,
        replicas: Replicas,
    ) -> Tree:
        def result(rule: Any, total: Any, *parts: Any) -> jax.Array:
            if rule not in _RULES:
                return replicas.gather(split.join(list(parts), rule), rule)
            total = replicas.combine({"max": lax.pmax, "min": lax.pmin}.get(rule, lax.psum), total)
            return ratio(total, weight, jnp.nan).astype(total.dtype) if rule == "mean" else total

        return jax.tree.unflatten(self.structure, map(result, self.rules, totals, *rows))


def weighted_mean(x: jax.Array, weights: jax.Array) -> jax.Array:
    """Over the first axis. What has no weight may be NaN."""
    shares = lax.expand_dims(ratio(weights, weights.sum()), range(1, x.ndim))
    return jnp.where(shares != 0, shares.astype(sum_dtype(x)) * x, 0).sum(0)


def _rule(name: str, x: Any, axis: int | None, wish: Any) -> Any:
    if wish not in (None, *_RULES):
        raise ValueError(f"`reduce_aux` takes None, {', '.join(map(repr, _RULES))}, not {wish!r}.")
    if wish is None and (axis is not None or is_inexact(x)):
        return "mean" if axis is None else axis
    if axis is not None:
        raise ValueError(
            f"`aux{name}` has a value per example, so it comes back whole. Give it None in "
            "`reduce_aux`, or reduce it in the loss."
        )
    if wish is None:
        raise ValueError(
            f"`aux{name}` is {x.dtype}, and a count averaged over micro-batches would read "
            'K times too small. Say what you want, as in `reduce_aux="sum"`: "mean", "sum", "max" '
            'or "min", for the whole aux or in a tree like it.'
        )
    return wish


def _extreme(dtype: Any, rule: str) -> Any:
    if dtype == jnp.bool_:
        return rule == "min"
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.inf if rule == "min" else -jnp.inf
    return jnp.iinfo(dtype).max if rule == "min" else jnp.iinfo(dtype).min
