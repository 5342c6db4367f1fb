"""A Llama-style decoder: RMSNorm, RoPE, grouped-query attention and SwiGLU, under `scan`.

Weights are float32 and `[out, in]`, as Hugging Face stores them, with the layers stacked in front.
Axes: b batch, t and s positions, d and e features, k key-value heads, g queries per such head,
h a head's channels, v vocabulary.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from accumax.slm.config import Config

Init = Callable[[str, tuple[int, ...]], jax.Array]
_VOCABULARY_CHUNK = 2048


@dataclasses.dataclass(frozen=True)
class Compute:
    """How a pass runs: the dtype of the products' inputs, and whether layers are rematerialised."""

    dtype: str = "float32"
    remat: bool = False


class Cache(NamedTuple):
    """Every layer's keys and values, `[layers, b, k, s, h]`, of which `length` positions are set."""

    keys: jax.Array
    values: jax.Array
    length: jax.Array


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def product(spec: str, dtype: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """An einsum with inputs in `dtype` and a float32 result, forwards and backwards.

    JAX's own derivative would multiply float32 cotangents and round the weights' gradient.
    """
    return jnp.einsum(spec, a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


def _product_forward(spec: str, dtype: str, a: jax.Array, b: jax.Array) -> tuple[Any, Any]:
    # `b` is usually a weight, which is cheaper to cast again than to keep a copy of.
    return product(spec, dtype, a, b), (a.astype(dtype), b)


def _product_backward(spec: str, dtype: str, saved: Any, dout: jax.Array) -> tuple[Any, Any]:
    (a, b), (x, y, out) = saved, spec.replace("->", ",").split(",")
    return product(f"{out},{y}->{x}", dtype, dout, b), product(f"{out},{x}->{y}", dtype, dout, a)


product.defvjp(_product_forward, _product_backward)


@functools.partial(jax.checkpoint, static_argnums=2, prevent_cse=False)
def rms_norm(x: jax.Array, scale: jax.Array, eps: float) -> jax.Array:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * scale


@functools.partial(jax.checkpoint, prevent_cse=False)
def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return jax.nn.silu(gate) * up


def rotate(x: jax.Array, angles: tuple[jax.Array, jax.Array]) -> jax.Array:
    (cos, sin), (first, second) = angles, jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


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
        self, x: jax.Array, angles: Any, visible: jax.Array, cache: Cache | None, i: Any, dtype: str
    ) -> tuple[jax.Array, Cache | None]:
        config = self.config
        b, t = x.shape[0] // visible.shape[0], visible.shape[0]
        k, h = config.num_key_value_heads, config.head_dim

        def linear(x: jax.Array, weight: nnx.Param) -> jax.Array:
            return product("td,ed->te", dtype, x, weight.get_value())

        def heads(x: jax.Array) -> jax.Array:
            return x.reshape(b, t, k, -1, h).transpose(0, 2, 3, 1, 4)

        with jax.named_scope("attention"):
            y = rms_norm(x, self.input_layernorm.get_value(), config.rms_norm_eps)
            queries = rotate(heads(linear(y, self.q_proj)), angles) * h**-0.5
            keys = rotate(heads(linear(y, self.k_proj)), angles)[:, :, 0]
            values = heads(linear(y, self.v_proj))[:, :, 0]
            if cache is not None:
                at = (i, 0, 0, cache.length, 0)
                cache = cache._replace(
                    keys=lax.dynamic_update_slice(cache.keys, keys[None], at),
                    values=lax.dynamic_update_slice(cache.values, values[None], at),
                )
                keys, values = cache.keys[i], cache.values[i]
            y = attend(queries, keys, values, visible, dtype)
            x += linear(y.transpose(0, 3, 1, 2, 4).reshape(b * t, -1), self.o_proj)
        with jax.named_scope("mlp"):
            y = rms_norm(x, self.post_attention_layernorm.get_value(), config.rms_norm_eps)
            x += linear(swiglu(linear(y, self.gate_proj), linear(y, self.up_proj)), self.down_proj)
        return x, cache


def attend(
    queries: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array, dtype: str
) -> jax.Array:
    b, k, g, t, h = queries.shape
    scores = product(
        "bth,bsh->bts", dtype, queries.reshape(b * k, g * t, h), keys.reshape(b * k, -1, h)
    )
    weights = jax.nn.softmax(jnp.where(jnp.tile(visible, (g, 1)), scores, -1e30))
    return product("bts,bsh->bth", dtype, weights, values.reshape(b * k, -1, h)).reshape(
        queries.shape
    )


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
        shape = (c.num_hidden_layers, batch, c.num_key_value_heads, positions, c.head_dim)
        return Cache(jnp.zeros(shape), jnp.zeros(shape), jnp.int32(0))

    def hidden(
        self, tokens: jax.Array, compute: Compute, cache: Cache | None = None
    ) -> tuple[jax.Array, Cache | None]:
        """The final features, `[b·t, d]`, and the cache with `tokens` appended."""
        config, t = self.config, tokens.shape[1]
        positions = jnp.arange(t) + (0 if cache is None else cache.length)
        visible = jnp.arange(t if cache is None else cache.keys.shape[3]) <= positions[:, None]
        angle = positions[:, None] * jnp.asarray(config.frequencies(), jnp.float32)
        angles = jnp.cos(angle), jnp.sin(angle)
        graph, stacked = nnx.split(self.layers)

        def layer(carry: Any, inputs: Any) -> tuple[Any, None]:
            (x, cache), (weights, i) = carry, inputs
            return nnx.merge(graph, weights)(x, angles, visible, cache, i, compute.dtype), None

        x = self.embed_tokens.get_value()[tokens.ravel()]
        inputs = stacked, jnp.arange(config.num_hidden_layers)
        (x, cache), _ = lax.scan(_remat(layer, compute), (x, cache), inputs)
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

        def chunk(_: None, start: jax.Array) -> tuple[None, tuple[jax.Array, jax.Array]]:
            rows = lax.dynamic_slice_in_dim(head, start, size)
            logits = product("td,vd->tv", compute.dtype, x, rows)
            hit = jnp.arange(size) == targets.reshape(-1, 1) - start
            return None, (jax.nn.logsumexp(logits, -1), jnp.sum(logits, -1, where=hit))

        with jax.named_scope("output"):
            _, (totals, hits) = lax.scan(
                _remat(chunk, compute), None, jnp.arange(0, len(head), size)
            )
            return (jax.nn.logsumexp(totals, 0) - hits.sum(0)).reshape(targets.shape)


def _remat(fn: Callable[..., Any], compute: Compute) -> Callable[..., Any]:
    return jax.checkpoint(fn, prevent_cse=False) if compute.remat else fn


def _chunk_size(vocabulary: int) -> int:
    """The divisor of `vocabulary` that is nearest, as a ratio, to the wanted chunk."""
    divisors = [n for n in range(1, vocabulary + 1) if vocabulary % n == 0]
    return min(divisors, key=lambda n: abs(np.log(n / _VOCABULARY_CHUNK)))
