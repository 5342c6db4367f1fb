"""Combining what a loss returns besides its value: means, sums, extremes and values per example."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from accumax._step.growth import UNKNOWN, Growth
from accumax._step.replicas import Replicas
from accumax._step.split import Split, merge
from accumax._trees import Tree, is_inexact, ratio, sum_dtype, zero_unless
from accumax._xla.sharding import zeros_of

_MEANS = ("mean", "example_mean")
_RULES = (*_MEANS, "sum", "max", "min")


@jax.tree_util.register_static
class Rules(tuple[Any, ...]):
    """For each leaf of an aux. It holds no array, so it can leave a `shard_map`."""


class Aux:
    """A rule for each leaf: one of `_RULES`, or the axis on which it has a value per example.

    The leaves of the first kind are folded into `totals`, and the others are collected as `rows`.
    """

    def __init__(self, growth: Growth | None, wishes: Tree, *, weighted: bool) -> None:
        structure: Any
        named, structure = jax.tree.flatten_with_path(growth.graph.outputs if growth else None)
        self.structure, self.types = structure, [x.aval for _, x in named]
        wished = _wished([path for path, _ in named], wishes) if growth else []
        self.rules = Rules(
            _rule(growth, i, named[i][0], wish, weighted) for i, wish in enumerate(wished)
        )

    @property
    def needs_every_example(self) -> bool:
        """Whether micro-batches of no weight have a part in the result."""
        return any(rule != "mean" for rule in self.rules)

    def first_totals(self) -> list[Any]:
        def first(rule: Any, x: Any) -> Any:
            if rule in ("max", "min"):
                return jnp.full_like(zeros_of(x), _extreme(x.dtype, rule))
            if rule not in _RULES:
                return None
            is_count = rule == "sum" and not is_inexact(x)
            return zeros_of(x).astype(int if is_count else sum_dtype(zeros_of(x)))

        return list(map(first, self.rules, self.types))

    def rows(self, aux: Tree) -> list[Any]:
        pairs = zip(self.rules, jax.tree.leaves(aux), strict=True)
        return [None if rule in _RULES else jnp.asarray(x) for rule, x in pairs]

    def blank_rows(self, size: int) -> list[Any]:
        def blank(rule: Any, x: Any) -> Any:
            if rule in _RULES:
                return None
            return zeros_of(x.update(shape=(*x.shape[:rule], size, *x.shape[rule + 1 :])))

        return list(map(blank, self.rules, self.types))

    def add(self, totals: list[Any], aux: Tree, weight: jax.Array, examples: Any) -> list[Any]:
        """Folds in a micro-batch: its means by `weight`, and the rest unless `examples` is 0."""

        def add(rule: Any, total: Any, x: Any) -> Any:
            if rule not in _RULES:
                return None
            x = jnp.asarray(x, total.dtype)
            if rule in _MEANS:
                share = weight if rule == "mean" else examples
                return total + zero_unless(share != 0, share * x).astype(total.dtype)
            combine = {"sum": jnp.add, "max": jnp.maximum, "min": jnp.minimum}[rule]
            return jnp.where(examples != 0, combine(total, x), total)

        return list(map(add, self.rules, totals, jax.tree.leaves(aux)))

    def of_examples(self, stacked: Tree, weights: jax.Array) -> Tree:
        """A micro-batch's aux, from those of its examples, each run as a batch of one."""

        def fold(rule: Any, x: jax.Array) -> jax.Array:
            if rule in _MEANS:
                return weighted_mean(x, weights if rule == "mean" else jnp.ones_like(weights))
            if rule in _RULES:
                return getattr(jnp, rule)(x, 0)
            return merge(jnp.moveaxis(x, 0, rule), rule)

        return jax.tree.unflatten(self.structure, map(fold, self.rules, jax.tree.leaves(stacked)))

    def result(
        self, totals: list[Any], rows: list[Any], sizes: Any, split: Split, replicas: Replicas
    ) -> Tree:
        """`sizes` has the weight and the examples of all replicas."""

        def result(rule: Any, total: Any, *parts: Any) -> jax.Array:
            if rule not in _RULES:
                return replicas.gather(split.join(list(parts), rule), rule)
            total = replicas.combine({"max": lax.pmax, "min": lax.pmin}.get(rule, lax.psum), total)
            if rule not in _MEANS:
                return total
            return ratio(total, sizes[_MEANS.index(rule)], jnp.nan).astype(total.dtype)

        return jax.tree.unflatten(self.structure, map(result, self.rules, totals, *rows))


def weighted_mean(x: jax.Array, weights: jax.Array) -> jax.Array:
    """Over the first axis. What has no weight may be NaN."""
    shares = lax.expand_dims(ratio(weights, weights.sum()), range(1, x.ndim))
    return jnp.where(shares != 0, shares.astype(sum_dtype(x)) * x, 0).sum(0)


def _keys(path: Any) -> tuple[Any, ...]:
    """A path's keys, fields and positions, so that a dict of rules can address any container."""
    return tuple(next(getattr(k, a) for a in ("key", "name", "idx") if hasattr(k, a)) for k in path)


def _wished(paths: list[Any], wishes: Tree) -> list[Any]:
    """For each leaf, the rule that `wishes` has for it or for a part of the aux around it."""
    given = {_keys(path): wish for path, wish in jax.tree.leaves_with_path(wishes)}
    starts = [[_keys(path)[:n] for n in range(len(path) + 1)] for path in paths]
    for keys, wish in given.items():
        if wish not in (*_RULES, "per_example"):
            names = ", ".join(map(repr, (*_RULES, "per_example")))
            raise ValueError(f"`reduce_aux` takes None, {names}, not {wish!r}.")
        if keys and not any(keys in own for own in starts):
            raise ValueError(
                f"`reduce_aux` has a rule for {list(keys)}, but the aux has only "
                f"{', '.join(f'`aux{jax.tree_util.keystr(path)}`' for path in paths)}."
            )
    return [next((given[keys] for keys in own if keys in given), None) for own in starts]


def _rule(growth: Any, i: int, path: Any, wish: Any, weighted: bool) -> Any:
    name, value = f"aux{jax.tree_util.keystr(path)}", growth.outputs[i]
    axis = growth.axis(i, name)

    def line(rule: str) -> str:
        text = repr(rule)
        for key in reversed(_keys(path)):
            text = f"{{{key!r}: {text}}}"
        return f"`reduce_aux={text}`"

    if wish == "per_example" and axis == UNKNOWN and value.shape[0] == growth.size:
        return 0
    if axis not in (None, UNKNOWN) and wish in (None, "per_example"):
        return axis
    if axis not in (None, UNKNOWN):
        fault = "has a value per example, and so comes back whole. Give it no rule, or reduce it"
    elif wish == "per_example":
        fault = "has no first axis with a value per example. Give it another rule"
    elif wish is not None:
        return wish
    elif axis == UNKNOWN:
        fault = (
            "may have a value per example, which cannot be seen in a loss that takes one batch "
            f"size only. If its first axis does, write {line('per_example')}, and else "
            f"{line('mean')}"
        )
    elif (kind := growth.kind(i)) == "curved":
        fault = (
            "is no mean, but a function of one, as a perplexity or a deviation is. Return the "
            "mean, and apply the function afterwards; or for the micro-batches' mean write "
            f"{line('mean')}"
        )
    elif kind or not is_inexact(value.aval):
        fault = (
            f"is {f'a {kind} over the batch' if kind else value.aval.dtype}, so its mean over "
            f"micro-batches would not be the big batch's. Write {line(kind or 'sum')}, or another "
            "rule"
        )
    elif weighted and value in growth.from_batch:
        fault = (
            f"needs a rule beside `weight_fn`: {line('mean')} if it is a mean over what "
            f"`weight_fn` counts, or {line('example_mean')} if it is one over the examples"
        )
    else:
        return "mean"
    raise ValueError(f"`{name}` {fault}.")


def _extreme(dtype: Any, rule: str) -> Any:
    if dtype == jnp.bool_:
        return rule == "min"
    if jnp.issubdtype(dtype, jnp.floating):
        return jnp.inf if rule == "min" else -jnp.inf
    return jnp.iinfo(dtype).max if rule == "min" else jnp.iinfo(dtype).min
