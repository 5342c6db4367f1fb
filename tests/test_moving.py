"""Saving a job, and moving it between optax and accumax."""

import chex
import jax
import optax
import pytest
from support import (
    METHODS,
    assert_same_path,
    big_batch,
    feed,
    make_batch,
    make_params,
    micro_batches,
    streaming,
    tolerance,
)

import accumax

RATE = optax.linear_schedule(0.1, 0.01, 5)
PARAMS, BATCHES = make_params(), [make_batch(8, i) for i in range(6)]
MICROS = [micro for batch in BATCHES for micro in micro_batches(batch, 2)]
OTHERS = {
    "estimator": accumax.gated_adam(RATE, 4, second_moment="mean_of_squares"),
    "lazy": accumax.lazy(optax.adam(RATE), 4),
}


def saved_and_restored(state, like, folder):
    ocp = pytest.importorskip("orbax.checkpoint")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", like)


@pytest.mark.parametrize("method", [*METHODS, *OTHERS])
@pytest.mark.slow
def test_orbax_inside_a_window_is_bit_exact(method, tmp_path):
    tx = OTHERS.get(method) or METHODS[method][0](RATE, 4)
    params, state = streaming(tx, PARAMS, MICROS[:6], 2)
    state = saved_and_restored(state, tx.init(PARAMS), tmp_path)
    resumed = streaming(tx, params, MICROS[6:], 2, state=state)
    chex.assert_trees_all_equal(resumed, streaming(tx, PARAMS, MICROS, 2))


def test_resuming_inside_a_window(tmp_path):
    tx = accumax.accumulate(optax.sgd(1.0), 4)
    state = saved_and_restored(feed(tx, [1.0, 2.0])[1], tx.init(0.0), tmp_path)
    assert feed(tx, [3.0, 6.0], state=state)[0] == -3


@pytest.mark.parametrize("method", METHODS)
def test_a_plain_job_moves_there_and_back(method):
    tx, plain = METHODS[method][0](RATE, 4), METHODS[method][1](RATE)
    params, state = big_batch(plain, PARAMS, BATCHES[:2])
    state = accumax.from_optax(tx, state, params)
    params, state = streaming(tx, params, BATCHES[2:4], 2, state=state)
    assert accumax.progress(state).step == 4
    state = accumax.to_optax(tx, state, plain.init(params))
    params, _ = big_batch(plain, params, BATCHES[4:], state)
    assert_same_path(params, big_batch(plain, PARAMS, BATCHES)[0], PARAMS, tolerance(method))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("there", "back"), [(4, 12), (7, 13)])
@pytest.mark.exhaustive
def test_a_multisteps_job_moves_there_and_back(method, there, back):
    tx, plain = METHODS[method][0](RATE, 4), METHODS[method][1](RATE)
    if method in ("accumulate", "gated_adamw"):
        tx, plain = accumax.chain(optax.clip(0.5), tx), optax.chain(optax.clip(0.5), plain)
    multi = optax.MultiSteps(plain, 4)
    params, state = streaming(multi, PARAMS, MICROS[:there], 2, wrap=jax.jit)
    state = accumax.from_optax(tx, state, params)
    params, state = streaming(tx, params, MICROS[there:back], 2, state=state)
    state = accumax.to_optax(tx, state, multi.init(params))
    params, _ = streaming(multi, params, MICROS[back:], 2, state=state, wrap=jax.jit)
    assert_same_path(params, big_batch(plain, PARAMS, BATCHES)[0], PARAMS, tolerance(method))


@pytest.mark.parametrize("method", OTHERS)
def test_estimators_keep_the_moments_that_they_are_given(method):
    _, state = big_batch(optax.adam(RATE), PARAMS, BATCHES[:2])
    moved = accumax.from_optax(OTHERS[method], state, PARAMS)
    chex.assert_trees_all_close(accumax.to_optax(OTHERS[method], moved, state), state)


def test_moves_that_would_lose_something_are_refused():
    tx = accumax.gated_adam(0.1, 2)
    with pytest.raises(ValueError, match="would be lost"):
        accumax.to_optax(tx, feed(tx, [1.0])[1], optax.adam(0.1).init(0.0))
    with pytest.raises(ValueError, match="different state"):
        accumax.from_optax(tx, optax.adam(RATE).init(0.0), 0.0)
    with pytest.raises(ValueError, match=r"found \.trace"):
        accumax.from_optax(tx, optax.sgd(0.1, 0.9).init(0.0), 0.0)
