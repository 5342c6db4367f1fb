"""Flax's own loops. Where Flax is not installed, these are skipped."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import accumax

nnx = pytest.importorskip("flax.nnx")
DynamicScale = pytest.importorskip("flax.training.dynamic_scale").DynamicScale
X = np.float32(np.random.default_rng(0).normal(size=(8, 4)))


@pytest.fixture(autouse=True)
def _flax_promotes_ranks():
    with jax.numpy_rank_promotion("allow"):
        yield


def loss(model, x):
    return jnp.mean(model(x) ** 2)


def noisy_model():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, 32, rngs=rngs), nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    return nnx.Sequential(*layers)


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_a_module_advances_as_in_a_loop_over_micro_batches(wrap):
    model, looped = noisy_model(), noisy_model()
    grads = [nnx.jit(nnx.grad(loss))(looped, x) for x in np.split(X, 2)]
    _, found = wrap(accumax.value_and_grad(loss, micro_batch_size=4))(model, X)
    chex.assert_trees_all_close(found, optax.tree.scale(0.5, optax.tree.add(*grads)), atol=1e-6)
    for kind in (nnx.BatchStat, nnx.RngCount):
        chex.assert_trees_all_close(nnx.state(model, kind), nnx.state(looped, kind), atol=1e-6)


def test_make_step_refuses_to_lose_a_modules_changes():
    model, tx = noisy_model(), optax.sgd(1.0)
    with pytest.raises(ValueError, match="model_state"):
        accumax.make_step(loss, tx, micro_batch_size=4)(model, tx.init(None), X)


def test_packed_groups_in_an_nnx_optimizer():
    def train(tx, parts):
        model = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        step = nnx.jit(lambda m, o, x: o.update(m, nnx.grad(loss)(m, x)))
        for x in np.split(X, parts) * 3:
            step(model, optimizer, x)
        return nnx.state(model)

    groups = {2: optax.adamw(0.1), 1: optax.set_to_zero()}
    plain = optax.partition(groups, lambda params: jax.tree.map(jnp.ndim, params))
    found = train(accumax.accumulate(accumax.pack_moments(plain), 2), 2)
    chex.assert_trees_all_close(found, train(plain, 1), atol=3e-4)


def test_replicas_draw_their_own_dropout_masks():
    graph, rest = nnx.split(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))

    def masks(w, x, model_state):
        dropout = nnx.merge(graph, model_state, copy=True)
        return w * x.mean(), (dropout(x), nnx.state(dropout))

    fn = accumax.value_and_grad(
        masks, micro_batch_size=1, has_aux=True, has_state=True, axis_name="d"
    )
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P("d"), jax.P()), "out_specs": jax.P()}
    step = jax.jit(jax.shard_map(lambda x, s: fn(1.0, x, model_state=s)[0][1], mesh=mesh, **specs))
    first, rest = step(jnp.ones((8, 64)), rest)
    assert len(np.unique(np.concatenate([first, step(jnp.ones((8, 64)), rest)[0]]), axis=0)) == 16


def test_a_dynamic_scale_moves_as_it_does_on_the_big_batch():
    def half(w, x):
        return jnp.mean((w.astype(jnp.float16) * x).astype(jnp.float32))

    x, tx = jnp.array([1, 2, 3, 6], jnp.float16), accumax.gated_adam(0.0, 2)
    fn, step = (
        jax.jit(accumax.value_and_grad(half, micro_batch_size=2)),
        jax.jit(accumax.make_step(half, tx)),
    )
    for start, finite in ((2.0**20, False), (2.0**8, True)):
        scale = DynamicScale(growth_interval=0, scale=start)
        wanted = scale.value_and_grad(half)(jnp.float32(1), x)
        found = fn(1.0, x, loss_scale=scale)
        chex.assert_trees_all_close(found[: 3 + finite], tuple(wanted[: 3 + finite]))
        _, state, metrics = step(1.0, tx.init(1.0), x, loss_scale=scale)
        chex.assert_trees_all_close((metrics["loss_scale"], metrics["finite"]), tuple(wanted[:2]))
        assert accumax.progress(state).step == found[1] == finite
