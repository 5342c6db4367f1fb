"""Sampling from a saved model, evaluating it and exporting it."""

import concurrent.futures
import math
from pathlib import Path
from typing import Any

import jax
from rich.console import Console

from accumax.slm import adapters, sampling, weights
from accumax.slm.data.files import Source
from accumax.slm.data.tokenizer import Tokenizer
from accumax.slm.description import Description, is_adapter
from accumax.slm.errors import UserError
from accumax.slm.model import Llama
from accumax.slm.train.evaluation import evaluate
from accumax.slm.train.job import check_context, read_data
from accumax.slm.train.placement import data_sharding
from accumax.slm.train.settings import CHAT_CONTEXT


def _describe(model: str) -> Description:
    return adapters.Saved(Path(model)).description if is_adapter(model) else Description.read(model)


def _load(model: str, description: Description, *, widen: bool = True) -> Llama:
    if is_adapter(model):
        return adapters.Saved(Path(model)).load(description.config, widen=widen)
    return weights.Stored(model, description.config).load(widen=widen)


def export(model: str, out: Path, dtype: str) -> None:
    if out.exists():
        raise UserError(f"{out} already exists. Name a new folder.")
    description = _describe(model)
    llama = _load(model, description, widen=False)
    out.parent.mkdir(parents=True, exist_ok=True)
    weights.save_model(llama, description, out, dtype)


def sample(model: str, prompt: str, **options: Any) -> str:
    description = _describe(model)
    # Importing transformers takes over a second, in which another core can read the weights.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        tokenizer = pool.submit(Tokenizer, description)
        llama = _load(model, description)
    return sampling.complete(llama, tokenizer.result(), prompt, **options)


def score(model: str, source: Source, context: int | None, console: Console) -> dict[str, Any]:
    """The float32 loss over every token of the files, in windows of `context`."""
    description = _describe(model)
    config = description.config
    chat_context = context or CHAT_CONTEXT
    context = context or min(config.max_position_embeddings, 1024)
    check_context(context, config)
    with read_data([source], description, context, chat_context, None, console) as (corpus,):
        examples = range(corpus.count(partial=True))
        if not examples:
            remedy = corpus.describe_cuts() or "Give more text."
            raise UserError(f"There is no token to predict. {remedy}")
        for remark in filter(None, [source.describe_unknown(), corpus.describe_cuts()]):
            console.print(remark)
        corpus.context = min(context, corpus.tokens)  # A short file needs no padding.
        devices = min(jax.device_count(), len(examples))
        rows = devices * min(max(1024 // context, 1), math.ceil(len(examples) / devices))
        with console.status("Evaluating"):
            llama = _load(model, description)
            loss, tokens = evaluate(llama, corpus, examples, rows, data_sharding(devices))
    if not loss < 700:
        raise UserError(f"The loss of {model} is {loss}, so its weights are broken.")
    return {"loss": loss, "perplexity": math.exp(loss), "tokens": tokens, "context": context}
