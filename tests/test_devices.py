"""Several devices: `shard_map`, automatic and explicit meshes, and two processes."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import (
    METHODS,
    assert_same_path,
    big_batch,
    count,
    fused,
    loss,
    make_batch,
    make_params,
    tolerance,
)

import accumax

PARAMS = make_params()
# Over four replicas: unequal counts, an empty micro-batch and an empty replica.
MASK = [1, 1, 1, 1, 1] + [0, 0, 1, 0, 1] + [0] * 5 + [1, 0, 1, 1, 0]
BATCHES = [make_batch(20, i, MASK) for i in range(3)]


def mesh_of(shape, kind=AxisType.Auto):
    names = ("data", "model")[: len(shape)]
    return jax.make_mesh(shape, names, (kind,) * len(shape))


def replicated(step, mesh, check_vma=True):
    specs = {"in_specs": (P(), P(), P("data")), "out_specs": P(), "check_vma": check_vma}
    return jax.jit(jax.shard_map(step, mesh=mesh, **specs))


def run(step, tx, batches, params=PARAMS):
    state = tx.init(params)
    for batch in batches:
        params, state, metrics = step(params, state, batch)
    return params, state, metrics


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.exhaustive
def test_replicas_with_unequal_counts_equal_the_big_batch(method, check_vma):
    make, plain = METHODS[method]
    step = accumax.make_step(loss, make(0.05, 2), weight_fn=count, axis_name="data")
    found, _, metrics = run(replicated(step, mesh_of((4,)), check_vma), make(0.05, 2), BATCHES)
    assert_same_path(found, big_batch(plain(0.05), PARAMS, BATCHES)[0], PARAMS, tolerance(method))
    assert metrics["weight"] == sum(MASK)


@pytest.mark.parametrize(
    ("tx", "target"),
    [
        (accumax.gated_adam(0.05, 2, second_moment="sum_of_squares"), 1.0),
        (accumax.gated_sgd(0.05, 2, skip_nonfinite=True), jnp.nan),
        (optax.sgd(0.05), 1.0),
    ],
)
def test_replicas_equal_one_device(tx, target):
    batches = [make_batch(16, i) for i in range(2)]
    batches[1]["y"] = batches[1]["y"].at[5].set(target)
    step = accumax.make_step(loss, tx, micro_batch_size=2, axis_name="data")
    found, _, _ = run(replicated(step, mesh_of((4,))), tx, batches)
    assert_same_path(found, fused(tx, PARAMS, batches, 2)[0], PARAMS, 5e-5)


def test_keys_aux_and_model_state_across_replicas():
    def noisy(p, x, key, model_state):
        draw = jax.random.uniform(key)
        return p * draw, (x.mean(), {"mean": x.mean(), "calls": model_state["calls"] + 1})

    tx, key = accumax.accumulate(optax.sgd(1.0), 2), jax.random.key(0)
    step = accumax.make_step(noisy, tx, has_aux=True, has_state=True, axis_name="data")
    carried = {"mean": 0.0, "calls": 0}
    step = replicated(lambda *a, f=step: f(*a, key=key, model_state=carried), mesh_of((4,)))
    p, _, metrics, carried = step(0.0, tx.init(0.0), jnp.arange(8.0))
    draws = [jax.random.uniform(jax.random.fold_in(key, i)) for i in range(8)]
    np.testing.assert_allclose(p, -np.mean(draws), rtol=1e-6)
    assert (metrics["aux"], carried) == (3.5, {"mean": 4, "calls": 2})


def test_streaming_under_shard_map():
    def mean(updates, _):
        return jax.lax.pmean(updates, "data")

    tx = accumax.chain(optax.stateless(mean), accumax.accumulate(optax.sgd(1.0, 0.9), 2))

    def window(gradients):
        state = tx.init(0.0)
        for gradient in gradients:
            update, state = tx.update(gradient, state)
        return update

    sharded = jax.shard_map(window, mesh=mesh_of((4,)), in_specs=P("data"), out_specs=P())
    assert jax.jit(sharded)(jnp.arange(8.0)) == -3.5


@pytest.mark.parametrize("method", ["accumulate", "gated_adamw"])
def test_one_gradient_all_reduce_outside_the_scan(method):
    tx = accumax.chain(optax.clip_by_global_norm(1.0), METHODS[method][0](0.05, 2))
    step = replicated(accumax.make_step(loss, tx, weight_fn=count, axis_name="data"), mesh_of((4,)))
    text = step.lower(PARAMS, tx.init(PARAMS), BATCHES[0]).compile().as_text()
    loops, entry = text.split("\nENTRY")
    assert " all-reduce" not in loops
    assert len(re.findall(r"f32\[\d.* all-reduce(?:-start)?\(", entry)) == 1


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("method", ["accumulate", "gated_sgd", "gated_adamw"])
@pytest.mark.exhaustive
def test_sharded_parameters_under_plain_jit(method, kind):
    make, plain = METHODS[method]
    mesh, tx = mesh_of((2, 2), kind), make(0.05, 2)
    if method != "gated_sgd":
        tx = accumax.chain(optax.clip_by_global_norm(1e3), tx)
    specs = {"w": P(None, "model"), "b": P("model"), "out": P("model")}
    wanted, _ = big_batch(plain(0.05), PARAMS, BATCHES)
    with jax.set_mesh(mesh):
        params, batches = jax.device_put(PARAMS, specs), jax.device_put(BATCHES, P("data"))
        step = jax.jit(accumax.make_step(loss, tx, weight_fn=count, micro_batch_size=6))
        found, state, _ = run(step, tx, batches, params)
        text = step.lower(params, state, batches[0]).compile().as_text()
        _, streamed = jax.jit(tx.update)(params, tx.init(params), params)
        for x in jax.tree.leaves(
            (found, state, streamed, tx.init(params), jax.jit(tx.init)(params))
        ):
            if x.shape == (4, 8):
                assert x.sharding.is_equivalent_to(NamedSharding(mesh, specs["w"]), 2)
    assert not re.search("all-gather|all-to-all|collective-permute", text)
    assert_same_path(found, wanted, PARAMS, tolerance(method))


@pytest.mark.exhaustive
def test_two_processes():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    script = Path(__file__).with_name("two_processes.py")
    workers = [subprocess.Popen([sys.executable, script, address, str(i)]) for i in range(2)]
    try:
        assert [worker.wait(120) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
