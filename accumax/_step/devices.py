"""`axis_name` under plain `jit`: each device sweeps its own share of the batch.

Left to `jit`, each micro-gradient is summed across the devices as soon as it exists. Here only the
sweep runs under a `shard_map`, so the gradient crosses once, and the optimizer sees whole arrays.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax

from accumax._step.objective import Inputs, Objective
from accumax._step.replicas import Replicas
from accumax._step.split import batch_axes, batch_size
from accumax._step.sweep import Sums, Sweep
from accumax._trees import Tree, is_absent
from accumax._window.method import Method
from accumax._xla.eager import split_arrays
from accumax._xla.mapping import divided_at, mesh_with, on_each_device


def sweep_of(objective: Objective, *args: Any) -> "Sweep | Mapped":
    """`Sweep(objective, *args)`, on each device if `axis_name` is no `shard_map`'s."""
    is_mapped = objective.axis_name and not Replicas.around(objective.axis_name).axes
    return Mapped(objective, *args) if is_mapped else Sweep(objective, *args)


class Mapped:
    """A `Sweep` of which each device does its share. It takes whole arrays, and returns them."""

    def __init__(
        self,
        objective: Objective,
        params: Tree,
        inputs: Inputs,
        size: int,
        shapes: Tree,
        *numbers: Any,
    ) -> None:
        self.objective, self.inputs, self.rest = objective, inputs, (params, numbers)
        self.axes = Replicas(objective.axis_name).axes
        self.mesh = mesh_with(self.axes, (inputs.batch, params))
        devices = math.prod(self.mesh.shape[axis] for axis in self.axes)
        if (examples := batch_size(inputs.batch, objective.batch_axis)) % devices:
            raise ValueError(
                f"A batch of {examples} cannot be shared by the {devices} devices of `axis_name`. "
                "Pad it to a multiple, and give the padding no weight with `weight_fn`."
            )
        self.size = math.ceil(size / devices)
        self.shapes = jax.tree.map(lambda x: x if is_absent(x) else 0, shapes, is_leaf=is_absent)
        self.unit, self.total = self._map(lambda sweep, *_: (None, (sweep.unit, sweep.total)))[1]

    def run(self, method: Method, buffer: Tree, **options: Any) -> Sums:
        def run(sweep: Sweep, buffer: Tree, options: Any) -> Any:
            sums = sweep.run(method, buffer, **options)
            return sums.buffer, sums._replace(buffer=None)

        buffer, sums = self._map(run, buffer, options)
        return sums._replace(buffer=buffer)

    def _map(self, fn: Callable[..., Any], buffer: Tree = None, options: Any = None) -> Any:
        batch, totals = self.inputs.batch, jax.tree.leaves(buffer)
        rest = self.inputs._replace(batch=None), self.rest, options
        arrays, rebuild = split_arrays((buffer, batch, rest))
        places = [divided_at(total, self.axes) for total in totals]
        structure: Any = jax.tree.structure(batch)
        places += structure.flatten_up_to(batch_axes(batch, self.objective.batch_axis))
        places += [None] * (len(arrays) - len(places))

        def on_device(names: tuple[str, ...], arrays: list[Any]) -> Any:
            buffer, batch, (inputs, (params, numbers), options) = rebuild(arrays)
            objective = dataclasses.replace(self.objective, axis_name=names)
            inputs = inputs._replace(batch=batch)
            sweep = Sweep(objective, params, inputs, self.size, self.shapes, *numbers)
            buffer, results = fn(sweep, buffer, options)
            return jax.tree.leaves(buffer), results

        new, results = on_each_device(on_device, self.mesh, self.axes, arrays, places, len(totals))
        return jax.tree.unflatten(jax.tree.structure(buffer), new), results
