"""Closing a window straight into the parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from accumax._step.replicas import Replicas
from accumax._trees import Tree, find, is_inexact, ratio, scaled
from accumax._window.method import Call, Kind
from accumax._window.state import Fields
from accumax._window.window import Window
from accumax._xla.gates import Gate
from accumax._xla.passes import overwrite_when
from accumax._xla.shards import over_whole_arrays


def apply_when(
    gate: Gate,
    update: Callable[[Tree, Tree], tuple[Tree, Tree, Tree]],
    params: Tree,
    state: Tree,
    replicas: Replicas,
) -> tuple[Tree, Tree, jax.Array]:
    """Applies `updates, state, mean = update(params, state)` if `gate`.

    Returns the parameters, the state, and the norm of `mean`, which is NaN if nothing was applied.
    """

    def apply(params: Tree, carry: Tree) -> tuple[Tree, Tree]:
        updates, state, mean = update(params, carry[0])
        moved = jax.tree.map(
            lambda p, u: optax.apply_updates(p, u) if is_inexact(p) else p, params, updates
        )
        # In here, XLA can share the norm with a clip's.
        return moved, (state, jnp.asarray(optax.tree.norm(mean)).real)

    if replicas.holds_shards(params):
        apply = over_whole_arrays(apply, replicas.axes)  # type: ignore[assignment]
    nothing = jnp.full([], jnp.nan, float)
    params, (state, norm) = overwrite_when(gate, apply, params, (state, nothing))
    return (
        params,
        state,
        replicas.combine(jax.lax.pmax, norm) if replicas.holds_shards(norm) else norm,
    )


def close(
    window: Window, state: Fields, call: Call, gate: Gate, replicas: Replicas
) -> tuple[Tree, Fields, dict[str, Any]]:
    """Makes the window's update if `gate`. Returns the parameters, the state and any metrics."""
    has_mean = window.method.kind is Kind.MEAN
    extras = accepted(call.extras, state.stages)

    def update(params: Tree, stages: Any) -> tuple[Tree, Tree, Tree]:
        updates, stages = window.run(
            state._replace(stages=stages), Call(params, call.template, extras)
        )
        mean = scaled(ratio(state.unit, state.weight), state.buffer)
        return updates, stages, mean if has_mean else None

    params, stages, norm = apply_when(gate, update, call.params, state.stages, replicas)
    return params, state._replace(stages=stages), {"grad_norm": norm} if has_mean else {}


def accepted(extras: dict[str, Any], state: Tree) -> dict[str, Any]:
    # SAM is the one optimizer in optax that rejects extra arguments.
    return {} if find(state, optax.contrib.SAMState) else extras
