"""What SmolLM2-135M learns with bfloat16 products, beside float32: `python -m benchmarks.learning`.

It takes a text file, such as Tiny Shakespeare. The chats are pairs of its paragraphs.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import accumax
from accumax.slm import packing, weights
from accumax.slm.data.tokenizer import Tokenizer
from accumax.slm.description import Description
from accumax.slm.model import Compute
from accumax.slm.train import methods
from accumax.slm.train.settings import Settings
from benchmarks import harness as h
from benchmarks.trainer import CHAT_MODEL, MODEL

CONTEXT = 256


def windows(tokenizer, text):
    ids = tokenizer.encode([text])[0]
    for start in range(0, len(ids) - CONTEXT - 1, CONTEXT):
        yield ids[start : start + CONTEXT + 1], np.ones(CONTEXT + 1, bool)


def chats(tokenizer, text):
    paragraphs = text.split("\n\n")
    for question, answer in zip(paragraphs[::2], paragraphs[1::2], strict=False):
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        ids, counted, _ = tokenizer.encode_chat(messages)
        if 40 <= len(ids) <= 250:
            yield tuple(np.pad(x, (0, CONTEXT + 1 - len(ids))) for x in (ids, counted))


def rows(examples):
    ids, counted = map(np.stack, zip(*examples, strict=True))
    return packing.pack(packing.Batch(ids[:, :-1], ids[:, 1:], counted[:, 1:]), [CONTEXT])


def validation_losses(model, training, held_out, steps, size, dtype):
    """Before and after `steps` updates on `size` examples, with the trainer's default optimizer."""
    graph, params = nnx.split(weights.load_model(model, Description.read(model).config))

    def mean_loss(params, batch, dtype=dtype):
        llama, how = nnx.merge(graph, params), (Compute(dtype), batch.counted, batch.layout)
        return llama.token_losses(batch.inputs, batch.targets, *how).sum() / batch.counted.sum()

    validate = jax.jit(lambda params: mean_loss(params, rows(held_out), "float32"))
    tx = methods.optimizer(Settings.of(source=model, steps=steps), size)
    step = accumax.make_step(mean_loss, tx, micro_batch_size=1, weight_fn=lambda b: b.counted.sum())
    step, before, state = jax.jit(step, donate_argnums=(0, 1)), validate(params), tx.init(params)
    for start in range(0, steps * size, size):
        params, state, _ = step(params, state, rows(training[start : start + size]))
    return float(before), float(validate(params))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    text = parser.parse_args().file.read_text("utf-8")
    h.header("Data", "Updates", "Examples an update", "Before", "float32", "bfloat16", "Gain kept")
    for model, cut, held, sizes in ((MODEL, windows, 8, (4, 1)), (CHAT_MODEL, chats, 32, (8, 2))):
        examples = list(cut(Tokenizer(Description.read(model)), text))
        examples = [examples[i] for i in np.random.default_rng(0).permutation(len(examples))]
        for steps, size in zip((10, 100), sizes, strict=True):
            (before, wide), (_, narrow) = (
                validation_losses(model, examples[held:], examples[:held], steps, size, dtype)
                for dtype in ("float32", "bfloat16")
            )
            losses = (f"{loss:.4f}" for loss in (before, wide, narrow))
            h.row(cut.__name__, steps, size, *losses, f"{(before - narrow) / (before - wide):.1%}")


if __name__ == "__main__":
    main()
