"""What SmolLM2-135M learns in each storage, beside float32: `python -m benchmarks.learning`.

It takes a text file, such as Tiny Shakespeare. The chats are pairs of its paragraphs.
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import accumax
from accumax.slm import packing, storage, weights
from accumax.slm.catalog import is_multiplied
from accumax.slm.data.tokenizer import Tokenizer
from accumax.slm.description import Description
from accumax.slm.model import Compute
from accumax.slm.train import methods
from accumax.slm.train.settings import Settings
from benchmarks import harness as h
from benchmarks.trainer import CHAT_MODEL, MODEL

CONTEXT = 256
STORAGES = {
    "float32": {"precision": "float32"},
    "bfloat16": {"precision": "bfloat16"},
    "compact-adamw": {"precision": "bfloat16", "method": "compact-adamw"},
    "6 bytes": {"precision": "bfloat16"},
}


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


def six_bytes(settings, k):
    """The trainer's AdamW in the library's smallest storage, for which it has no `--method`."""
    mask = lambda tree: jax.tree.map_with_path(lambda path, _: is_multiplied(path), tree)  # noqa: E731
    rate, decay = methods.schedule(settings), settings.weight_decay
    adamw = optax.adamw(rate, 0.9, 0.99, weight_decay=decay, mask=mask)
    pipeline = optax.chain(optax.clip_by_global_norm(settings.clip), adamw)
    stored = accumax.master_weights(accumax.pack_moments(pipeline, bits=16), bits=16)
    return accumax.accumulate(stored, k, accumulator_dtype=jnp.bfloat16)


def fine_tune(model, training, held_out, steps, size, name):
    """The validation loss before and after `steps` updates on `size` examples; a step's bytes."""
    settings = Settings.of(source=model, steps=steps, **STORAGES[name])
    graph, params = nnx.split(weights.load_model(model, Description.read(model).config))

    def mean_loss(params, batch, dtype=settings.precision):
        llama, how = nnx.merge(graph, params), (Compute(dtype), batch.counted, batch.layout)
        return llama.token_losses(batch.inputs, batch.targets, *how).sum() / batch.counted.sum()

    validate = functools.partial(jax.jit(mean_loss, static_argnames="dtype"), dtype="float32")
    before = validate(params, rows(held_out))
    if settings.has_master_weights:  # The model is stored in bfloat16, so this loses nothing.
        params = storage.narrowed(params)
    tx = (six_bytes if name == "6 bytes" else methods.optimizer)(settings, size)
    step = accumax.make_step(mean_loss, tx, micro_batch_size=1, weight_fn=lambda b: b.counted.sum())
    state = tx.init(params)
    step = (
        jax.jit(step, donate_argnums=(0, 1)).lower(params, state, rows(training[:size])).compile()
    )
    for start in range(0, steps * size, size):
        params, state, _ = step(params, state, rows(training[start : start + size]))
    after = validate(storage.whole_weights(params, state), rows(held_out))
    return float(before), float(after), accumax.step_memory(step)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--chats", action="store_true", help="on the Instruct model")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=2)
    options = parser.parse_args()
    model, cut, held = (CHAT_MODEL, chats, 32) if options.chats else (MODEL, windows, 8)
    examples = list(cut(Tokenizer(Description.read(model)), options.file.read_text("utf-8")))
    examples = [examples[i] for i in np.random.default_rng(0).permutation(len(examples))]
    run = model, examples[held:], examples[:held], options.steps, options.batch_size
    h.header("Storage", "Loss before", "After", "Gain kept", "A step, GB")
    gains = {}
    for name in STORAGES:
        before, after, size = fine_tune(*run, name)
        gains[name] = before - after
        kept = gains[name] / gains["float32"]
        h.row(name, f"{before:.4f}", f"{after:.4f}", f"{kept:.1%}", f"{size / 1e9:.2f}")


if __name__ == "__main__":
    main()
