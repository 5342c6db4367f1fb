"""Gated Adam and AdamW: 8 bytes of state per parameter."""

import dataclasses
from typing import Any, Literal

import jax
import numpy as np
import optax

from accumax._methods import format_1
from accumax._methods.estimators import Estimated, scale_by_estimated_adam
from accumax._methods.exact import Exact
from accumax._methods.packed import is_steady, packed
from accumax._trees import Scalar, Tree
from accumax._window.method import Method
from accumax._window.refusals import Every, check_decay
from accumax._window.state import Fields
from accumax._window.window import Window

SecondMoment = Literal["square_of_mean", "mean_of_squares", "sum_of_squares"]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PackedAdam(Exact):
    """`accumulate` around packed Adam. It keeps the β only to read what accumax 0.1 stored."""

    b1: Scalar
    b2: Scalar

    def format_1(self, first: Fields) -> tuple[Tree, optax.OptState]:
        adam, *rest = self.to_plain(first)
        return first.buffer, (format_1.layout(adam), *rest)

    def from_format_1(self, stored: Fields, first: Fields) -> Fields:
        plain = format_1.moments(stored, self.b1, self.b2), *stored.stages.optimizer[1:]
        return super().from_format_1(
            stored._replace(stages=stored.stages._replace(optimizer=plain)), first
        )


def gated_adam(
    learning_rate: optax.ScalarOrSchedule | None,
    every: Every,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    *,
    nesterov: bool = False,
    second_moment: SecondMoment = "square_of_mean",
    skip_nonfinite: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adam that accumulates inside its own 8 bytes per parameter.

    Once per window, with bias corrections that count windows,

        m ← β₁·m + (1 − β₁)·ḡ        v ← β₂·v + (1 − β₂)·q        θ ← θ − α·m̂ / (√v̂ + ε)

    The default has `q = ḡ²`, as the big batch does. It is short for
    `accumulate(pack_moments(optax.adam(...)), every)`, and stays within 0.2% of the big batch's
    update. Float64 and complex leaves are exact, and take a third array.

    Args:
        learning_rate: α, a schedule of the update count, or `None` for the bare direction.
        every: K: an integer, or a schedule of the update count.
        b1: β₁.
        b2: β₂.
        eps: Added to the root of the second moment.
        eps_root: Added under that root, where Su puts it.
        nesterov: As in `optax.adam`. Only with the default second moment.
        second_moment: `"square_of_mean"`, or one of two published estimators that do not match
            the big batch: `"mean_of_squares"`, `q = Σgᵢ²/K` (Su, 2021), and `"sum_of_squares"`,
            `q = Σ(gᵢ/K)²` (AdamA, arXiv 2305.19982).
        skip_nonfinite: Drop each micro-gradient that holds NaN or infinity, and count it.

    Example:
        >>> import accumax
        >>> tx = accumax.gated_adam(0.1, every=2)
        >>> state = tx.init(0.0)
        >>> for gradient in (3.0, -1.0):
        ...     update, state = tx.update(gradient, state)
        >>> print(f"{update:.4f}")
        -0.1000
    """
    return gated_adamw(
        learning_rate,
        every,
        b1,
        b2,
        eps,
        eps_root,
        weight_decay=None,
        nesterov=nesterov,
        second_moment=second_moment,
        skip_nonfinite=skip_nonfinite,
    )


def gated_adamw(
    learning_rate: optax.ScalarOrSchedule | None,
    every: Every,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    weight_decay: optax.ScalarOrSchedule | None = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    second_moment: SecondMoment = "square_of_mean",
    skip_nonfinite: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`gated_adam` with decoupled weight decay, applied once per window.

    `weight_decay` and `mask` are those of `optax.adamw`; `weight_decay=None` is `gated_adam`.

    Example:
        >>> import accumax, optax
        >>> tx = accumax.gated_adamw(0.1, every=2, weight_decay=0.5)
        >>> parameter, state = 1.0, tx.init(1.0)
        >>> for _ in range(2):
        ...     update, state = tx.update(0.0, state, parameter)
        ...     parameter = optax.apply_updates(parameter, update)
        ...     print(f"{parameter:.2f}")
        1.00
        0.95
    """
    check_decay("b1", b1)
    check_decay("b2", b2)
    _check_decay_arguments(weight_decay, mask)
    name = "gated_adam" if weight_decay is None else "gated_adamw"
    tail = [] if weight_decay is None else [optax.add_decayed_weights(weight_decay, mask)]
    tail.append(optax.scale_by_learning_rate(learning_rate))
    method: Method
    if second_moment == "square_of_mean":
        adam = optax.scale_by_adam(b1, b2, eps, eps_root, nesterov=nesterov)
        optimizer = packed(optax.chain(adam, *tail), 32, is_steady(b1, b2))
        method = PackedAdam(name=name, optimizer=optimizer, b1=b1, b2=b2)
    elif second_moment in ("mean_of_squares", "sum_of_squares"):
        name += f"(second_moment={second_moment!r})"
        if nesterov:
            raise ValueError(
                f"{name} never sees the window's mean gradient, which `nesterov=True` needs. "
                'Use the default, second_moment="square_of_mean".'
            )
        optimizer = optax.chain(scale_by_estimated_adam(eps, eps_root), *tail)
        power = 1 if second_moment == "mean_of_squares" else 2
        method = Estimated(name=name, optimizer=optimizer, cheap=True, b1=b1, b2=b2, power=power)
    else:
        raise ValueError(
            '`second_moment` must be "square_of_mean", "mean_of_squares" or "sum_of_squares", '
            f"but is {second_moment!r}."
        )
    return Window(method, every, skip_nonfinite).transformation()


def _check_decay_arguments(weight_decay: Any, mask: Any) -> None:
    """Catches optax's positional arguments, which have `mu_dtype` where ours have the decay."""
    is_dtype = isinstance(weight_decay, str | type | np.dtype)
    if (
        is_dtype
        or (weight_decay is None and mask is not None)
        or any(isinstance(x, float) for x in jax.tree.leaves(mask))
    ):
        raise ValueError(
            f"gated_adamw got weight_decay={weight_decay!r} and mask={mask!r}. Unlike "
            "`optax.adamw` it has no `mu_dtype`, so pass `weight_decay=` and `mask=` by name."
        )
