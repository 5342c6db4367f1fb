"""A model's shape, and its spelling in a Hugging Face `config.json`."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from accumax.slm.errors import UserError


class _Family(NamedTuple):
    """A `model_type`: its classes' prefix in transformers, and its defaults that differ."""

    name: str
    defaults: dict[str, Any]


_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}
_FAMILIES = {
    "llama": _Family("Llama", {}),
    "qwen2": _Family("Qwen2", _QWEN),
    "qwen3": _Family("Qwen3", _QWEN | {"head_dim": 128}),
}
# Settings that would change the computation, with the values that are implemented.
_FIXED: dict[str, tuple[Any, ...]] = {
    "model_type": tuple(_FAMILIES),
    "hidden_act": ("silu", "swish"),
    "rope_interleaved": (False, None),
    "partial_rotary_factor": (1.0, None),
    "quantization_config": (None,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False, None),
}
_ROPE_SETTINGS = {
    "default": (),
    "dynamic": ("factor",),  # It rescales only past `max_position_embeddings`, where we never go.
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
_REMEDY = "Choose a plain Llama, Qwen2 or Qwen3 model, such as HuggingFaceTB/SmolLM2-135M."


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields are named as in transformers' `LlamaConfig`, and have its defaults."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: float = 10000.0
    rope_type: str = "default"
    rope_settings: tuple[float, ...] = ()
    model_type: str = "llama"
    attention_bias: bool = False
    mlp_bias: bool = False

    @classmethod
    def from_json(cls, json: dict[str, Any]) -> "Config":
        """Reads what decides the model's output. `attention_dropout` does not, and is left out."""
        try:
            rope = json.get("rope_scaling") or json.get("rope_parameters") or {}
            json = {"model_type": None} | json | rope
            json["rope_type"] = json.get("rope_type", json.get("type", "default"))
            _check_implemented(json)
            json = _FAMILIES[json["model_type"]].defaults | json
            names = {field.name for field in dataclasses.fields(cls)}
            given = {name: json[name] for name in names if json.get(name) is not None}
            given["rope_settings"] = tuple(json[name] for name in _ROPE_SETTINGS[json["rope_type"]])
            heads = json["num_attention_heads"]
            implied = {"num_key_value_heads": heads, "head_dim": json["hidden_size"] // heads}
            config = cls(**implied | given)
            positions = min(config.max_position_embeddings, _sliding_window(json))
            config = dataclasses.replace(config, max_position_embeddings=positions)
        except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise UserError(
                f"The model's config.json is incomplete or damaged ({error}). Fetch it again."
            ) from error
        config._check_sizes()
        return config

    def _check_sizes(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is int and not (type(value) is int and value > 0):
                raise UserError(
                    f"The model's config.json has {field.name}={value!r}, which must be a "
                    "positive integer. Fetch it again."
                )
        if self.num_attention_heads % self.num_key_value_heads or self.head_dim % 2:
            raise UserError(
                "The model's config.json needs an even head_dim, and a num_key_value_heads that "
                "divides num_attention_heads. Fetch it again."
            )

    def to_json(self) -> dict[str, Any]:
        json = dataclasses.asdict(self)
        kind, settings = json.pop("rope_type"), json.pop("rope_settings")
        if settings:
            named = dict(zip(_ROPE_SETTINGS[kind], settings, strict=True))
            json["rope_scaling"] = {"rope_type": kind} | named
        return {"architectures": [self.architecture]} | json

    @property
    def architecture(self) -> str:
        """The model's class in transformers."""
        return f"{_FAMILIES[self.model_type].name}ForCausalLM"

    def frequencies(self) -> np.ndarray:
        """RoPE's angle per position, for each pair of a head's channels."""
        base = self.rope_theta ** -(np.arange(0, self.head_dim, 2) / self.head_dim)
        if self.rope_type == "linear":
            return base / self.rope_settings[0]
        if self.rope_type == "llama3":
            factor, low, high, trained = self.rope_settings
            kept = np.clip((trained * base / (2 * np.pi) - low) / (high - low), 0, 1)
            return base * (kept + (1 - kept) / factor)
        return base


def _check_implemented(json: dict[str, Any]) -> None:
    for name, values in (_FIXED | {"rope_type": tuple(_ROPE_SETTINGS)}).items():
        if json.get(name, values[0]) not in values:
            raise UserError(f"The model's {name}={json[name]!r} is not implemented. {_REMEDY}")
    # Early conversions spell it LLaMA, and a tied model may be saved without its output layer.
    family = _FAMILIES[json["model_type"]].name.lower()
    for name in json.get("architectures") or ():
        if name.lower() not in (f"{family}forcausallm", f"{family}model"):
            raise UserError(f"The model is a {name}, not a causal language model. {_REMEDY}")


def _sliding_window(json: dict[str, Any]) -> Any:
    """The fewest positions that any layer looks back over.

    Up to that length a window hides nothing, so it serves as the model's limit.
    """
    sliding = json["num_hidden_layers"] > json.get("max_window_layers", 28)
    if json.get("layer_types"):
        sliding = "sliding_attention" in json["layer_types"]
    # Llama has no window, whatever its file says.
    used = json["model_type"] != "llama" and json.get("use_sliding_window") and sliding
    return (used and json["sliding_window"]) or np.inf
