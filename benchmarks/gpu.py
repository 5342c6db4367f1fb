"""Runs on one GPU of 80 GB. The trainer's models have random weights, so nothing is downloaded."""

import concurrent.futures
import dataclasses
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import steps
from transformer import WIDE

from accumax.slm import weights
from accumax.slm.catalog import Role, weights_of
from accumax.slm.data.byte_tokenizer import byte_tokenizer_files
from accumax.slm.description import Description
from benchmarks import harness as h
from benchmarks import trainer
from benchmarks.accelerator import SHAPES

UPDATES = 6


def _on_a_gpu(section):
    @functools.wraps(section)
    def run():
        return section() if jax.default_backend() == "gpu" else print("Skipped: there is no GPU.")

    return run


@_on_a_gpu
def window():
    """Milliseconds for a window, and bytes per parameter: K = 8, with bfloat16 products."""
    rivals = {
        "`MultiSteps`": ("MultiSteps", "gated_adamw"),
        "`optax.microbatch`": ("microbatch", "gated_adamw"),
        "`make_step`": ("make_step", "gated_adamw"),
        "`tx.update`": ("streaming", "gated_adamw"),
    }
    small = dataclasses.replace(steps.STACKED, products="bfloat16")
    listed = dataclasses.replace(WIDE, stacked=False, layers=4, remat=False)
    h.header("Parameters", "Layers", "Tokens a micro-batch", *rivals)
    for model, examples in ((small, 1), (small, 16), (WIDE, 1), (WIDE, 8), (listed, 1)):
        problem = steps.K, model.loss, model.random(), h.tokens(steps.K * examples, 512)
        with concurrent.futures.ThreadPoolExecutor() as pool:  # Compiling takes most of the time.
            built = [pool.submit(h.contender, *rival, *problem) for rival in rivals.values()]
        count, cells = h.size(model.shapes()), []
        for contender in (future.result() for future in built):
            (seconds,) = h.race(contender.run, seconds=0.5, rounds=3)
            contender.carry = None  # The GPU holds one at a time.
            cells.append(f"{h.ms(seconds)} ms, {contender.bytes / count:.1f}")
        h.row(
            f"{count / 1e6:,.0f}M", "stacked" if model.stacked else "listed", examples * 512, *cells
        )


def _write_model(config, folder):
    """In bfloat16, with a tokenizer of bytes."""
    description = Description(
        byte_tokenizer_files() | {"config.json": json.dumps(config.to_json())}
    )
    pool = (0.02 * np.random.default_rng(0).standard_normal(2**22 + 1)).astype(jnp.bfloat16)
    tensors = {}
    for weight in weights_of(config).values():
        values = np.ones_like(pool) if weight.role is Role.SCALE else pool
        value = np.resize(values, weight.shape(config)[weight.in_layers :])
        tensors |= dict.fromkeys(weight.tensors(config), value)
    description.write(folder)
    weights.write_tensors(tensors, folder / "model.safetensors")
    return description


def _race(shape, make_data, options, peers, environment=None):
    """A row for the trainer with `options`, and one for each of PyTorch's further options."""
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        data = make_data(_write_model(SHAPES[shape], model))
        file, validation = trainer.write_data(data, Path(scratch))
        ours = [sys.executable, "-m", "benchmarks.first_updates", UPDATES, "train", file]
        runs = {"accumax": [*ours, "--from", model, "--validation", validation, "--steps", 1000]}
        if peers and (peer := trainer.peer_command()):
            theirs = [*peer, "train", model, file, "--precision", "bfloat16", "--steps", UPDATES]
            runs |= {name: theirs + more.split() for name, more in peers.items()}
        for name, command in runs.items():
            with tempfile.TemporaryDirectory() as out:
                printed = subprocess.check_output(
                    [*map(str, command), *options.split(), "--out", out],
                    env=os.environ
                    | {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
                    | (environment or {}),
                    text=True,
                )
            lines = [json.loads(line) for line in printed.splitlines()[-UPDATES:]]
            speed, peak = trainer.tokens_per_second(lines), lines[-1]["device_bytes"]
            h.row(shape, name, f"{speed:,.0f}", f"{peak / 1e9:.1f}")


def _text(_):
    return trainer.TEXT


def _header():
    h.header("Shape", "Run", "Tokens/s", "Peak on the GPU, GB")


@_on_a_gpu
def text():
    """Full fine-tunes on 16 × 2,048 tokens an update, 4 windows a micro-batch."""
    _header()
    for shape in ("SmolLM2-135M", "SmolLM2-1.7B"):
        options = "--batch-size 16 --micro-batch-size 4 --context 2048"
        _race(shape, _text, options, {"PyTorch": "", "`torch.compile`": "--compile"})


@_on_a_gpu
def chats():
    """A full fine-tune on chats of 100 to 900 tokens, 64 an update. Only answers' tokens count."""
    lengths = np.linspace(100, 900, 64 * UPDATES + 1, dtype=int)
    make_data = functools.partial(trainer.conversations, lengths=lengths)
    _header()
    _race("SmolLM2-1.7B", make_data, "--batch-size 64", {"PyTorch": "--micro-batch-size 8"})


@_on_a_gpu
def eight_billion():
    """A full fine-tune with `--method compact-adamw`, on 4 × 2,048 tokens an update."""
    options = "--method compact-adamw --batch-size 4 --micro-batch-size 1 --remat --context 2048"
    _header()
    _race("Llama 3 8B", _text, options, {}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.95"})
