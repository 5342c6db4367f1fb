"""A batch's micro-batches: what each weighs, and the loss on it."""

from functools import cached_property
from typing import Any

import jax

from accumax._step.objective import Inputs, Objective
from accumax._step.outputs import Aux
from accumax._step.replicas import Replicas
from accumax._step.split import Split
from accumax._step.weights import Weights
from accumax._trees import Scalar, Tree, differentiated, is_absent
from accumax._window.gradients import check_structure
from accumax._xla.graph import Graph
from accumax._xla.shards import collectives


class Parts:
    """One batch, split and weighed.

    Args:
        objective: The loss.
        params: Where to take its gradient.
        inputs: The batch and the other arguments.
        size: Examples in a micro-batch.
        shapes: A buffer, whose absent leaves mark the parameters that need no gradient.
        examples: Without `weight_fn`, how many examples weigh 1 in the window.
        first_index: The number of the first micro-batch, for its key.
    """

    def __init__(
        self,
        objective: Objective,
        params: Tree,
        inputs: Inputs,
        size: int,
        shapes: Tree,
        examples: Scalar = 1.0,
        first_index: jax.Array | int = 0,
    ) -> None:
        self.objective, self.inputs, self.first_index = objective, inputs, first_index
        self.replicas = replicas = Replicas(objective.axis_name).of_data(inputs.batch, params)
        self.split = Split(inputs.batch, size, objective.batch_axis)
        self.weights = Weights(objective, self.split, replicas)
        self.params = replicas.local(params)
        check_structure(shapes, differentiated(params), "parameters")
        self.statistics = replicas.local(inputs.statistics)
        self.trained = jax.tree.map(
            lambda b, p: b if is_absent(b) else p,
            shapes,
            differentiated(self.params),
            is_leaf=is_absent,
        )
        # How many examples a count of 1 stands for, and what it weighs in the window.
        self.examples = 1 if objective.weight_fn else self.split.size
        self.count_weight = 1.0 if objective.weight_fn else self.split.size / examples
        self.total = self.count_weight * self.weights.total
        self.unit = self.count_weight * self.weights.unit
        self.seed = 1.0 if inputs.scale is None else inputs.scale

    @cached_property
    def aux(self) -> Aux:
        def aux_of(micro: Tree) -> Tree:
            return self.outputs(micro, 0, self.inputs.model_state)[1][0]

        growth = self.split.growth(aux_of) if self.objective.has_aux else None
        return Aux(growth, self.objective.reduce_aux, weighted=bool(self.objective.weight_fn))

    def outputs(self, micro: Tree, index: Any, model_state: Tree) -> Any:
        return self.loss(self.trained, self.statistics, micro, index, model_state)

    def loss(
        self,
        trained: Tree,
        statistics: Tree,
        micro: Tree,
        index: Any,
        model_state: Tree,
        example: Any = None,
    ) -> tuple[list[jax.Array], tuple[Tree, Tree]]:
        params = jax.tree.map(
            lambda t, p: p if is_absent(t) else t,
            trained,
            differentiated(self.params),
            is_leaf=is_absent,
        )
        if (key := self.inputs.key) is not None:
            number = self.first_index * self.replicas.count + index
            key = jax.random.fold_in(key, self.replicas.index() * len(self.split.sizes) + number)
            key = key if example is None else jax.random.fold_in(key, example)
        loss, rest = self.objective(
            params, micro, self.inputs._replace(statistics=statistics), key, model_state
        )
        if len({*map(jax.tree.structure, (rest[1], model_state))}) > 1:
            raise ValueError(
                "With `has_state`, the step needs `model_state=`, and the loss must return a state "
                f"like it. It got {jax.tree.structure(model_state)}, and returned "
                f"{jax.tree.structure(rest[1])}."
            )
        # A loss that ends in `pmean` is the same on all replicas, but each seeds it for itself.
        return self.replicas.local(self.weights.match(loss)), rest

    @cached_property
    def in_step(self) -> bool:
        """Whether the replicas must run each micro-batch together, as a gathered weight needs."""
        if not self.replicas.axes:
            return False
        data = self.split.take(0, self.split.size), self.replicas.local(self.inputs.model_state)
        graph = Graph.of(lambda data: self.outputs(data[0], 0, data[1])[0], data)
        found = collectives(graph, jax.tree.leaves(graph.inputs), self.replicas.axes)
        if "data" in found and self.objective.weight_fn:
            raise ValueError(
                "The loss combines data across replicas, as `lax.pmean` does, but with `weight_fn` "
                "each replica's mean has a weight of its own. Return the replica's own mean: the "
                "step combines them."
            )
        if "parameters" in found and not self.replicas.tracks_shards:
            raise ValueError(
                "The loss gathers parameters across replicas, but under `check_vma=False` a shard "
                "cannot be told from a copy. Leave `check_vma` on in `jax.shard_map`."
            )
        return bool(found)

    def anywhere(self, flag: jax.Array) -> jax.Array:
        """A replica's own flag, or any replica's if they must all do the same."""
        return self.replicas.any(flag) if self.in_step else flag
