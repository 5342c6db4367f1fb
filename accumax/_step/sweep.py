"""The pass over a batch: each micro-batch's forward and backward, summed into a buffer."""

from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from accumax._step.forward import Forward, PerExample
from accumax._step.objective import Inputs, Objective
from accumax._step.outputs import Aux, Rules
from accumax._step.replicas import Replicas
from accumax._step.split import Split, batch_size
from accumax._step.weights import Weights
from accumax._trees import Scalar, Tree, differentiated, is_absent, select, widened
from accumax._window.gradients import check_structure, is_kept, template_of
from accumax._window.method import Call, Method
from accumax._xla.addition import Addition
from accumax._xla.carried import note_whole
from accumax._xla.gates import Gate, when
from accumax._xla.graph import Graph
from accumax._xla.sharding import anew_each_trip, typed_like
from accumax._xla.shards import collectives


class Sums(NamedTuple):
    """What a sweep returns, summed over all replicas."""

    buffer: Tree
    model_state: Tree
    weight: jax.Array  # What the buffer has gained, in the window's units.
    skipped: jax.Array
    metrics: dict[str, Any]
    rules: Rules  # Those of the aux.
    statistics: Tree  # The largest gradient of each.


class _Pass(NamedTuple):
    """One pass over all micro-batches."""

    method: Method
    counts: jax.Array
    factors: Any  # What each micro-batch's terms are to count for in the buffer. None is all 1.
    earlier: jax.Array | None = None  # What an earlier pass has added them at.
    skips: bool = False
    salt: Any = 0


class _Carry(NamedTuple):
    buffer: Tree
    model_state: Tree
    statistics: Tree
    aux: list[Any]
    probe: Tree  # The norm of the first micro-gradient, and its count.


class _Record(NamedTuple):
    """What is noted of each micro-batch."""

    losses: jax.Array
    kept: jax.Array
    rows: list[Any]


class Sweep:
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
            return self._outputs(micro, 0, self.inputs.model_state)[1][0]

        growth = self.split.growth(aux_of) if self.objective.has_aux else None
        return Aux(growth, self.objective.reduce_aux, weighted=bool(self.objective.weight_fn))

    def _outputs(self, micro: Tree, index: Any, model_state: Tree) -> Any:
        return self._loss(self.trained, self.statistics, micro, index, model_state)

    def _loss(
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
        graph = Graph.of(lambda data: self._outputs(data[0], 0, data[1])[0], data)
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

    def run(
        self,
        method: Method,
        buffer: Tree,
        *,
        skips: bool = False,
        measure_noise: bool = False,
        unit: Any = None,
        salt: Any = 0,
    ) -> Sums:
        """Adds each micro-gradient to `buffer`, at its weight over the window's `unit`.

        With `skips`, non-finite ones are dropped. If the batch is a whole window, whose unit is the
        sweep's own, the others then make up for them.
        """
        self._check(method, measure_noise)
        replicas, weights, model_state = self.replicas, self.weights, self.inputs.model_state
        zero = jnp.zeros([], float)
        start = _Carry(
            replicas.start(buffer, self.trained),
            replicas.own_streams(model_state),
            optax.tree.zeros_like(self.statistics),
            *replicas.local((self.aux.first_totals(), (zero, zero) if measure_noise else None)),
        )
        factors = weights.factors(weights.counts) * (1 if unit is None else self.unit / unit)
        is_plain = weights.even and unit is None
        first = _Pass(method, weights.counts, None if is_plain else factors, None, skips, salt)
        end, records = self.split.scan(partial(self._visit, first), start)

        losses, kept = (jnp.concatenate(xs) for xs in zip(*(r[:2] for r in records), strict=True))
        counts = jnp.where(kept[:, None], weights.counts, 0)
        seen, skipped = replicas.sum((counts.sum(), jnp.sum(~kept, dtype=jnp.int32)))
        weight, total = seen, end.buffer
        if skips and unit is None and (weights.several or not method.rescales):
            # This buffer cannot be rescaled to the weight that is left. So if a micro-batch has
            # been dropped, a second pass raises the others to their true shares.
            again = partial(
                self._visit, _Pass(method, counts, weights.factors(counts), factors, salt=~salt)
            )
            total = when(
                skipped > 0,
                lambda total: self.split.scan(again, start._replace(buffer=total))[0].buffer,
                total,
            )
            weight = jnp.where(seen != 0, weights.total, 0)

        loss, terms = weights.means(losses, counts)
        metrics = {"loss": loss, "weight": seen * self.examples}
        metrics |= {} if terms is None else {"terms": terms}
        if self.objective.has_aux:
            rows = [record.rows for record in records]
            examples = replicas.sum(jnp.sum(kept * jnp.array(self.split.sizes, float)))
            metrics["aux"] = self.aux.result(end.aux, rows, (seen, examples), self.split, replicas)
        busy = counts.sum() != 0
        if measure_noise:
            norm, count = replicas.from_first(busy, end.probe)
            metrics |= {"micro_grad_norm": norm, "micro_weight": count * self.examples}
        model_state = replicas.merge_state(end.model_state, model_state, busy)
        total = replicas.finish(total, buffer)
        peaks = select(
            seen != 0, replicas.combine(lax.pmax, end.statistics), self.inputs.statistics
        )
        return Sums(
            total, model_state, self.count_weight * weight, skipped, metrics, self.aux.rules, peaks
        )

    def _check(self, method: Method, measure_noise: bool) -> None:
        whole = None if method.adds_parts else method.name
        whole = "`measure_noise`" if measure_noise else whole
        whole = "`per_example`" if self.objective.per_example else whole
        if (self.in_step or self.weights.several) and whole:
            cause = "holds collectives" if self.in_step else "has several counts"
            raise ValueError(
                f"{whole} needs each micro-batch's own gradient, which a loss that {cause} does "
                "not give. Leave it out, or use `accumax.accumulate`."
            )

    def _visit(self, run: _Pass, carry: _Carry, index: Any, micro: Tree) -> tuple[_Carry, _Record]:
        """One micro-batch."""
        replicas, count = self.replicas, run.counts[index]
        filled = count.sum() != 0
        size = batch_size(micro, self.split.axes)
        blank = _Record(0 * count, filled | True, self.aux.blank_rows(size))
        may_be_empty = self.objective.weight_fn is not None or run.earlier is not None
        wanted = self._anywhere(filled) if may_be_empty else True
        data = micro
        if self.in_step and may_be_empty:
            # A replica with nothing to add must still join the collectives. It runs another's data
            # at no weight, since its own would give NaN.
            data = select(filled, micro, replicas.local(replicas.from_first(filled, micro)))

        def work(both: tuple[_Carry, _Record]) -> tuple[_Carry, _Record]:
            old = both[0]
            forward = self._forward(data, index, old.model_state, count)
            buffer, kept = self._add(run, forward, old.buffer, index, wanted)
            counted = filled & kept
            shown = counted if self.in_step else kept | ~filled  # Whether the aux is its own.
            peaks = jax.tree.map(jnp.maximum, old.statistics, forward.statistics)
            new = _Carry(
                buffer,
                select(counted, forward.model_state, old.model_state),
                select(counted, peaks, old.statistics),
                self.aux.add(old.aux, forward.aux, jnp.where(kept, count.sum(), 0), size * shown),
                old.probe,
            )
            if old.probe is not None:
                new = self._probe(
                    new, counted, count[0], 1 if run.factors is None else run.factors[index, 0]
                )
            losses = jnp.stack(forward.losses).astype(float)
            return typed_like(
                (new, _Record(losses, kept | ~filled, self.aux.rows(forward.aux))), both
            )

        def aux_only(both: tuple[_Carry, _Record]) -> tuple[_Carry, _Record]:
            old, record = both
            aux = self._outputs(micro, index, old.model_state)[1][0]
            totals = self.aux.add(old.aux, aux, 0 * count.sum(), size * ~filled)
            rows = select(filled, record.rows, self.aux.rows(aux))
            return old._replace(aux=totals), record._replace(rows=rows)

        both = carry, replicas.local(blank)
        if not may_be_empty:
            return work(both)
        # A CPU leaves an empty micro-batch out. An accelerator's host would wait at every such
        # branch, so there it runs, and its gradient is added as zeros.
        runs = lax.platform_dependent(cpu=lambda: wanted, default=lambda: jnp.ones_like(wanted))
        both = when(runs, work, both)
        if self.aux.needs_every_example and run.earlier is None:
            both = when(self._anywhere(~filled) if self.in_step else ~runs, aux_only, both)
        return both

    def _anywhere(self, flag: jax.Array) -> jax.Array:
        """A replica's own flag, or any replica's if they must all do the same."""
        return self.replicas.any(flag) if self.in_step else flag

    def _forward(self, micro: Tree, index: Any, model_state: Tree, count: jax.Array) -> Any:
        trained = anew_each_trip(self.trained, index) if self.split.count > 1 else self.trained
        loss = partial(self._loss, index=index, model_state=model_state)
        if self.objective.per_example:
            return PerExample(
                loss,
                trained,
                self.statistics,
                micro,
                self.seed,
                self.weights,
                self.aux,
                self.objective,
            )
        present = self._anywhere(count != 0) if self.weights.several else None
        return Forward(
            loss, trained, self.statistics, micro, self.seed, present, weighs_first=self.in_step
        )

    def _add(
        self, run: _Pass, forward: Any, buffer: Tree, index: Any, keep: Gate
    ) -> tuple[Tree, jax.Array]:
        """Adds a micro-batch's gradient. Also says whether it was kept."""
        method, kept = run.method, jnp.array(True)
        factors = 1.0 if run.factors is None else run.factors[index]
        if method.adds_parts and not run.skips and not self.objective.per_example:
            earlier = 0.0 if run.earlier is None else run.earlier[index]
            return forward.add_to(buffer, factors - earlier, keep, run.salt + index), kept

        why = (
            "`skip_nonfinite`"
            if run.skips
            else "`per_example`"
            if method.adds_parts
            else method.name
        )
        note_whole(self.trained, lambda _: f"{why} needs each micro-gradient whole")
        grads, factor = forward.gradient(factors)
        template = template_of(differentiated(self.params), self.params, self.trained)
        call = Call(self.params, template, {"value": forward.losses[0]})
        if run.skips:
            kept = ~self._anywhere(~is_kept(grads, run.counts[index].sum()))
            keep = kept & keep
        add = Addition(factor, keep, run.salt + index)
        if run.earlier is not None:
            return method.reweigh(buffer, grads, run.earlier[index, 0], add, call), kept
        return method.add(buffer, grads, add, call), kept

    def _probe(self, carry: _Carry, counted: jax.Array, count: Any, factor: Any) -> _Carry:
        """Reads the first micro-gradient's norm from the buffer, which holds nothing else yet."""

        def read(_: Tree) -> Tree:
            return optax.tree.norm(widened(carry.buffer)) / factor, count

        return carry._replace(probe=when(counted & (carry.probe[1] == 0), read, carry.probe))
