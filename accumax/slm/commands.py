"""What the commands do besides training: the dry run, comparing, sampling and evaluating."""

import dataclasses
import datetime
import itertools
import math
import time
from pathlib import Path
from typing import Any

import jax
from rich.console import Console
from rich.table import Table
from rich.text import Text

from accumax.slm import hub, machine, plots, sampling, trainer
from accumax.slm.engine import Engine, data_sharding
from accumax.slm.errors import UserError
from accumax.slm.evaluation import evaluate
from accumax.slm.folder import claim
from accumax.slm.job import Job, check_context, describe, read_corpus
from accumax.slm.model import Compute
from accumax.slm.settings import Settings, format_bytes
from accumax.slm.tokenizer import Tokenizer


def dry_run(settings: Settings, console: Console) -> None:
    """Shows what a run would do, and writes nothing."""
    with Job.prepare(settings, describe(settings), Path.cwd(), console) as job:
        console.print(job.summary())
        inputs, targets, counted = (x[0] for x in job.batch(0))
        length = counted.nonzero()[0][-1] + 1
        pairs = [(inputs[0], False), *zip(targets[:length], counted, strict=False)]
        example = Text()
        for counts, group in itertools.groupby(pairs, lambda pair: pair[1]):
            text = job.tokenizer.decode([token for token, _ in group])
            example.append(f"⟦{text}⟧" if counts else text, "green" if counts else "dim")
        console.print(
            "\nThe first example. The loss counts what is ⟦in brackets⟧:", example, sep="\n"
        )

        with console.status("Timing"):
            seconds = _seconds_per_step(job)
        total = datetime.timedelta(seconds=round(seconds * settings.steps))
        console.print(
            f"\nExpected time: {total} for {settings.steps} steps of {seconds:.2g} s, "
            "besides validation and checkpoints."
        )


def _seconds_per_step(job: Job) -> float:
    """Times a window of at most four micro-batches, and scales it up."""
    engine = job.engine
    if engine.k > 4:
        shorter = 4 * engine.micro_batch_size * engine.devices
        settings = dataclasses.replace(job.settings, batch_size=shorter)
        engine = Engine(job.description.config, settings, job.corpus.conversations > 0)
    step, batch = engine.compiled, dataclasses.replace(job, engine=engine).batch(0)
    machine.release_memory()
    carry, times = engine.start(job.first_model()), []
    for _ in range(3):
        started = time.perf_counter()
        carry = jax.block_until_ready(step(*carry, batch))[:2]
        times.append(time.perf_counter() - started)
    return min(times) * job.engine.rows / engine.rows


def compare(runs: list[Settings], out: Path | None, console: Console) -> None:
    """Trains each in a folder of its own. Batches depend on the data and the seed, not the method."""
    out = claim(out, "compare")
    table = Table("method", "validation loss", "state bytes", "step memory", "tokens/s")
    histories = {}
    for settings in runs:
        with console.status(f"Training with {settings.method}"):
            result = trainer.train(settings, out / settings.method, Console(quiet=True))
        histories[settings.method] = result.history
        table.add_row(
            settings.method,
            f"{result.history[-1]['val_loss']:.4f}",
            f"{result.state_bytes:,}",
            format_bytes(result.step_bytes),
            f"{result.tokens_per_second:,.0f}",
        )
    plots.plot_curves(histories, out / "curves.png")
    console.print(table, f"The plot is {out / 'curves.png'}.")


def sample(model: str, prompt: str, **options: Any) -> str:
    description = hub.Description.read(model)
    llama = hub.load_model(model, description.config)
    return sampling.complete(llama, Tokenizer(description), prompt, **options)


def score(model: str, paths: list[Path], context: int | None, console: Console) -> dict[str, Any]:
    """The float32 loss over every token of the files, in windows of `context`."""
    description = hub.Description.read(model)
    config = description.config
    context = context or min(config.max_position_embeddings, 1024)
    check_context(context, config)
    with read_corpus(paths, Tokenizer(description), context, None, console) as corpus:
        examples = range(corpus.count(partial=True))
        if not examples:
            raise UserError(f"There is no token to predict. {corpus.losses() or 'Give more text.'}")
        if losses := corpus.losses():
            console.print(losses)
        devices = min(jax.device_count(), len(examples))
        rows = devices * min(max(1024 // context, 1), math.ceil(len(examples) / devices))
        with console.status("Evaluating"):
            llama = hub.load_model(model, config)
            loss, tokens = evaluate(
                llama, corpus, examples, rows, Compute(), data_sharding(devices)
            )
    if not loss < 700:
        raise UserError(f"The loss of {model} is {loss}, so its weights are broken.")
    return {"loss": loss, "perplexity": math.exp(loss), "tokens": tokens, "context": context}
