"""Checking the law on a user's own loss and pipeline, and naming what breaks it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from accumax._diagnostics.blame import blame_loss, blame_pipeline
from accumax._diagnostics.keys import constant_key
from accumax._diagnostics.pipelines import Pipelines, Source, flat, relative_error
from accumax._diagnostics.trial import Trial
from accumax._step.objective import Inputs
from accumax._step.split import batch_size
from accumax._trees import Tree, differentiated, is_inexact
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
    "several denominators": "The loss adds means over different counts. Return them as a tree, "
    "and the same tree of counts from `weight_fn`.",
    "weights not used": "The micro-batches' counts differ, but the pipeline weighs them alike, as "
    "`MultiSteps` does. Use `accumax.accumulate` with `weight=`, or `accumax.make_step`.",
    "repeated key": "The loss draws random numbers from a key that every micro-batch gets alike, "
    "so all drop the same units. Pass it as `key=`, and each gets its own.",
    "coupled examples, by their data": "The loss uses statistics of the batch that do not depend "
    "on the parameters, as PPO does when it normalises advantages. Compute them on the whole batch "
    "before the step, which costs nothing.",
    "another aux": "The gradient is right, but the aux is not the big batch's. Return means, sums "
    "or values per example, and give each its rule in `reduce_aux`.",
    "coupled examples": "The loss is no mean over separate examples. For a contrastive, Dice or "
    "load-balancing loss, compute the per-example features with `accumax.map_batch` and do not "
    "split the batch again. With BatchNorm, no accumulation can match the big batch.",
    "clip on every micro-step": "A clip or another nonlinear step sees each micro-gradient. Use "
    "`accumax.chain` in place of `optax.chain`, and no estimator.",
    "decay on every micro-step": "Weight decay runs K times per window. Use `accumax.chain` in "
    "place of `optax.chain`, or move it inside the accumulator.",
    "schedule on every micro-step": "A schedule or a bias correction counts micro-steps. Use "
    "`accumax.chain` in place of `optax.chain`, or move it inside the accumulator.",
    "state on every micro-step": "A member or a wrapper outside the accumulator moves the "
    "parameters between updates. Move it inside: `accumax.accumulate(pipeline, every)`.",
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
        remedies: The cheapest for each.
    """

    grad_norms: dict[int, float]
    grad_errors: dict[int, float]
    update_error: float | None
    causes: tuple[str, ...]
    remedies: tuple[str, ...] = ()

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
        lines += [
            f"Likely cause: {x}. {y}" for x, y in zip(self.causes, self.remedies, strict=False)
        ]
        return "\n".join([*lines, "Accumulation matches the big batch."] if self.ok else lines)


def check_equivalence(
    loss_fn: Callable[..., Any],
    params: Tree,
    batch: Tree,
    tx: optax.GradientTransformation | None = None,
    plain: optax.GradientTransformation | None = None,
    *,
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
    key: jax.Array | None = None,
    model_state: Tree = None,
    micro_batch_size: int | None = None,
    ks: Sequence[int] = (2, 4, 8),
    every: int | None = None,
    tolerance: float = 0.01,
    **options: Any,
) -> Report:
    """Compares accumulation with the big batch, and names the likely cause if they differ.

    The verdict rests on your own gradients. The accumulated gradient is compared with `jax.grad` of
    the whole batch. If `tx` is given, it is then fed your micro-gradients for five windows, beside
    `plain` on their mean; before the last two, both pipelines' counts jump ahead, so that a
    schedule which runs too fast shows. A clip that these gradients never reach is not reported.

    Use a batch that fits in memory whole. Draws from `key`, `model_state` and NNX's streams are
    made constant for the comparison, which turns dropout off. No argument is changed.

    Args:
        loss_fn: As in `value_and_grad`.
        params: Where to take the gradient: a tree or a whole model.
        batch: To be split.
        tx: Your accumulating pipeline. It may be built on `optax.MultiSteps` too.
        plain: What `tx` should equal on the big batch.
        args: More arguments for `loss_fn`.
        kwargs: Its keyword arguments.
        key: As in `make_step`.
        model_state: As in `make_step`.
        micro_batch_size: The one size at which to compare the gradient, in place of `ks`.
        ks: The K at which to compare the gradient.
        every: The K of `tx`, if it cannot be read from its state.
        tolerance: The relative error that counts as a difference. Raise it for half precision.
        options: Those of `value_and_grad`, such as `weight_fn`, `has_aux` and `batch_axis`. An
            accumax `tx` gets the count of `weight_fn` as `weight=`.

    Example:
        >>> import accumax, jax.numpy as jnp
        >>> summed = lambda w, x: jnp.sum((w - x) ** 2)
        >>> accumax.check_equivalence(summed, 0.0, jnp.arange(8.0)).causes
        ('summed loss',)
    """
    if (tx is None) != (plain is None):
        raise ValueError("Pass both the pipeline `tx` and its `plain` counterpart, or neither.")
    examples = batch_size(batch, options.get("batch_axis", 0))
    for k in ks:
        check_count("ks", k)
    sizes = {k: examples // k for k in sorted(ks) if 1 < k <= examples}
    if micro_batch_size is not None:
        check_count("micro_batch_size", micro_batch_size)
        sizes = (
            {-(-examples // micro_batch_size): micro_batch_size}
            if micro_batch_size < examples
            else {}
        )
    if not sizes:
        raise ValueError(
            f"A batch of {examples} cannot be split in any of {ks}. Pass a larger one."
        )
    own = {"key": None if key is None else constant_key(), "model_state": model_state}
    inputs = Inputs.of(batch, tuple(args), (kwargs or {}) | own)
    trial = Trial(loss_fn, params, inputs, min(sizes.values()), options)
    params, batch, loss, weight_fn = trial.params, trial.batch, trial.loss, trial.weight_fn

    @jax.jit
    def plainly(params: Tree, batch: Tree) -> tuple[jax.Array, Tree]:
        value, grads = jax.value_and_grad(loss, allow_int=True)(differentiated(params), batch)
        if trial.objective.per_example:
            grads = trial.accumulated(differentiated(params), batch, examples)[1]
        return value, jax.tree.map(lambda g: g if is_inexact(g) else jnp.zeros(g.shape), grads)

    def source(weigh: Callable[[Tree], Any] | None) -> Source:
        def micro_gradients(params: Tree, window: int, k: int) -> list[Any]:
            if k > examples:
                raise ValueError(f"A batch of {examples} cannot fill a window of {k}. Enlarge it.")
            # The batch's own order first, since sorted or padded data makes its own differences.
            order = (
                np.random.default_rng(window).permutation(examples)
                if window > 2
                else np.arange(examples)
            )
            parts = order[: examples // k * k].reshape(k, -1)
            micros = [jax.tree.map(lambda x, part=part: x[part], batch) for part in parts]
            counts = [jax.tree.leaves(weigh(micro)) if weigh else [1] for micro in micros]
            if len(counts[0]) > 1:
                raise ValueError(
                    "`tx.update` takes one weight, so it cannot accumulate terms with several "
                    "counts. Use `accumax.make_step`, and leave `tx` out here."
                )
            return [(*plainly(params, m), float(c)) for m, (c,) in zip(micros, counts, strict=True)]

        return micro_gradients

    gradient = plainly(params, batch)[1]
    pipelines = None if tx is None else Pipelines(tx, plain, params, gradient, every)
    found = {k: trial.accumulated(differentiated(params), batch, n) for k, n in sizes.items()}
    grads = {1: flat(gradient)} | {
        k: flat(optax.tree.cast_like(g, gradient)) for k, (_, g) in found.items()
    }
    errors = {k: relative_error(g, grads[1]) for k, g in grads.items()}
    norms = {k: float(np.linalg.norm(g)) for k, g in grads.items()}
    if not np.isfinite(grads[1]).all():
        return Report(norms, errors, None, *_explained(["non-finite gradient"]))

    causes, update_error = [], None
    if max(errors.values()) > tolerance:
        cuts = list(sizes.values())
        causes.append(blame_loss(loss, differentiated(params), batch, cuts, tolerance))
    elif not all(trial.has_aux_of_big_batch(aux, tolerance) for aux, _ in found.values()):
        causes.append("another aux")
    if pipelines and all(map(np.isfinite, errors.values())):
        run = pipelines.run(source(weight_fn), weighted=weight_fn is not None, moving=True)
        update_error = max(run.errors)
        if update_error > tolerance or run.strays:
            causes.append(blame_pipeline(pipelines, source(None), tolerance))
    return Report(norms, errors, update_error, *_explained(causes))


def _explained(findings: list[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Causes and remedies. What follows a comma in a finding only chooses the remedy."""
    return tuple(x.partition(",")[0] for x in findings), tuple(_ADVICE[x] for x in findings)
