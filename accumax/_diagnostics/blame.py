"""Probes that tell apart the ways in which accumulation differs from the big batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from accumax._trees import Tree, find, is_inexact
from accumax._window.state import WindowState


def flat(tree: Tree) -> np.ndarray:
    leaves = [np.ravel(x) for x in jax.tree.leaves(tree) if is_inexact(x)]
    return np.concatenate([x.astype(complex if np.iscomplexobj(x) else float) for x in leaves])


def relative_error(found: np.ndarray, wanted: np.ndarray) -> float:
    error = np.linalg.norm(found - wanted) / max(float(np.linalg.norm(wanted)), 1e-30)
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))


def blame_loss(
    part: Callable[[int, int], Tree], examples: int, cuts: list[int], tolerance: float
) -> str:
    """Cuts the batch in two and asks how the halves' losses and gradients make up the whole."""
    whole = flat(part(0, examples))
    halves = {cut: (flat(part(0, cut)), flat(part(cut, examples))) for cut in cuts}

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


class Pipelines:
    """Feeds both pipelines multiples of one gradient, chosen so that each fault shows alone."""

    def __init__(
        self, tx: Any, plain: Any, params: Tree, gradient: Tree, every: int | None
    ) -> None:
        self.params, self.norm = params, float(np.linalg.norm(flat(gradient))) or 1.0
        self.txs = tx, plain

        def feeder(tx: Any) -> Callable[[float, Tree], tuple[Tree, Tree]]:
            def feed(factor: float, state: Tree, params: Tree, gradient: Tree) -> tuple[Tree, Tree]:
                grads = jax.tree.map(lambda g: factor * g if is_inexact(g) else g, gradient)
                extended = optax.with_extra_args_support(tx)
                return extended.update(grads, state, params, value=jnp.ones(()))

            jitted = jax.jit(feed)
            return lambda factor, state: jitted(factor, state, params, gradient)

        self.feeds = feeder(tx), feeder(plain)
        self.every = every or self._find_every()

    def _find_every(self) -> int:
        state = self.txs[0].init(self.params)
        kinds = (WindowState, optax.MultiStepsState, optax.ApplyEvery)
        for k in range(1, 2**16):
            _, state = self.feeds[0](1.0, state)
            if not (counters := find(state, kinds)):
                break
            if np.ravel(counters[0][0])[0] == 0:  # Each of them starts with its micro-step.
                return k
        raise ValueError("The K of `tx` cannot be read from its state. Pass `every=`.")

    def windows(self, factors: np.ndarray, skip: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Each pipeline's updates over three windows. After the first, counts jump `skip`-fold."""

        def jump(path: Any, x: jax.Array) -> jax.Array:
            return x * skip if jax.tree_util.keystr(path).endswith(".count") else x

        results = []
        streams = factors, factors.mean(keepdims=True)
        for tx, feed, inputs in zip(self.txs, self.feeds, streams, strict=True):
            state, totals = tx.init(self.params), []
            for window in range(3):
                total: Any = 0
                for factor in inputs:
                    updates, state = feed(float(factor), state)
                    total = total + flat(updates)
                totals.append(total)
                state = jax.tree.map_with_path(jump, state) if window == 0 else state
            results.append(np.concatenate(totals))
        return results[0], results[1]

    def blame(self, tolerance: float) -> tuple[float, list[str]]:
        k = self.every
        # Small enough that no clip acts, and far enough apart that any clip does.
        same = np.full(k, 0.01 / self.norm)
        apart = (
            same + (np.arange(k) == 0) * 30 / self.norm - (np.arange(k) > 0) * 20 / self.norm / k
        )
        found, wanted = self.windows(same)
        steady = relative_error(found, wanted)
        later = max(relative_error(*self.windows(same, skip)) for skip in (30, 1000))
        noisy = max(relative_error(*self.windows(factors)) for factors in (apart, np.ones(k)))
        idle, plain_idle = self.windows(np.zeros(k))

        causes = []
        if steady > tolerance and relative_error(found, k * wanted) < tolerance and not idle.any():
            causes.append("missing 1/K")
        elif (
            steady > tolerance
            and relative_error(k * (found - idle), wanted - plain_idle) < tolerance
        ):
            causes.append("doubled 1/K")
        elif k > 1 and idle.any() and relative_error(idle, k * plain_idle) < 0.25:
            causes.append("decay on every micro-step")
        elif max(steady, later) > tolerance:
            schedule = self._counts_micro_steps()
            causes.append("schedule on every micro-step" if schedule else "different optimizers")
        elif noisy > tolerance:
            causes.append("clip on every micro-step")
        return max(steady, later, noisy), causes

    def _counts_micro_steps(self) -> bool:
        _, state = self.feeds[0](1.0, self.txs[0].init(self.params))
        counts = optax.tree.get_all_with_path(state, "count")
        ticking = [path for path, count in counts if count == 1]
        return self.every > 1 and any(p[-1].tuple_name != "ApplyEvery" for p in ticking)
