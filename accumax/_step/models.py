"""Whole models as parameters. Flax and Equinox are never imported here, only recognised."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from accumax._step.objective import Objective
from accumax._trees import Tree, differentiated, find
from accumax._xla.eager import is_array, split_arrays


def arrays_of(model: Tree) -> tuple[Tree, Callable[[Tree], Tree]]:
    """`model` with `None` for each leaf that is no array, and the function that undoes this."""
    # To Equinox, a Python number in a module is a setting. Anywhere else it is a parameter.
    if not is_equinox(model):
        numbers = (int, float, complex)
        model = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, numbers) else x, model)
    _, rebuild = split_arrays(model)
    arrays = jax.tree.map(lambda x: jnp.asarray(x) if is_array(x) else None, model)
    return arrays, lambda arrays: rebuild(jax.tree.leaves(arrays))


def on_arrays(objective: Objective, model: Tree) -> Objective:
    """The same loss as a function of the part of `arrays_of(model)` that is differentiated."""
    return objective.of_converted(arrays_of(differentiated(model))[1])


def is_equinox(model: Tree) -> bool:
    equinox = sys.modules.get("equinox")
    return equinox is not None and bool(find(model, equinox.Module))


def is_nnx(model: Tree) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(model, nnx.Module)


def split_nnx(objective: Objective, module: Any) -> tuple[Objective, Tree, Tree]:
    """The same loss as a function of a module's parameters, with all else as `model_state`.

    The rest, such as random streams and running statistics, then passes from each micro-batch to
    the next. Returns that loss, the parameters and the rest, which is `None` if there is none.
    """
    nnx = sys.modules["flax.nnx"]
    if objective.has_state:
        raise ValueError("An NNX module carries its own state, so leave `has_state` out.")
    graph, params, rest = nnx.split(module, nnx.Param, ...)
    has_rest = bool(jax.tree.leaves(rest))

    def loss_fn(params: Tree, *args: Any, model_state: Tree = rest, **kwargs: Any) -> Any:
        module = nnx.merge(graph, params, model_state, copy=True)
        output = objective.loss_fn(module, *args, **kwargs)
        if not has_rest:
            return output
        rest = nnx.split(module, nnx.Param, ...)[2]
        loss, (aux, _) = objective.read(output)
        return loss, (aux, rest) if objective.has_aux else rest

    pure = dataclasses.replace(objective, loss_fn=loss_fn, has_state=has_rest)
    return pure, params, rest if has_rest else None


def update_nnx(module: Any, rest: Tree) -> None:
    sys.modules["flax.nnx"].update(module, rest)
