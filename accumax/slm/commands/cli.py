"""The command line's options. Each command imports what it needs, so that `--help` is quick."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import jax
import typer
from rich.console import Console
from typer import Argument, Option

from accumax.slm.errors import Stopped, UserError
from accumax.slm.train.settings import METHODS, Settings

app = typer.Typer(
    help="Train small language models with gradient accumulation.",
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _number(text: str, default: str) -> Any:
    return Option(help=text, show_default=default)


Files = Annotated[
    list[Path] | None,
    Argument(
        help='UTF-8 text, or JSONL with "text" or "messages". With none: Python\'s help texts.'
    ),
]
Model = Annotated[str, Argument(help="A Hugging Face name or folder, or a run's folder.")]
Out = Annotated[Path | None, Option(help="A new folder.", show_default="under runs/")]
Source = Annotated[
    str | None,
    Option("--from", metavar="MODEL", help="Fine-tune this Llama model: a name or folder."),
]
Steps = Annotated[int | None, _number("Updates.", "500; 100 with --from")]
BatchSize = Annotated[int | None, _number("Examples per update.", "16; 8 with --from")]
MicroBatchSize = Annotated[
    int | None, _number("Examples at a time on a device.", "a quarter of the batch; 1 with --from")
]
MaxMemory = Annotated[
    str | None, Option(metavar="SIZE", help="Pick the largest micro-batch that fits, as in 2.5GB.")
]
Context = Annotated[int | None, _number("Tokens per example.", "128; 256 with --from")]
Rate = Annotated[float | None, _number("The peak rate.", "3e-3; 1e-4 with --from; more for SGD")]
Decay = Annotated[float | None, _number("For AdamW and Muon.", "0.1")]
Clip = Annotated[float | None, _number("The gradient's largest norm; 0 for none.", "1 for Adam")]
Precision = Annotated[str | None, _number("Of products: auto, float32 or bfloat16.", "auto")]
Width = Annotated[int | None, _number("Of a new model.", "128")]
Layers = Annotated[int | None, _number("Of a new model.", "4")]
Seed = Annotated[int | None, _number("For the first weights and the data's order.", "0")]


def _console(stderr: bool = False) -> Console:
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=stderr)


def _settings(context: typer.Context, **changes: Any) -> Settings:
    options = {k: v for k, v in context.params.items() if k in Settings.__dataclass_fields__}
    return Settings.of(**options | {"files": tuple(map(str, options["files"] or ()))} | changes)


@app.command()
def train(
    ctx: typer.Context,
    files: Files = None,
    out: Out = None,
    source: Source = None,
    method: Annotated[str | None, _number(f"One of {', '.join(METHODS)}.", METHODS[0])] = None,
    steps: Steps = None,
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
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show an example, the memory and the time; train nothing.")
    ] = False,
    resume: Annotated[Path | None, Option(metavar="DIR", help="Continue this run.")] = None,
) -> None:
    """Train a language model from scratch on bytes, or fine-tune one."""
    given = [
        name
        for name, value in ctx.params.items()
        if value not in (None, (), []) and value is not False
    ]
    if resume and given != ["resume"]:
        raise UserError("--resume takes its files and options from the run, so give it alone.")
    settings = _settings(ctx)
    from accumax.slm.commands.dry_run import preview
    from accumax.slm.train import trainer

    if resume:
        trainer.resume(resume, _console())
    elif dry_run:
        preview(settings, _console())
    else:
        trainer.train(settings, out, _console())


@app.command()
def compare(
    ctx: typer.Context,
    files: Files = None,
    out: Out = None,
    source: Source = None,
    method: Annotated[
        list[str] | None,
        _number(
            "Repeat it, or separate with commas.", "gated-adamw,adamw,mean-of-squares,gated-muon"
        ),
    ] = None,
    steps: Steps = None,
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
) -> None:
    """Train with several methods on the same batches: one table, one plot."""
    names = ",".join(method or ["gated-adamw,adamw,mean-of-squares,gated-muon"]).split(",")
    runs = [_settings(ctx, method=name) for name in dict.fromkeys(map(str.strip, names))]
    from accumax.slm.commands.compare import compare_runs

    compare_runs(runs, out, _console())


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
    from accumax.slm.commands import inference

    options = {"chat": chat, "max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    print(("" if chat else prompt) + inference.sample(model, prompt, **options))


@app.command("eval")
def evaluate(
    model: Model,
    files: Annotated[list[Path], Argument(help='UTF-8 text, or JSONL with "text" or "messages".')],
    context: Annotated[
        int | None, Option(min=1, help="Tokens per window.", show_default="the model's, up to 1024")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure the mean loss, in nats per predicted token."""
    from accumax.slm.commands import inference

    result = inference.score(model, files, context, _console(stderr=True))
    words = "Loss {loss:.4f} nats per token, perplexity {perplexity:.2f}, over {tokens:,} tokens."
    print(json.dumps(result) if as_json else words.format(**result))


def run(arguments: list[str]) -> int:
    """Runs a command and returns its exit status. Whatever a user can mend gets one line."""
    if jax.config.jax_compilation_cache_dir is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(cache / "accumax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    try:
        return app(arguments or ["--help"], prog_name="accumax", standalone_mode=False) or 0
    except Stopped as stopped:
        message, status = str(stopped), 128 + stopped.signal
    except typer.TyperException as error:
        message, status = f"error: {error.format_message()}", 2
    except (UserError, OSError) as error:
        message, status = f"error: {error}", 1
    print(" ".join(message.splitlines()), file=sys.stderr)
    return status
