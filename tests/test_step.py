"""What `make_step` offers beyond the law."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    METHODS,
    assert_same_path,
    big_batch,
    count,
    fused,
    grad,
    loss,
    make_batch,
    make_params,
    streaming,
    tolerance,
)

import accumax

PARAMS = make_params()


@pytest.mark.parametrize("method", ["accumulate", "gated_sgd"])
@pytest.mark.parametrize("examples", [3, 7, 11])
def test_a_batch_that_every_does_not_divide(method, examples):
    (make, plain), batches = METHODS[method], [make_batch(examples, i) for i in range(2)]
    found, _ = fused(make(0.05, 4), PARAMS, batches, None)
    assert_same_path(found, big_batch(plain(0.05), PARAMS, batches)[0], PARAMS, tolerance(method))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_the_interfaces_can_alternate(method):
    (make, plain), batches = METHODS[method], [make_batch(4, i) for i in range(3)]
    params, state = PARAMS, None
    for run, batch in zip((streaming, fused, streaming), batches, strict=True):
        params, state = run(make(0.05, 2), params, [batch], 2, state=state)
    assert_same_path(params, big_batch(plain(0.05), PARAMS, batches)[0], PARAMS, tolerance(method))


@pytest.mark.parametrize("method", ["accumulate", "gated_adamw"])
def test_metrics(method):
    tx, batch = METHODS[method][0](0.05, 3), make_batch(7, mask=[1, 0, 0, 0, 1, 1, 1])

    def with_aux(params, batch):
        return loss(params, batch), {"y": jnp.sum(batch["y"] * batch["mask"]) / count(batch)}

    step = accumax.make_step(with_aux, tx, weight_fn=count, has_aux=True, reduce_aux="mean")
    value, grads = grad(PARAMS, batch)
    wanted = {"loss": value, "weight": 4.0, "grad_norm": optax.tree.norm(grads)}
    wanted["aux"] = with_aux(PARAMS, batch)[1]
    chex.assert_trees_all_close(jax.jit(step)(PARAMS, tx.init(PARAMS), batch)[2], wanted, rtol=1e-5)


def test_without_weights_the_weight_is_the_examples():
    tx = accumax.gated_sgd(0.1, 3)
    metrics = accumax.make_step(loss, tx)(PARAMS, tx.init(PARAMS), make_batch(7))[2]
    assert metrics.keys() == {"loss", "weight"}
    assert metrics["weight"] == 7


def test_model_state_passes_through_the_micro_batches_in_order():
    def stateful(p, x, scale, model_state):
        return jnp.mean(p * x * scale), (x.mean(), 10 * model_state + x.sum())

    tx = accumax.gated_sgd(1.0, 3)
    step = jax.jit(accumax.make_step(stateful, tx, has_aux=True, has_state=True))
    p, _, metrics, seen = step(0.0, tx.init(0.0), jnp.array([1.0, 2.0, 3.0]), 5.0, model_state=0.0)
    np.testing.assert_allclose([p, metrics["aux"], seen], [-10, 2, 123], rtol=1e-6)


def test_gradients_through_a_scan():
    """A value from outside a scan that its body and the rest of the loss both use."""

    def scanned(p, x):
        sine = jnp.sin(p["c"])
        layer = lambda h, w: (jnp.tanh(h * w[0] + w[1]) * p["c"] + sine, None)  # noqa: E731
        return jax.lax.scan(layer, x, (p["a"], 2 * p["b"]))[0].mean()

    params = {"a": jnp.array([0.5, 0.7]), "b": jnp.array([0.1, -0.2]), "c": jnp.array(0.9)}
    tx, x = accumax.accumulate(optax.identity(), 2), jnp.linspace(-1, 2, 4)
    moved = jax.jit(accumax.make_step(scanned, tx))(params, tx.init(params), x)[0]
    wanted = jax.grad(scanned)(params, x)
    chex.assert_trees_all_close(optax.tree.sub(moved, params), wanted, atol=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_donation(method):
    tx, params = METHODS[method][0](0.05, 2), make_params()
    state = tx.init(params)
    jax.jit(accumax.make_step(loss, tx), donate_argnums=(0, 1))(params, state, make_batch(4))
    assert all(x.is_deleted() for x in jax.tree.leaves((params, state.buffer)))


def test_vmap_over_models():
    tx, batch = accumax.gated_sgd(0.1, 2), make_batch(4)
    step = lambda p: accumax.make_step(loss, tx, weight_fn=count)(p, tx.init(p), batch)[0]  # noqa: E731
    models = [make_params(seed) for seed in range(2)]
    stack = lambda trees: jax.tree.map(lambda *xs: jnp.stack(xs), *trees)  # noqa: E731
    wanted = stack([big_batch(optax.sgd(0.1), p, [batch])[0] for p in models])
    chex.assert_trees_all_close(jax.jit(jax.vmap(step))(stack(models)), wanted, atol=1e-6)
