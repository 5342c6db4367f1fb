"""The close in passes gives what the plain path and the big batch give."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_same_path

import accumax
from accumax._xla import passes

CLIP, RATE = optax.clip_by_global_norm(1.0), 0.02
LABELS = {"a": 0, "b": 1, "c": 0, "scale": 1}
PIPELINES = {
    "adamw": optax.chain(CLIP, optax.adamw(RATE)),
    "lamb": optax.chain(optax.lamb(RATE), CLIP),
    "apply_if_finite": optax.apply_if_finite(optax.chain(CLIP, optax.nadam(RATE)), 2),
    "frozen": optax.partition({0: optax.adam(RATE), 1: optax.set_to_zero()}, LABELS),
    # Their state is made from their own updates, or from the old parameters.
    "muon and ema": optax.chain(optax.contrib.muon(RATE), optax.ema(0.5)),
    "schedule_free": optax.contrib.schedule_free_adamw(RATE),
    "adafactor": optax.adafactor(RATE, min_dim_size_to_factor=4),
    "noise": optax.noisy_sgd(RATE, key=0),
    "flatten": optax.flatten(optax.adam(RATE)),
}
# test_wrapping.py runs all of optax's optimizers through the passes unpacked.
PACKED = ("adamw", "lamb", "apply_if_finite", "frozen")
RNG = np.random.default_rng(0)
SHAPES = {"a": (8, 6), "b": (6, 9), "c": (40,), "scale": ()}
PARAMS = {name: jnp.asarray(RNG.normal(size=shape), jnp.float32) for name, shape in SHAPES.items()}
BATCHES = [{k: np.float32(RNG.normal(size=(2, *s))) for k, s in SHAPES.items()} for _ in range(3)]


@pytest.fixture(autouse=True)
def _a_group_for_each_leaf(monkeypatch):
    monkeypatch.setattr(passes, "_SMALLEST_GROUP", 1)


def loss(params, batch):
    return sum(jnp.sum(jnp.sin(params[k]) * batch[k].mean(0)) for k in params)


def streaming(tx):
    def step(params, state, batch):
        def micro(carry, example):
            grads = jax.grad(loss)(carry[0], jax.tree.map(lambda x: x[None], example))
            updates, state = tx.update(grads, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        return jax.lax.scan(micro, (params, state), batch)[0]

    return step


def train(step, tx):
    point, step = (PARAMS, tx.init(PARAMS)), jax.jit(step)
    for batch in BATCHES:
        point = step(*point, batch)[:2]
    return point


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.exhaustive
def test_passes_equal_the_plain_path_and_the_big_batch(name):
    plain, packed = PIPELINES[name], name in PACKED
    tx = accumax.accumulate(accumax.pack_moments(plain) if packed else plain, 2)

    def big_batch(params, state, batch):
        updates, state = plain.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    with jax.numpy_rank_promotion("allow"):  # Some of optax's own do.
        wanted, wanted_state = train(big_batch, plain)
        with accumax.plain_path():
            plainly, _ = train(accumax.make_step(loss, tx), tx)
        for step in (accumax.make_step(loss, tx), streaming(tx)):
            found, state = train(step, tx)
            assert_same_path(found, plainly, PARAMS, 2e-4 if packed else 5e-5)
            assert_same_path(found, wanted, PARAMS, 1e-3 if packed else 5e-5)
            if name != "noise":
                converted = accumax.to_optax(tx, state, wanted_state)
                chex.assert_trees_all_close(converted, wanted_state, rtol=2e-3, atol=2e-4)


def test_costly_work_and_side_effects_happen_once():
    calls = []

    def note(updates, _):
        jax.debug.callback(lambda x: calls.append(x.shape), updates["a"])
        return updates

    plain = optax.chain(PIPELINES["muon and ema"], optax.stateless(note), optax.trace(0.5))
    tx = accumax.accumulate(plain, 2)

    def products():
        args = PARAMS, tx.init(PARAMS), BATCHES[0]
        return jax.jit(accumax.make_step(loss, tx)).lower(*args).as_text().count("dot_general")

    with jax.numpy_rank_promotion("allow"):
        with accumax.plain_path():
            plainly = products()
        assert products() == plainly > 0
        jax.block_until_ready(train(accumax.make_step(loss, tx), tx))
    jax.effects_barrier()
    assert calls == [(8, 6)] * len(BATCHES)


def test_a_rejected_window_leaves_the_words_as_they_were():
    tx = accumax.accumulate(accumax.pack_moments(PIPELINES["apply_if_finite"]), 2)
    params, state = train(accumax.make_step(loss, tx), tx)
    broken = BATCHES[0] | {"c": BATCHES[0]["c"] * np.nan}
    after, new, _ = accumax.make_step(loss, tx)(params, state, broken)
    chex.assert_trees_all_equal(
        (after, new.stages.optimizer.inner_state), (params, state.stages.optimizer.inner_state)
    )
