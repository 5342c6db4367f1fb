"""Running a graph with a scalar in place of each array whose entries are all the same."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from accumax._xla.graph import Operation, inner_programs
from accumax._xla.sharding import barrier, vary, varying_axes

ELEMENTWISE = frozenset(
    """abs add add_any and atan atan2 bitcast_convert_type cbrt ceil clamp complex conj
    convert_element_type copy cos div eq erf exp exp2 expm1 floor ge gt imag integer_pow is_finite
    le log log1p logistic lt max min mul name ne neg nextafter not or pow real reduce_precision rem
    round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin sqrt square
    stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)
# Of equal entries, these give the same entry again.
_KEEPING = frozenset(
    """broadcast_in_dim reshape squeeze transpose reduce_max reduce_min reduce_or
    reduce_and""".split()  # noqa: SIM905
)


def run_uniform(operation: Operation, operands: list[Any]) -> Sequence[Any]:
    """The operation's results, which stay scalars for as long as that is known to be right."""
    name, is_uniform = operation.name, not any(map(jnp.ndim, operands))
    if name == "optimization_barrier":
        return barrier(operands)
    if name == "pvary" or (is_uniform and name in _KEEPING):
        return operands
    if is_uniform and name == "reduce_sum":
        count = operation.inputs[0].size / max(operation.outputs[0].size, 1)
        return [jnp.asarray(operands[0] * count, operation.outputs[0].aval.dtype)]
    if not is_uniform or name not in ELEMENTWISE:
        pairs = zip(operands, operation.inputs, strict=True)
        operands = [x if jnp.ndim(x) else jnp.broadcast_to(x, value.shape) for x, value in pairs]
    return operation.run(*(operands if inner_programs(operation.equation) else alike(operands)))


def alike(operands: list[Any]) -> list[Any]:
    """`operands`, each marked as varying between the same replicas, as one operation needs."""
    axes = frozenset().union(*map(varying_axes, operands))
    return [vary(x, axes) for x in operands]
