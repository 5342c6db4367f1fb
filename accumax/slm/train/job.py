"""Everything that a run needs before its first update: model, data and compiled step."""

import contextlib
import dataclasses
import functools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from rich.console import Console

from accumax.slm import lora, processes, weights
from accumax.slm.catalog import weights_of
from accumax.slm.config import Config
from accumax.slm.data.byte_tokenizer import BYTE_VOCABULARY, byte_tokenizer_files
from accumax.slm.data.corpus import Corpus, read_corpora
from accumax.slm.data.files import Source
from accumax.slm.data.split import Split
from accumax.slm.description import Description
from accumax.slm.errors import UserError
from accumax.slm.model import Llama
from accumax.slm.packing import Batch
from accumax.slm.train import machine, placement
from accumax.slm.train.engine import Engine, Workload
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
    chat_context: int | None,
    scratch: Path | None,
    console: Console,
) -> Iterator[list[Corpus]]:
    chat_context = min(chat_context or context, description.config.max_position_embeddings)
    with contextlib.ExitStack() as stack:
        with console.status("Reading") as status:
            reading = read_corpora(
                sources,
                description,
                context,
                scratch,
                lambda n: status.update(f"{n:,} tokens"),
                chat_context,
            )
            corpora = stack.enter_context(reading)
        yield corpora


def _sources(settings: Settings) -> list[Source]:
    """The training data, and the validation data if the user has set some apart."""
    source = functools.partial(
        Source, columns=settings.columns, whole_answers=settings.whole_answers
    )
    training = source(settings.files, apart=settings.validation, plain=settings.plain)
    validation = source(settings.validation)
    return [training, validation] if settings.validation else [training]


def check_context(context: int, config: Config) -> None:
    if context > config.max_position_embeddings:
        raise UserError(
            f"--context {context} is more than the model's {config.max_position_embeddings} "
            "positions. Lower it."
        )


def _check_shared(what: str, value: Any) -> None:
    digests = processes.of_all(zlib.crc32(ascii(value).encode()))
    if others := [i for i, digest in enumerate(digests) if digest != digests[0]]:
        raise UserError(f"Processes 0 and {others[0]} differ in their {what}. Give all the same.")


def _workload(config: Config, settings: Settings, corpus: Corpus) -> Workload:
    dtypes = None
    if settings.lora and settings.source:
        stored = weights.Stored(settings.source, config)
        dtypes = {name: stored.dtype(name) for name in weights_of(config)}
    return Workload(config, corpus.lengths if corpus.conversations else None, dtypes)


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
        earlier: Settings | None = None,
    ) -> Iterator["Job"]:
        """Reads and checks all data, and compiles the step. It loads no weights.

        `earlier` are the settings that a run had before it was resumed.
        """
        check_context(settings.context, description.config)
        # The same files may have other paths on another machine.
        _check_shared(
            "options", dataclasses.replace(settings, files=(), validation=(), source=None)
        )
        check_sizes(description.config, settings)
        sources = _sources(settings)
        contexts = settings.context, settings.chat_context
        with read_data(sources, description, *contexts, scratch, console) as corpora:
            _check_shared("data or model", [description.config, *(c.token_digest for c in corpora)])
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
            settings = settings.with_epochs_counted(split.training, earlier)
            workload = _workload(description.config, settings, corpus)
            with console.status("Compiling"):
                engine = plan(description, workload, settings)
            yield cls(description, corpus, split, engine)

    @property
    def content_digests(self) -> list[str]:
        return [self.corpus.content_digest, self.split.validation.content_digest]

    @property
    def settings(self) -> Settings:
        return self.engine.settings

    def first_params(self) -> Any:
        """The weights that are trained, as they start."""
        config, settings = self.description.config, self.settings
        if settings.lora:
            return self._adapted[0]
        if settings.source:
            return nnx.state(self._load(widen=not settings.has_master_weights))
        return nnx.state(Llama.random(config, settings.seed))

    @property
    def frozen(self) -> Any:
        """The weights that are not trained, on every device. Only LoRA has any."""
        return self._adapted[1] if self.settings.lora else self.engine.frozen_shapes

    @functools.cached_property
    def _adapted(self) -> tuple[Any, Any]:
        settings = self.settings
        assert settings.lora
        llama = self._load(widen=False)
        lora.attach(llama, settings.lora, settings.seed)
        return lora.split(llama)[1:]

    def _load(self, *, widen: bool) -> Llama:
        def put(name: str, weight: np.ndarray) -> jax.Array:
            return placement.put(weight, self.engine.blank.weight(name).sharding)

        stored = weights.Stored(str(self.settings.source), self.description.config)
        return stored.load(widen=widen, put=put)

    def model(self, params: Any) -> Llama:
        return nnx.merge(self.engine.graph, params, self.frozen)

    def examples(self, step: int) -> Batch:
        """Those of the update after `step` that this process reads, one in each row."""
        start, stop = self.settings.position(step), self.settings.position(step + 1)
        rows = self.engine.rows_to_read
        places = range(start, stop)[rows.start : rows.stop]
        indices = self.split.indices(places.start, places.stop, self.settings.seed)
        return self.corpus.batch(indices, len(rows))

    def batch(self, step: int) -> Batch:
        return self.engine.arrange(self.examples(step))

    def validate(self, params: Any) -> float:
        """With float32 products, as the saved model runs, on the weights that training sees."""
        engine, llama = self.engine, self.model(params)
        rows = min(engine.micro_batch_size, len(self.split.held_out)) * engine.devices
        held_out = self.split.held_out
        machine.release_memory()
        loss, _ = evaluate(llama, self.split.validation, held_out, rows, engine.sharding)
        machine.release_memory()
        return loss

    def summary(self) -> str:
        engine, settings, corpus = self.engine, self.settings, self.corpus
        clip = f"clipped to norm {settings.clip:g}" if settings.clip else "not clipped"
        epochs = settings.position(settings.steps) / self.split.training
        lines = [
            f"Model    {settings.source or 'from scratch'}, {self._describe_parameters()}, "
            f"{settings.precision} products{', rematerialised' if settings.remat else ''}"
            + ", divided over the devices"
            * engine.shards_weights,
            f"Data     {corpus.tokens:,} tokens: {self.split.training:,} examples to train on "
            f"({epochs:,.2f} epochs in {settings.steps:,} steps), {len(self.split.held_out):,} "
            + ("to validate on" if settings.validation else "held out"),
            f"Batch    {self._describe_batch()}",
            f"Method   {settings.method}, peak rate {settings.peak_rate:g}, {clip}",
            f"Memory   {format_bytes(engine.step_bytes)} a step; the optimizer's state is "
            f"{engine.state_bytes / engine.parameters:.1f} bytes per parameter",
        ]
        return "\n".join(filter(None, [*lines, *self._remarks()]))

    def _describe_parameters(self) -> str:
        trained, rank = self.engine.parameters, self.settings.lora
        if not rank:
            return f"{trained:,} parameters"
        frozen = sum(x.size for x in jax.tree.leaves(self.engine.frozen_shapes))
        return f"{frozen:,} frozen parameters and {trained:,} in adapters of rank {rank}"

    def _describe_batch(self) -> str:
        engine, settings = self.engine, self.settings
        devices = f" on each of {engine.devices} devices" if engine.devices > 1 else ""
        if not engine.packs:
            return (
                f"{settings.batch_size} × {settings.context} tokens, as K = {engine.k} "
                f"micro-batches of {engine.micro_batch_size}{devices}"
            )
        usual, widest = engine.widths[0], engine.widths[-1]
        wider = f" (up to {widest} for long ones)" if widest > usual else ""
        return (
            f"{settings.batch_size} examples of {self.corpus.lengths.mean} tokens on average, "
            f"packed into about K = {engine.k} micro-batches of {usual} tokens{devices}{wider}"
        )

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
