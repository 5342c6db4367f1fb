"""Long runs of gated Adam beside optax's Adam, on gradients chosen to be hard for the anchor."""

import jax
import jax.numpy as jnp
import optax

import accumax

SIZE = 512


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


def update_errors(pattern, windows, k=4, before=(), total=lambda t: 1.0, **adam):
    """Per window, the norms of the update's error and of the true update."""
    tx = accumax.chain(*before, accumax.gated_adam(1.0, k, **adam))
    plain = optax.chain(*before, optax.adam(1.0, **adam))

    def window(states, t):
        mean = PATTERNS[pattern](jax.random.fold_in(jax.random.key(0), t), t)

        def micro(i, carry):
            spread = 1 + (2 * i - (k - 1)) / k  # Averages to 1.
            return tx.update(mean * spread, carry[1], weight=total(t) / k, total_weight=total(t))

        found, state = jax.lax.fori_loop(0, k, micro, (mean, states[0]))
        wanted, plain_state = plain.update(mean, states[1])
        return (state, plain_state), (jnp.linalg.norm(found - wanted), jnp.linalg.norm(wanted))

    zeros = jnp.zeros(SIZE)
    return jax.lax.scan(window, (tx.init(zeros), plain.init(zeros)), jnp.arange(windows))[1]


def mean_error(*args, **kwargs):
    errors, norms = update_errors(*args, **kwargs)
    return float(errors.sum() / norms.sum())
