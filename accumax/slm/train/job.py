"""Everything that a run needs before its first update: model, data and compiled step."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flax import nnx
from rich.console import Console

from accumax.slm import weights
from accumax.slm.config import Config
from accumax.slm.data.byte_tokenizer import BYTE_VOCABULARY, byte_tokenizer_files
from accumax.slm.data.corpus import Batch, Corpus, read_corpora
from accumax.slm.data.files import Source
from accumax.slm.data.split import Split
from accumax.slm.description import Description
from accumax.slm.errors import UserError
from accumax.slm.model import Llama
from accumax.slm.train import machine
from accumax.slm.train.engine import Engine
from accumax.slm.train.evaluation import evaluate
from accumax.slm.train.planning import check_sizes, plan
from accumax.slm.train.settings import Settings, format_bytes

# A larger batch must at least not repeat its examples.
_LARGEST_BATCH = 2**16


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


@contextlib.contextmanager
def read_data(
    sources: list[Source],
    description: Description,
    context: int,
    scratch: Path | None,
    console: Console,
) -> Iterator[list[Corpus]]:
    with contextlib.ExitStack() as stack:
        with console.status("Reading") as status:
            reading = read_corpora(
                sources, description, context, scratch, lambda n: status.update(f"{n:,} tokens")
            )
            corpora = stack.enter_context(reading)
        yield corpora


def _sources(settings: Settings) -> list[Source]:
    """The training data, and the validation data if the user has set some apart."""
    training = Source(settings.files, settings.columns, settings.validation, settings.plain)
    return [training, *[Source(settings.validation, settings.columns)] * bool(settings.validation)]


def check_context(context: int, config: Config) -> None:
    if context > config.max_position_embeddings:
        raise UserError(
            f"--context {context} is more than the model's {config.max_position_embeddings} "
            "positions. Lower it."
        )


@dataclasses.dataclass(frozen=True)
class Job:
    description: Description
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
        check_sizes(description.config, settings)
        sources = _sources(settings)
        with read_data(sources, description, settings.context, scratch, console) as corpora:
            corpus = corpora[0]
            if settings.validation:
                split = Split.beside(*corpora)
            else:
                most = 2**12 if settings.source else 2**15
                split = Split.hold_out(corpus, most, unseen=settings.unseen)
            if settings.batch_size > max(split.training, _LARGEST_BATCH):
                raise UserError(
                    f"--batch-size {settings.batch_size} is more than the data's "
                    f"{split.training:,} examples. Lower it."
                )
            settings = settings.with_epochs_counted(split.training)
            with console.status("Compiling"):
                engine = plan(description, settings, masked=corpus.conversations > 0)
            yield cls(description, corpus, split, engine)

    @property
    def content_digests(self) -> list[str]:
        return [self.corpus.content_digest, self.split.validation.content_digest]

    @property
    def settings(self) -> Settings:
        return self.engine.settings

    def first_model(self) -> Llama:
        config, settings = self.description.config, self.settings
        if settings.source:
            return weights.load_model(settings.source, config)
        return Llama.random(config, settings.seed)

    def batch(self, step: int) -> Batch:
        """That of the update after `step`."""
        start, stop = self.settings.position(step), self.settings.position(step + 1)
        indices = self.split.indices(start, stop, self.settings.seed)
        return self.corpus.batch(indices, self.engine.rows)

    def validate(self, params: Any) -> float:
        """In float32 whatever the training precision, as the saved model runs."""
        engine, llama = self.engine, nnx.merge(self.engine.graph, params)
        rows = min(engine.micro_batch_size, len(self.split.held_out)) * engine.devices
        held_out = self.split.held_out
        machine.release_memory()
        loss, _ = evaluate(llama, self.split.validation, held_out, rows, engine.sharding)
        machine.release_memory()
        return loss

    def summary(self) -> str:
        engine, settings, corpus = self.engine, self.settings, self.corpus
        devices = f" on each of {engine.devices} devices" if engine.devices > 1 else ""
        clip = f"clipped to norm {settings.clip:g}" if settings.clip else "not clipped"
        epochs = settings.position(settings.steps) / self.split.training
        lines = [
            f"Model    {settings.source or 'from scratch'}, {engine.parameters:,} parameters, "
            f"{settings.precision} products{', rematerialised' if settings.remat else ''}",
            f"Data     {corpus.tokens:,} tokens: {self.split.training:,} examples to train on "
            f"({epochs:,.2f} epochs in {settings.steps:,} steps), {len(self.split.held_out):,} "
            + ("to validate on" if settings.validation else "held out"),
            f"Batch    {settings.batch_size} × {settings.context} tokens, as K = {engine.k} "
            f"micro-batches of {engine.micro_batch_size}{devices}",
            f"Method   {settings.method}, peak rate {settings.peak_rate:g}, {clip}",
            f"Memory   {format_bytes(engine.step_bytes)} a step; the optimizer's state is "
            f"{engine.state_bytes / engine.parameters:.1f} bytes per parameter",
        ]
        return "\n".join(filter(None, [*lines, *self._remarks()]))

    def _remarks(self) -> Iterator[str]:
        split = self.split
        yield from (source.describe_unknown() for source in _sources(self.settings))
        yield self.corpus.describe_cuts()
        if self.settings.validation and (cuts := split.validation.describe_cuts()):
            yield f"In the validation data: {cuts}"
        if split.seen:
            yield (
                f"{split.seen:,} of the {len(split.held_out):,} validation examples also stand in "
                "the training data, which flatters their loss. Give --validation other data."
            )
