"""The mean loss of a model on a corpus."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx
from jax.sharding import NamedSharding

from accumax.slm.data.corpus import Batch, Corpus
from accumax.slm.model import Compute, Llama
from accumax.slm.train.engine import summed_loss


@jax.jit(static_argnums=0)
def _summed_loss(graph: nnx.GraphDef[Llama], params: Any, batch: Batch) -> jax.Array:
    return summed_loss(nnx.merge(graph, params), batch, Compute())


def evaluate(
    llama: Llama, corpus: Corpus, indices: Sequence[int], rows: int, sharding: NamedSharding
) -> tuple[float, int]:
    """Nats per counted token over the examples at `indices`, `rows` at a time; and those tokens."""
    graph, params = nnx.split(llama)
    total, tokens = 0.0, 0
    for start in range(0, len(indices), rows):
        batch = corpus.batch(indices[start : start + rows], rows)
        total += float(_summed_loss(graph, params, jax.device_put(batch, sharding)))
        tokens += int(batch.counted.sum())
    return total / tokens, tokens
