"""A model's shape, and its spelling in a Hugging Face `config.json`."""

import dataclasses
from typing import Any

import numpy as np

from accumax.slm.errors import UserError

# Settings that would change the computation, with the one value that is implemented.
_FIXED = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0.0,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "sliding_window": None,
    "quantization_config": None,
}
_ROPE_SETTINGS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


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

    @classmethod
    def from_json(cls, json: dict[str, Any]) -> "Config":
        rope = json.get("rope_scaling") or json.get("rope_parameters") or {}
        json = {"model_type": None} | json | rope
        for name, implemented in _FIXED.items():
            if json.get(name, implemented) != implemented:
                raise UserError(
                    f"The model has {name}={json[name]!r}, but only {implemented!r} is "
                    "implemented. Choose a plain Llama model, such as HuggingFaceTB/SmolLM2-135M."
                )
        if (architectures := json.get("architectures")) not in (None, ["LlamaForCausalLM"]):
            raise UserError(
                f"The model is a {architectures}; only LlamaForCausalLM is implemented."
            )
        kind = json.get("rope_type", json.get("type", "default"))
        if kind not in _ROPE_SETTINGS:
            raise UserError(
                f"The model has rope_scaling of rope_type={kind!r}, but only "
                f"{', '.join(_ROPE_SETTINGS)} are implemented."
            )
        names = {field.name for field in dataclasses.fields(cls)}
        given = {name: value for name, value in json.items() if name in names and value is not None}
        try:
            heads = json["num_attention_heads"]
            implied = {"num_key_value_heads": heads, "head_dim": json["hidden_size"] // heads}
            settings = tuple(json[name] for name in _ROPE_SETTINGS[kind])
            given |= {"rope_type": kind, "rope_settings": settings}
            return cls(**implied | given)
        except (KeyError, TypeError) as error:
            raise UserError(f"The model's config.json is incomplete: {error}.") from error

    def to_json(self) -> dict[str, Any]:
        json = dataclasses.asdict(self)
        kind, settings = json.pop("rope_type"), json.pop("rope_settings")
        if settings:
            named = dict(zip(_ROPE_SETTINGS[kind], settings, strict=True))
            json["rope_scaling"] = {"rope_type": kind} | named
        return {"architectures": ["LlamaForCausalLM"], "model_type": "llama"} | json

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
