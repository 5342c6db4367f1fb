"""What a run would do, without running it."""

import dataclasses
import datetime
import itertools
import statistics
import time
from pathlib import Path

import jax
from rich.console import Console
from rich.text import Text

from accumax.slm.data.tokenizer import Tokenizer
from accumax.slm.terminal import visible
from accumax.slm.train import machine
from accumax.slm.train.engine import Engine
from accumax.slm.train.job import Job, describe
from accumax.slm.train.settings import Settings


def preview(settings: Settings, console: Console) -> None:
    """Shows what a run would do, and writes nothing."""
    with Job.prepare(settings, describe(settings), Path.cwd(), console) as job:
        console.print(job.summary())
        with console.status("Timing"):  # Before the tokenizer is in memory, as in a run.
            seconds = _seconds_per_step(job)
        machine.release_memory()

        tokenizer = Tokenizer(job.description)
        inputs, targets, counted = (x[0] for x in job.examples(0)[:3])
        length = counted.nonzero()[0][-1] + 1
        pairs = [(inputs[0], False), *zip(targets[:length], counted, strict=False)]
        example, ids, shown = Text(), [], 0
        for counts, group in itertools.groupby(pairs, lambda pair: pair[1]):
            # From the start, since some tokenizers drop a space in front of what they decode.
            ids += [token for token, _ in group]
            whole = tokenizer.decode(ids)
            text, shown = visible(whole[shown:]), len(whole)
            example.append(f"⟦{text}⟧" if counts else text, "green" if counts else "dim")
        console.print(
            "\nThe first example. The loss counts what is ⟦in brackets⟧:", example, sep="\n"
        )

        steps = job.settings.steps
        total = datetime.timedelta(seconds=round(seconds * steps))
        console.print(
            f"\nExpected time: {total} for {steps} steps of {seconds:.2g} s, "
            "besides validation and checkpoints."
        )


def _seconds_per_step(job: Job) -> float:
    """Times a window of at most four micro-batches, and scales it up."""
    engine = job.engine
    if engine.k > 4:
        shorter = 4 * engine.micro_batch_size * engine.devices
        settings = dataclasses.replace(job.settings, batch_size=shorter, examples=None)
        engine = Engine(engine.workload, settings)
    _ = engine.compiled
    job, whole = dataclasses.replace(job, engine=engine), job.engine
    machine.release_memory()
    carry, times = engine.start(job.first_params()), []
    for step in range(3):
        # Packed batches differ in size. A short run has fewer than three.
        batch = job.batch(min(step, job.settings.steps - 1))
        started = time.perf_counter()
        carry = jax.block_until_ready(engine.update(carry[0], carry[1], batch, job.frozen))[:2]
        times.append(time.perf_counter() - started)
    return statistics.median(times) * whole.rows / engine.rows
