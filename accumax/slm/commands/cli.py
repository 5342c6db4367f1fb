"""The command line's options."""

# Loaded by the command that uses them, so that `--help` is quick.
__lazy_modules__ = [
    "accumax.slm.commands",
    "accumax.slm.commands.compare",
    "accumax.slm.commands.dry_run",
    "accumax.slm.data.files",
    "accumax.slm.description",
    "accumax.slm.train",
]

import dataclasses
import json
import math
import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import jax
import typer
from typer import Argument, Option

from accumax.slm.commands import cluster, inference
from accumax.slm.commands.compare import compare_runs
from accumax.slm.commands.dry_run import preview
from accumax.slm.data.files import Source as DataSource
from accumax.slm.description import Description
from accumax.slm.errors import Stopped, UserError, is_out_of_memory
from accumax.slm.terminal import Console, visible
from accumax.slm.train import trainer
from accumax.slm.train.settings import METHODS, Settings

_CACHE_BYTES = 10**9

app = typer.Typer(
    help="Train small language models with gradient accumulation.",
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _number(text: str, default: str) -> Any:
    return Option(help=text, show_default=default)


_DATA = "Text, JSONL, JSON, CSV, TSV or Parquet, gzipped or not, or a folder of such files."
Files = Annotated[list[Path] | None, Argument(help=f"{_DATA} With none: Python's help texts.")]
Validation = Annotated[
    list[Path] | None,
    Option(metavar="FILE", help="Data to validate on.", show_default="one example in 20"),
]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="FIELD=NAME",
        help="The column that holds a field, as in text=body or prompt=question. Repeat it.",
    ),
]
Model = Annotated[
    str, Argument(help="A Hugging Face name or folder, or a run's or an adapter's folder.")
]
Out = Annotated[Path | None, Option(help="A new folder.", show_default="under runs/")]
Source = Annotated[
    str | None,
    Option("--from", metavar="MODEL", help="Fine-tune this Llama or Qwen model: a name or folder."),
]
Lora = Annotated[
    int | None,
    Option(
        metavar="RANK", help="Freeze the --from model and train adapters of this rank, as in 16."
    ),
]
Steps = Annotated[int | None, _number("Updates.", "500; 100 with --from")]
Epochs = Annotated[float | None, Option(help="Passes over the data, in place of --steps.")]
BatchSize = Annotated[int | None, _number("Examples per update.", "16; 8 with --from")]
MicroBatchSize = Annotated[
    int | None,
    _number(
        "Examples at a time on a device.",
        "a quarter of the batch; with --from, as many as fill 256 or 512 tokens; "
        "on an accelerator, 8,192 tokens",
    ),
]
MaxMemory = Annotated[
    str | None, Option(metavar="SIZE", help="Pick the largest micro-batch that fits, as in 2.5GB.")
]
Context = Annotated[
    int | None,
    _number("Tokens per example.", "128; with --from, 256 for text and 2048 for a conversation"),
]
Rate = Annotated[
    float | None,
    _number("The peak rate.", "3e-3; 1e-4 with --from; 1e-3 with --lora; more for SGD"),
]
Decay = Annotated[float | None, _number("For AdamW and Muon.", "0.1")]
Clip = Annotated[float | None, _number("The gradient's largest norm; 0 for none.", "1 for Adam")]
Precision = Annotated[str | None, _number("Of products: auto, float32 or bfloat16.", "auto")]
Width = Annotated[int | None, _number("Of a new model.", "128")]
Layers = Annotated[int | None, _number("Of a new model.", "4")]
Seed = Annotated[int | None, _number("For the first weights and the data's order.", "0")]
TensorBoard = Annotated[
    bool | None, Option("--tensorboard", help="Also write the metrics for TensorBoard.")
]


def _options(context: typer.Context) -> dict[str, Any]:
    options = {k: v for k, v in context.params.items() if k in Settings.__dataclass_fields__}
    lists = {k: tuple(map(str, v)) for k, v in options.items() if isinstance(v, list | tuple)}
    return options | lists


def _settings(context: typer.Context, **changes: Any) -> Settings:
    options = _options(context) | changes
    settings = Settings.of(**options)
    if options["context"] is None and settings.source and Path(settings.source).is_dir():
        # A model that was trained from scratch has fewer positions than the default.
        positions = Description.read(settings.source).config.max_position_embeddings
        return dataclasses.replace(settings, context=min(settings.context, positions))
    return settings


@app.command()
def train(
    ctx: typer.Context,
    files: Files = None,
    out: Out = None,
    source: Source = None,
    lora: Lora = None,
    method: Annotated[str | None, _number(f"One of {', '.join(METHODS)}.", METHODS[0])] = None,
    validation: Validation = None,
    columns: Columns = None,
    steps: Steps = None,
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    micro_batch_size: MicroBatchSize = None,
    max_memory: MaxMemory = None,
    context: Context = None,
    learning_rate: Rate = None,
    weight_decay: Decay = None,
    clip: Clip = None,
    precision: Precision = None,
    width: Width = None,
    layers: Layers = None,
    seed: Seed = None,
    checkpoint_every: Annotated[int | None, _number("In updates.", "100; 25 with --from")] = None,
    tensorboard: TensorBoard = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show an example, the memory and the time; train nothing.")
    ] = False,
    resume: Annotated[
        Path | None,
        Option(metavar="DIR", help="Continue this run. A larger --steps or --epochs adds to it."),
    ] = None,
    changed_data: Annotated[
        bool, Option("--changed-data", help="With --resume: go on though the data has changed.")
    ] = False,
    coordinator: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="For several processes: a free port of process 0's host."),
    ] = None,
    processes: Annotated[int | None, Option(min=1, help="How many train together.")] = None,
    process_id: Annotated[int | None, Option(min=0, help="Which this is, from 0.")] = None,
    distributed: Annotated[
        bool, Option("--distributed", help="Let JAX find those three, from Slurm or a TPU pod.")
    ] = False,
) -> None:
    """Train a language model from scratch on bytes, or fine-tune one."""
    cluster.join(coordinator, processes, process_id, distributed)
    console = Console()
    console.quiet = cluster.has_joined() and jax.process_index() > 0
    if resume:
        if out or dry_run:
            raise UserError("--resume goes on in the run's folder. Leave out --out and --dry-run.")
        trainer.resume(resume, console, changed_data, **_options(ctx))
        return
    settings = _settings(ctx)
    if dry_run:
        preview(settings, console)
    else:
        trainer.train(settings, out, console)


@app.command()
def compare(
    ctx: typer.Context,
    files: Files = None,
    out: Out = None,
    source: Source = None,
    lora: Lora = None,
    method: Annotated[
        list[str] | None,
        _number(
            "Repeat it, or separate with commas.", "gated-adamw,adamw,mean-of-squares,gated-muon"
        ),
    ] = None,
    validation: Validation = None,
    columns: Columns = None,
    steps: Steps = None,
    epochs: Epochs = None,
    batch_size: BatchSize = None,
    micro_batch_size: MicroBatchSize = None,
    max_memory: MaxMemory = None,
    context: Context = None,
    learning_rate: Rate = None,
    weight_decay: Decay = None,
    clip: Clip = None,
    precision: Precision = None,
    width: Width = None,
    layers: Layers = None,
    seed: Seed = None,
    tensorboard: TensorBoard = None,
) -> None:
    """Train with several methods on the same batches: one table, one plot."""
    names = ",".join(method or ["gated-adamw,adamw,mean-of-squares,gated-muon"]).split(",")
    runs = [_settings(ctx, method=name) for name in dict.fromkeys(map(str.strip, names))]
    compare_runs(runs, out, Console())


@app.command()
def sample(
    model: Model,
    prompt: Annotated[str, Option(help="The text to continue.")] = "",
    chat: Annotated[bool, Option("--chat", help="Answer the prompt as a user's message.")] = False,
    max_tokens: Annotated[int, Option(min=1)] = 200,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0.8,
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    """Generate text."""
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise UserError("--prompt is not UTF-8 text. Set the terminal or the script to UTF-8.")
    if not math.isfinite(temperature):
        raise UserError(f"--temperature must be a number of 0 or more, not {temperature}.")
    options = {"chat": chat, "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    _print(("" if chat else prompt) + inference.sample(model, prompt, **options))


@app.command("eval")
def evaluate(
    model: Model,
    files: Annotated[list[Path], Argument(help=_DATA)],
    columns: Columns = None,
    context: Annotated[
        int | None, Option(min=1, help="Tokens per window.", show_default="the model's, up to 1024")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure the mean loss, in nats per predicted token."""
    source = DataSource(tuple(map(str, files)), tuple(columns or ()))
    result = inference.score(model, source, context, Console(stderr=True))
    words = "Loss {loss:.4f} nats per token, perplexity {perplexity:.2f}, over {tokens:,} tokens."
    _print(json.dumps(result) if as_json else words.format(**result))


@app.command()
def export(
    model: Model,
    out: Annotated[Path, Argument(help="A new folder.")],
    dtype: Annotated[Literal["bfloat16", "float32"], Option(help="Of the weights.")] = "bfloat16",
) -> None:
    """Write a model at half the size, rounded so that a fine-tune is kept. Merges an adapter."""
    inference.export(model, out, dtype)
    _print(f"The model is in {out}, in {dtype}.")


def _print(text: str) -> None:
    """Unlike a console, this leaves tabs as they are."""
    try:
        print(visible(text), flush=True)
    except BrokenPipeError:
        Console().on_broken_pipe()


def run(arguments: list[str]) -> int:
    """Runs a command and returns its exit status. Whatever a user can mend gets one line."""
    if jax.config.jax_compilation_cache_dir is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(cache / "accumax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        if jax.config.jax_compilation_cache_max_size == -1:
            jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    try:
        return app(arguments or ["--help"], prog_name="accumax", standalone_mode=False) or 0
    except Exception as error:
        message, status = _explained(error)
        message = visible(" ".join(message.splitlines()))
        if cluster.has_joined() and not isinstance(error, Stopped):  # All stop together on that.
            cluster.leave(error, message)
        if not message:
            raise
    print(message, file=sys.stderr)
    return status


def _explained(error: Exception) -> tuple[str, int]:
    """The line to print, which is empty for a fault of ours, and the exit status."""
    if isinstance(error, Stopped):
        return str(error), 128 + error.signal
    if isinstance(error, typer.TyperException):
        return f"error: {error.format_message()}", 2
    if isinstance(error, UserError | OSError):
        return f"error: {error}", 1
    if isinstance(error, MemoryError | jax.errors.JaxRuntimeError) and is_out_of_memory(error):
        return "error: memory ran out. Free some, or train with --max-memory.", 1
    return "", 1
