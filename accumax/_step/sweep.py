"""The sweep over a batch: its micro-gradients summed into a buffer, and its metrics."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from accumax._step.outputs import Rules
from accumax._step.parts import Parts
from accumax._step.visit import Carry, Pass
from accumax._trees import Tree, select
from accumax._window.method import Method
from accumax._xla.gates import when


class Sums(NamedTuple):
    """What a sweep returns, summed over all replicas."""

    buffer: Tree
    model_state: Tree
    weight: jax.Array  # What the buffer has gained, in the window's units.
    skipped: jax.Array
    metrics: dict[str, Any]
    rules: Rules  # Those of the aux.
    statistics: Tree  # The largest gradient of each.


class Sweep(Parts):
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
        start = Carry(
            replicas.start(buffer, self.trained),
            replicas.own_streams(model_state),
            optax.tree.zeros_like(self.statistics),
            *replicas.local((self.aux.first_totals(), (zero, zero) if measure_noise else None)),
        )
        factors = weights.factors(weights.counts) * (1 if unit is None else self.unit / unit)
        is_plain = weights.even and unit is None
        first = Pass(self, method, weights.counts, None if is_plain else factors, None, skips, salt)
        end, records = self.split.scan(first.visit, start)

        losses, kept = (jnp.concatenate(xs) for xs in zip(*(r[:2] for r in records), strict=True))
        counts = jnp.where(kept[:, None], weights.counts, 0)
        seen, skipped = replicas.sum((counts.sum(), jnp.sum(~kept, dtype=jnp.int32)))
        weight, total = seen, end.buffer
        if skips and unit is None and (weights.several or not method.rescales):
            # This buffer cannot be rescaled to the weight that is left. So if a micro-batch has
            # been dropped, a second pass raises the others to their true shares.
            again = Pass(self, method, counts, weights.factors(counts), factors, salt=~salt)
            total = when(
                skipped > 0,
                lambda total: self.split.scan(again.visit, start._replace(buffer=total))[0].buffer,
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
