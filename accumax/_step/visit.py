"""One micro-batch's forward and backward pass, and the addition of its gradient."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from accumax._step.forward import Forward, PerExample
from accumax._step.parts import Parts
from accumax._step.split import batch_size
from accumax._trees import Tree, differentiated, select, widened
from accumax._window.gradients import is_kept, template_of
from accumax._window.method import Call, Method
from accumax._xla.addition import Addition
from accumax._xla.carried import note_whole
from accumax._xla.gates import Gate, when
from accumax._xla.sharding import anew_each_trip, typed_like


class Carry(NamedTuple):
    buffer: Tree
    model_state: Tree
    statistics: Tree
    aux: list[Any]
    probe: Tree  # The norm of the first micro-gradient, and its count.


class Record(NamedTuple):
    """What is noted of each micro-batch."""

    losses: jax.Array
    kept: jax.Array
    rows: list[Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    """One pass over all micro-batches."""

    parts: Parts
    method: Method
    counts: jax.Array
    factors: Any  # What each micro-batch's terms are to count for in the buffer. None is all 1.
    earlier: jax.Array | None = None  # What an earlier pass has added them at.
    skips: bool = False
    salt: Any = 0

    def visit(self, carry: Carry, index: Any, micro: Tree) -> tuple[Carry, Record]:
        parts = self.parts
        replicas, count = parts.replicas, self.counts[index]
        filled = count.sum() != 0
        size = batch_size(micro, parts.split.axes)
        blank = Record(0 * count, filled | True, parts.aux.blank_rows(size))
        may_be_empty = parts.objective.weight_fn is not None or self.earlier is not None
        wanted = parts.anywhere(filled) if may_be_empty else True
        data = micro
        if parts.in_step and may_be_empty:
            # A replica with nothing to add must still join the collectives. It runs another's data
            # at no weight, since its own would give NaN.
            data = select(filled, micro, replicas.local(replicas.from_first(filled, micro)))

        def work(both: tuple[Carry, Record]) -> tuple[Carry, Record]:
            old = both[0]
            forward = self._forward(data, index, old.model_state, count)
            buffer, kept = self._add(forward, old.buffer, index, wanted)
            counted = filled & kept
            shown = counted if parts.in_step else kept | ~filled  # Whether the aux is its own.
            peaks = jax.tree.map(jnp.maximum, old.statistics, forward.statistics)
            new = Carry(
                buffer,
                select(counted, forward.model_state, old.model_state),
                select(counted, peaks, old.statistics),
                parts.aux.add(old.aux, forward.aux, jnp.where(kept, count.sum(), 0), size * shown),
                old.probe,
            )
            if old.probe is not None:
                new = self._probe(
                    new, counted, count[0], 1 if self.factors is None else self.factors[index, 0]
                )
            losses = jnp.stack(forward.losses).astype(float)
            return typed_like(
                (new, Record(losses, kept | ~filled, parts.aux.rows(forward.aux))), both
            )

        def aux_only(both: tuple[Carry, Record]) -> tuple[Carry, Record]:
            old, record = both
            aux = parts.outputs(micro, index, old.model_state)[1][0]
            totals = parts.aux.add(old.aux, aux, 0 * count.sum(), size * ~filled)
            rows = select(filled, record.rows, parts.aux.rows(aux))
            return old._replace(aux=totals), record._replace(rows=rows)

        both = carry, replicas.local(blank)
        if not may_be_empty:
            return work(both)
        # A CPU leaves an empty micro-batch out. An accelerator's host would wait at every such
        # branch, so there it runs, and its gradient is added as zeros.
        runs = lax.platform_dependent(cpu=lambda: wanted, default=lambda: jnp.ones_like(wanted))
        both = when(runs, work, both)
        if parts.aux.needs_every_example and self.earlier is None:
            both = when(parts.anywhere(~filled) if parts.in_step else ~runs, aux_only, both)
        return both

    def _forward(self, micro: Tree, index: Any, model_state: Tree, count: jax.Array) -> Any:
        parts = self.parts
        trained = anew_each_trip(parts.trained, index) if parts.split.count > 1 else parts.trained
        loss = partial(parts.loss, index=index, model_state=model_state)
        if parts.objective.per_example:
            return PerExample(
                loss,
                trained,
                parts.statistics,
                micro,
                parts.seed,
                parts.weights,
                parts.aux,
                parts.objective,
            )
        present = parts.anywhere(count != 0) if parts.weights.several else None
        return Forward(
            loss, trained, parts.statistics, micro, parts.seed, present, weighs_first=parts.in_step
        )

    def _add(self, forward: Any, buffer: Tree, index: Any, keep: Gate) -> tuple[Tree, jax.Array]:
        """Adds a micro-batch's gradient. Also says whether it was kept."""
        parts, method, kept = self.parts, self.method, jnp.array(True)
        factors = 1.0 if self.factors is None else self.factors[index]
        if method.adds_parts and not self.skips and not parts.objective.per_example:
            earlier = 0.0 if self.earlier is None else self.earlier[index]
            return forward.add_to(buffer, factors - earlier, keep, self.salt + index), kept

        why = (
            "`skip_nonfinite`"
            if self.skips
            else "`per_example`"
            if method.adds_parts
            else method.name
        )
        note_whole(parts.trained, lambda _: f"{why} needs each micro-gradient whole")
        grads, factor = forward.gradient(factors)
        template = template_of(differentiated(parts.params), parts.params, parts.trained)
        call = Call(parts.params, template, {"value": forward.losses[0]})
        if self.skips:
            kept = ~parts.anywhere(~is_kept(grads, self.counts[index].sum()))
            keep = kept & keep
        add = Addition(factor, keep, self.salt + index)
        if self.earlier is not None:
            return method.reweigh(buffer, grads, self.earlier[index, 0], add, call), kept
        return method.add(buffer, grads, add, call), kept

    def _probe(self, carry: Carry, counted: jax.Array, count: Any, factor: Any) -> Carry:
        """Reads the first micro-gradient's norm from the buffer, which holds nothing else yet."""

        def read(_: Tree) -> Tree:
            return optax.tree.norm(widened(carry.buffer)) / factor, count

        return carry._replace(probe=when(counted & (carry.probe[1] == 0), read, carry.probe))
