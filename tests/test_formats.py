"""What users have stored must keep its meaning. If these fail, write a migration."""

import functools
import pickle
from pathlib import Path

import chex
import examples
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from format_1 import jobs
from support import assert_same_path, feed

import accumax

STEPS = examples.run(Path(__file__).parents[1] / "CHANGELOG.md")
JOBS = jobs.jobs()
with (jobs.HERE / "states.pickle").open("rb") as file:
    STORED = STEPS["Format1"](file).load()


@functools.cache
def big_batch_run(name):
    plain = optax.with_extra_args_support(JOBS[name][1])
    params, state, update = jobs.PARAMS, plain.init(jobs.PARAMS), jax.jit(plain.update)
    for calls in np.arange(jobs.CALLS).reshape(-1, jobs.K).tolist():
        if any(weights := [jobs.weight(call) for call in calls]):
            mean, value = jax.tree.map(
                lambda *xs, weights=weights: np.float32(np.average(xs, 0, weights)),
                *((jobs.gradient(call), jobs.value(call)) for call in calls),
            )
            updates, state = update(mean, state, params, value=value)
            params = optax.apply_updates(params, updates)
    return params


@pytest.mark.parametrize("name", JOBS)
def test_a_job_of_format_1_goes_on(name):
    """It ends where the big batch ends, or for an estimator where 0.1 itself ended."""
    tx, plain = JOBS[name]
    wanted = big_batch_run(name) if plain else STORED[name, "end"][0]
    packed = name in ("gated_adamw", "clipped", "enlarged", "wrapped", "every_call")
    update = jax.jit(tx.update)
    for stop, calls in jobs.STOPS.items():
        params, stored = STORED[name, stop]
        state = accumax.upgrade(tx, stored, params)
        chex.assert_trees_all_equal_shapes_and_dtypes(state, tx.init(params))
        found, _ = jobs.run(name, update, params, state, calls, jobs.CALLS)
        assert_same_path(found, wanted, jobs.PARAMS, 1e-3 if packed else 2e-5)


with (jobs.HERE.parent / "format_2.pickle").open("rb") as file:
    FORMAT_2 = pickle.load(file)


@pytest.mark.parametrize("name", JOBS)
def test_a_job_of_format_2_goes_on(name):
    """Commit a662191 wrote these with `format_1/jobs.py`. Each ends where it ended then."""
    tx, (params, stored) = JOBS[name][0], FORMAT_2[name, "inside"]
    chex.assert_trees_all_equal_shapes_and_dtypes(stored, tx.init(params))
    found, _ = jobs.run(name, jax.jit(tx.update), params, stored, jobs.STOPS["inside"], jobs.CALLS)
    packed = any(x.dtype == np.uint32 for x in jax.tree.leaves(stored))
    assert_same_path(found, FORMAT_2[name, "end"][0], jobs.PARAMS, 2e-4 if packed else 2e-5)


def test_an_exact_job_may_gain_packing_on_the_way():
    tx = accumax.accumulate(accumax.pack_moments(JOBS["accumulate"][1]), jobs.K)
    params, stored = STORED["accumulate", "inside"]
    state = accumax.upgrade(tx, stored, params)
    assert accumax.progress(state)[:2] == (1, 2)
    found, _ = jobs.run("", jax.jit(tx.update), params, state, jobs.STOPS["inside"], jobs.CALLS)
    assert_same_path(found, big_batch_run("accumulate"), jobs.PARAMS, 1e-3)


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_the_changelogs_steps_for_orbax_and_flax():
    serialization = pytest.importorskip("flax.serialization")
    tx, (params, stored) = JOBS["clipped"][0], STORED["clipped", "inside"]
    data = (jobs.HERE / "clipped.msgpack").read_bytes()
    chex.assert_trees_all_equal(
        accumax.upgrade(tx, stored, params),
        STEPS["from_flax_bytes"](tx, data, params),
        STEPS["from_orbax"](tx, jobs.HERE / "clipped.orbax", params),
    )
    with pytest.raises(ValueError, match="counters"):
        serialization.from_bytes(tx.init(params), data)


def test_no_state_is_misread():
    tx, (params, stored) = JOBS["accumulate"][0], STORED["accumulate", "inside"]
    with pytest.raises(ModuleNotFoundError):
        pickle.loads((jobs.HERE / "states.pickle").read_bytes())
    by_position = accumax.WindowState(stored["counters"], stored["weights"], *tx.init(params)[2:])
    for old in (stored, by_position):
        with pytest.raises(TypeError, match=r"accumax\.upgrade"):
            tx.update(params, old, params)
    with pytest.raises(ValueError, match="needs no upgrade"):
        accumax.upgrade(tx, tx.init(params), params)
    for other in ("gated_adamw", "gated_ema", "lazy"):
        with pytest.raises(ValueError, match="transformation that the job ran with"):
            accumax.upgrade(JOBS[other][0], stored, params)
    with pytest.raises(ValueError, match="parameters that the job ran with"):
        accumax.upgrade(tx, stored, params | {"b": jnp.ones(5)})


def test_a_stored_state_of_format_2():
    # One of two gradients into window 10. At age 16 the knee is 0.75 and the dithers are 2,491 and
    # 2,127.5 in 4,096. The word is v = 4, whose rough root is 2, and the level 1,000.
    stored = {
        "counts": np.int32([1, 9, 0, 0, 2, 0] + [0] * 8),
        "amounts": np.float32([1, 1, 2, 1, 1] + [0] * 16),
        "buffer": np.float32(1.0),
        "stages.optimizer.0.count": np.int32(9),
        "stages.optimizer.0.age": np.int32(16),
        "stages.optimizer.0.word": np.uint32(0x40800 << 13 | 1000),
    }
    tx = accumax.gated_adam(1.0, 2)
    named, structure = jax.tree.flatten_with_path(tx.init(0.0))
    assert [jax.tree_util.keystr(p, simple=True, separator=".") for p, _ in named] == list(stored)
    state = structure.unflatten(map(jnp.asarray, stored.values()))
    level = 1000.5 - 2127.5 / 4096
    m = 0.9 * 0.75 * 2 * level / (4096 - level) + 0.1 * 2
    v = 0.999 * (4 - (2491 - 2048) * 2.0**-22) + 0.001 * 2**2
    wanted = -m / (1 - 0.9**10) / np.sqrt(v / (1 - 0.999**10))
    assert feed(tx, [3.0], state=state)[0] == pytest.approx(wanted, rel=1e-5)


def test_state_pickles_under_the_public_name():
    state = accumax.gated_adam(1.0, 2).init({"packed": jnp.ones(2), "exact": jnp.ones(2) * 1j})
    data = pickle.dumps(state)
    assert b"accumax._" not in data
    chex.assert_trees_all_equal(pickle.loads(data), state)
