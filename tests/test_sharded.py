"""Sharded parameters and state, collectives in the loss, and `axis_name` under plain `jit`."""

import re

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from support import METHODS, assert_same_path, big_batch, count, grad, loss, make_batch, make_params
from test_devices import BATCHES, PARAMS, mesh_of, replicated, run

import accumax
from accumax._xla import mapping, passes

SPECS = {"w": P(None, "data"), "b": P("data"), "out": P()}
# Each takes a norm, a mean or a test over whole arrays.
PLAIN = optax.apply_if_finite(
    optax.chain(optax.clip_by_global_norm(0.5), optax.lamb(0.05), optax.clip_by_block_rms(0.02)), 2
)
CLIPPED = optax.chain(
    optax.clip_by_global_norm(0.5), optax.lamb(0.05), optax.clip_by_block_rms(0.02)
)
PIPELINES = {
    "packed": (accumax.accumulate(accumax.pack_moments(CLIPPED), 2), CLIPPED, 1e-3),
    "gated_sgd": (accumax.gated_sgd(0.05, 2), optax.sgd(0.05, 0.9), 5e-5),
    "wrapped": (
        optax.chain(optax.clip_by_global_norm(0.5), METHODS["accumulate"][0](0.05, 2)),
        optax.chain(optax.clip_by_global_norm(0.5), METHODS["accumulate"][1](0.05)),
        5e-5,
    ),
}


@pytest.fixture(autouse=True)
def _passes_for_small_arrays(monkeypatch):
    monkeypatch.setattr(passes, "_SMALLEST_GROUP", 1)
    monkeypatch.setattr(passes, "_SCALAR", 1)


def specs_of(state):
    return jax.tree.map_with_path(
        lambda path, _: SPECS.get(getattr(path[-1], "key", None), P()), state
    )


def gathering_loss(params, batch):
    whole = {
        k: lax.all_gather(params[k], "data", axis=params[k].ndim - 1, tiled=True)
        for k in ("w", "b")
    }
    return loss(params | whole, batch)


def on_shards(step, tx, param_specs, **options):
    specs = param_specs, specs_of(tx.init(PARAMS))
    in_specs, out_specs = (*specs, P("data")), (*specs, P())
    return jax.jit(
        jax.shard_map(step, mesh=mesh_of((4,)), in_specs=in_specs, out_specs=out_specs, **options)
    )


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("sharded", ["parameters", "state"])
@pytest.mark.exhaustive
def test_sharding_under_shard_map_equals_the_big_batch(sharded, name):
    tx, plain, tolerance = PIPELINES[name]
    loss_fn, specs = (gathering_loss, SPECS) if sharded == "parameters" else (loss, P())
    step = accumax.make_step(loss_fn, tx, weight_fn=count, micro_batch_size=2, axis_name="data")
    step = on_shards(step, tx, specs)
    assert_same_path(
        run(step, tx, BATCHES)[0], big_batch(plain, PARAMS, BATCHES)[0], PARAMS, tolerance
    )
    if name != "gated_sgd":
        norm = run(step, tx, BATCHES[:1])[2]["grad_norm"]
        assert norm == pytest.approx(float(optax.tree.norm(grad(PARAMS, BATCHES[0])[1])), rel=1e-5)


def test_what_shards_cannot_do_is_refused():
    tx = accumax.accumulate(optax.contrib.muon(0.1), 2)
    step = accumax.make_step(gathering_loss, tx, axis_name="data")
    with jax.numpy_rank_promotion("allow"), pytest.raises(ValueError, match="one shard"):
        run(on_shards(step, tx, SPECS), tx, BATCHES)
    with pytest.raises(ValueError, match="check_vma"):
        run(on_shards(step, tx, SPECS, check_vma=False), tx, BATCHES)


def averaged(params, batch):
    return lax.pmean(loss(params, batch), "data")


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_loss_that_ends_in_pmean(check_vma):
    tx, batches = accumax.gated_sgd(0.05, 2), [make_batch(20, i) for i in range(2)]
    step = replicated(accumax.make_step(averaged, tx, axis_name="data"), mesh_of((4,)), check_vma)
    wanted, _ = big_batch(optax.sgd(0.05, 0.9), PARAMS, batches)
    assert_same_path(run(step, tx, batches)[0], wanted, PARAMS, 5e-5)
    step = accumax.make_step(averaged, tx, weight_fn=count, axis_name="data")
    with pytest.raises(ValueError, match="replica's own mean"):
        run(replicated(step, mesh_of((4,)), check_vma), tx, batches)


def test_micro_steps_across_replicas():
    make, plain = METHODS["gated_adamw"]
    tx = make(0.05, 5)
    step = replicated(
        accumax.make_micro_step(loss, tx, weight_fn=count, axis_name="data"), mesh_of((4,))
    )
    micros = [jax.tree.map(lambda x, i=i: x[i::5], batch) for batch in BATCHES for i in range(5)]
    assert_same_path(
        run(step, tx, micros)[0], big_batch(plain(0.05), PARAMS, BATCHES)[0], PARAMS, 1e-3
    )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("sharded", ["parameters", "state"])
@pytest.mark.exhaustive
def test_sharding_under_jit_equals_the_big_batch(sharded, kind):
    def loss_fn(params, batch):
        return loss(jax.reshard(params, P()) if kind is AxisType.Explicit else params, batch)

    tx = accumax.accumulate(accumax.pack_moments(PLAIN), 2)
    wanted, _ = big_batch(PLAIN, PARAMS, BATCHES)
    with jax.set_mesh(mesh_of((4,), kind)):
        params = jax.device_put(PARAMS, SPECS if sharded == "parameters" else P())
        state = jax.device_put(tx.init(PARAMS), specs_of(tx.init(PARAMS)))
        placed = jax.tree.map(lambda x: x.sharding, (params, state))
        step = accumax.make_step(loss_fn, tx, weight_fn=count, micro_batch_size=8)
        step = jax.jit(step, out_shardings=(*placed, None))
        for batch in jax.device_put(BATCHES, P("data")):
            params, state, _ = step(params, state, batch)
    assert_same_path(params, wanted, PARAMS, 1e-3)


KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


def on_mesh(kind, fn, params, batch):
    """The result, and the arrays that are all-reduced inside loops and outside them."""
    with jax.set_mesh(mesh_of((4,), kind)):
        args = jax.device_put(params, P()), jax.device_put(batch, P("data"))
        compiled = jax.jit(fn).lower(*args).compile()
        parts = compiled.as_text().split("\nENTRY")
        return jax.device_get(compiled(*args)), [
            len(re.findall(r"f32\[\d.* all-reduce\(", part)) for part in parts
        ]


@KINDS
@pytest.mark.parametrize("weight_fn", [None, count])
def test_axis_name_under_jit_sums_the_gradient_once(weight_fn, kind):
    def with_aux(params, batch):
        return loss(params, batch), batch["y"]

    batch = BATCHES[0] if weight_fn else make_batch(20)
    options = {"micro_batch_size": 8, "weight_fn": weight_fn, "has_aux": True, "axis_name": "data"}
    wanted = jax.value_and_grad(with_aux, has_aux=True)(PARAMS, batch)
    found, reductions = on_mesh(kind, accumax.value_and_grad(with_aux, **options), PARAMS, batch)
    chex.assert_trees_all_close(found, wanted, atol=2e-6)
    assert reductions == [0, 1]

    tx = accumax.gated_sgd(1.0, 2)
    step = accumax.make_step(with_aux, tx, **options)
    moved, reductions = on_mesh(kind, lambda p, b: step(p, tx.init(p), b)[0], PARAMS, batch)
    chex.assert_trees_all_close(optax.tree.sub(PARAMS, moved), wanted[1], atol=2e-6)
    assert reductions == [0, 1]


@KINDS
@pytest.mark.parametrize("make", [accumax.make_step, accumax.make_micro_step])
@pytest.mark.slow
def test_axis_name_under_jit_with_a_sharded_state(make, kind):
    noisy = optax.chain(optax.add_noise(0.01, 0.0, key=0), PLAIN)
    # On an explicit mesh, optax's own noise cannot be sharded.
    plain = noisy if kind is AxisType.Auto else PLAIN
    tx = accumax.accumulate(plain, 2 if make is accumax.make_step else 1)
    with jax.set_mesh(mesh_of((4,), kind)):
        params, batches = jax.device_put(PARAMS, P()), jax.device_put(BATCHES, P("data"))
        state = jax.device_put(tx.init(PARAMS), specs_of(tx.init(PARAMS)))
        placed = jax.tree.map(lambda x: x.sharding, (params, state))
        step = make(loss, tx, weight_fn=count, axis_name="data")
        step = jax.jit(step, out_shardings=(*placed, None))
        text = step.lower(params, state, batches[0]).compile().as_text()
        for batch in batches:
            params, state, _ = step(params, state, batch)
    assert_same_path(params, big_batch(plain, PARAMS, BATCHES)[0], PARAMS, 5e-5)
    if kind is AxisType.Explicit:
        assert " reduce-scatter(" in text
        assert not re.search(r"f32\[4,8\].* all-reduce\(", text)


@pytest.mark.skipif(not mapping.CAN_CHANGE_MESH, reason="The loss cannot name the axis.")
def test_an_embedding_with_a_sharding_of_its_own():
    def embedded(w, ids, spec=P("data")):  # noqa: B008
        return jnp.mean(jnp.sin(w.at[ids].get(out_sharding=spec)))

    ids = jnp.arange(16) % 3
    fn = accumax.value_and_grad(embedded, micro_batch_size=4, axis_name="data")
    found, reductions = on_mesh(AxisType.Explicit, fn, PARAMS["w"], ids)
    wanted = jax.value_and_grad(embedded)(PARAMS["w"], ids, None)
    chex.assert_trees_all_close(found, wanted, atol=1e-6)
    assert reductions == [0, 1]


@KINDS
@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda w, x: jnp.sum(jnp.sin(x @ w)) / 8 + jnp.mean(abs(x @ w)),
        lambda w, x: jnp.mean((x @ w)[:, 0] * (x[:, 1] - x[:, 1].mean()) / x[:, 1].std()),
        lambda w, x: jnp.sqrt(jnp.mean((x @ w) ** 2)),
    ],
    ids=["a written size", "normalised advantages", "rmse"],
)
def test_without_axis_name_a_micro_batch_stays_whole(loss_fn, kind):
    w, x = make_params()["w"], make_batch(16)["x"]
    # On a mesh, each micro-batch takes two examples from every device's four.
    halves = [x.reshape(4, 2, 2, 4)[:, i].reshape(8, 4) for i in range(2)]
    wanted = sum(jax.grad(loss_fn)(w, half) for half in halves) / 2
    (_, found), _ = on_mesh(kind, accumax.value_and_grad(loss_fn, micro_batch_size=8), w, x)
    chex.assert_trees_all_close(found, wanted, atol=2e-6)


@pytest.mark.parametrize("axis_name", [None, "data"])
def test_a_short_batch_on_an_explicit_mesh(axis_name):
    tx, batch = accumax.accumulate(optax.sgd(1.0), 4), make_batch(20)
    step = accumax.make_step(loss, tx, axis_name=axis_name)
    moved, _ = on_mesh(AxisType.Explicit, lambda p, b: step(p, tx.init(p), b)[0], PARAMS, batch)
    chex.assert_trees_all_close(optax.tree.sub(PARAMS, moved), grad(PARAMS, batch)[1], atol=2e-6)


def test_an_axis_that_no_mesh_has_is_refused():
    with pytest.raises(ValueError, match=r"jax\.set_mesh"):
        accumax.value_and_grad(loss, micro_batch_size=2, axis_name="data")(PARAMS, make_batch(4))


def each_leaf(fn):
    return optax.chain(optax.stateless_with_tree_map(lambda g, _: fn(g)), optax.sgd(0.1))


def step_on_shards(plain):
    tx = accumax.accumulate(plain, 2)
    step = accumax.make_step(gathering_loss, tx, axis_name="data")
    return run(on_shards(step, tx, SPECS), tx, [make_batch(8)])[0]


@pytest.mark.parametrize(
    "plain",
    [each_leaf(lambda g: g * g.size / jnp.linalg.norm(g) + g.std() - g.max()), PLAIN],
    ids=["sizes and statistics", "apply_if_finite"],
)
def test_an_optimizer_on_shards_sees_whole_arrays(plain):
    wanted, _ = big_batch(plain, PARAMS, [make_batch(8)])
    assert_same_path(step_on_shards(plain), wanted, PARAMS, 5e-5)


@pytest.mark.parametrize(
    ("plain", "cause"),
    [
        (optax.noisy_sgd(0.1, key=0), "random numbers"),
        (each_leaf(lambda g: g / g.shape[0]), "shape of a parameter"),
        (each_leaf(lambda g: g - g.mean(0, keepdims=True)), "mixes"),
    ],
)
def test_what_depends_on_a_shards_place_is_refused(plain, cause):
    with pytest.raises(ValueError, match=cause):
        step_on_shards(plain)


@pytest.mark.parametrize("axis_name", ["data", ("data", "model")])
def test_tensor_parallel_layers_under_shard_map(axis_name):
    def layers(params, x, reduce=lambda h: lax.psum(h, "model")):
        def layer(h, w):
            return jnp.tanh(reduce(jnp.tanh(h @ w[0]) @ w[1])), None

        return jnp.mean(lax.scan(layer, x, params)[0] ** 2)

    up, x = jax.random.normal(jax.random.key(0), (3, 4, 6)), make_batch(8)["x"]
    params, plain = (up, up.mT), optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0))
    tx, specs = accumax.accumulate(plain, 2), (P(None, None, "model"), P(None, "model"))
    step = accumax.make_step(layers, tx, axis_name=axis_name)
    state = tx.init(params)
    specs = specs, jax.tree.map(lambda _: P(), state)._replace(buffer=specs)
    options = {"in_specs": (*specs, P("data")), "out_specs": (*specs, P())}
    moved, _, metrics = jax.jit(jax.shard_map(step, mesh=mesh_of((2, 2)), **options))(
        params, state, x
    )
    updates, _ = plain.update(jax.grad(layers)(params, x, lambda h: h), plain.init(params))
    assert_same_path(moved, optax.apply_updates(params, updates), params, 5e-5)
    assert metrics["weight"] == 8
