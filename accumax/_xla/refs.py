"""Adding a gradient to the buffer during the backward pass, so that it is never held whole.

JAX's `with_refs` does this, but does not always equal `jax.grad`. So a leaf gets a ref only if each
of its uses is of a kind that `tests/test_adding_in_place.py` compares with `jax.grad`, and only on
the versions of JAX where that test has run. Every other leaf is added plainly.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters.ad import Zero

from accumax._trees import Scalar, Tree, is_inexact, scaled, sum_dtype
from accumax._xla.edits import edited
from accumax._xla.jaxprs import Marks, equations, is_call, name_of, propagate, union
from accumax._xla.linearity import is_linear
from accumax._xla.sharding import has_explicit_axes, place_like
from accumax._xla.switch import is_plain

# On JAX 0.10, `with_refs` through a scan returns wrong gradients and raises nothing (jax PR 38929).
# On 0.11.0, no leaf passes the checks below.
# Raise the upper end once the tests pass on a newer JAX with it raised.
_TESTED = (0, 11, 1) <= jax.__version_info__ <= (0, 12, 2)

# Their transposes make the leaf's whole cotangent and add it, just as they do without a ref.
_DENSE_USES = frozenset(
    """dot_general conv_general_dilated mul div add add_any sub neg select_n convert_element_type
    reshape transpose broadcast_in_dim squeeze reduce_sum concatenate split pad rev name custom_lin
    all_gather""".split()  # noqa: SIM905
)


def pull(backward: Any, losses: Sequence[jax.Array], seeds: Sequence[Scalar | None]) -> Tree:
    """The gradient of `Σ seed·loss`, from the pullback that `jax.vjp` gave for the list `losses`.

    A seed of `None` leaves its loss out of the backward pass. A seed of 0 would spread its NaN.
    """
    return backward(_cotangents(losses, seeds))[0]


def _cotangents(losses: Sequence[jax.Array], seeds: Sequence[Scalar | None]) -> list[Any]:
    return [
        Zero(jax.typeof(loss)) if seed is None else scaled(seed, jnp.ones_like(loss))
        for loss, seed in zip(losses, seeds, strict=True)
    ]


def add_gradient(
    buffer: Tree,
    backward: Any,
    losses: Sequence[jax.Array],
    seeds: Sequence[Scalar | None],
    factor: Scalar,
) -> Tree:
    """`buffer + factor · pull(backward, losses, seeds)`, in place for the leaves that allow it."""
    structure: Any
    totals, structure = jax.tree.flatten(buffer)
    is_one = isinstance(factor, float) and factor == 1
    # To add in place, the factor has to enter through the seed, which half precision would round.
    rounds = not is_one and any(loss.dtype != sum_dtype(loss) for loss in losses)
    checked = [] if is_plain() or rounds or not _TESTED else _checked_leaves(backward, totals)

    def in_place(totals: list[jax.Array], factor: Scalar) -> list[jax.Array]:
        pairs = list(zip(totals, checked, strict=True))
        plain = jax.ad.GradValue()  # type: ignore[attr-defined]
        refs = [jax.new_ref(total) if ok else plain for total, ok in pairs]
        weighed = [None if seed is None else factor * seed for seed in seeds]
        (grads,) = backward.with_refs(jax.tree.unflatten(structure, refs))(
            _cotangents(losses, weighed)
        )
        return [
            jax.freeze(ref) if ok else _add(total, grad, 1.0)
            for (total, ok), ref, grad in zip(
                pairs, refs, structure.flatten_up_to(grads), strict=True
            )
        ]

    if any(checked):
        traced = jax.make_jaxpr(in_place)(totals, factor)
        has_rules = any("lin" in name_of(equation) for equation in equations(backward.jaxpr))
        if _has_only_our_refs(traced.jaxpr, sum(checked)) and (
            is_one or not has_rules or is_linear(traced.jaxpr)
        ):
            jaxpr = edited(traced.jaxpr)
            return jax.tree.unflatten(
                structure, jax.core.eval_jaxpr(jaxpr, traced.consts, *totals, factor)
            )
    grads = pull(backward, losses, seeds)
    return jax.tree.map(lambda total, grad: _add(total, grad, factor), buffer, grads)


def _add(total: jax.Array, grad: jax.Array, factor: Scalar) -> jax.Array:
    if not is_inexact(grad):
        return total
    return total + place_like(scaled(factor, grad.astype(total.dtype)), total)


def _checked_leaves(backward: Any, totals: list[jax.Array]) -> list[bool]:
    """Reads the linearised loss for the leaves whose uses are all of checked kinds."""
    unchecked = 0

    def rule(equation: JaxprEqn, marks: list[Marks]) -> Sequence[Marks] | None:
        nonlocal unchecked
        if not union(marks):
            return [0] * len(equation.outvars)
        if is_call(equation) and not name_of(equation).startswith("custom"):
            # JAX 0.11 loses part of the gradient of a leaf that enters one call twice.
            seen = 0
            for mark in marks:
                unchecked |= seen & mark
                seen |= mark
            return None
        if not _is_checked(equation):
            unchecked |= union(marks)
        return [0] * len(equation.outvars)

    # The linearised loss takes its residuals first, and then a tangent for each leaf.
    inputs, first = backward.jaxpr.invars, len(backward.fun.args[0])
    marks = [1 << i - first if i >= first else 0 for i in range(len(inputs))]
    propagate(backward.jaxpr, [mark % (1 << len(totals)) for mark in marks], rule)
    return [
        not unchecked >> i & 1 and tangent.aval.update(weak_type=False) == jax.typeof(total)
        for i, (tangent, total) in enumerate(zip(inputs[first:], totals, strict=False))
    ]


def _is_checked(equation: JaxprEqn) -> bool:
    name = name_of(equation)
    if name == "gather":
        # With a ref, a single index is clamped where `jax.grad` drops it, and a sharded gather
        # lacks the annotation that it needs.
        indices: Any = equation.invars[1].aval
        return len(indices.shape) > 1 and not any(
            has_explicit_axes(x.aval) for x in equation.invars
        )
    if name == "slice":
        return all(stride == 1 for stride in equation.params["strides"] or ())
    return name == "dynamic_slice" or name in _DENSE_USES


def _has_only_our_refs(jaxpr: Jaxpr, ours: int) -> bool:
    made = sum(name_of(equation) == "new_ref" for equation in equations(jaxpr))
    return made == ours and not any(
        isinstance(x.aval, jax.ref.AbstractRef) for x in jaxpr.constvars
    )
