"""The command line beside PyTorch with transformers, each as a whole process."""

import json
import os
import pydoc_data.topics
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from accumax.slm.config import Config
from accumax.slm.model import Compute
from accumax.slm.train import machine
from benchmarks import harness as h

MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M", 10
TEXT = "\n".join(pydoc_data.topics.topics.values())
OURS = [sys.executable, "-m", "accumax"]
TORCH_PYTHON = sys.executable


def _peer():
    probe = subprocess.run([TORCH_PYTHON, "-c", "import torch, transformers"], capture_output=True)
    if probe.returncode:
        print("PyTorch is left out: install torch and transformers, or pass --torch-python.\n")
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


def training():
    """Fine-tuning SmolLM2-135M, K = 4 micro-batches of 256 tokens. The median of three rounds."""
    peer = _peer()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (text := folder / "text.txt").write_text(TEXT, "utf-8")
        train = [*OURS, "train", text, "--from", MODEL, "--batch-size", 4, "--steps", STEPS]
        runs = {
            f"accumax {options}".strip(): lambda out, o=options: [*train, *o.split(), "--out", out]
            for options in ("", "--max-memory 2.2GB", "--precision float32")
        }
        for dtype in ("bfloat16", "float32") if peer else ():
            runs[f"PyTorch {dtype}"] = lambda out, dtype=dtype: [
                *peer, "train", MODEL, text, dtype, STEPS, out / "metrics.jsonl"
            ]  # fmt: skip
        results = {name: [] for name in runs}
        for _ in range(3):
            for number, (name, command) in enumerate(runs.items()):
                with tempfile.TemporaryDirectory() as out:
                    metrics = Path(out) / "metrics.jsonl"
                    _, peak, first = _measure(command(Path(out)), folder / str(number), metrics)
                    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
                speed = statistics.median(line["tokens_per_second"] for line in lines[1:])
                results[name].append((speed, peak, first, lines[-1].get("val_loss")))

    h.header("Run", "Tokens/s (range)", "Peak, GB", "First update, s (cached)", "Validation loss")
    for name, rounds in results.items():
        speeds, peaks, firsts, losses = zip(*rounds, strict=True)
        h.row(
            name,
            f"{statistics.median(speeds):.0f} ({min(speeds):.0f}–{max(speeds):.0f})",
            f"{max(peaks) / 1e9:.2f}",
            f"{firsts[0]:.0f} ({min(firsts[1:]):.0f})",
            f"{losses[0]:.4f}" if losses[0] else "",
        )


def inference():
    """Seconds and peak GB of a whole command on SmolLM2-135M in float32, on its second run."""
    peer = _peer()
    h.header("Job", "accumax", "PyTorch")
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {}
        for count in (20, 400):
            prompt = "Once upon a time"
            options = ["--prompt", prompt, "--temperature", 0, "--max-tokens", count]
            jobs[f"`sample`, {count} tokens"] = ["sample", MODEL, *options], [prompt, count]
        for size in (1000, 60_000):
            (text := Path(scratch) / f"{size}.txt").write_text(TEXT[:size], "utf-8")
            jobs[f"`eval`, {size // 1000} kB"] = ["eval", MODEL, text], [text]
        for name, (ours, theirs) in jobs.items():
            commands = [OURS + ours] + ([peer + ours[:2] + theirs] if peer else [])
            results = [
                [_measure(c, Path(scratch) / "cache") for _ in range(2)][1] for c in commands
            ]
            h.row(name, *(f"{seconds:.1f} s, {peak / 1e9:.2f} GB" for seconds, peak, _ in results))


def precision():
    """The speed of bfloat16 products over float32's, and what `--precision auto` picks."""
    h.header("Width", "Tokens a micro-batch", "Speed-up", "auto")
    tx = h.METHODS["gated_adamw"][0](4)
    for width in (64, 256, 768):
        config = Config(256, width, 3 * width, 4, width // 32, width // 64, 32)
        for examples, context in ((1, 16), (4, 128)):
            steps = []
            for dtype in ("float32", "bfloat16"):
                params, loss = h.language_model(config, Compute(dtype))
                steps.append(h.fused(tx, loss, params, h.tokens(4 * examples, context)))
            wide, narrow = h.race(*(step.run for step in steps), seconds=1)
            choice = machine.faster_precision(width)
            h.row(width, examples * context, f"{wide / narrow:.2f}×", choice)
