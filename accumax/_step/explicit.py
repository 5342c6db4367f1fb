"""Data parallelism on an explicit mesh, with one all-reduce of the gradient for a whole batch.

Under plain `jit`, JAX sums each micro-gradient across the devices as soon as it exists. So where it
cannot change the result, the step runs under a `shard_map` of its own, as it would with
`axis_name`.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax

from accumax._step.objective import Inputs, Objective
from accumax._step.split import Split
from accumax._trees import Tree, differentiated
from accumax._xla.eager import split_arrays
from accumax._xla.sharding import KEEPS_OTHER_AXES, explicit_axes, on_each_device
from accumax._xla.shards import literals, mixes_examples
from accumax._xla.switch import is_plain

Run = Callable[[Objective, Inputs, int, Tree, Tree], Tree]


def per_device(
    run: Run, objective: Objective, inputs: Inputs, size: int, params: Tree, state: Tree
) -> Tree:
    """`run(objective, inputs, size, params, state)`, on each device's share where that is safe."""
    others, rebuild = split_arrays((inputs._replace(batch=None), params, state))
    on_mesh = any(explicit_axes(jax.typeof(x)) for x in jax.tree.leaves(inputs.batch))
    if on_mesh and not (objective.axis_name or objective.has_state or is_plain()):
        split = Split(inputs.batch, size, objective.batch_axis)
        axes = _data_axes(inputs.batch, split, others)
        mesh = jax.typeof(jax.tree.leaves(inputs.batch)[0]).sharding.mesh
        share = split.size // math.prod(mesh.shape[axis] for axis in axes)

        def on_device(names: tuple[str, ...], batch: Tree, others: list[Any]) -> Tree:
            inputs, params, state = rebuild(others)
            local = dataclasses.replace(objective, axis_name=names)
            return run(local, inputs._replace(batch=batch), share, params, state)

        # Some losses cannot be traced on a device's share. They still can on the whole.
        with contextlib.suppress(Exception):
            if (
                axes
                and len(split.sizes) > 1
                and _is_divisible(objective, inputs, split, params, axes)
            ):
                return on_each_device(on_device, axes, inputs.batch, split.axes, others)
    return run(objective, inputs, size, params, state)


def _data_axes(batch: Tree, split: Split, others: list[Any]) -> tuple[str, ...]:
    """The mesh axes that divide the examples, if they divide all of the batch and nothing else."""
    pairs = zip(jax.tree.leaves(batch), jax.tree.leaves(split.axes), strict=True)
    first, *more = {jax.typeof(x).sharding.spec[axis] for x, axis in pairs}
    axes = tuple(jax.tree.leaves(first))
    used = frozenset().union(*(explicit_axes(jax.typeof(x)) for x in others))
    return () if more or used & set(axes) or (used and not KEEPS_OTHER_AXES) else axes


def _is_divisible(
    objective: Objective, inputs: Inputs, split: Split, params: Tree, axes: tuple[str, ...]
) -> bool:
    """Whether the loss of a micro-batch is, as far as its program shows, a mean over its parts."""

    def loss(params: Tree, micro: Tree) -> Tree:
        return objective(params, micro, inputs, inputs.key, None)[0]

    def program(micro: Tree) -> Any:
        return jax.make_jaxpr(loss)(differentiated(params), micro).jaxpr

    micro = split.take(0, split.size)
    if mixes_examples(once := program(micro), frozenset(axes)):
        return False
    # If no number in it grows with the micro-batch, it may divide by a size that is written in.
    return bool(objective.weight_fn) or literals(once) != literals(program(split.twice(micro)))
