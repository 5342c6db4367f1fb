"""A Llama-style decoder: RMSNorm, RoPE, grouped-query attention and SwiGLU, under `scan`.

Weights are float32 and `[out, in]`, as Hugging Face stores them, with the layers stacked in front.
Axes: b batch, t and s positions, d and e features, k key-value heads, n = b·k, g queries per such
head, h a head's channels, v vocabulary.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from accumax.slm.config import Config
from accumax.slm.ops import attend, linear, reduce_logits, rms_norm, rotate, scan_weights, swiglu

Init = Callable[[str, tuple[int, ...]], jax.Array]
_VOCABULARY_CHUNK = 2048


@dataclasses.dataclass(frozen=True)
class Compute:
    """How a pass runs: the dtype of the products' inputs, and whether layers are rematerialised."""

    dtype: str = "float32"
    remat: bool = False


class Cache(NamedTuple):
    """Every layer's keys and values, `[layers, n, s, h]`, of which `length` positions are set."""

    keys: jax.Array
    values: jax.Array
    length: jax.Array


class Layers(nnx.Module):
    """All decoder layers' weights. Called on one layer's slice of them."""

    def __init__(self, config: Config, init: Init) -> None:
        def stacked(name: str, *shape: int) -> nnx.Param:
            return nnx.Param(init(name, (config.num_hidden_layers, *shape)))

        d, e = config.hidden_size, config.intermediate_size
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        self.config = config
        self.input_layernorm = stacked("input_layernorm", d)
        self.q_proj = stacked("q_proj", queries, d)
        self.k_proj = stacked("k_proj", keys, d)
        self.v_proj = stacked("v_proj", keys, d)
        self.o_proj = stacked("o_proj", d, queries)
        self.post_attention_layernorm = stacked("post_attention_layernorm", d)
        self.gate_proj = stacked("gate_proj", e, d)
        self.up_proj = stacked("up_proj", e, d)
        self.down_proj = stacked("down_proj", d, e)

    def __call__(
        self, x: jax.Array, angles: jax.Array, cache: Cache | None, i: jax.Array, dtype: str
    ) -> tuple[jax.Array, Cache | None]:
        config, t = self.config, angles.shape[1]
        b, k, h = len(x) // t, config.num_key_value_heads, config.head_dim

        def project(x: jax.Array, weight: nnx.Param, out: str = dtype) -> jax.Array:
            return linear(x, weight.get_value()[0], dtype, out)

        def heads(x: jax.Array) -> jax.Array:
            return x.reshape(b, t, k, -1).swapaxes(1, 2).reshape(b * k, t, -1, h)

        with jax.named_scope("attention"):
            y = rms_norm(x, self.input_layernorm.get_value(), config.rms_norm_eps)
            queries = rotate(heads(project(y, self.q_proj)), angles)
            keys = rotate(heads(project(y, self.k_proj)), angles)[:, :, 0]
            values = heads(project(y, self.v_proj))[:, :, 0]
            if cache is None:
                y = attend(queries, keys, values)
            else:
                at = (i, 0, cache.length, 0)
                cache = cache._replace(
                    keys=lax.dynamic_update_slice(cache.keys, keys[None], at),
                    values=lax.dynamic_update_slice(cache.values, values[None], at),
                )
                y = attend(queries, cache.keys[i], cache.values[i], cache.length)
            y = y.reshape(b, k, t, -1).swapaxes(1, 2).reshape(b * t, -1)
            x += project(y, self.o_proj, "float32")
        with jax.named_scope("mlp"):
            y = rms_norm(x, self.post_attention_layernorm.get_value(), config.rms_norm_eps)
            y = swiglu(project(y, self.gate_proj), project(y, self.up_proj))
            x += project(y, self.down_proj, "float32")
        return x, cache


class Llama(nnx.Module):
    """`init(name, shape)` gives each weight, under the name that Hugging Face has for it."""

    def __init__(self, config: Config, init: Init) -> None:
        table = (config.vocab_size, config.hidden_size)
        self.config = config
        self.embed_tokens = nnx.Param(init("embed_tokens", table))
        self.layers = Layers(config, init)
        self.norm = nnx.Param(init("norm", (config.hidden_size,)))
        self.lm_head = None if config.tie_word_embeddings else nnx.Param(init("lm_head", table))

    @classmethod
    def random(cls, config: Config, seed: int) -> "Llama":
        generator = np.random.default_rng(seed)

        def init(name: str, shape: tuple[int, ...]) -> jax.Array:
            if name.endswith("norm"):
                return jnp.asarray(np.ones(shape, np.float32))
            return jnp.asarray(0.02 * generator.standard_normal(shape, np.float32))

        return cls(config, init)

    @property
    def head(self) -> jax.Array:
        return (self.embed_tokens if self.lm_head is None else self.lm_head).get_value()

    def empty_cache(self, batch: int, positions: int) -> Cache:
        c = self.config
        shape = (c.num_hidden_layers, batch * c.num_key_value_heads, positions, c.head_dim)
        return Cache(jnp.zeros(shape), jnp.zeros(shape), jnp.int32(0))

    def hidden(
        self, tokens: jax.Array, compute: Compute, cache: Cache | None = None
    ) -> tuple[jax.Array, Cache | None]:
        """The final features, `[b·t, d]`, and the cache with `tokens` appended."""
        config, t = self.config, tokens.shape[1]
        positions = jnp.arange(t) + (0 if cache is None else cache.length)
        angle = jnp.outer(positions, jnp.asarray(config.frequencies(), jnp.float32))
        angles = jnp.stack([jnp.cos(angle), jnp.sin(angle)])
        graph, stacked = nnx.split(self.layers)

        def layer(carry: Any, i: jax.Array, weights: Any) -> tuple[Any, None]:
            x, cache = carry
            return nnx.merge(graph, weights)(x, angles, cache, i, compute.dtype), None

        x = self.embed_tokens.get_value()[tokens.ravel()]
        (x, cache), _ = scan_weights(layer, (x, cache), stacked, 1, compute.remat)
        if cache is not None:
            cache = cache._replace(length=cache.length + t)
        return rms_norm(x, self.norm.get_value(), config.rms_norm_eps), cache

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Float32 logits, `[b, t, v]`."""
        return (self.hidden(tokens, Compute())[0] @ self.head.T).reshape(*tokens.shape, -1)

    def token_losses(self, tokens: jax.Array, targets: jax.Array, compute: Compute) -> jax.Array:
        """The cross-entropy of each position in nats, `[b, t]`.

        The vocabulary is taken in chunks, so that the logits stay in cache and the output layer's
        gradient is never held whole.
        """
        x, head = self.hidden(tokens, compute)[0], self.head
        size = _chunk_size(len(head))

        def chunk(_: None, i: jax.Array, rows: jax.Array) -> tuple[None, Any]:
            logits = linear(x, rows, compute.dtype, "float32")
            return None, reduce_logits(logits, targets.ravel() - i * size)

        with jax.named_scope("output"):
            _, (totals, hits) = scan_weights(chunk, None, head, size, compute.remat)
            return (jax.nn.logsumexp(totals, 0) - hits.sum(0)).reshape(targets.shape)


def _chunk_size(vocabulary: int) -> int:
    """The divisor of `vocabulary` that is nearest, as a ratio, to the wanted chunk."""
    divisors = [n for n in range(1, vocabulary + 1) if vocabulary % n == 0]
    return min(divisors, key=lambda n: abs(np.log(n / _VOCABULARY_CHUNK)))
