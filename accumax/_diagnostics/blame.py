"""Probes that name the cause, once accumulation has been seen to differ from the big batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accumax._diagnostics.keys import draws
from accumax._diagnostics.pipelines import Pipelines, Source, flat, relative_error
from accumax._step.split import Split
from accumax._trees import Tree
from accumax._xla.graph import Graph, Value

Loss = Callable[[Tree, Tree], jax.Array]


def blame_loss(loss: Loss, params: Tree, batch: Tree, cuts: list[int], tolerance: float) -> str:
    cause = _blame_term(loss, params, batch, cuts, tolerance)
    if cause == "coupled examples" and draws(jax.make_jaxpr(loss)(params, batch)):
        return "repeated key"
    count = len(_terms(loss, params, batch)) if cause == "coupled examples" else 0
    if count > 1 and all(
        _blame_term(lambda *args, i=i: _terms(loss, *args)[i], params, batch, cuts, tolerance)  # type: ignore[misc]
        == "unequal token counts"
        for i in range(count)
    ):
        return "several denominators"
    if count and Split(batch, cuts[0]).growth(lambda x, p: loss(p, x), params).couples_only_data():
        return "coupled examples, by their data"
    return cause


def _blame_term(loss: Loss, params: Tree, batch: Tree, cuts: list[int], tolerance: float) -> str:
    """Cuts the batch in two and asks how the halves' losses and gradients make up the whole."""
    value_and_grad = jax.jit(jax.value_and_grad(loss, allow_int=True))
    examples = len(jax.tree.leaves(batch)[0])

    def part(start: int, stop: int) -> np.ndarray:
        return flat(value_and_grad(params, jax.tree.map(lambda x: x[start:stop], batch)))

    whole = part(0, examples)
    halves = {cut: (part(0, cut), part(cut, examples)) for cut in cuts}

    def explains(combine: Callable[[float, np.ndarray, np.ndarray], np.ndarray]) -> bool:
        # A fully masked half is NaN, and adds nothing to the whole.
        results = (combine(cut / examples, *np.nan_to_num(pair)) for cut, pair in halves.items())
        return all(
            relative_error(x[:1], whole[:1]) < tolerance > relative_error(x[1:], whole[1:])
            for x in results
        )

    def best_mean(_: float, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        (weight,) = np.linalg.lstsq((first - second)[:, None], whole - second)[0]
        return second + np.clip(weight.real, 0, 1) * (first - second)

    if explains(lambda _, first, second: first + second):
        return "summed loss"
    if explains(lambda f, first, second: f**2 * first + (1 - f) ** 2 * second):
        return "missing 1/K"
    return "unequal token counts" if explains(best_mean) else "coupled examples"


def _terms(loss: Loss, params: Tree, batch: Tree) -> list[jax.Array]:
    """The scalars that the loss's last additions add up."""
    graph = Graph.of(loss, params, batch)

    def summands(value: Value) -> list[Value]:
        if value.operation and value.operation.name in ("add", "sub"):
            return [term for x in value.operation.inputs for term in summands(x)]
        return [value] if value.operation else []

    known: dict[Value, Any] = graph.known(params, batch)
    known |= graph.compute(graph.operations, known)
    return [jnp.asarray(known[term], float) for term in summands(graph.outputs)]


def blame_pipeline(pipelines: Pipelines, unweighted: Source, tolerance: float) -> str:
    """Feeds both pipelines multiples of one gradient, chosen so that each fault shows alone."""
    k = pipelines.k
    # Small enough that no clip acts.
    small = pipelines.on_multiples(0.01 / (float(np.linalg.norm(flat(pipelines.gradient))) or 1))
    (found, wanted), (idle, plain_idle) = small.early, pipelines.on_multiples(0).early
    if relative_error(found, wanted) > tolerance:
        if relative_error(found, k * wanted) < tolerance and not idle.any():
            return "missing 1/K"
        if relative_error(k * (found - idle), wanted - plain_idle) < tolerance:
            return "doubled 1/K"
    if k > 1 and idle.any() and relative_error(idle, k * plain_idle) < 0.25:
        return "decay on every micro-step"
    if small.strays or max(small.errors + pipelines.on_multiples(1).errors) > tolerance:
        if pipelines.counts_micro_steps():
            return "schedule on every micro-step"
        return "state on every micro-step" if small.strays else "different optimizers"
    # Without weights, an empty micro-batch makes both pipelines NaN.
    equal = pipelines.run(unweighted, moving=True)
    if max(equal.errors) < tolerance or np.isnan(equal.early[1]).any():
        return "weights not used"
    return "clip on every micro-step"
