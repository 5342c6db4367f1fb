"""The law: K micro-batches give what the one big batch gives."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    INTERFACES,
    METHODS,
    assert_same_path,
    big_batch,
    count,
    fused,
    grad,
    make_batch,
    make_params,
    micro_batches,
    streaming,
    tolerance,
)

import accumax

seeds = st.integers(0, 1000)
ks, RATE = st.sampled_from([1, 2, 5]), optax.linear_schedule(0.1, 0.01, 3)
shapes = st.lists(st.integers(0, 3), max_size=3).map(lambda s: np.zeros(s, np.float32))
trees = st.recursive(
    shapes,
    lambda parts: st.one_of(
        st.tuples(parts, st.none(), parts), st.dictionaries(st.sampled_from("abc"), parts)
    ),
    max_leaves=4,
)


# The examples share their transformations, and so their compiled programs.
@functools.cache
def built(method, k):
    make, plain = METHODS[method]
    return make(RATE, k), plain(RATE)


@functools.cache
def summing(k):
    return accumax.accumulate(optax.identity(), k)


@given(tree=trees, weights=st.lists(st.integers(1, 500), min_size=1, max_size=9), seed=seeds)
def test_any_tree_gets_its_weighted_mean(tree, weights, seed):
    rng = np.random.default_rng(seed)
    tx = accumax.accumulate(optax.identity(), len(weights))
    state = tx.init(tree)
    for _ in range(2):
        grads = [
            jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape)), tree) for _ in weights
        ]
        for i, (g, weight) in enumerate(zip(grads, weights, strict=True), 1):
            updates, state = tx.update(g, state, weight=weight)
            if i < len(weights):
                assert not any(np.any(u) for u in jax.tree.leaves(updates))
        mean = jax.tree.map(lambda *gs: np.tensordot(weights, gs, 1) / sum(weights), *grads)
        chex.assert_trees_all_close(updates, mean, atol=1e-6)


@pytest.mark.parametrize("run", INTERFACES)
@given(k=ks, size=st.sampled_from([1, 3]), seed=seeds)
def test_accumulated_gradient_is_the_full_batch_gradient(run, k, size, seed):
    params, batch = make_params(seed), make_batch(k * size, seed)
    moved, _ = run(summing(k), params, [batch], size)
    chex.assert_trees_all_close(optax.tree.sub(moved, params), grad(params, batch)[1], atol=5e-6)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("run", INTERFACES)
@given(k=ks, weighted=st.booleans(), seed=seeds)
def test_parameters_follow_the_big_batch(run, method, k, weighted, seed):
    tx, plain = built(method, k)
    rng = np.random.default_rng(seed)
    masks = rng.integers(0, 2, (4, 2 * k)) if weighted else [None] * 4
    batches = [make_batch(2 * k, seed + i, mask) for i, mask in enumerate(masks)]
    params = make_params(seed)
    found, state = run(tx, params, batches, 2, weighted=weighted)
    assert_same_path(found, big_batch(plain, params, batches)[0], params, tolerance(method))
    assert accumax.progress(state).step == sum(bool(count(batch)) for batch in batches)


@pytest.mark.parametrize("method", METHODS)
def test_every_as_a_schedule(method):
    make, plain = METHODS[method]
    params, batches = make_params(), [make_batch(2 * k, k) for k in (1, 3, 5)]
    found, _ = streaming(make(0.05, lambda step: 1 + 2 * step), params, batches, 2)
    assert_same_path(found, big_batch(plain(0.05), params, batches)[0], params, tolerance(method))


@pytest.mark.parametrize("method", METHODS)
def test_flush_closes_a_short_window_at_its_mean(method):
    make, plain = METHODS[method]
    tx, start, batches = make(0.05, 4), make_params(), [make_batch(n, n) for n in (8, 3, 8)]
    params, state = start, tx.init(start)
    for batch in batches:
        micros = micro_batches(batch, 2)
        for micro in micros:
            weights = {"weight": count(micro), "total_weight": count(batch)}
            grads = grad(params, micro)[1]
            updates, state = tx.update(grads, state, params, flush=micro is micros[-1], **weights)
            params = optax.apply_updates(params, updates)
    assert_same_path(params, big_batch(plain(0.05), start, batches)[0], start, tolerance(method))


@pytest.mark.parametrize("method", ["accumulate", "gated_adamw"])
@pytest.mark.parametrize("run", INTERFACES)
def test_chained_neighbours_run_once_per_window(run, method):
    make, plain = METHODS[method]
    before = optax.clip_by_global_norm(1.0)
    after = optax.ema(0.5), optax.scale_by_schedule(lambda n: 1 / (n + 1))
    params, batches = make_params(), [make_batch(8, i) for i in range(4)]
    found, _ = run(accumax.chain(before, make(0.05, 4), *after), params, batches, 2)
    wanted, _ = big_batch(optax.chain(before, plain(0.05), *after), params, batches)
    assert_same_path(found, wanted, params, tolerance(method))


@pytest.mark.parametrize("method", ["gated_sgd", "gated_muon", "gated_adamw"])
def test_no_learning_rate_gives_the_bare_direction(method):
    make, plain = METHODS[method]
    params, batches = make_params(), [make_batch(4, i) for i in range(3)]
    tx = accumax.chain(make(None, 2), optax.scale_by_learning_rate(0.05))
    found, _ = streaming(tx, params, batches, 2)
    assert_same_path(found, big_batch(plain(0.05), params, batches)[0], params, tolerance(method))


def test_gated_muon_on_stacked_layers():
    rng = np.random.default_rng(0)
    draw = lambda *shape: jnp.asarray(rng.normal(size=shape), jnp.float32)  # noqa: E731
    params = {"weights": draw(3, 4, 6), "scales": draw(3, 6)}
    axes = {"weights": optax.contrib.MuonDimensionNumbers(1, 2), "scales": None}
    tx = accumax.gated_muon(0.1, 2, muon_weight_dimension_numbers=axes)
    plain = optax.contrib.muon(0.1, nesterov=False, muon_weight_dimension_numbers=axes)
    state, plain_state = tx.init(params), plain.init(params)
    assert sum(x.shape == (3, 4, 6) for x in jax.tree.leaves(state)) == 1
    for _ in range(3):
        grads = [jax.tree.map(lambda p: draw(*p.shape), params) for _ in range(2)]
        for g in grads:
            found, state = tx.update(g, state, params)
        mean = optax.tree.scale(0.5, optax.tree.add(*grads))
        wanted, plain_state = plain.update(mean, plain_state, params)
        chex.assert_trees_all_close(found, wanted, atol=5e-6)


class TestJittedAndNot(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_both_interfaces(self):
        params, batches = make_params(), [make_batch(6, i) for i in range(2)]
        for method in ("accumulate", "gated_sgd", "gated_adamw"):
            make, plain = METHODS[method]
            wanted, _ = big_batch(plain(0.05), params, batches)
            for run in (streaming, fused):
                found, _ = run(make(0.05, 3), params, batches, 2, wrap=self.variant)
                assert_same_path(found, wanted, params, tolerance(method))
