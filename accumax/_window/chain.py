"""Pipelines whose every member runs once per window."""

import dataclasses

import optax

from accumax._window.window import window_of


def chain(*members: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`optax.chain` for a pipeline with one accumax member.

    What precedes that member sees the window's mean gradient, and what follows sees its output.
    Both run once per window. Inside a plain `optax.chain` they would run on every micro-step.

    Example:
        >>> import accumax, optax
        >>> tx = accumax.chain(optax.clip(1.0), accumax.accumulate(optax.sgd(1.0), every=2))
        >>> state = tx.init(0.0)
        >>> for gradient in (10.0, -8.0):
        ...     update, state = tx.update(gradient, state)
        >>> print(update)
        -1.0
    """
    found = [(i, window) for i, tx in enumerate(members) if (window := window_of(tx))]
    if len(found) != 1:
        raise ValueError(
            f"`accumax.chain` needs exactly one accumax member, but got {len(found)}. A member "
            "inside an optax wrapper does not count: move the wrapper into `accumax.accumulate`."
        )
    ((position, window),) = found
    method = window.method
    if position and not method.holds_mean:
        raise ValueError(
            f"{method.name} never holds the window's mean gradient, so nothing can be chained "
            "ahead of it. Use `accumax.accumulate` around the plain optimizer, or `gated_adam` "
            "with its default second moment."
        )
    method = dataclasses.replace(
        method,
        before=(*members[:position], *method.before),
        after=(*method.after, *members[position + 1 :]),
    )
    return dataclasses.replace(window, method=method).transformation()
