"""The contenders, and a fair clock."""

import statistics
import time

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import accumax
from accumax.slm.config import Config
from accumax.slm.model import Compute, Llama

SMOLLM2 = Config(49152, 576, 1536, 30, 9, 3, 64, tie_word_embeddings=True)
TEN_MILLION = Config(256, 384, 1024, 6, 6, 3, 64, tie_word_embeddings=True)

CLIP = optax.clip_by_global_norm(1.0)
ADAMW = optax.chain(CLIP, optax.adamw(1e-4))
MUON = optax.contrib.muon(1e-4, nesterov=False)
# Ours for a given K, and the plain optimizer that the peers wrap.
METHODS = {
    "gated_adamw": (lambda k: accumax.chain(CLIP, accumax.gated_adamw(1e-4, k)), ADAMW),
    "accumulate(adamw)": (lambda k: accumax.accumulate(ADAMW, k), ADAMW),
    "gated_sgd": (lambda k: accumax.gated_sgd(1e-4, k), optax.sgd(1e-4, 0.9)),
    "accumulate(muon)": (lambda k: accumax.accumulate(MUON, k), MUON),
    "gated_muon": (lambda k: accumax.gated_muon(1e-4, k), MUON),
}


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells):
    row(*cells)
    row(*["---"] * len(cells))


def size(tree):
    return sum(x.size for x in jax.tree.leaves(tree))


def language_model(config, compute=None, *, abstract=False):
    """The trainer's model as `(params, loss)`, over batches of tokens."""
    empty = nnx.eval_shape(lambda: Llama(config, lambda _, shape: jnp.zeros(shape)))
    graph, params = nnx.split(empty if abstract else Llama.random(config, 0))

    def loss(params, tokens):
        llama = nnx.merge(graph, params)
        return llama.token_losses(tokens[:, :-1], tokens[:, 1:], compute or Compute()).mean()

    return params, loss


def tokens(examples, context):
    return jax.random.randint(jax.random.key(0), (examples, context + 1), 0, 256)


def apply(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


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


def fused(tx, loss, params, batch):
    return Contender(accumax.make_step(loss, tx), tx, params, [batch])


def multisteps(plain, k, loss, params, batch):
    """The usual loop: one jitted gradient and update per micro-batch."""
    tx = optax.MultiSteps(plain, k)
    step = lambda p, s, micro: apply(tx)(p, s, jax.grad(loss)(p, micro))  # noqa: E731
    return Contender(step, tx, params, jnp.split(batch, k))


def microbatch(plain, k, loss, params, batch):
    grad = optax.microbatch(
        jax.grad(loss), 1, len(batch) // k, optax.microbatching.AccumulationType.MEAN
    )
    return Contender(lambda p, s, b: apply(plain)(p, s, grad(p, b)), plain, params, [batch])


def race(*runs, seconds=3.0, rounds=5):
    """The median seconds of each, taking turns so that a busy machine slows all alike."""
    for run in runs * 2:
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
    make, plain = METHODS[method]
    grads = [optax.tree.random_like(jax.random.key(0), params)] * k
    pair = [Contender(apply(tx), tx, params, grads) for tx in (make(k), optax.MultiSteps(plain, k))]
    return race(*(c.run for c in pair), **clock), pair
