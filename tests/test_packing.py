"""The anchor holds its stated error, on every pattern that broke a simpler scheme."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from patterns import PATTERNS, language_model_errors, mean_error

import accumax
from accumax._methods import packing as _word


@pytest.mark.parametrize("pattern", PATTERNS)
def test_long_runs_at_the_default_decays(pattern):
    assert mean_error(pattern, 10_000) < 0.0035


@pytest.mark.parametrize(
    ("b1", "b2", "bound"), [(0.0, 0.9, 0.005), (0.95, 0.999, 0.005), (0.99, 0.99999, 0.02)]
)
def test_other_decays(b1, b2, bound):
    assert mean_error("signal and noise", 20_000, b1=b1, b2=b2) < bound


def test_a_slow_second_moment_does_not_stall():
    assert mean_error("constant", 30_000, b2=0.9999) < 0.005


def test_sparse_gradients_under_a_very_active_clip():
    assert mean_error("sparse", 5000, before=[optax.clip_by_global_norm(0.01)]) < 0.005


def test_a_total_that_drops_a_hundredfold():
    assert mean_error("noise", 2000, total=lambda t: jnp.where(t % 2, 10.0, 1000.0)) < 0.0035


@pytest.mark.parametrize("before", [optax.scale(1000.0), optax.normalize_by_update_norm(1e4)])
def test_a_member_that_enlarges_the_gradient_does_not_enlarge_the_error(before):
    assert mean_error("noise", 2000, before=[before]) < 0.0035


def test_long_windows_and_nesterov():
    assert mean_error("signal and noise", 50, k=1024) < 0.001
    assert mean_error("signal and noise", 1000, nesterov=True) < 0.0035


@pytest.mark.parametrize("k", [8, 32])
def test_along_a_language_model_run(k):
    errors = language_model_errors(k, 60, width=32, layers=1)
    assert errors.pop("square_of_mean") < 0.001
    assert min(errors.values()) > 0.1


def test_the_word_keeps_extremes():
    v = jnp.array([0.0, 1e-44, 1.0, 3e38, jnp.inf, jnp.nan, -jnp.nan])
    bound = _word.bound(0.9, 0.999)
    anchor, stored = _word.unpack(_word.pack(jnp.zeros(7), v, bound, jnp.int32(3)), bound)
    np.testing.assert_array_equal(stored, [2.0**-126] * 2 + [1] + [2.0**126] * 2 + [np.nan] * 2)
    np.testing.assert_array_equal(anchor[:5], 0)


@pytest.mark.parametrize(("dtype", "k"), [("float64", 3), ("complex64", 3), ("float32", 1)])
def test_the_exact_path(dtype, k):
    rng = np.random.default_rng(0)
    with jax.enable_x64(dtype == "float64"):
        zeros = jnp.zeros(5, dtype)
        tx, plain = accumax.gated_adam(1.0, k), optax.adam(1.0)
        state, plain_state = tx.init(zeros), plain.init(zeros)
        for _ in range(6):
            grads = rng.normal(size=(k, 5)) * (1 + 1j if dtype == "complex64" else 1)
            for g in grads.astype(dtype):
                found, state = tx.update(g, state)
            wanted, plain_state = plain.update(grads.mean(0).astype(dtype), plain_state)
            chex.assert_trees_all_close(found, wanted, atol=50 * np.finfo(dtype).eps, rtol=0)
