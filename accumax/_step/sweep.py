"""The pass over a batch: each micro-batch's forward and backward, summed into a buffer."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from accumax._methods.exact import Exact
from accumax._step.aux import Aux, weighted_mean
from accumax._step.objective import Inputs, Objective
from accumax._step.replicas import Replicas
from accumax._step.split import Split
from accumax._step.weights import Weights
from accumax._trees import (
    Scalar,
    Tree,
    differentiated,
    is_absent,
    ratio,
    scaled,
    select,
    zero_buffer,
    zero_unless,
)
from accumax._window.gradients import is_kept, read_gradients, template_of
from accumax._window.method import GATED, LINEAR, Call, Method
from accumax._xla.gates import when
from accumax._xla.refs import add_gradient, pull
from accumax._xla.sharding import pin_to_trip, typed_like
from accumax._xla.shards import collectives

# The method of a sweep whose sum goes to no window of ours.
ACCUMULATOR = Exact(name="accumulate", optimizer=optax.identity())


class Sums(NamedTuple):
    """What a sweep returns, summed over all replicas."""

    buffer: Tree
    optimizer: optax.OptState  # Only `lazy` runs its optimizer during the sweep.
    model_state: Tree
    weight: jax.Array  # What the buffer has gained, in the window's units.
    skipped: jax.Array
    metrics: dict[str, Any]


class _Carry(NamedTuple):
    buffer: Tree
    optimizer: optax.OptState
    model_state: Tree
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
        self.replicas = replicas = Replicas(objective.axis_name)
        self.split = Split(inputs.batch, size, objective.batch_axis)
        self.weights = Weights(objective, self.split, replicas)
        self.params, self.shapes = replicas.local(params), shapes
        self.trained = jax.tree.map(
            lambda b, p: b if is_absent(b) else p,
            shapes,
            differentiated(self.params),
            is_leaf=is_absent,
        )
        self.template = template_of(differentiated(params), params, shapes)

        # What a count of 1 is to the caller, and to the window.
        self.examples = 1 if objective.weight_fn else self.split.size
        self.worth = 1.0 if objective.weight_fn else self.split.size / examples
        self.total = self.worth * self.weights.total
        self.seed = 1.0 if inputs.scale is None else inputs.scale
        self.unit = self.worth * self.weights.unit / self.seed

        def aux_of(micro: Tree) -> Tree:
            return self._loss(self.trained, micro, 0, inputs.model_state)[1][0]

        found = self.split.example_axes(aux_of) if objective.has_aux else (None, [])
        self.aux = Aux(*found, objective.reduce_aux)
        self.in_step = bool(replicas.axes) and self._holds_collectives()

    def _loss(
        self, trained: Tree, micro: Tree, index: Any, model_state: Tree, example: Any = None
    ) -> tuple[list[jax.Array], tuple[Tree, Tree]]:
        params = jax.tree.map(
            lambda t, p: p if is_absent(t) else t,
            trained,
            differentiated(self.params),
            is_leaf=is_absent,
        )
        if (key := self.inputs.key) is not None:
            number = self.first_index * self.replicas.sum(1) + index
            key = jax.random.fold_in(key, self.replicas.index() * len(self.split.sizes) + number)
            key = key if example is None else jax.random.fold_in(key, example)
        loss, rest = self.objective(params, micro, self.inputs, key, model_state)
        # A loss that ends in `pmean` is the same on all replicas, but each seeds it for itself.
        return self.replicas.local(self.weights.match(loss)), rest

    def _holds_collectives(self) -> bool:
        """Whether the replicas must run each micro-batch together, as a gathered weight needs."""
        data = self.split.take(0, self.split.size), self.replicas.local(self.inputs.model_state)
        found = collectives(
            lambda trained, data: self._loss(trained, data[0], 0, data[1])[0],
            self.trained,
            data,
            self.replicas.axes,
        )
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
        optimizer: optax.OptState = None,
        *,
        skips: bool = False,
        mends: bool = True,
        measure_noise: bool = False,
        boost: Scalar = 1.0,
    ) -> Sums:
        """Adds each micro-gradient to `buffer`, at `boost` times its weight over `unit`."""
        self._check(method, measure_noise)
        replicas, weights, model_state = self.replicas, self.weights, self.inputs.model_state
        zero = jnp.zeros([], float)
        start = _Carry(
            replicas.start(buffer),
            optimizer,
            replicas.own_streams(model_state),
            *replicas.local((self.aux.first_totals(), (zero, zero) if measure_noise else None)),
        )
        factors = weights.factors(weights.counts)
        visit = partial(self._visit, method, skips, weights.counts, factors, None, boost)
        end, records = self.split.scan(visit, start)

        losses, kept = (jnp.concatenate(xs) for xs in zip(*(r[:2] for r in records), strict=True))
        counts = jnp.where(kept[:, None], weights.counts, 0)
        seen, skipped = replicas.sum((counts.sum(), jnp.sum(~kept, dtype=jnp.int32)))
        weight, total = seen, end.buffer
        if skips and mends and (method.kind in GATED or weights.several):
            # This buffer cannot be rescaled to the weight that is left. So if a micro-batch has
            # been dropped, a second pass raises the others to their true shares.
            again = partial(
                self._visit, method, False, counts, weights.factors(counts), factors, 1.0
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
            metrics["aux"] = self.aux.result(end.aux, rows, seen, self.split, replicas)
        busy = counts.sum() != 0
        if measure_noise:
            norm, count = replicas.from_first(busy, end.probe)
            metrics |= {"micro_grad_norm": norm, "micro_weight": count * self.examples}
        model_state = replicas.merge_state(end.model_state, model_state, busy)
        total = replicas.finish(total, buffer)
        return Sums(total, end.optimizer, model_state, self.worth * weight, skipped, metrics)

    def _check(self, method: Method, measure_noise: bool) -> None:
        whole = (
            "`per_example`" if self.objective.per_example
            else "`measure_noise`" if measure_noise
            else None if method.kind in LINEAR
            else method.name
        )  # fmt: skip
        if whole and (self.in_step or self.weights.several):
            cause = "holds collectives" if self.in_step else "has several counts"
            raise ValueError(
                f"{whole} needs each micro-batch's own gradient, which a loss that {cause} does "
                "not give. Leave it out, or use `accumax.accumulate`."
            )

    def _visit(
        self,
        method: Method,
        skips: bool,
        counts: jax.Array,
        factors: jax.Array,
        added: jax.Array | None,
        boost: Scalar,
        carry: _Carry,
        index: Any,
        micro: Tree,
    ) -> tuple[_Carry, _Record]:
        """One micro-batch. If it has been `added` at other factors before, only the rest is."""
        replicas, count = self.replicas, counts[index]
        filled = count.sum() != 0
        size = jax.tree.leaves(micro)[0].shape[jax.tree.leaves(self.split.axes)[0]]
        blank = _Record(0 * count, filled | True, self.aux.blank_rows(size, self.split.size))
        may_be_empty = self.objective.weight_fn is not None or added is not None
        data = micro
        if self.in_step and may_be_empty:
            # A replica with nothing to add must still join the collectives. It runs another's data
            # at no weight, since its own would give NaN.
            data = select(filled, micro, replicas.local(replicas.from_first(filled, micro)))

        def work(both: tuple[_Carry, _Record]) -> tuple[_Carry, _Record]:
            old = both[0]
            factor = 1.0 if self.weights.even and added is None else factors[index]
            losses, (aux, model_state), add = self._backward(method, skips, old, data, index, count)
            before = None if added is None else added[index]
            buffer, optimizer, kept = add(factor, before, boost)
            counted = filled & kept
            new = _Carry(
                buffer,
                optimizer,
                select(counted, model_state, old.model_state),
                self.aux.add(old.aux, aux, jnp.where(kept, count.sum(), 0), counted),
                old.probe,
            )
            if old.probe is not None:
                new = self._probe(new, counted, count[0], factors[index, 0])
            record = _Record(jnp.stack(losses).astype(float), kept | ~filled, self.aux.rows(aux))
            return typed_like((new, record), both)

        def forward_only(both: tuple[_Carry, _Record]) -> tuple[_Carry, _Record]:
            old, record = both
            aux = self._loss(self.trained, micro, index, old.model_state)[1][0]
            totals = self.aux.add(old.aux, aux, 0 * count.sum(), ~filled)
            rows = select(filled, record.rows, self.aux.rows(aux))
            return old._replace(aux=totals), record._replace(rows=rows)

        both = carry, replicas.local(blank)
        if not may_be_empty:
            return work(both)
        together: Callable[..., Any] = replicas.any if self.in_step else lambda flag: flag
        # An empty micro-batch is left out, since even a seed of 0 would spread its NaN.
        both = when(together(filled), work, both)
        if self.aux.needs_every_example and added is None:
            both = when(together(~filled), forward_only, both)
        return both

    def _backward(
        self, method: Method, skips: bool, carry: _Carry, micro: Tree, index: Any, count: jax.Array
    ) -> tuple[list[jax.Array], tuple[Tree, Tree], Callable[..., Any]]:
        """Runs the forward pass. Also returns the function that adds its gradient to the carry's."""
        trained = pin_to_trip(self.trained, index) if self.split.count > 1 else self.trained
        if self.objective.per_example:
            losses, rest, own = self._per_example(trained, micro, index)
        else:
            loss = partial(self._loss, micro=micro, index=index, model_state=carry.model_state)
            losses, backward, rest = jax.vjp(loss, trained, has_aux=True)

        def into(buffer: Tree, seeds: list[Any], factor: Scalar) -> Tree:
            if not self.weights.several:
                return add_gradient(buffer, backward, losses, seeds, factor)
            # A term with no count is 0/0, and must be left out of the backward pass. So where one
            # is missing, each of the others gets a pass of its own, from the same forward pass.
            present = self.replicas.any(count != 0) if self.in_step else count != 0
            choices = [(present.all(), seeds)] + [
                (present[t] & ~present.all(), [s if i == t else None for i, s in enumerate(seeds)])
                for t in range(len(seeds))
            ]
            for gate, chosen in choices:
                buffer = when(
                    gate, lambda b, s=chosen: add_gradient(b, backward, losses, s, factor), buffer
                )  # type: ignore[misc]
            return buffer

        def add(factors: Any, before: Any, boost: Scalar) -> tuple[Tree, Tree, jax.Array]:
            seeds, factor = self._seeds(factors if before is None else factors - before, boost)
            whole = skips or method.kind not in LINEAR or self.objective.per_example
            if not whole:
                return into(carry.buffer, seeds, factor), carry.optimizer, jnp.array(True)
            if self.objective.per_example:
                grads = scaled(self.seed, own)
            elif self.weights.several:
                grads = into(zero_buffer(trained), seeds, 1.0)
            else:
                grads = read_gradients(pull(backward, losses, seeds), self.shapes)
            kept = jnp.array(True)
            if skips:
                kept = is_kept(grads, count.sum())
                kept = ~self.replicas.any(~kept) if self.in_step else kept
                grads, factor = zero_unless(kept, (grads, jnp.asarray(factor, float)))
            call = Call(self.params, self.template, {"value": losses[0]})
            if before is None or method.kind in LINEAR:
                return *method.add(carry.buffer, carry.optimizer, grads, factor, call), kept
            new, old = (method.terms(grads, f[0]) for f in (factors, before))
            return optax.tree.add(carry.buffer, optax.tree.sub(new, old)), carry.optimizer, kept

        return losses, rest, add

    def _seeds(self, factors: Any, boost: Scalar) -> tuple[list[Any], Scalar]:
        """Each term's seed, and one factor for the gradient that they give."""
        if isinstance(factors, float):
            factors, factor = [1.0], factors * boost
        elif self.weights.several:
            factors, factor = ratio(factors, factors.max()), factors.max() * boost
        else:
            factors, factor = [1.0], factors[0] * boost
        if self.in_step:  # The backward pass sums over replicas, so their weights must go in first.
            return [self.seed * f * factor for f in factors], 1.0
        return [self.seed * f for f in factors], factor

    def _per_example(
        self, trained: Tree, micro: Tree, index: Any
    ) -> tuple[list[jax.Array], tuple[Tree, Tree], Tree]:
        """The micro-batch's loss and aux, and the mean of its examples' changed gradients."""
        change, axes = self.objective.per_example, self.split.axes
        assert change is not None

        def one(example: Tree, number: jax.Array) -> Tree:
            batch = jax.tree.map(jnp.expand_dims, example, axes)
            loss = partial(self._loss, micro=batch, index=index, model_state=None, example=number)
            losses, backward, (aux, _) = jax.vjp(loss, trained, has_aux=True)
            grads = read_gradients(pull(backward, losses, [self.seed]), self.shapes)
            weight = self.weights.of(batch)[0] if self.objective.weight_fn else 1.0
            return losses, aux, change(scaled(1 / self.seed, grads)), jnp.asarray(weight, float)

        def numbered(example: Tree) -> Tree:
            return one(example, lax.axis_index("example"))

        losses, aux, grads, weights = jax.vmap(numbered, (axes,), axis_name="example")(micro)
        losses, grads = jax.tree.map(lambda x: weighted_mean(x, weights), (losses, grads))
        return losses, (self.aux.of_examples(aux, weights), None), grads

    def _probe(self, carry: _Carry, counted: jax.Array, count: Any, factor: Any) -> _Carry:
        """Reads the first micro-gradient's norm from the buffer, which holds nothing else yet."""

        def read(_: Tree) -> Tree:
            return optax.tree.norm(carry.buffer) / (factor * self.seed), count

        return carry._replace(probe=when(counted & (carry.probe[1] == 0), read, carry.probe))
