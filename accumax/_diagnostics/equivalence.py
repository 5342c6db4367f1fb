"""Checking the law on a user's own loss and pipeline, and naming what breaks it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from accumax._diagnostics.blame import Pipelines, blame_loss, flat, relative_error
from accumax._step.split import batch_size
from accumax._step.whole import make_step
from accumax._trees import Tree
from accumax._window.refusals import check_count

_ADVICE = {
    "summed loss": "The loss grows with the batch. Return a mean; a sum over a fixed count also "
    "applies the 1/K twice.",
    "missing 1/K": "The result is K times too large. Average the micro-gradients; "
    "`optax.apply_every` sums them.",
    "doubled 1/K": "The result is K times too small. Remove your own division by K, since the "
    "accumulator already averages.",
    "unequal token counts": "The micro-batches' means are over different counts. Give that count "
    "as `weight_fn` or `weight=`.",
    "coupled examples": "The loss is no mean over separate examples, as with BatchNorm or a "
    "contrastive loss. No accumulation can match the big batch.",
    "clip on every micro-step": "A clip or another nonlinear step sees each micro-gradient. Use "
    "`accumax.chain` in place of `optax.chain`, and no estimator.",
    "decay on every micro-step": "Weight decay runs K times per window. Use `accumax.chain` in "
    "place of `optax.chain`, or move it inside the accumulator.",
    "schedule on every micro-step": "A schedule or a bias correction counts micro-steps. Use "
    "`accumax.chain` in place of `optax.chain`, or move it inside the accumulator.",
    "different optimizers": "The pipelines differ even on identical micro-batches. Compare their "
    "members and hyperparameters.",
    "non-finite gradient": "The big batch's own gradient holds NaN or infinity. Fix that first.",
}


@dataclasses.dataclass(frozen=True)
class Report:
    """What `check_equivalence` found. Print it, or assert it.

    Attributes:
        grad_norms: The accumulated gradient's norm for each K; K = 1 is the big batch.
        grad_errors: Its relative distance from the big batch's gradient.
        update_error: The largest relative distance between the pipelines' updates, if given.
        causes: The likely causes of any difference.
    """

    grad_norms: dict[int, float]
    grad_errors: dict[int, float]
    update_error: float | None
    causes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.causes

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = ["   K  gradient norm     error"]
        lines += [f"{k:4} {n:14.6g} {self.grad_errors[k]:9.1e}" for k, n in self.grad_norms.items()]
        if self.update_error is not None:
            lines.append(f"Error of the pipeline's updates: {self.update_error:.1e}")
        lines += [f"Likely cause: {cause}. {_ADVICE[cause]}" for cause in self.causes]
        return "\n".join([*lines, "Accumulation matches the big batch."] if self.ok else lines)


def check_equivalence(
    loss_fn: Callable[..., jax.Array],
    params: Tree,
    batch: Tree,
    tx: optax.GradientTransformation | None = None,
    plain: optax.GradientTransformation | None = None,
    *,
    args: Sequence[Any] = (),
    weight_fn: Callable[[Tree], Any] | None = None,
    ks: Sequence[int] = (2, 4, 8),
    every: int | None = None,
    tolerance: float = 0.01,
) -> Report:
    """Compares accumulation with the big batch, and names the likely cause if they differ.

    Use a batch that fits in memory whole, and turn dropout off.

    Args:
        loss_fn: Called as `loss_fn(params, batch, *args)`; returns the mean loss.
        params: Where to take the gradient.
        batch: Split along its first axis.
        tx: Your accumulating pipeline. It may be built on `optax.MultiSteps` too.
        plain: What `tx` should equal on the big batch.
        args: More arguments for `loss_fn`.
        weight_fn: As in `make_step`.
        ks: The K at which to compare the gradient.
        every: The K of `tx`, if it cannot be read from its state.
        tolerance: The relative error that counts as a difference. Raise it for half precision.

    Example:
        >>> import accumax, jax.numpy as jnp
        >>> summed = lambda w, x: jnp.sum((w - x) ** 2)
        >>> accumax.check_equivalence(summed, 0.0, jnp.arange(8.0)).causes
        ('summed loss',)
    """
    if (tx is None) != (plain is None):
        raise ValueError("Pass both the pipeline `tx` and its `plain` counterpart, or neither.")
    examples = batch_size(batch)
    for k in ks:
        check_count("ks", k)
    sizes = {k: examples // k for k in sorted(ks) if 1 < k <= examples}
    if not sizes:
        raise ValueError(
            f"A batch of {examples} cannot be split in any of {ks}. Pass a larger one."
        )
    params = jax.tree.map(jnp.asarray, params)
    value_and_grad = jax.jit(jax.value_and_grad(loss_fn, allow_int=True))

    def part(start: int, stop: int) -> tuple[jax.Array, Tree]:
        return value_and_grad(params, jax.tree.map(lambda x: x[start:stop], batch), *args)

    def accumulated(size: int) -> np.ndarray:
        keep = optax.GradientTransformation(lambda p: p, lambda g, *_: (g, g))
        step = make_step(loss_fn, keep, weight_fn=weight_fn, micro_batch_size=size)
        return flat(jax.jit(step)(params, params, batch, *args)[1])

    gradient = part(0, examples)[1]
    grads = {1: flat(gradient)} | {k: accumulated(size) for k, size in sizes.items()}
    errors = {k: relative_error(g, grads[1]) for k, g in grads.items()}
    causes, update_error = [], None
    if not np.isfinite(grads[1]).all():
        causes.append("non-finite gradient")
    else:
        if max(errors.values()) > tolerance:
            causes.append(blame_loss(part, examples, list(sizes.values()), tolerance))
        if tx is not None and plain is not None:
            update_error, found = Pipelines(tx, plain, params, gradient, every).blame(tolerance)
            causes += found
    norms = {k: float(np.linalg.norm(g)) for k, g in grads.items()}
    return Report(norms, errors, update_error, tuple(causes))
