"""Data parallelism on an explicit mesh, with one all-reduce of the gradient for a whole batch.

Under plain `jit`, JAX sums each micro-gradient across the devices as soon as it exists. So where it
cannot change the result, the step runs under a `shard_map` of its own, as it would with `axis_name`.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec as P

from accumax._step.objective import Inputs, Objective
from accumax._step.split import Split
from accumax._trees import Tree, differentiated
from accumax._xla.eager import split_arrays
from accumax._xla.sharding import explicit_axes
from accumax._xla.shards import literals, mixes_examples
from accumax._xla.switch import is_plain

Run = Callable[[Objective, Inputs, int, Tree, Tree], Tree]


def per_device(
    run: Run, objective: Objective, inputs: Inputs, size: int, params: Tree, state: Tree
) -> Tree:
    """`run(objective, inputs, size, params, state)`, on each device's share where that is safe."""
    leaves = jax.tree.leaves(inputs.batch)
    if (
        objective.axis_name
        or objective.has_state
        or is_plain()
        or not leaves
        or not explicit_axes(jax.typeof(leaves[0]))
    ):
        return run(objective, inputs, size, params, state)
    split = Split(inputs.batch, size, objective.batch_axis)
    places = jax.tree.leaves(split.axes)
    specs = {jax.typeof(x).sharding.spec[axis] for x, axis in zip(leaves, places, strict=True)}
    axes = tuple(jax.tree.leaves(specs.pop()))
    others, rebuild = split_arrays((inputs._replace(batch=None), params, state))
    sharded = any(explicit_axes(jax.typeof(x)) & set(axes) for x in others)

    if axes and not specs and not sharded and len(split.sizes) > 1:
        mesh = jax.typeof(leaves[0]).sharding.mesh
        local_size = split.size // math.prod(mesh.shape[axis] for axis in axes)
        local = dataclasses.replace(objective, axis_name=axes)

        def program(micro: Tree, inputs: Inputs, params: Tree) -> Any:
            def loss(params: Tree, micro: Tree) -> Tree:
                return objective(params, micro, inputs, inputs.key, None)[0]

            return jax.make_jaxpr(loss)(differentiated(params), micro).jaxpr

        whole = program(split.take(0, split.size), inputs, params)

        def on_device(batch: Tree, others: list[Any]) -> Tree:
            inputs, params, state = rebuild(others)
            part = program(
                Split(batch, local_size, objective.batch_axis).take(0, local_size), inputs, params
            )
            if objective.weight_fn is None and literals(part) == literals(whole):
                raise ValueError("The loss may divide by a size that is written into it.")
            return run(local, inputs._replace(batch=batch), local_size, params, state)

        in_specs = jax.tree.map(lambda axis: P(*[None] * axis, axes), split.axes), P()
        mapped = jax.shard_map(
            on_device, mesh=mesh, in_specs=in_specs, out_specs=P(), axis_names=set(axes)
        )
        # A loss that names these axes in a sharding of its own cannot be traced in here.
        with contextlib.suppress(Exception):
            if not mixes_examples(whole, frozenset(axes)):
                return mapped(inputs.batch, others)
    return run(objective, inputs, size, params, state)
