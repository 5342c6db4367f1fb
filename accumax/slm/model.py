"""A Llama or Qwen decoder: RMSNorm, RoPE, grouped-query attention and SwiGLU, under `scan`.

Weights are `[out, in]`, as Hugging Face stores them, with the layers stacked in front.
Axes: b batch, t and s positions, d features, k key-value heads, g queries per such head, h a
head's channels, v vocabulary.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from accumax.slm.attention import attend, attend_fused, attend_to_cache
from accumax.slm.catalog import WEIGHTS, Role, weights_of
from accumax.slm.config import Config
from accumax.slm.ops import keep, linear, rms_norm, rotate, scan_weights, swiglu, whole
from accumax.slm.output import cross_entropy, logits
from accumax.slm.packing import PADDING, Layout

Init = Callable[[str, tuple[int, ...]], jax.Array]


@dataclasses.dataclass(frozen=True)
class Compute:
    """How a pass runs.

    Attributes:
        dtype: Of the products' inputs.
        remat: Whether layers are rematerialised.
        is_accelerated: Whether to work in the large pieces that suit an accelerator.
        attention: The `implementation` of JAX's attention to use on rows that are not packed.
    """

    dtype: str = "float32"
    remat: bool = False
    is_accelerated: bool = False
    attention: Literal["cudnn", "xla"] | None = None


class Cache(NamedTuple):
    """Every layer's keys and values, `[layers, b, k, s, h]`. `length` positions are set."""

    keys: jax.Array
    values: jax.Array
    length: jax.Array


class Adapter(nnx.Module):
    """LoRA's pair for one matrix of every layer, which then acts as `weight + b @ a`."""

    def __init__(self, a: jax.Array, b: jax.Array) -> None:
        self.a, self.b = nnx.LoRAParam(a), nnx.LoRAParam(b)


class Layers(nnx.Module):
    """All decoder layers' weights, under the catalog's names. Called on one layer's slice."""

    def __init__(self, config: Config, weights: dict[str, nnx.Param]) -> None:
        self.config = config
        self.adapters: nnx.Dict[Adapter] = nnx.Dict()
        for name, weight in weights.items():
            setattr(self, name, weight)

    def _weight(self, name: str) -> jax.Array:
        return getattr(self, name).get_value()[0]

    def _norm(self, x: jax.Array, name: str) -> jax.Array:
        return rms_norm(x, self._weight(name), self.config.rms_norm_eps)

    def _project(
        self, x: jax.Array, names: list[str], dtype: str, live: jax.Array | None
    ) -> list[jax.Array]:
        matrices = [f"{name}_proj" for name in names]
        ys = linear(x, [whole(self._weight(m), x.shape[-1]) for m in matrices], dtype, live)
        if adapters := {i: self.adapters[m] for i, m in enumerate(matrices) if m in self.adapters}:
            narrow = linear(x, [adapter.a.get_value()[0] for adapter in adapters.values()], dtype)
            for z, (i, adapter) in zip(narrow, adapters.items(), strict=True):
                ys[i] += linear(keep(z.astype(dtype)), [adapter.b.get_value()[0]], dtype)[0]
        for i, name in enumerate(names):
            if hasattr(self, bias := f"{name}_bias"):
                ys[i] += self._weight(bias)[None]
        return ys

    def attention(
        self,
        x: jax.Array,
        angles: jax.Array,
        attend: Callable[..., Any],
        dtype: str,
        live: jax.Array | None,
    ) -> tuple[jax.Array, Any]:
        """`attend(queries, keys, values)` returns its result and a cache, which is passed on."""
        (b, t), k = angles.shape[1:3], self.config.num_key_value_heads
        y = self._norm(x, "input_layernorm")

        def heads(name: str, z: jax.Array) -> jax.Array:
            z = z.reshape(b, t, k, -1, self.config.head_dim)
            if hasattr(self, f"{name}_norm"):  # Its derivative needs its input, so that is kept.
                z = self._norm(keep(z.astype(dtype)), f"{name}_norm")
                return rotate(z, angles).astype(dtype).swapaxes(1, 2)
            return keep((z if name == "v" else rotate(z, angles)).astype(dtype).swapaxes(1, 2))

        queries, keys, values = map(heads, "qkv", self._project(y, list("qkv"), dtype, live))
        mixed, cache = attend(queries, keys[:, :, :, 0], values[:, :, :, 0])
        mixed = mixed.swapaxes(1, 2).reshape(b * t, -1)
        return keep(x + self._project(mixed, ["o"], dtype, live)[0]), cache

    def mlp(self, x: jax.Array, dtype: str, live: jax.Array | None) -> jax.Array:
        y = self._norm(x, "post_attention_layernorm")
        gate, up = (keep(z.astype(dtype)) for z in self._project(y, ["gate", "up"], dtype, live))
        return x + self._project(swiglu(gate, up), ["down"], dtype, live)[0]


class Llama(nnx.Module):
    """`init(name, shape)` gives each weight, under its name in the catalog."""

    def __init__(self, config: Config, init: Init) -> None:
        table = weights_of(config)
        made = {name: nnx.Param(init(name, weight.shape(config))) for name, weight in table.items()}
        self.config = config
        self.embed_tokens = made.pop("embed_tokens")
        self.norm = made.pop("norm")
        self.lm_head = made.pop("lm_head", None)
        self.layers = Layers(config, made)

    @classmethod
    def random(cls, config: Config, seed: int) -> "Llama":
        generator = np.random.default_rng(seed)

        def init(name: str, shape: tuple[int, ...]) -> jax.Array:
            if (role := WEIGHTS[name].role) in (Role.SCALE, Role.BIAS):
                return jnp.asarray(np.full(shape, role is Role.SCALE, np.float32))
            return jnp.asarray(0.02 * generator.standard_normal(shape, np.float32))

        return cls(config, init)

    def weight(self, name: str) -> jax.Array:
        return getattr(self.layers if WEIGHTS[name].in_layers else self, name).get_value()

    @property
    def head(self) -> jax.Array:
        name = "embed_tokens" if self.lm_head is None else "lm_head"
        return whole(self.weight(name), self.config.hidden_size)

    def empty_cache(self, batch: int, positions: int) -> Cache:
        c = self.config
        shape = (c.num_hidden_layers, batch, c.num_key_value_heads, positions, c.head_dim)
        return Cache(jnp.zeros(shape), jnp.zeros(shape), jnp.int32(0))

    def hidden(
        self,
        tokens: jax.Array,
        compute: Compute,
        cache: Cache | None = None,
        layout: Layout | None = None,
    ) -> tuple[jax.Array, Cache | None]:
        """The final features, `[b·t, d]`, and the cache with `tokens` appended."""
        config, t = self.config, tokens.shape[1]
        if layout is None:
            positions = jnp.arange(t)[None] + (0 if cache is None else cache.length)
            positions, segments, live = jnp.broadcast_to(positions, tokens.shape), None, None
        else:
            positions, segments = layout
            live = jnp.where(segments.ravel() == PADDING, 0, jnp.arange(tokens.size) + 1).max()
        angle = positions[..., None] * config.frequencies().astype(np.float32)[None, None]
        angles = jnp.stack([jnp.cos(angle), jnp.sin(angle)])
        graph, stacked = nnx.split(self.layers)

        def layer(carry: Any, i: jax.Array, weights: Any) -> tuple[Any, None]:
            (x, cache), layers = carry, nnx.merge(graph, weights)

            def mix(q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, Cache | None]:
                if cache is not None:
                    return _attend_and_store(cache, i, q, k, v)
                if compute.attention and segments is None:
                    return attend_fused(q, k, v, compute.attention), None
                return attend(q, k, v, segments, compute.is_accelerated), None

            with jax.named_scope("attention"):
                x, cache = layers.attention(x, angles, mix, compute.dtype, live)
            with jax.named_scope("mlp"):
                return (layers.mlp(x, compute.dtype, live), cache), None

        table = whole(self.weight("embed_tokens"), config.hidden_size)
        x = table[tokens.ravel()].astype(jnp.float32)
        (x, cache), _ = scan_weights(layer, (x, cache), stacked, 1, compute.remat)
        if cache is not None:
            cache = cache._replace(length=cache.length + t)
        return rms_norm(x, self.weight("norm"), config.rms_norm_eps), cache

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Float32 logits, `[b, t, v]`."""
        return logits(self.hidden(tokens, Compute())[0], self.head).reshape(*tokens.shape, -1)

    def token_losses(
        self,
        tokens: jax.Array,
        targets: jax.Array,
        compute: Compute,
        counted: jax.Array | None = None,
        layout: Layout | None = None,
    ) -> jax.Array:
        """The cross-entropy of each position in nats, `[b, t]`.

        Where `counted` is false it is 0, and the output layer does not run.
        """
        x = self.hidden(tokens, compute, layout=layout)[0]
        counted = None if counted is None else counted.ravel()
        with jax.named_scope("output"):
            how = compute.dtype, compute.remat, compute.is_accelerated
            losses = cross_entropy(x, self.head, targets.ravel(), counted, *how)
        return losses.reshape(targets.shape)


def _attend_and_store(
    cache: Cache, layer: jax.Array, queries: jax.Array, keys: jax.Array, values: jax.Array
) -> tuple[jax.Array, Cache]:
    at = (layer, 0, 0, cache.length, 0)
    keys = lax.dynamic_update_slice(cache.keys, keys[None], at)
    values = lax.dynamic_update_slice(cache.values, values[None], at)
    mixed = attend_to_cache(queries, keys[layer], values[layer], cache.length)
    return mixed, Cache(keys, values, cache.length)
