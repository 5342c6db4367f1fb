"""A run's options, their defaults and their limits. Imports nothing heavy, for `--help`."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

from accumax.slm.errors import UserError

COMPACT = "compact-adamw"
# Those that hold the window's mean gradient, and so can clip it and measure its noise.
SEE_THE_MEAN = ("gated-adamw", "adamw", COMPACT, "gated-adam", "adam", "sgd", "muon")
METHODS = (*SEE_THE_MEAN, "gated-sgd", "gated-muon", "mean-of-squares", "sum-of-squares", "lazy")
PRECISIONS = ("auto", "float32", "bfloat16")

_SCRATCH = {"steps": 500, "batch_size": 16, "context": 128, "checkpoint_every": 100}
_PRETRAINED = {"steps": 100, "batch_size": 8, "context": 256, "checkpoint_every": 25}
CHAT_CONTEXT = 2048
_SHAPE = {"width": 128, "layers": 4}
_ZERO_ALLOWED = ("seed", "clip", "weight_decay", "learning_rate", "start_step", "start_example")
_MOST = 2**31 - 1  # Counters and shapes are int32.
_UNLIMITED = ("seed", "max_memory", "examples", "start_example")
_LONGEST_CONTEXT = 2**15  # Of a new model. Attention's time grows with its square.
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Make one with `Settings.of`. A field that is `None` is settled when the run starts.

    run.json stores them by name. A new field needs a default that means what runs did before it.
    """

    steps: int
    batch_size: int
    context: int
    checkpoint_every: int
    clip: float
    files: tuple[str, ...] = ()
    source: str | None = None
    method: str = "gated-adamw"
    micro_batch_size: int | None = None
    max_memory: int | None = None
    remat: bool = False
    precision: str = "auto"
    learning_rate: float | None = None
    weight_decay: float = 0.1
    seed: int = 0
    width: int | None = None
    layers: int | None = None
    epochs: float | None = None  # It replaces `steps` once the data has been read.
    validation: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    lora: int | None = None  # The adapters' rank.
    tensorboard: bool = False

    # No option sets these.
    shard_weights: bool = False  # Whether the devices divide the weights, to make them fit.
    chat_context: int | None = None  # Where conversations are cut, if not at `context`.
    examples: int | None = None  # How many the whole run takes, if `epochs` says so.
    start_step: int = 0  # The updates that the run had had when it was last made longer,
    start_example: int = 0  # and the examples that those took.
    unseen: bool = True  # Whether held-out examples that training repeats are left out.
    plain: tuple[str, ...] = ()  # Suffixes of tables that are read as plain text.
    whole_answers: bool = False  # Whether it is refused that a template drops part of an answer.

    @classmethod
    def of(cls, **options: Any) -> "Settings":
        """Fills in the defaults, which differ between training from scratch and fine-tuning."""
        given = given_options(options)
        if "source" in given and given.keys() & _SHAPE:
            raise UserError("--from fixes the model's shape, so leave out --width and --layers.")
        if "lora" in given and "source" not in given:
            raise UserError("--lora adapts a trained model, so name one with --from.")
        defaults: dict[str, Any] = dict(_PRETRAINED) if "source" in given else _SCRATCH | _SHAPE
        if "source" in given and "context" not in given:
            defaults["chat_context"] = CHAT_CONTEXT
        # SGD and Muon go unclipped so that they match their gated forms, which cannot clip.
        defaults["clip"] = float("adam" in given.get("method", cls.method))
        defaults["whole_answers"] = True
        if "source" not in given and given.get("context", 0) > _LONGEST_CONTEXT:
            raise UserError(
                f"A new model takes up to {_LONGEST_CONTEXT:,} tokens. Lower --context."
            )
        return cls(**defaults | given)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Settings":
        if unknown := sorted(stored.keys() - cls.__dataclass_fields__.keys()):
            raise UserError(
                f"The run has the setting {unknown[0]!r}, which is new. Upgrade accumax."
            )
        values: dict[str, Any] = {k: tuple(v) if type(v) is list else v for k, v in stored.items()}
        return cls(**values)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) not in (int, float):
                continue
            if not (value >= 0 if name in _ZERO_ALLOWED else value > 0):
                least = "0 or more" if name in _ZERO_ALLOWED else "more than 0"
                raise UserError(f"{flag(name)} must be {least}, not {value}.")
            if value > _MOST and name not in _UNLIMITED:
                raise UserError(f"{flag(name)} must be at most {_MOST:,}, not {value}.")
        for name, choices in (("method", METHODS), ("precision", PRECISIONS)):
            if (value := getattr(self, name)) not in choices:
                raise UserError(f"--{name} must be one of {', '.join(choices)}, not {value!r}.")
        if (self.micro_batch_size or 1) > self.batch_size:
            raise UserError(
                f"--micro-batch-size {self.micro_batch_size} is larger than --batch-size "
                f"{self.batch_size}. Lower the one or raise the other."
            )
        if self.width and self.width % 32:
            raise UserError(f"--width must be a multiple of 32, a head's size, not {self.width}.")
        if self.clip and self.method not in SEE_THE_MEAN:
            raise UserError(
                f"--method {self.method} never holds the mean gradient, so it cannot --clip. "
                f"Use one of {', '.join(SEE_THE_MEAN)}."
            )

    def with_absolute_paths(self) -> "Settings":
        """So that the run can be resumed from any working directory."""

        def absolute(names: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(str(Path(name).absolute()) for name in names)

        source = self.source
        if source and Path(source).is_dir():
            (source,) = absolute((source,))
        files, validation = absolute(self.files), absolute(self.validation)
        return dataclasses.replace(self, files=files, validation=validation, source=source)

    def with_epochs_counted(self, training: int, earlier: "Settings | None" = None) -> "Settings":
        """Turns `epochs` over `training` examples into steps. The last batch takes what is left.

        If that is the length that the run had with its `earlier` settings, it keeps its schedule.
        """
        if self.epochs is None or self.examples is not None:
            return self
        examples = max(round(self.epochs * training), 1)
        steps = self.start_step + math.ceil((examples - self.start_example) / self.batch_size)
        if steps <= self.start_step:
            raise UserError(
                f"The run has had {self.start_example / training:.3g} epochs. Give --epochs the "
                "new total, which is more."
            )
        if steps > _MOST:
            raise UserError(f"--epochs {self.epochs:g} would take {steps:,} steps. Lower it.")
        if self.method == "lazy":  # It cannot weigh a short batch, so it fills the last one.
            examples = self.start_example + (steps - self.start_step) * self.batch_size
        counted = dataclasses.replace(self, steps=steps, examples=examples)
        if earlier and earlier.steps == steps and earlier.start_step < self.start_step:
            start, taken = earlier.start_step, earlier.start_example
            return dataclasses.replace(counted, start_step=start, start_example=taken)
        return counted

    def position(self, step: int) -> int:
        """How many examples the first `step` updates take."""
        taken = self.start_example + (step - self.start_step) * self.batch_size
        return min(taken, self.examples or taken)

    @property
    def has_master_weights(self) -> bool:
        """Whether the model is trained in bfloat16, with its other bits in the optimizer."""
        return not self.lora and (self.precision == "bfloat16" or self.method == COMPACT)

    @property
    def peak_rate(self) -> float:
        if self.learning_rate is not None:
            return self.learning_rate
        if "sgd" in self.method:
            return 3e-3 if self.source and not self.lora else 0.05
        if self.lora:
            return 1e-3
        return 1e-4 if self.source else 3e-3


def flag(name: str) -> str:
    """The option that sets a field."""
    return "--" + {"source": "from", "columns": "column"}.get(name, name).replace("_", "-")


def given_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those that have a value, with sizes parsed. Refuses two that would set the same thing."""
    given = {name: value for name, value in options.items() if value not in (None, ())}
    if isinstance(given.get("max_memory"), str):
        given["max_memory"] = parse_bytes(given["max_memory"])
    if "max_memory" in given and "micro_batch_size" in given:
        raise UserError("--max-memory picks the micro-batch, so leave out --micro-batch-size.")
    if "epochs" in given and "steps" in given:
        raise UserError("--epochs sets the number of steps, so leave out --steps.")
    return given


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,20}(?:\.\d*)?|\.\d+)\s*([kmgt]i?|)b?", text.strip().lower())
    if not match:
        raise UserError(f"--max-memory must be a size such as 2.5GB or 800MiB, not {text!r}.")
    return round(float(match[1]) * _UNITS[match[2]])


def format_bytes(count: float) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
