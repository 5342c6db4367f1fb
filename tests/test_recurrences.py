"""Each gated recurrence against its formula, written out in float64 NumPy."""

import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import feed, feed_fused

import accumax

cases = given(k=st.integers(1, 6), beta=st.sampled_from([0.0, 0.5, 0.9]), seed=st.integers(0, 99))


def gradients(k, seed):
    return np.random.default_rng(seed).normal(1, 1, (4, k)).astype(np.float32)


def check(tx, windows, wanted, rel=1e-5):
    assert feed(tx, windows.ravel())[0] == pytest.approx(wanted, rel=rel, abs=1e-6)
    assert feed_fused(tx, windows.tolist())[0] == pytest.approx(wanted, rel=rel, abs=1e-6)


def test_worked_example():
    for tx in (accumax.accumulate(optax.sgd(1.0), 4), accumax.gated_sgd(1.0, 4)):
        assert feed(tx, [2.0, 4.0, 1.0, 5.0])[0] == -3
        assert feed_fused(tx, [[2.0, 4.0, 1.0, 5.0]])[0] == -3


@pytest.mark.parametrize("ema", [False, True])
@cases
def test_gated_momentum(ema, k, beta, seed):
    windows, m, theta = gradients(k, seed), 0.0, 0.0
    for t, g in enumerate(windows.ravel().astype(float), 1):
        m = (1 + (beta - 1) * ((t - 1) % k == 0)) * m + (1 - beta if ema else 1) / k * g
        theta -= (t % k == 0) * 0.1 * m
    check(accumax.gated_sgd(0.1, k, beta, ema=ema), windows, theta)


@pytest.mark.parametrize(
    ("second_moment", "q", "rel"),
    [
        ("square_of_mean", lambda g: g.mean() ** 2, 1e-3),
        ("mean_of_squares", lambda g: (g**2).mean(), 1e-5),
        ("sum_of_squares", lambda g: ((g / len(g)) ** 2).sum(), 1e-5),
    ],
)
@cases
def test_gated_adam(second_moment, q, rel, k, beta, seed):
    windows, m, v, theta = gradients(k, seed), 0.0, 0.0, 0.0
    for n, g in enumerate(windows.astype(float), 1):
        m, v = beta * m + (1 - beta) * g.mean(), 0.95 * v + 0.05 * q(g)
        theta -= 0.1 * m / (1 - beta**n) / (np.sqrt(v / (1 - 0.95**n) + 1e-2) + 1e-3)
    tx = accumax.gated_adam(0.1, k, beta, 0.95, 1e-3, 1e-2, second_moment=second_moment)
    check(tx, windows, theta, rel)


@cases
def test_lazy(k, beta, seed):
    windows, m, theta, decay = gradients(k, seed), 0.0, 0.0, 1 - (1 - beta) / k
    for t, g in enumerate(windows.ravel().astype(float), 1):
        m = decay * m + g
        theta -= (t % k == 0) * 0.1 * m
    check(accumax.lazy(optax.sgd(0.1, accumax.rescale_decay(beta, k)), k), windows, theta)
