"""Everything that a run needs before its first update: model, data and compiled step."""

import contextlib
import dataclasses
import json
import pydoc_data.topics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flax import nnx
from rich.console import Console

from accumax.slm import weights
from accumax.slm.config import Config
from accumax.slm.data import files
from accumax.slm.data.corpus import Batch, Corpus, Split
from accumax.slm.data.tokenizer import BYTE_VOCABULARY, Tokenizer, byte_tokenizer_files
from accumax.slm.description import Description
from accumax.slm.errors import UserError
from accumax.slm.model import Llama
from accumax.slm.train import machine
from accumax.slm.train.engine import Engine, plan
from accumax.slm.train.evaluation import evaluate
from accumax.slm.train.settings import Settings, format_bytes


def describe(settings: Settings) -> Description:
    """The pretrained model's files, or those of a new model over bytes."""
    if settings.source:
        return Description.read(settings.source)
    assert settings.width and settings.layers
    heads = settings.width // 32
    config = Config(
        vocab_size=BYTE_VOCABULARY,
        hidden_size=settings.width,
        intermediate_size=3 * settings.width,
        num_hidden_layers=settings.layers,
        num_attention_heads=heads,
        num_key_value_heads=heads if heads % 2 else heads // 2,
        head_dim=32,
        max_position_embeddings=settings.context,
        tie_word_embeddings=True,
    )
    text = json.dumps(config.to_json() | {"bos_token_id": None, "eos_token_id": 256})
    return Description(byte_tokenizer_files() | {"config.json": text})


def read_corpus(
    paths: list[Path], tokenizer: Tokenizer, context: int, scratch: Path | None, console: Console
) -> Corpus:
    """With no path, the text of Python's own `help()`."""
    topics = dict.fromkeys(pydoc_data.topics.topics.values())
    pieces = files.read(paths) if paths else (files.Text(text, True, False) for text in topics)
    with console.status("Reading") as status:
        return Corpus(pieces, tokenizer, context, scratch, lambda n: status.update(f"{n:,} tokens"))


def check_context(context: int, config: Config) -> None:
    if context > config.max_position_embeddings:
        raise UserError(
            f"--context {context} is more than the model's {config.max_position_embeddings} "
            "positions. Lower it."
        )


@dataclasses.dataclass(frozen=True)
class Job:
    description: Description
    tokenizer: Tokenizer
    corpus: Corpus
    split: Split
    engine: Engine

    @classmethod
    @contextlib.contextmanager
    def prepare(
        cls,
        settings: Settings,
        description: Description,
        scratch: Path | None,
        console: Console,
    ) -> Iterator["Job"]:
        """Reads and checks all data, and compiles the step. It loads no weights."""
        check_context(settings.context, description.config)
        tokenizer = Tokenizer(description)
        paths = [Path(name) for name in settings.files]
        with read_corpus(paths, tokenizer, settings.context, scratch, console) as corpus:
            split = Split(corpus, held_out_tokens=2**12 if settings.source else 2**15)
            with console.status("Compiling"):
                engine = plan(description.config, settings, masked=corpus.conversations > 0)
                _ = engine.compiled
            yield cls(description, tokenizer, corpus, split, engine)

    @property
    def settings(self) -> Settings:
        return self.engine.settings

    def first_model(self) -> Llama:
        config, settings = self.description.config, self.settings
        if settings.source:
            return weights.load_model(settings.source, config)
        return Llama.random(config, settings.seed)

    def batch(self, step: int) -> Batch:
        indices = self.split.indices(step, self.settings.batch_size, self.settings.seed)
        return self.corpus.batch(indices, self.engine.rows)

    def validate(self, params: Any) -> float:
        """In float32 whatever the training precision, as the saved model runs."""
        engine, llama = self.engine, nnx.merge(self.engine.graph, params)
        rows = min(engine.micro_batch_size, len(self.split.held_out)) * engine.devices
        held_out = self.split.held_out
        machine.release_memory()
        loss, _ = evaluate(llama, self.corpus, held_out, rows, engine.sharding)
        machine.release_memory()
        return loss

    def summary(self) -> str:
        engine, settings, corpus = self.engine, self.settings, self.corpus
        devices = f" on each of {engine.devices} devices" if engine.devices > 1 else ""
        clip = f"clipped to norm {settings.clip:g}" if settings.clip else "not clipped"
        epochs = settings.steps * settings.batch_size / self.split.training
        lines = [
            f"Model    {settings.source or 'from scratch'}, {engine.parameters:,} parameters, "
            f"{settings.precision} products{', rematerialised' if settings.remat else ''}",
            f"Data     {corpus.tokens:,} tokens: {self.split.training:,} examples to train on "
            f"({epochs:.2g} epochs), {len(self.split.held_out):,} held out",
            f"Batch    {settings.batch_size} × {settings.context} tokens, as K = {engine.k} "
            f"micro-batches of {engine.micro_batch_size}{devices}",
            f"Method   {settings.method}, peak rate {settings.peak_rate:g}, {clip}",
            f"Memory   {format_bytes(engine.step_bytes)} a step; the optimizer's state is "
            f"{engine.state_bytes / engine.parameters:.1f} bytes per parameter",
        ]
        return "\n".join(filter(None, [*lines, corpus.losses()]))
