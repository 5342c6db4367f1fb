"""Packed moments hold their stated error: in every optimizer, and on long, hard runs."""

import inspect
from functools import partial
from types import FunctionType

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from patterns import PATTERNS, language_model_errors, mean_error, pipeline_error, worst_error
from support import assert_same_path, big_batch, fused, make_batch, make_params, streaming

import accumax
from accumax._methods import word

# Where the second moment remembers gradients far larger than today's, the momentum's code is
# coarse.
BOUNDS = dict.fromkeys(PATTERNS, 0.0015) | {"spikes": 0.002, "shrinking": 0.003}


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.slow
def test_long_runs_at_the_default_decays(pattern):
    assert mean_error(pattern, 10_000) < BOUNDS[pattern]


@pytest.mark.parametrize(
    ("b1", "b2", "bound"),
    [(0.0, 0.9, 0.0002), (0.99, 0.9, 0.004), (0.95, 0.999, 0.002), (0.99, 0.99999, 0.012)],
)
@pytest.mark.exhaustive
def test_other_decays(b1, b2, bound):
    assert mean_error("signal and noise", 10_000, b1=b1, b2=b2) < bound


@pytest.mark.exhaustive
def test_a_slow_second_moment_does_not_stall():
    assert mean_error("constant", 30_000, b2=0.9999) < 0.003


@pytest.mark.parametrize(
    "before", [optax.clip_by_global_norm(0.01), optax.scale(1000.0), optax.scale_by_sign()]
)
@pytest.mark.exhaustive
def test_a_member_ahead_does_not_enlarge_the_error(before):
    assert mean_error("sparse", 3000, before=[before]) < 0.001


def test_long_windows_and_nesterov():
    assert mean_error("signal and noise", 50, k=1024) < 0.0012
    assert mean_error("signal and noise", 1000, nesterov=True) < 0.0012


@pytest.mark.exhaustive
def test_along_a_language_model_run():
    errors = language_model_errors(8, 100, width=32, layers=1)
    assert errors.pop("square_of_mean") < 0.0012
    assert min(errors.values()) > 0.1


def test_the_word_keeps_extremes():
    v = jnp.array([0.0, 1e-44, 1.0, 3e38, jnp.inf, jnp.nan, -jnp.nan, 1.0, 1.0, 1.0])
    m = jnp.array([0.0] * 7 + [jnp.nan, -1e30, -0.25])
    for age in range(5):
        plain = optax.ScaleByAdamState(jnp.int32(0), m, v)
        _, found_m, found_v = word.unpack(word.pack(plain, jnp.int32(age)))
        wanted = [2.0**-125] * 2 + [1] + [2.0**126] * 2 + [np.nan] * 3 + [1, 1]
        np.testing.assert_allclose(found_v, wanted, rtol=2.0**-12)
        np.testing.assert_array_equal(found_m[:5], 0)
        assert found_m[8] < -2000
        assert found_m[9] == pytest.approx(-0.25, rel=2e-3)


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_the_exact_path(dtype):
    rng = np.random.default_rng(0)
    with jax.enable_x64(dtype == "float64"):
        zeros, plain = jnp.zeros(5, dtype), optax.adam(1.0)
        tx = accumax.accumulate(accumax.pack_moments(plain), 3)
        state, plain_state = tx.init(zeros), plain.init(zeros)
        for _ in range(4):
            grads = rng.normal(size=(3, 5)) * (1 + 1j if dtype == "complex64" else 1)
            for g in grads.astype(dtype):
                found, state = tx.update(g, state)
            wanted, plain_state = plain.update(grads.mean(0).astype(dtype), plain_state)
            chex.assert_trees_all_close(found, wanted, atol=50 * np.finfo(dtype).eps, rtol=0)


def _optimizers():
    """Every optimizer of optax and optax.contrib that a learning rate is enough to build."""
    for module in (optax, optax.contrib):
        for name, factory in inspect.getmembers(
            module, lambda x: isinstance(x, FunctionType | partial)
        ):
            required = [
                p.name
                for p in inspect.signature(factory).parameters.values()
                if p.default is p.empty
            ]
            takes_rate = "learning_rate" in inspect.signature(factory).parameters
            deprecated = name in ("optimistic_adam", "noisy_sgd")  # Both warn as they are built.
            if takes_rate and set(required) <= {"learning_rate"} and not deprecated:
                yield name, factory(learning_rate=0.01, **{"rank": 4} if name == "galore" else {})


OPTIMIZERS = dict(_optimizers())
# The mean error of the update over 300 steps. docs/mathematics.md has the measured figures.
PACKS = dict.fromkeys(("adam", "adamw", "nadam", "nadamw", "radam", "lamb", "muon"), 0.0012) | {
    "yogi": 0.002,
    "optimistic_adam_v2": 0.002,
    "galore": 0.0012,
}
REFUSED = {"adamax": "Adamax", "adamaxw": "Adamax", "adopt": "ADOPT"}


def test_the_sweep_is_not_empty():
    assert len(OPTIMIZERS) > 35
    assert PACKS.keys() | REFUSED.keys() <= OPTIMIZERS.keys()


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.exhaustive
def test_each_optimizer_is_within_its_error_or_refused(name):
    with jax.numpy_rank_promotion("allow"):  # Some of optax's own do.
        if name in PACKS:
            assert pipeline_error(OPTIMIZERS[name], 300) < PACKS[name]
        else:
            with pytest.raises(ValueError, match=REFUSED.get(name, "nothing to pack")):
                jax.eval_shape(accumax.pack_moments(OPTIMIZERS[name]).init, make_params())


def test_a_state_is_judged_by_its_update_and_not_by_its_name():
    def home_made(second):
        def update(g, state, params=None, *, needed):
            new = state._replace(
                count=state.count + 1, mu=0.9 * state.mu + 0.1 * g, nu=second(g, state.nu)
            )
            return new.mu / new.nu**0.5, new

        return accumax.pack_moments(
            optax.GradientTransformationExtraArgs(optax.scale_by_adam().init, update)
        )

    ones = jnp.ones(3)
    tx = home_made(lambda g, nu: 0.99 * nu + 0.01 * g * g)
    np.testing.assert_allclose(tx.update(ones, tx.init(ones), needed=1)[0], 1, rtol=1e-6)
    tx = home_made(lambda g, nu: 0.99 * nu + 0.01 * abs(g))
    with pytest.raises(ValueError, match="no mean of squares"):
        tx.update(ones, tx.init(ones), needed=1)


LABELS, MASK = {"w": "a", "b": "b", "out": "c"}, {"w": True, "b": False, "out": True}
GROUPS = {"a": optax.adamw(0.02), "b": optax.lamb(0.01, b2=0.95), "c": optax.sgd(0.01, 0.9)}


@pytest.mark.parametrize(
    ("plain", "words"),
    [
        (optax.chain(optax.clip_by_global_norm(0.1), optax.partition(GROUPS, LABELS)), 2),
        (optax.chain(optax.masked(optax.adam(0.02), MASK), optax.scale(0.1)), 2),
        (
            optax.inject_hyperparams(optax.adamw)(
                optax.linear_schedule(0.1, 0, 9), b1=lambda n: 0.9 - n / 10
            ),
            3,
        ),
        (optax.apply_if_finite(optax.nadamw(0.02), 3), 3),
    ],
    ids=["groups", "masked", "inject_hyperparams", "apply_if_finite"],
)
def test_adam_is_found_inside_any_pipeline(plain, words):
    params, batches = make_params(), [make_batch(6, i) for i in range(4)]
    tx = accumax.accumulate(accumax.pack_moments(plain), 3)
    for run in (streaming, fused):
        found, state = run(tx, params, batches, 2, wrap=jax.jit)
        assert_same_path(found, big_batch(plain, params, batches)[0], params, 1e-3)
        assert sum(x.dtype == jnp.uint32 for x in jax.tree.leaves(state)) == words


def test_half_precision_under_a_branch():
    plain = optax.apply_if_finite(optax.adam(0.5, mu_dtype=jnp.bfloat16), 3)
    tx, ones = accumax.pack_moments(plain), jnp.ones(3, jnp.bfloat16)
    updates, state = jax.jit(tx.update)(ones, tx.init(ones))
    chex.assert_trees_all_equal(updates, -0.5 * ones, strict=True)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(ones))


def test_packing_around_an_accumulator_is_refused():
    for inner in (accumax.accumulate(optax.adam(1.0), 2), optax.MultiSteps(optax.adam(1.0), 2)):
        with pytest.raises(ValueError, match=r"accumulate\(accumax.pack_moments"):
            accumax.pack_moments(inner).init(0.0)


def test_yogi_on_small_gradients():
    assert worst_error(optax.yogi(1.0), lambda t, noise: 1e-6 * (0.3 + noise), 600) < 0.002


def test_long_momentum_on_sparse_gradients():
    """With β₁² above β₂ the ratio has no bound. docs/mathematics.md states this error."""
    plain = optax.adam(1.0, 0.99, 0.9)
    assert worst_error(plain, lambda t, noise: noise * (t % 100 == 0), 600) < 0.025
