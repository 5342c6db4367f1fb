"""Rules for a changed batch. They are a separate, deliberate step: the 1/K needs none of them."""

import math
from typing import Any

import optax

from accumax._window.refusals import check_decay


def _check_factor(factor: float) -> None:
    if not 0 < factor < math.inf:
        raise ValueError(
            f"`factor` is the new batch size over the old, so it must be positive, but is {factor}."
        )


def linear_rule(learning_rate: optax.ScalarOrSchedule, factor: float) -> optax.ScalarOrSchedule:
    """SGD's learning rate for a batch `factor` times as large: `α·κ`.

    A schedule is scaled in height only; shorten it yourself for the fewer updates.

    Example:
        >>> import accumax
        >>> accumax.linear_rule(0.1, factor=4)
        0.4
    """
    _check_factor(factor)
    if callable(learning_rate):
        return lambda count: factor * learning_rate(count)
    return factor * learning_rate


def square_root_rule(
    learning_rate: optax.ScalarOrSchedule,
    factor: float,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
) -> dict[str, Any]:
    """Adam's arguments for a batch `factor` times as large (arXiv 2205.10287).

    The rule is `α·√κ`, `β ← 1 − κ(1 − β)` and `ε/√κ`. It ends where a β would fall to zero.

    Example:
        >>> import accumax
        >>> settings = accumax.square_root_rule(1e-3, factor=4)
        >>> settings
        {'learning_rate': 0.002, 'b1': 0.6..., 'b2': 0.996, 'eps': 5e-09}
        >>> tx = accumax.gated_adam(every=4, **settings)
    """
    _check_factor(factor)
    betas = {}
    for name, beta in (("b1", b1), ("b2", b2)):
        check_decay(name, beta)
        betas[name] = 1 - factor * (1 - beta)
        if betas[name] < 1e-9:
            raise ValueError(
                f"The square-root rule needs factor < 1/(1 − {name}) = {1 / (1 - beta):.4g}, but "
                f"factor is {factor}. Use `half_life_rule`, or tune the rate at the new batch."
            )
    root = math.sqrt(factor)
    return {"learning_rate": linear_rule(learning_rate, root), **betas, "eps": eps / root}


def half_life_rule(b2: float, factor: float) -> float:
    """Adam's β₂ for a batch `factor` times as large: `β₂^κ` (arXiv 2507.07101).

    The second moment then forgets over the same number of tokens as before.

    Example:
        >>> import accumax
        >>> round(accumax.half_life_rule(0.99, factor=2), 4)
        0.9801
    """
    _check_factor(factor)
    check_decay("b2", b2)
    return b2**factor
