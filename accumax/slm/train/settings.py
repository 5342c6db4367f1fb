"""A run's options, their defaults and their limits. Imports nothing heavy, for `--help`."""

import dataclasses
import math
import re
from typing import Any

from accumax.slm.errors import UserError

# Those that hold the window's mean gradient, and so can clip it and measure its noise.
SEE_THE_MEAN = ("gated-adamw", "adamw", "gated-adam", "adam", "sgd", "muon")
METHODS = (*SEE_THE_MEAN, "gated-sgd", "gated-muon", "mean-of-squares", "sum-of-squares", "lazy")
PRECISIONS = ("auto", "float32", "bfloat16")

_SCRATCH = {"steps": 500, "batch_size": 16, "context": 128, "checkpoint_every": 100}
_PRETRAINED = {"steps": 100, "batch_size": 8, "context": 256, "checkpoint_every": 25}
_SHAPE = {"width": 128, "layers": 4}
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Make one with `Settings.of`. A field that is `None` is settled when the run starts."""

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

    @classmethod
    def of(cls, **options: Any) -> "Settings":
        """Fills in the defaults, which differ between training from scratch and fine-tuning."""
        given = {name: value for name, value in options.items() if value is not None}
        if isinstance(given.get("max_memory"), str):
            given["max_memory"] = parse_bytes(given["max_memory"])
        if "max_memory" in given and "micro_batch_size" in given:
            raise UserError("--max-memory picks the micro-batch, so leave out --micro-batch-size.")
        if "source" in given and given.keys() & _SHAPE:
            raise UserError("--from fixes the model's shape, so leave out --width and --layers.")
        defaults: dict[str, Any] = dict(_PRETRAINED) if "source" in given else _SCRATCH | _SHAPE
        # SGD and Muon go unclipped so that they match their gated forms, which cannot clip.
        defaults["clip"] = float("adam" in given.get("method", cls.method))
        return cls(**defaults | given)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 0 if name in ("seed", "clip", "weight_decay", "learning_rate") else 1
            if type(value) in (int, float) and not least <= value < math.inf:
                raise UserError(f"--{name.replace('_', '-')} must be {least} or more, not {value}.")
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

    @property
    def peak_rate(self) -> float:
        if self.learning_rate is not None:
            return self.learning_rate
        if "sgd" in self.method:
            return 3e-3 if self.source else 0.05
        return 1e-4 if self.source else 3e-3


def parse_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([kmgt]i?|)b?", text.strip().lower())
    if not match:
        raise UserError(f"--max-memory must be a size such as 2.5GB or 800MiB, not {text!r}.")
    return round(float(match[1]) * _UNITS[match[2]])


def format_bytes(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
