"""The table of a model's weights: each one's role, shape and name in a Hugging Face checkpoint."""

import enum
from typing import Any, NamedTuple

import jax

from accumax.slm.config import Config


class Role(enum.Enum):
    """What a weight does, which decides how it starts, whether it decays and what Muon takes."""

    TABLE = enum.auto()  # A row for each token.
    MATRIX = enum.auto()
    SCALE = enum.auto()
    BIAS = enum.auto()


class Weight(NamedTuple):
    """`tensor` has `{}` for the layer's number if each layer has one. `axes` spells its shape."""

    role: Role
    tensor: str
    axes: str

    @property
    def in_layers(self) -> bool:
        return "{}" in self.tensor

    def shape(self, config: Config) -> tuple[int, ...]:
        """As the model holds it, with the layers stacked in front."""
        sizes = {
            "v": config.vocab_size,
            "d": config.hidden_size,
            "e": config.intermediate_size,
            "q": config.num_attention_heads * config.head_dim,
            "k": config.num_key_value_heads * config.head_dim,
            "h": config.head_dim,
        }
        return (config.num_hidden_layers,) * self.in_layers + tuple(sizes[a] for a in self.axes)

    def tensors(self, config: Config) -> list[str]:
        """The checkpoint's tensors that make it up: one, or one for each layer."""
        count = config.num_hidden_layers if self.in_layers else 1
        return [self.tensor.format(layer) for layer in range(count)]


_LAYER = "model.layers.{}."
_ATTENTION, _MLP = _LAYER + "self_attn.", _LAYER + "mlp."
WEIGHTS = {
    "embed_tokens": Weight(Role.TABLE, "model.embed_tokens.weight", "vd"),
    "input_layernorm": Weight(Role.SCALE, _LAYER + "input_layernorm.weight", "d"),
    "q_proj": Weight(Role.MATRIX, _ATTENTION + "q_proj.weight", "qd"),
    "k_proj": Weight(Role.MATRIX, _ATTENTION + "k_proj.weight", "kd"),
    "v_proj": Weight(Role.MATRIX, _ATTENTION + "v_proj.weight", "kd"),
    "o_proj": Weight(Role.MATRIX, _ATTENTION + "o_proj.weight", "dq"),
    "q_bias": Weight(Role.BIAS, _ATTENTION + "q_proj.bias", "q"),
    "k_bias": Weight(Role.BIAS, _ATTENTION + "k_proj.bias", "k"),
    "v_bias": Weight(Role.BIAS, _ATTENTION + "v_proj.bias", "k"),
    "o_bias": Weight(Role.BIAS, _ATTENTION + "o_proj.bias", "d"),
    "q_norm": Weight(Role.SCALE, _ATTENTION + "q_norm.weight", "h"),
    "k_norm": Weight(Role.SCALE, _ATTENTION + "k_norm.weight", "h"),
    "post_attention_layernorm": Weight(Role.SCALE, _LAYER + "post_attention_layernorm.weight", "d"),
    "gate_proj": Weight(Role.MATRIX, _MLP + "gate_proj.weight", "ed"),
    "up_proj": Weight(Role.MATRIX, _MLP + "up_proj.weight", "ed"),
    "down_proj": Weight(Role.MATRIX, _MLP + "down_proj.weight", "de"),
    "gate_bias": Weight(Role.BIAS, _MLP + "gate_proj.bias", "e"),
    "up_bias": Weight(Role.BIAS, _MLP + "up_proj.bias", "e"),
    "down_bias": Weight(Role.BIAS, _MLP + "down_proj.bias", "d"),
    "norm": Weight(Role.SCALE, "model.norm.weight", "d"),
    "lm_head": Weight(Role.TABLE, "lm_head.weight", "vd"),
}


def role_at(path: Any) -> Role:
    """Of the array at `path` in a model's tree. An adapter has the role of its matrix."""
    names = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
    return next(WEIGHTS[name].role for name in names if name in WEIGHTS)


def is_multiplied(path: Any) -> bool:
    return role_at(path) in (Role.MATRIX, Role.TABLE)


def weights_of(config: Config) -> dict[str, Weight]:
    """The rows of the table that this model has."""
    family = config.model_type
    attention_bias = config.attention_bias and family != "qwen2"
    optional = {
        ("q_bias", "k_bias", "v_bias"): attention_bias or family == "qwen2",
        ("o_bias",): attention_bias,
        ("q_norm", "k_norm"): family == "qwen3",
        ("gate_bias", "up_bias", "down_bias"): config.mlp_bias and family == "llama",
        ("lm_head",): not config.tie_word_embeddings,
    }
    absent = {name for names, present in optional.items() if not present for name in names}
    return {name: weight for name, weight in WEIGHTS.items() if name not in absent}
