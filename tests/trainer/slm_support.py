"""Tiny models and data for the trainer's tests, made on the spot."""

import contextlib
import json
import pydoc_data.topics
from pathlib import Path

import jax
import transformers  # noqa: F401  Until it is imported, each reading starts a process of its own.
from flax import nnx

from accumax.slm import lora, weights
from accumax.slm.config import Config
from accumax.slm.data.corpus import read_corpora
from accumax.slm.data.files import Source
from accumax.slm.data.tokenizer import Tokenizer
from accumax.slm.description import Description
from accumax.slm.model import Llama
from accumax.slm.train.job import describe
from accumax.slm.train.settings import Settings

TEXT = "".join(pydoc_data.topics.topics.values())[:20_000]
TINY = ("--width", 32, "--layers", 1, "--context", 32, "--batch-size", 8, "--precision", "float32")
BYTES = Tokenizer(describe(Settings.of()))


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


CHATS = [{"messages": chat(f"{i}?", "yes " * (1 + i % 5))} for i in range(40)]


def write(path, content):
    """Text, or a list of records as JSONL."""
    if isinstance(content, list):
        content = "".join(json.dumps(record) + "\n" for record in content)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(path)


@contextlib.contextmanager
def read(*paths, context=32, description=None, columns=()):
    source = Source(tuple(map(str, paths)), columns)
    with read_corpora([source], description or describe(Settings.of()), context) as (corpus,):
        yield corpus


def metrics(folder, name="loss"):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [record[name] for record in map(json.loads, lines) if name in record]


def tiny_model(**changes):
    """Its weights are large enough, and its norms uneven enough, that every part matters."""
    settings = {"max_position_embeddings": 512, "rope_theta": 100.0} | changes
    config = Config(259, 32, 48, 2, 4, 2, 16, **settings)
    graph, params = nnx.split(Llama.random(config, 0))
    noise = lambda p: p + 0.2 * jax.random.normal(jax.random.key(p.size), p.shape)  # noqa: E731
    return nnx.merge(graph, jax.tree.map(noise, params))


def saved_model(folder, **changes):
    llama = tiny_model(**changes)
    files = describe(Settings.of()).files | {"config.json": json.dumps(llama.config.to_json())}
    weights.save_model(llama, Description(files), folder)
    return llama


def adapted(llama):
    """`llama` with adapters of rank 4, as if they had been trained."""
    lora.attach(llama, 4, seed=0)
    for adapter in llama.layers.adapters.values():
        adapter.b.set_value(0.2 * jax.random.normal(jax.random.key(1), adapter.b.shape))
    return llama
