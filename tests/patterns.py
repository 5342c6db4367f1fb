"""Long runs of gated Adam beside optax's Adam, on hard gradients and on a language model."""

import pydoc_data.topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from transformer import Transformer

import accumax

SIZE = 512


def long_scan(body, start, xs):
    """The results of a scan that runs for long enough to be worth optimising, in the tests too."""
    options = {"xla_backend_optimization_level": 2}
    return jax.jit(lambda *args: jax.lax.scan(body, *args)[1], compiler_options=options)(start, xs)


def _noise(key):
    return jax.random.normal(key, (SIZE,))


def _fixed():
    return _noise(jax.random.key(1))


# Each gives a window's mean gradient from a key and the window's number.
PATTERNS = {
    "noise": lambda key, t: _noise(key),
    "constant": lambda key, t: _fixed(),
    "signal and noise": lambda key, t: _fixed() + _noise(key),
    "alternating": lambda key, t: _fixed() * (0.1 + (-1.0) ** t),
    "periodic": lambda key, t: _fixed() * jnp.sin(t * jnp.pi / 8),
    "sparse": lambda key, t: 30 * _noise(key) * (jax.random.uniform(key, (SIZE,)) < 0.02),
    "heavy tails": lambda key, t: jax.random.cauchy(key, (SIZE,)),
    "shrinking": lambda key, t: _noise(key) / (1 + t),
    "spikes": lambda key, t: _noise(key) * jnp.where(t % 500 == 499, 1e3, 1),
    "many scales": lambda key, t: _noise(key) * jnp.logspace(-12, 12, SIZE),
}


def update_errors(pattern, windows, k=4, before=(), **adam):
    """Per window, the norms of the update's error and of the true update."""
    tx = accumax.chain(*before, accumax.gated_adam(1.0, k, **adam))
    plain = optax.chain(*before, optax.adam(1.0, **adam))

    def window(states, t):
        mean = PATTERNS[pattern](jax.random.fold_in(jax.random.key(0), t), t)

        def micro(i, carry):
            spread = 1 + (2 * i - (k - 1)) / k  # Averages to 1.
            return tx.update(mean * spread, carry[1])

        found, state = jax.lax.fori_loop(0, k, micro, (mean, states[0]))
        wanted, plain_state = plain.update(mean, states[1])
        return (state, plain_state), (jnp.linalg.norm(found - wanted), jnp.linalg.norm(wanted))

    zeros = jnp.zeros(SIZE)
    return long_scan(window, (tx.init(zeros), plain.init(zeros)), jnp.arange(windows))


def mean_error(*args, **kwargs):
    errors, norms = update_errors(*args, **kwargs)
    return float(errors.sum() / norms.sum())


def worst_error(plain, gradient, steps):
    """The largest relative error of an update of `pack_moments(plain)`, on `gradient(t, noise)`."""
    tx, zeros = accumax.pack_moments(plain), jnp.zeros(SIZE)

    def step(states, t):
        grads = gradient(t, _noise(jax.random.fold_in(jax.random.key(0), t)))
        (found, state), (wanted, plain_state) = (
            x.update(grads, s, zeros) for x, s in zip((tx, plain), states, strict=True)
        )
        return (state, plain_state), jnp.linalg.norm(found - wanted) / jnp.linalg.norm(wanted)

    return float(long_scan(step, (tx.init(zeros), plain.init(zeros)), jnp.arange(steps)).max())


SECOND_MOMENTS = ("square_of_mean", "mean_of_squares", "sum_of_squares")


def language_model_errors(k, steps, width, layers, clip=None):
    """Each second moment's mean relative error, along a run that big-batch Adam steers."""
    model = Transformer(256, width, 3 * width, layers, width // 32, 1)
    params, loss = model.random(), model.loss
    text = np.frombuffer("".join(pydoc_data.topics.topics.values()).encode(), np.uint8)
    starts = np.random.default_rng(0).integers(len(text) - 65, size=(steps, k, 1, 1))
    before = [optax.clip_by_global_norm(clip)] if clip else []
    plain = optax.chain(*before, optax.adam(3e-3))
    txs = {
        name: accumax.chain(*before, accumax.gated_adam(3e-3, k, second_moment=name))
        for name in SECOND_MOMENTS[: 1 if clip else None]
    }

    def window(carry, micros):
        params, plain_state, states = carry
        grads = jax.grad(loss)(params, micros.reshape(k, -1))
        wanted, plain_state = plain.update(grads, plain_state)

        def micro(carry, tokens):
            grads = jax.grad(loss)(params, tokens)
            return {name: tx.update(grads, carry[name][1]) for name, tx in txs.items()}, None

        found, _ = jax.lax.scan(micro, {name: (wanted, states[name]) for name in txs}, micros)
        errors = [optax.tree.norm(optax.tree.sub(found[name][0], wanted)) for name in txs]
        carry = optax.apply_updates(params, wanted), plain_state, {n: found[n][1] for n in txs}
        return carry, jnp.array(errors) / optax.tree.norm(wanted)

    start = params, plain.init(params), {name: tx.init(params) for name, tx in txs.items()}
    batches = text[starts + np.arange(65)].astype(np.int32)
    return dict(zip(txs, long_scan(window, start, batches).mean(0).tolist(), strict=True))


def pipeline_error(plain, steps):
    """The mean relative error of `pack_moments(plain)`, along a run that `plain` steers."""
    tx, params = (
        accumax.pack_moments(plain),
        {"matrix": _fixed().reshape(32, -1), "vector": _fixed()},
    )

    def step(carry, t):
        params, state, plain_state = carry
        noise = optax.tree.random_like(jax.random.fold_in(jax.random.key(0), t), params)
        grads = optax.tree.add_scale(noise, 0.3, params)
        found, state = tx.update(grads, state, params)
        wanted, plain_state = plain.update(grads, plain_state, params)
        error = optax.tree.norm(optax.tree.sub(found, wanted)) / optax.tree.norm(wanted)
        return (optax.apply_updates(params, wanted), state, plain_state), error

    start = params, tx.init(params), plain.init(params)
    return float(jax.lax.scan(step, start, jnp.arange(steps))[1].mean())
