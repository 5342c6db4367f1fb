"""One training loop in each framework, as its users write it, before and after adopting accumax.

Each builds a `Loop` for `how`: "plain" on the big batch, "MultiSteps", or "accumax". The lines
under that last word are all that adopting it changes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P

import accumax

K = 4
ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, eps=1e-6))


class Loop(NamedTuple):
    step: Callable[..., Any]  # Jitted, from `(*carry, batch)` to the next carry.
    carry: tuple[Any, ...]
    weights: Callable[..., Any]  # From the carry.
    calls: int

    def window(self, batch):
        carry = self.carry
        for part in jnp.split(batch, self.calls) if self.calls > 1 else [batch]:
            carry = self.step(*carry, part)
        return self._replace(carry=carry)


def _optimizer(how):
    return optax.MultiSteps(ADAMW, K) if how == "MultiSteps" else ADAMW


def _calls(how):
    return K if how == "MultiSteps" else 1


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        init = linen.with_partitioning(linen.initializers.lecun_normal(), (None, "model"))
        y = linen.gelu(linen.Dense(2 * x.shape[-1], kernel_init=init)(linen.LayerNorm()(x)))
        return x + linen.Dense(x.shape[-1], kernel_init=init)(y), None


class Decoder(linen.Module):
    width: int
    depth: int

    @linen.compact
    def __call__(self, tokens):
        embed = linen.Embed(64, self.width)
        layers = linen.scan(
            linen.remat(Block),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=self.depth,
            metadata_params={linen.PARTITION_NAME: None},
        )
        return embed.attend(layers()(embed(tokens), None)[0])


def linen_loop(how, width, depth):
    """A language model with partitioned boxes and scanned layers, on padded texts."""
    model, tx = Decoder(width, depth), _optimizer(how)

    def loss(params, tokens):
        logits = model.apply({"params": params}, tokens[:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return losses.mean(where=tokens[:, 1:] != 0)

    def step(state, tokens):
        return (state.apply_gradients(grads=jax.grad(loss)(state.params, tokens)),)

    if how == "accumax":
        tx = accumax.accumulate(accumax.pack_moments(tx), K)
        train = accumax.make_step(loss, tx, weight_fn=lambda tokens: jnp.sum(tokens[:, 1:] != 0))
        step = lambda state, tokens: train(state, tokens)[:1]  # noqa: E731

    params = jax.jit(model.init)(jax.random.key(0), jnp.ones((1, 2), int))["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx).replace(step=jnp.int32(0))
    return Loop(jax.jit(step, donate_argnums=0), (state,), lambda s: s.params, _calls(how))


def texts(examples):
    tokens = jax.random.randint(jax.random.key(1), (examples, 9), 1, 64)
    return jnp.where(jnp.arange(9)[None] < 2 + jnp.arange(examples)[:, None] % 8, tokens, 0)


class Adapted(nnx.Module):
    """A frozen tensor-parallel pair of matrices, with an adapter beside it."""

    def __init__(self, width, rate, rngs):
        def normal(shape, *spec):
            return jax.reshard(jax.random.normal(rngs.params(), shape) / shape[0] ** 0.5, P(*spec))

        self.up = nnx.Param(normal((width, 2 * width), None, "model"))
        self.down = nnx.Param(normal((2 * width, width), "model", None))
        self.adapter = nnx.LoRA(width, 8, width, b_initializer=nnx.initializers.normal(), rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)

    def __call__(self, x):
        y = jnp.matmul(nnx.gelu(x @ self.up[...]), self.down[...], out_sharding=P("data"))
        return x + 0.1 * y + self.adapter(self.dropout(x))


def nnx_loop(how, width, depth, rate=0.1):
    """LoRA with dropout. Call it under an explicit mesh with the axes "data" and "model"."""
    rngs, tx = nnx.Rngs(0), _optimizer(how)
    model = nnx.Sequential(*(Adapted(width, rate, rngs) for _ in range(depth)))

    def loss(model, x):
        return jnp.mean((model(x) - jnp.sin(x)) ** 2)

    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model, x))

    if how == "accumax":
        tx = accumax.accumulate(accumax.pack_moments(tx), K)
        step = accumax.make_step(loss, tx)

    def returning(model, optimizer, x):
        step(model, optimizer, x)
        return model, optimizer

    carry = model, nnx.Optimizer(model, tx, wrt=nnx.LoRAParam)
    jitted = jax.jit(returning, donate_argnums=(0, 1))
    return Loop(jitted, carry, lambda model, _: nnx.state(model), _calls(how))


def equinox_loop(how, width, depth):
    """A denoiser with an average of its weights. An example is a point, its noise and a time."""
    model, tx = eqx.nn.MLP(9, 8, width, depth, jax.nn.silu, key=jax.random.key(0)), _optimizer(how)
    arrays = lambda model: eqx.filter(model, eqx.is_inexact_array)  # noqa: E731
    half = lambda model: eqx.combine(optax.tree.cast(arrays(model), jnp.bfloat16), model)  # noqa: E731
    ema = optax.tree.cast(arrays(half(model)), jnp.float32)
    model, weights = eqx.combine(jax.tree.map(jnp.copy, ema), model), lambda model, _: arrays(model)

    def loss(model, batch):
        x, noise, t = batch[:, :8], batch[:, 8:16], jax.nn.sigmoid(batch[:, 16:])
        noisy = jnp.concatenate([(1 - t) * x + t * noise, t], 1).astype(
            model.layers[0].weight.dtype
        )
        return jnp.mean((jax.vmap(model)(noisy) - noise) ** 2)

    def train(model, state, batch):
        updates, state = tx.update(eqx.filter_grad(loss)(model, batch), state, arrays(model))
        return eqx.apply_updates(model, updates), state

    if how == "accumax":
        model, tx = half(model), accumax.compact(tx, K)
        train = accumax.make_step(loss, tx)
        weights = lambda model, state: accumax.to_float32(arrays(model), state)  # noqa: E731

    def step(model, state, ema, batch):
        model, state, *_ = train(model, state, jnp.asarray(batch))
        return model, state, optax.incremental_update(weights(model, state), ema, 0.1)

    jitted = eqx.filter_jit(lambda batch, *carry: step(*carry, batch), donate="all-except-first")
    carry = model, tx.init(arrays(model)), ema
    return Loop(lambda *args: jitted(args[-1], *args[:-1]), carry, lambda *c: c[2], _calls(how))
