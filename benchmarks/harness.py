"""The contenders, and a fair clock."""

import statistics
import time

import jax
import jax.numpy as jnp
import optax
import steps

import accumax
from accumax.slm.config import Config

SMOLLM2 = Config(49152, 576, 1536, 30, 9, 3, 64, tie_word_embeddings=True)
TEN_MILLION = Config(256, 384, 1024, 6, 6, 3, 64, tie_word_embeddings=True)


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells):
    row(*cells)
    row(*["---"] * len(cells))


def size(tree):
    return sum(x.size for x in jax.tree.leaves(tree))


def language_model(config, compute=None, *, abstract=False):
    """The trainer's model as `(params, loss)`, over batches of tokens."""
    # Imported here, so that the other sections also run on a JAX that Flax does not take yet.
    from flax import nnx

    from accumax.slm.model import Compute, Llama

    empty = nnx.eval_shape(lambda: Llama(config, lambda _, shape: jnp.zeros(shape)))
    graph, params = nnx.split(empty if abstract else Llama.random(config, 0))

    def loss(params, tokens):
        llama = nnx.merge(graph, params)
        return llama.token_losses(tokens[:, :-1], tokens[:, 1:], compute or Compute()).mean()

    return params, loss


def tokens(examples, context):
    return jax.random.randint(jax.random.key(0), (examples, context + 1), 0, 256)


class Contender:
    """A donated step, compiled, that `run` calls once on each of `inputs`."""

    def __init__(self, step, tx, params, inputs):
        started = time.perf_counter()
        self.step = jax.jit(step, donate_argnums=(0, 1))
        compiled = self.step.lower(params, jax.eval_shape(tx.init, params), inputs[0]).compile()
        self.compile_seconds = time.perf_counter() - started
        self.bytes = accumax.step_memory(compiled)
        self.tx, self.params, self.inputs, self.carry = tx, params, inputs, None

    def run(self):
        if self.carry is None:
            params = jax.tree.map(jnp.copy, self.params)
            self.carry = params, jax.tree.map(jnp.copy, self.tx.init(params))
        for x in self.inputs:
            self.carry = self.step(*self.carry, x)[:2]
        jax.block_until_ready(self.carry)


def contender(interface, method, k, loss, params, batch):
    """A whole window on `batch`, through one of the interfaces of `steps.build`."""
    step, tx, micro_batches = steps.build(interface, method, loss, k, len(batch) // k)
    return Contender(step, tx, params, jnp.split(batch, k // micro_batches))


def race(*runs, seconds=3.0, rounds=5):
    """The median seconds of each, taking turns so that a busy machine slows all alike."""
    for run in runs:
        run()
    times, deadline = [[] for _ in runs], time.perf_counter() + seconds
    while len(times[0]) < rounds or time.perf_counter() < deadline:
        for run, own in zip(runs, times, strict=True):
            started = time.perf_counter()
            run()
            own.append(time.perf_counter() - started)
    return [statistics.median(own) for own in times]


def ms(seconds):
    return f"{seconds * 1e3:,.0f}" if seconds > 0.1 else f"{seconds * 1e3:.3g}"


def stream_race(method, k, params, **clock):
    """Seconds per window, and the contenders: ours, then MultiSteps."""
    grads = [optax.tree.random_like(jax.random.key(0), params)] * k
    make, plain = steps.METHODS[method]
    pair = [
        Contender(steps.applying(tx), tx, params, grads)
        for tx in (make(k), optax.MultiSteps(plain, k))
    ]
    return race(*(c.run for c in pair), **clock), pair
