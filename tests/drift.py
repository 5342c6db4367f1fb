"""Half-precision storage beside float32 AdamW, on the same synthetic gradients."""

import jax
import jax.numpy as jnp
import optax
from patterns import long_scan

import accumax

K, SHAPE, RATE = 8, (64, 256), 1e-3


def stored(weights=32, moments=32, accumulator=None):
    def make(plain, k):
        inner = accumax.pack_moments(plain, moments) if moments else plain
        inner = accumax.master_weights(inner, weights)
        return accumax.accumulate(inner, k, accumulator_dtype=accumulator)

    return make


# Each form of bfloat16 parameters, from a plain pipeline and K.
FORMS = {
    "plain optax": lambda plain, k: accumax.accumulate(plain, k),
    "`master_weights`": stored(moments=None),
    "`master_weights`, packed": stored(),
    "`compact`": accumax.compact,
    "all three at 16 bits": stored(16, 16, jnp.bfloat16),
}


def whole(params, state):
    is_master = any("low" in jax.tree_util.keystr(p) for p, _ in jax.tree.leaves_with_path(state))
    return accumax.to_float32(params, state) if is_master else optax.tree.cast(params, jnp.float32)


def start():
    return (0.02 * jax.random.normal(jax.random.key(0), SHAPE)).astype(jnp.bfloat16)


def micro_gradients(window):
    """K gradients of pure noise. Within a row their scales differ a hundredfold."""
    scales = 10 ** jax.random.uniform(jax.random.key(1), SHAPE, minval=-4, maxval=-2)
    noise = jax.random.normal(jax.random.fold_in(jax.random.key(3), window), (K, *SHAPE))
    return (scales[None] * noise).astype(jnp.bfloat16)


def drift_of(run, state, weights_of, b2, rate=RATE, windows=400):
    """How far a run ends from float32 AdamW, over the distance that this has moved.

    `run(params, state, micro_gradients)` takes one window. Returns the drift of the weights that
    `weights_of(params, state)` gives, and that of the parameters which the model sees.
    """
    plain, first = optax.adamw(rate, b2=b2), start().astype(jnp.float32)

    def window(carry, t):
        point, weights, plain_state = carry
        grads = micro_gradients(t)
        updates, plain_state = plain.update(grads.astype(float).mean(0), plain_state, weights)
        point, weights = run(*point, grads), weights + updates
        found = weights_of(*point), point[0].astype(jnp.float32)
        errors = jnp.array([jnp.linalg.norm(x - weights) for x in found])
        return (point, weights, plain_state), errors / jnp.linalg.norm(weights - first)

    carry = (start(), state), first, plain.init(first)
    return long_scan(window, carry, jnp.arange(windows))[-1].tolist()


def drift(form, b2, rate=RATE):
    tx = form(optax.adamw(rate, b2=b2), K)

    def micro(point, grads):
        updates, state = tx.update(grads, point[1], point[0])
        return (optax.apply_updates(point[0], updates), state), None

    def run(params, state, grads):
        return jax.lax.scan(micro, (params, state), grads)[0]

    return drift_of(run, tx.init(start()), whole, b2, rate)
