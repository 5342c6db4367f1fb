"""The mean loss of a model on a corpus."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
from flax import nnx
from jax.sharding import NamedSharding

from accumax.slm import packing
from accumax.slm.data.corpus import Corpus
from accumax.slm.model import Compute, Llama
from accumax.slm.packing import Batch
from accumax.slm.train import machine, placement
from accumax.slm.train.engine import Places, places_of, summed_on_devices

_PACKED_AT_ONCE, _ROW = 32, 512


@jax.jit(static_argnums=(0, 1))
def _summed_loss(
    graph: nnx.GraphDef[Llama], places: Places, params: Any, batch: Batch
) -> jax.Array:
    compute = Compute(is_accelerated=machine.is_accelerated())
    return summed_on_devices(nnx.merge(graph, params), batch, compute, places)


def evaluate(
    llama: Llama, corpus: Corpus, indices: Sequence[int], rows: int, sharding: NamedSharding
) -> tuple[float, int]:
    """Nats per counted token over the examples at `indices`; and those tokens.

    Text is taken `rows` windows at a time, and conversations a packed row for each device.
    """
    (graph, params), places = nnx.split(llama), places_of(llama, sharding.mesh)
    if corpus.conversations:
        batches = _packed(corpus, indices, sharding.num_devices)
    else:
        batches = _groups(corpus, indices, rows)
    total, tokens = 0.0, 0
    for batch in batches:
        sent = jax.tree.map(lambda x: placement.put(x, sharding), batch)
        total += float(_summed_loss(graph, places, params, sent))
        tokens += int(batch.counted.sum())
    return total / tokens, tokens


def _groups(corpus: Corpus, indices: Sequence[int], size: int) -> Iterator[Batch]:
    for start in range(0, len(indices), size):
        yield corpus.batch(indices[start : start + size], size)


def _packed(corpus: Corpus, indices: Sequence[int], devices: int) -> Iterator[Batch]:
    mean, longest = corpus.lengths
    widths = packing.row_widths(min(_ROW, mean * len(indices)), longest)
    for examples in _groups(corpus, indices, _PACKED_AT_ONCE * devices):
        packed = packing.pack(examples, widths)
        for start in range(0, packed.counted.any(1).sum(), devices):
            yield jax.tree.map(lambda x, start=start: x[start : start + devices], packed)
