"""The command line beside PyTorch with transformers, each as a whole process."""

import dataclasses
import json
import os
import pydoc_data.topics
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from accumax.slm import ops, weights
from accumax.slm.config import Config
from accumax.slm.data.tokenizer import Tokenizer
from accumax.slm.description import Description
from accumax.slm.model import Compute, Llama
from accumax.slm.train import machine
from benchmarks import harness as h

MODEL, CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "\n".join(pydoc_data.topics.topics.values())
OURS = [sys.executable, "-m", "accumax"]
TORCH_PYTHON = sys.executable
ROUNDS = 3
PRECISION = None  # That which `auto` picks, which is PyTorch's faster one too.


def peer_command():
    modules = "import torch, transformers, peft"
    if subprocess.run([TORCH_PYTHON, "-c", modules], capture_output=True).returncode:
        print("PyTorch is left out: install torch, transformers and peft, or pass --torch-python.")
        return None
    return [TORCH_PYTHON, Path(__file__).with_name("torch_peer.py")]


def _measure(command, cache, metrics=None):
    """Seconds in all, peak bytes, and seconds until `metrics` has its first line."""
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
    started, first, peak = time.perf_counter(), None, 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), env=environment, **quiet) as process:
        while process.poll() is None:
            # Linux's own high-water mark. `ru_maxrss` would inherit this process's.
            for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
                peak = int(line.split()[1]) * 1024 if line.startswith("VmHWM") else peak
            if first is None and metrics and metrics.exists() and metrics.stat().st_size:
                first = time.perf_counter() - started
            time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"This failed: {' '.join(map(str, command))}")
    return time.perf_counter() - started, peak, first


def write_data(data, folder):
    """The training and the validation file, of a text or of a list of conversations."""
    if isinstance(data, str):
        file, text, held_out = folder / "data.txt", data[2000:], data[:2000]
    else:
        held_out, *rest = (json.dumps({"messages": messages}) for messages in data)
        file, text = folder / "data.jsonl", "\n".join(rest)
    file.write_text(text, "utf-8")
    (validation := file.with_stem("validation")).write_text(held_out, "utf-8")
    return file, validation


def _race(model, data, options, runs, rate, unit="Tokens/s"):
    """A table of `runs`: for each name, whether it is PyTorch's, and its further options.

    `rate(lines)` reads a run's metrics.
    """
    peer, results = peer_command(), {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        file, validation = write_data(data, folder)
        ours = [*OURS, "train", file, "--validation", validation, "--from", model]
        for _ in range(ROUNDS):
            for name, (theirs, more) in runs.items():
                if theirs and not peer:
                    continue
                with tempfile.TemporaryDirectory() as out:
                    command = [*peer, "train", model, file] if theirs else ours
                    command = [*command, *f"{options} {more}".split(), "--out", out]
                    metrics = Path(out) / "metrics.jsonl"
                    _, peak, first = _measure(command, folder / "cache", metrics)
                    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
                results.setdefault(name, []).append((rate(lines), peak, first))

    h.header("Run", f"{unit} (range)", "Peak, GB", "First update, s")
    for name, rounds in results.items():
        speeds, peaks, firsts = zip(*rounds, strict=True)
        speed = f"{statistics.median(speeds):.3g} ({min(speeds):.3g}–{max(speeds):.3g})"
        h.row(name, speed, f"{max(peaks) / 1e9:.2f}", f"{firsts[0]:.0f}")


def tokens_per_second(lines):
    """The first update also compiles in PyTorch, and so is left out if there are others."""
    return statistics.median(line["tokens_per_second"] for line in lines[1:] or lines)


def _precision():
    return PRECISION or machine.faster_precision()


def _runs(peer="PyTorch", compiled=False):
    option = f"--precision {_precision()}"
    runs = {f"accumax, {_precision()}": (False, option), peer: (True, option)}
    return runs | ({"`torch.compile`": (True, f"{option} --compile")} if compiled else {})


def _print_matrix_rate(context):
    """The speed of the model's largest product alone, and the tokens/s that it would allow."""
    config, dtype, repeats = h.SMOLLM2, _precision(), 20
    x, weight = jnp.ones((1024, 576), dtype), jnp.ones((1536, 576), dtype)

    def multiply(x, weight):  # In a loop, so that neither dispatch nor allocation is timed.
        def once(_, x):
            return x.at[0, 0].set(ops.product("td,ed->te", x, weight, dtype)[1, 0].astype(dtype))

        return jax.lax.fori_loop(0, repeats, once, x)

    multiply = jax.jit(multiply)
    (seconds,) = h.race(lambda: multiply(x, weight).block_until_ready(), seconds=2)
    rate = repeats * 2 * x.size * len(weight) / seconds
    # Six operations a weight, and for attention twelve a channel and earlier position.
    attention = 12 * config.num_hidden_layers * config.hidden_size * context / 2
    most = rate / (6 * h.size(h.language_model(config, abstract=True)[0]) + attention)
    print(f"Products alone run at {rate / 1e9:.0f} GFLOP/s, which allows {most:.0f} tokens/s.\n")


def training():
    """Fine-tuning SmolLM2-135M on text, 4 × 256 tokens an update."""
    _print_matrix_rate(256)
    _race(MODEL, TEXT, "--batch-size 4 --steps 5", _runs(compiled=True), tokens_per_second)


def chats():
    """SmolLM2-135M-Instruct on 40 chats of 40 to 250 tokens, 8 an update. Two thirds are answer."""
    _race_on_chats(np.linspace(40, 250, 41, dtype=int))


def long_chats():
    """The same with 24 chats, of which one has 1,000 tokens and one 2,000."""
    _race_on_chats([*np.linspace(40, 250, 23, dtype=int), 1000, 2000])


def conversations(description, lengths):
    """Of these lengths in tokens, shuffled but for the first. Two thirds are answer."""
    tokenizer = Tokenizer(description)
    ids = tokenizer.encode([" ".join(TEXT.split())])[0]

    def chat(question, answer):
        texts = map(tokenizer.decode, (question, answer))
        return [
            {"role": r, "content": t} for r, t in zip(("user", "assistant"), texts, strict=True)
        ]

    template = len(tokenizer.encode_chat(chat(ids[:1], ids[:1])).ids) - 2
    sizes = np.array([lengths[0], *np.random.default_rng(0).permutation(lengths[1:])]) - template
    parts = np.split(ids, sizes.cumsum())[:-1]
    return [chat(part[: len(part) // 3], part[len(part) // 3 :]) for part in parts]


def _race_on_chats(lengths):
    """One epoch on conversations of these lengths. The first, a short one, is held out."""
    data = conversations(Description.read(CHAT_MODEL), lengths)

    def rate(lines):
        return 8 * len(lines) / sum(line["weight"] / line["tokens_per_second"] for line in lines)

    options = f"--batch-size 8 --steps {len(data) // 8}"
    _race(CHAT_MODEL, data, options, _runs(), rate, "Conversations/s")


def lora():
    """SmolLM2-135M with adapters of rank 16 on all linear layers, 4 × 256 tokens an update."""
    _race(MODEL, TEXT, "--batch-size 4 --steps 5 --lora 16", _runs("peft"), tokens_per_second)


def long_contexts():
    """Fine-tuning SmolLM2-135M on one window of 2,048 tokens an update."""
    _print_matrix_rate(2048)
    options = "--batch-size 1 --steps 3 --context 2048"
    _race(MODEL, TEXT, options, _runs(compiled=True), tokens_per_second)


def compact():
    """Full fine-tunes with `--method compact-adamw`, 4 × 256 tokens an update."""
    for model in (MODEL, MODEL.replace("135M", "360M-Instruct")):
        runs = {model: (False, f"--method compact-adamw --precision {_precision()}")}
        _race(model, TEXT, "--batch-size 4 --steps 3", runs, tokens_per_second)
        print()


def prime_vocabulary():
    """A random model of SmolLM2-135M's shape with 49,157 tokens, 4 × 256 tokens an update."""
    files = Description.read(MODEL).files
    config = dataclasses.replace(h.SMOLLM2, vocab_size=49_157)
    description = Description(files | {"config.json": json.dumps(config.to_json())})
    with tempfile.TemporaryDirectory() as scratch:
        weights.save_model(Llama.random(config, 0), description, model := Path(scratch) / "model")
        _race(model, TEXT, "--batch-size 4 --steps 3", _runs(), tokens_per_second)


def inference():
    """Seconds and peak GB of a whole command on SmolLM2-135M in float32, on its second run."""
    peer = peer_command()
    h.header("Job", "accumax", "PyTorch")
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {}
        for count in (20, 200):
            options = ["--prompt", "Once upon a time", "--max-tokens", count]
            jobs[f"`sample`, {count} tokens"] = ["sample", MODEL, *options], ["--temperature", 0]
        for size in (1000, 15_000):
            (text := Path(scratch) / f"{size}.txt").write_text(TEXT[:size], "utf-8")
            jobs[f"`eval`, {size // 1000} kB"] = ["eval", MODEL, text], []
        for name, (job, ours) in jobs.items():
            commands = [OURS + job + ours] + ([peer + job] if peer else [])
            results = [
                [_measure(c, Path(scratch) / "cache") for _ in range(2)][1] for c in commands
            ]
            h.row(name, *(f"{seconds:.1f} s, {peak / 1e9:.2f} GB" for seconds, peak, _ in results))


def precision():
    """The speed of bfloat16 products over float32's, and what `--precision auto` picks."""
    print(f"`auto` picks {machine.faster_precision()}.\n")
    h.header("Width", "Tokens a micro-batch", "Speed-up")
    for width in (64, 256, 768):
        config = Config(256, width, 3 * width, 4, width // 32, width // 64, 32)
        for examples, context in ((1, 16), (4, 128)):
            steps = []
            for dtype in ("float32", "bfloat16"):
                params, loss = h.language_model(config, Compute(dtype))
                steps.append(
                    h.contender(
                        "make_step", "gated_adamw", 4, loss, params, h.tokens(4 * examples, context)
                    )
                )
            wide, narrow = h.race(*(step.run for step in steps), seconds=1)
            h.row(width, examples * context, f"{wide / narrow:.2f}×")
