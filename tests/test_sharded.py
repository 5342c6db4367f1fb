"""Sharded parameters and state, collectives in the loss, and an explicit mesh's one all-reduce."""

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
from accumax._xla import passes, sharding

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


def on_explicit_mesh(fn, params, batch):
    """The result, and the arrays that are all-reduced inside loops and outside them."""
    with jax.set_mesh(mesh_of((4,), AxisType.Explicit)):
        args = jax.device_put(params, P()), jax.device_put(batch, P("data"))
        compiled = jax.jit(fn).lower(*args).compile()
        parts = compiled.as_text().split("\nENTRY")
        return jax.device_get(compiled(*args)), [
            len(re.findall(r"f32\[\d.* all-reduce\(", part)) for part in parts
        ]


@pytest.mark.parametrize("weight_fn", [None, count])
def test_an_explicit_mesh_sums_the_gradient_once(weight_fn):
    def with_aux(params, batch):
        return jnp.mean(batch["y"] * params["b"].sum()) if weight_fn is None else loss(
            params, batch
        ), batch["y"]

    options = {"micro_batch_size": 8, "weight_fn": weight_fn, "has_aux": True}
    wanted = jax.value_and_grad(with_aux, has_aux=True)(PARAMS, BATCHES[0])
    found, reductions = on_explicit_mesh(
        accumax.value_and_grad(with_aux, **options), PARAMS, BATCHES[0]
    )
    chex.assert_trees_all_close(found, wanted, atol=2e-6)
    assert reductions == [0, 1]

    tx = accumax.gated_sgd(1.0, 2)
    step = accumax.make_step(with_aux, tx, **options)
    moved, reductions = on_explicit_mesh(lambda p, b: step(p, tx.init(p), b)[0], PARAMS, BATCHES[0])
    chex.assert_trees_all_close(optax.tree.sub(PARAMS, moved), wanted[1], atol=2e-6)
    assert reductions == [0, 1]


def test_an_embedding_with_a_sharding_of_its_own():
    def embedded(w, ids, spec=None):
        return jnp.mean(jnp.sin(w.at[ids].get(out_sharding=spec)))

    ids = jnp.arange(16) % 3
    fn = accumax.value_and_grad(lambda w, ids: embedded(w, ids, P("data")), micro_batch_size=4)
    found, reductions = on_explicit_mesh(fn, PARAMS["w"], ids)
    chex.assert_trees_all_close(found, jax.value_and_grad(embedded)(PARAMS["w"], ids), atol=1e-6)
    assert reductions == ([0, 1] if sharding.CAN_CHANGE_MESH else [1, 0])


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda w, x: jnp.sum(jnp.sin(x @ w)) / 8,
        lambda w, x: jnp.mean(jnp.sin((x - x.mean(0)[None]) @ w)),
    ],
    ids=["a written size", "batch statistics"],
)
def test_a_loss_that_depends_on_its_micro_batch_keeps_it_whole(loss_fn):
    w, x = make_params()["w"], make_batch(16)["x"]
    # On a mesh, each micro-batch takes two examples from every device's four.
    halves = [x.reshape(4, 2, 2, 4)[:, i].reshape(8, 4) for i in range(2)]
    wanted = sum(jax.grad(loss_fn)(w, half) for half in halves) / 2
    (_, found), _ = on_explicit_mesh(accumax.value_and_grad(loss_fn, micro_batch_size=8), w, x)
    chex.assert_trees_all_close(found, wanted, atol=1e-6)
