"""Running an accumulating pipeline beside its plain counterpart."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from accumax._methods.master import is_master, to_float32
from accumax._trees import Tree, find, is_inexact, scaled, updated, widened
from accumax._window import neighbours
from accumax._window.state import WindowState

# After each window but the last, every count in both states is multiplied by this. A schedule that
# runs too fast hardly shows in a run's first updates.
_JUMPS = (1, 1, 30, 30)

# `(params, window, k)` to each of k micro-batches' loss, gradient and weight.
Source = Callable[[Tree, int, int], Sequence[Any]]


def flat(tree: Tree) -> np.ndarray:
    leaves = [np.ravel(x) for x in jax.tree.leaves(tree) if is_inexact(x)]
    return np.concatenate([x.astype(complex if np.iscomplexobj(x) else float) for x in leaves])


def relative_error(found: np.ndarray, wanted: np.ndarray) -> float:
    error = np.linalg.norm(found - wanted) / max(float(np.linalg.norm(wanted)), 1e-30)
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))


class Run:
    """Both pipelines' updates over a few windows, and whether `tx` moved between its updates."""

    def __init__(self) -> None:
        self.found: list[np.ndarray] = []
        self.wanted: list[np.ndarray] = []
        self.strays = False

    @property
    def errors(self) -> list[float]:
        return list(map(relative_error, self.found, self.wanted))

    @property
    def early(self) -> tuple[np.ndarray, np.ndarray]:
        """The updates before any count has jumped."""
        return np.concatenate(self.found[:3]), np.concatenate(self.wanted[:3])


class Pipelines:
    def __init__(
        self, tx: Any, plain: Any, params: Tree, gradient: Tree, every: int | None
    ) -> None:
        self.params, self.gradient, self.every = params, gradient, every
        state = tx.init(params)
        # Master weights are to equal the plain pipeline on float32 ones.
        self.has_master = is_master(state)
        self.first = state, plain.init(self.weights(params, state))
        self.updates = [jax.jit(optax.with_extra_args_support(x).update) for x in (tx, plain)]
        self.k = self.length(self.first[0])

    def weights(self, params: Tree, state: Tree) -> Tree:
        """The parameters as the plain pipeline is to see them."""
        return to_float32(params, state) if self.has_master else params

    def feed(self, which: int, grads: Tree, state: Tree, params: Tree, **extras: Any) -> Any:
        if find(state, optax.contrib.SAMState):
            extras.pop("value", None)
        # What accumax would refuse is what the caller wants explained.
        with neighbours.mode("unchecked"):
            return self.updates[which](grads, state, params, **extras)

    def length(self, state: Tree) -> int:
        """The K of the window that `state` is about to open."""
        if self.every:
            return self.every
        for k in range(1, 2**16):
            _, state = self.feed(0, self.gradient, state, self.params, value=jnp.ones(()))
            if not (
                counters := find(state, (WindowState, optax.MultiStepsState, optax.ApplyEvery))
            ):
                break
            if np.ravel(counters[0][0])[0] == 0:  # Each of them starts with its micro-step.
                return k
        raise ValueError("The K of `tx` cannot be read from its state. Pass `every=`.")

    def run(self, source: Source, *, weighted: bool = False, moving: bool = False) -> Run:
        """`tx` gets each micro-gradient, and the plain pipeline their mean by weight."""
        result, params, (state, plain_state) = Run(), self.params, self.first
        for window, jump in enumerate((*_JUMPS, 1)):
            micros = source(params, window, self.length(state) if window else self.k)
            total, moved = sum(weight for *_, weight in micros), np.zeros(())
            mean = optax.tree.zeros_like(widened(micros[0][:2]))
            before, after = self.weights(params, state), params
            for i, (loss, grads, weight) in enumerate(micros, 1):
                takes_weights = weighted and find(state, WindowState)
                weights = {"weight": weight, "total_weight": total} if takes_weights else {}
                updates, state = self.feed(0, grads, state, params, value=loss, **weights)
                moved, after = moved + flat(updates), updated(after, updates)
                result.strays |= i < len(micros) and bool(flat(updates).any())
                if weight:
                    mean = optax.tree.add(mean, scaled(weight / total, widened((loss, grads))))
            if self.has_master:
                moved = flat(self.weights(after, state)) - flat(before)
            else:
                mean = optax.tree.cast_like(mean, micros[0][:2])
            updates, plain_state = self.feed(1, mean[1], plain_state, before, value=mean[0])
            result.found.append(moved)
            result.wanted.append(flat(updates))
            if self.has_master:  # Its low bits belong to the parameters that it has made.
                params = after
            elif moving and window < 2:
                params = updated(params, updates)
            state, plain_state = _jumped((state, plain_state), jump)
        return result

    def on_multiples(self, factor: float) -> Run:
        """A run in which every micro-gradient is `factor` times the big batch's."""
        micro = jnp.ones(()), scaled(factor, self.gradient), 1.0
        return self.run(lambda params, window, k: [micro] * k)

    def counts_micro_steps(self) -> bool:
        _, state = self.feed(0, self.gradient, self.first[0], self.params, value=jnp.ones(()))
        counts = optax.tree.get_all_with_path(state, "count")
        ticking = [path for path, count in counts if count == 1]
        return self.k > 1 and any(p[-1].tuple_name != "ApplyEvery" for p in ticking)


def _jumped(state: Tree, jump: int) -> Tree:
    return jax.tree.map_with_path(
        lambda path, x: x * jump if jax.tree_util.keystr(path).endswith(".count") else x, state
    )
