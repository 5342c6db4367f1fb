"""Whether a backward pass is linear in its seed. One with a `custom_vjp` need not be."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from accumax._xla.jaxprs import Marks, is_call, name_of, propagate, union

# A value with no mark is zero. One with both is a constant plus a linear part, or worse.
_CONSTANT, _LINEAR = 1, 2
_NEITHER = _CONSTANT | _LINEAR

_PRODUCTS = frozenset({"mul", "div", "dot_general", "conv_general_dilated", "ragged_dot_general"})
# Linear in all their floating-point operands together. Their other operands only pick elements.
_SUMS = frozenset(
    """add add_any sub neg select_n concatenate stack unstack split pad rev tile reshape squeeze
    transpose broadcast_in_dim slice dynamic_slice dynamic_update_slice gather scatter scatter-add
    reduce_sum reduce_window_sum cumsum convert_element_type copy name real imag conj complex
    new_ref freeze get swap addupdate pvary psum psum_invariant all_gather reduce_scatter reshard
    sharding_constraint""".split()  # noqa: SIM905
)


def is_linear(jaxpr: Jaxpr) -> bool:
    """True only if the outputs are certainly linear in all the inputs together."""
    written: list[Marks] = []

    def rule(equation: JaxprEqn, marks: list[Marks]) -> Sequence[Marks] | None:
        name, count = name_of(equation), len(equation.outvars)
        if name == "optimization_barrier":
            return marks
        if is_call(equation) or name == "while":
            return None
        if name in _PRODUCTS:
            return [_product(name, marks)] * count
        mark = _NEITHER if union(marks) & _LINEAR else _CONSTANT
        if name in _SUMS and all(map(_is_float, equation.outvars)):
            floats = [_is_float(x) for x in equation.invars]
            picks = union(m for m, is_float in zip(marks, floats, strict=True) if not is_float)
            if any(floats) and not picks & _LINEAR:
                mark = union(m for m, is_float in zip(marks, floats, strict=True) if is_float)
        if name in ("addupdate", "swap"):
            written.append(mark)
        return [mark] * count

    def constant(atom: Any) -> Marks:
        is_zero = isinstance(atom, Literal) and _is_float(atom) and not np.any(atom.val)
        return 0 if is_zero else _CONSTANT

    def control(marks: Marks) -> Marks:
        return _NEITHER if marks & _LINEAR else 0  # A fixed choice adds no constant to its result.

    results = propagate(jaxpr, [_LINEAR] * len(jaxpr.invars), rule, constant, control)
    return not union(results + written) & _CONSTANT


def _product(name: str, marks: list[Marks]) -> Marks:
    left, right, *_ = marks
    if not left or (not right and name != "div"):
        return 0
    if right == _CONSTANT:
        return left
    return right if left == _CONSTANT and name != "div" else _NEITHER


def _is_float(atom: Any) -> bool:
    return hasattr(atom.aval, "dtype") and jax.dtypes.issubdtype(atom.aval.dtype, jnp.inexact)
