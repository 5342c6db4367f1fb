"""Half-precision storage: master weights, narrower words, a bfloat16 sum, and `compact`."""

import os
import pickle
import platform
import subprocess
import sys
from pathlib import Path

import chex
import drift
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from patterns import long_scan
from support import assert_same_path, loss, make_batch, make_params

import accumax
from accumax._xla import dither, passes

RNG, BF16 = np.random.default_rng(0), jnp.bfloat16
WEIGHTS = {
    "w": jnp.asarray(RNG.choice([-1, 1], (8, 16)) * RNG.uniform(0.5, 2, (8, 16)), jnp.float32),
    "scale": jnp.asarray(RNG.uniform(0.5, 2, 20), jnp.float32),
}
# Values that both half types hold exactly, so that only the storage can differ from float32.
GRADS = [
    {k: np.float32(RNG.integers(-64, 64, (2, *w.shape)) / 64) for k, w in WEIGHTS.items()}
    for _ in range(6)
]
RATE, CLIP = 1e-4, optax.clip_by_global_norm(1.0)
ADAMW = optax.chain(CLIP, optax.adamw(RATE, weight_decay=0.1))
WRAPPED = {
    "inside": (accumax.accumulate(accumax.master_weights(ADAMW), 2), ADAMW),
    "around": (accumax.master_weights(accumax.accumulate(ADAMW, 2)), ADAMW),
    "gated_sgd": (accumax.master_weights(accumax.gated_sgd(RATE, 2)), optax.sgd(RATE, 0.9)),
    "gated_muon": (
        accumax.master_weights(accumax.gated_muon(RATE, 2)),
        optax.contrib.muon(RATE, nesterov=False),
    ),
    "a member behind": (
        accumax.chain(accumax.master_weights(accumax.gated_sgd(RATE, 2)), optax.scale(2.0)),
        optax.sgd(2 * RATE, 0.9),
    ),
    "around optax": (accumax.master_weights(optax.chain(accumax.accumulate(ADAMW, 2))), ADAMW),
}


def linear(params, grads):
    return sum(jnp.sum(params[k] * grads[k].mean(0)) for k in params)


def started(tx, dtype=BF16):
    params = WEIGHTS | {"w": WEIGHTS["w"].astype(dtype)}
    return accumax.from_float32(WEIGHTS, params, tx.init(params))


def in_float32(plain, batches=GRADS):
    weights, state = WEIGHTS, plain.init(WEIGHTS)
    for batch in batches:
        updates, state = jax.jit(plain.update)(jax.grad(linear)(weights, batch), state, weights)
        weights = optax.apply_updates(weights, updates)
    return weights, state


def micro_batches(batches):
    return [jax.tree.map(lambda x, i=i: x[i : i + 1], batch) for batch in batches for i in (0, 1)]


def streamed(tx, point, micros, apply=optax.apply_updates, wrap=jax.jit):
    @wrap
    def step(params, state, micro):
        updates, state = tx.update(jax.grad(linear)(params, micro), state, params)
        return apply(params, updates), state

    for micro in micros:
        point = step(*point, micro)
    return point


def stepped(step, point, batches):
    step = jax.jit(step)
    for batch in batches:
        point = step(*point, batch)[:2]
    return point


@pytest.mark.parametrize("name", WRAPPED)
@pytest.mark.slow
def test_half_parameters_learn_as_float32_ones(name):
    tx, plain = WRAPPED[name]
    ends = [
        streamed(tx, started(tx), micro_batches(GRADS), eqx.apply_updates),
        stepped(accumax.make_step(linear, tx, micro_batch_size=1), started(tx), GRADS),
    ]
    if name == "gated_sgd":
        ends.append(stepped(accumax.make_micro_step(linear, tx), started(tx), micro_batches(GRADS)))
        ends.append(streamed(tx, started(tx, jnp.float16), micro_batches(GRADS), wrap=lambda f: f))
    for params, state in ends:
        assert params["w"].dtype.itemsize == 2
        # A float32 weight's own last bit is a thousandth of one update.
        assert_same_path(accumax.to_float32(params, state), in_float32(plain)[0], WEIGHTS, 2e-4)


@pytest.mark.parametrize("dtype", [BF16, jnp.float16])
def test_float32_weights_go_in_and_come_back_whole(dtype):
    octaves = (-13, 15) if dtype == jnp.float16 else (-120, 120)
    weights = np.float32(RNG.choice([-1, 1], 5000) * 2 ** RNG.uniform(*octaves, 5000))
    weights[:4] = 0, 2.0**-20, np.inf, np.nan
    params, tx = jnp.zeros(5000, dtype), accumax.master_weights(optax.sgd(1.0))
    params, state = accumax.from_float32(weights, params, tx.init(params))
    np.testing.assert_array_equal(accumax.to_float32(params, state), weights)
    np.testing.assert_allclose(np.float32(params), weights, rtol=float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("bits", [32, 24, 16])
@pytest.mark.parametrize("dtype", [BF16, jnp.float16])
def test_the_visible_weights_show_a_change_below_their_last_bit(bits, dtype):
    tx, w = accumax.master_weights(optax.sgd(1e-5), bits), jnp.full(2**20, 1.5, dtype)
    grads = jnp.asarray(RNG.uniform(0, 2, w.size), jnp.float32)

    def step(point, _):
        updates, state = tx.update(grads, point[1], point[0])
        return (point[0] + updates, state), jnp.mean(1.5 - (point[0] + updates).astype(float))

    # At 32 bits the dither is a function of the low bits, which here take only 3,400 values.
    error = 0.08 if bits == 32 else 0.025
    assert long_scan(step, (w, tx.init(w)), jnp.arange(20))[-1] == pytest.approx(2e-4, rel=error)


def test_a_weight_that_crosses_zero_misses_by_little_of_its_update():
    weights, updates = (np.float32(RNG.normal(size=5000)) for _ in range(2))
    tx, params = accumax.master_weights(optax.identity()), jnp.zeros(5000, BF16)
    params, state = accumax.from_float32(weights, params, tx.init(params))
    step, state = tx.update(updates, state, params)
    errors = abs(accumax.to_float32(params + step, state) - (weights + updates))
    assert (errors <= 2.0**-6 * abs(updates)).all()
    assert (errors[abs(updates) < abs(weights) / 4] == 0).all()


def test_rounding_to_bfloat16_has_no_bias_and_keeps_what_is_exact():
    random = dither.noise(jnp.zeros(2**16), 0)
    for x in (1.0, -2.0, 0.0, 1.001, -1.999, 3.3e-20, np.inf):
        rounded = np.float64(dither.to_bfloat16(jnp.full(2**16, x), random))
        assert rounded.mean() == pytest.approx(x, rel=5e-5)
        assert len(set(rounded)) == 1 + (x != float(BF16(x)))
    assert np.isnan(dither.to_bfloat16(jnp.float32(np.nan), random[0]))


@pytest.mark.parametrize("k", [8, 2048])
def test_a_bfloat16_sum_has_no_bias_at_any_k(k):
    tx, w = accumax.accumulate(optax.identity(), k, accumulator_dtype=BF16), jnp.zeros((4, 1024))

    def loss(w, x):
        return jax.lax.scan(lambda h, row: (h + row.sum() * x[0], None), 0.0, w)[0]

    def micro(state, x):
        updates, state = tx.update(w + x, state)
        return state, updates.mean()

    xs = jnp.full(k, 0.37)
    moved, state, _ = jax.jit(accumax.make_step(loss, tx))(w, tx.init(w), xs)
    assert state.buffer.dtype == BF16
    np.testing.assert_allclose([moved.mean(), long_scan(micro, state, xs)[-1]], 0.37, rtol=5e-3)


@pytest.mark.parametrize("mode", ["fill", "clip"])
def test_an_embeddings_rows_reach_a_bfloat16_sum(mode):
    def embedded(w, ids):
        return w.at[ids].get(mode=mode, wrap_negative_indices=False).sum() / len(ids)

    tx, w = accumax.accumulate(optax.identity(), 2, accumulator_dtype=BF16), jnp.zeros((5, 3))
    ids = jnp.array([[0, 0, 4], [-1, 7, 2], [2, 2, 2], [4, 9, 0]])
    moved = accumax.make_step(embedded, tx)(w, tx.init(w), ids)[0]
    np.testing.assert_array_equal(moved, jax.grad(embedded)(w, ids))


@pytest.mark.parametrize("b2", [0.95, 0.999])
def test_compact_stays_near_float32(b2):
    assert drift.drift(accumax.compact, b2)[1] < 0.016


@pytest.mark.parametrize("bits", [24, 16])
def test_a_narrow_word_has_no_bias(bits):
    tx = accumax.pack_moments(optax.scale_by_adam(b2=0.99), bits)
    grads = jnp.asarray(10 ** RNG.uniform(-3, 3, 2**14), jnp.float32)

    def step(state, _):
        state = tx.update(grads, state)[1]
        _, mu, nu = state.as_plain()
        return state, ((mu / grads).mean(), (nu / grads**2).mean())

    mu, nu = long_scan(step, tx.init(grads), jnp.arange(200))
    np.testing.assert_allclose([mu[100:].mean(), nu[-1]], [1, 1 - 0.99**200], rtol=0.01)


COMPACT = accumax.compact(ADAMW, 2)


def test_a_restored_run_goes_on_bit_for_bit():
    micros = micro_batches(GRADS)
    stored = pickle.dumps(jax.device_get(streamed(COMPACT, started(COMPACT), micros[:5])))
    assert b"accumax._" not in stored
    resumed = streamed(COMPACT, pickle.loads(stored), micros[5:])
    chex.assert_trees_all_equal(resumed, streamed(COMPACT, started(COMPACT), micros))


@pytest.mark.parametrize("name", ["compact", "gated_sgd"])
def test_a_running_job_moves_there_and_back(name):
    tx, plain = WRAPPED.get(name, (COMPACT, ADAMW))
    weights, state = in_float32(plain, GRADS[:2])
    params = optax.tree.cast(weights, BF16)
    point = accumax.from_float32(weights, params, accumax.from_optax(tx, state, params))
    params, ours = stepped(accumax.make_step(linear, tx), point, GRADS[2:])
    wanted, wanted_state = in_float32(plain)
    # At 24 bits a weight's last bit is half of one of these updates.
    np.testing.assert_allclose(accumax.to_float32(params, ours)["w"], wanted["w"], atol=3 * RATE)
    back = accumax.to_optax(tx, ours, state)
    assert_same_path(back, wanted_state, optax.tree.zeros_like(state), 0.01)


@pytest.mark.parametrize("how", ["shard_map", AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_compact_with_a_sharded_state(how, monkeypatch):
    monkeypatch.setattr(passes, "_SMALLEST_GROUP", 1)
    plain = optax.chain(CLIP, optax.adamw(0.01))
    tx = accumax.compact(plain, 2)
    point, batches = started(tx), [jax.tree.map(lambda x: np.repeat(x, 4, 0), g) for g in GRADS]
    specs = P(), jax.tree.map(lambda x: P("d") if x.ndim == 2 else P(), point[1])
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto if how == "shard_map" else how,))
    step = accumax.make_step(linear, tx, axis_name="d")
    if how == "shard_map":
        step = jax.shard_map(step, mesh=mesh, in_specs=(*specs, P("d")), out_specs=(*specs, P()))
    with jax.set_mesh(mesh):
        point = stepped(step, jax.device_put(point, specs), jax.device_put(batches, P("d")))
    found = accumax.to_float32(*jax.device_get(point))
    assert_same_path(found, in_float32(plain)[0], WEIGHTS, 0.02)


@pytest.mark.slow
def test_check_equivalence_takes_compact():
    params, plain = optax.tree.cast(make_params(), BF16), optax.adamw(0.01)
    args = loss, params, make_batch(16)
    assert accumax.check_equivalence(*args, accumax.compact(plain, 2), plain, tolerance=0.03)
    assert not accumax.check_equivalence(*args, accumax.compact(optax.adamw(0.02), 2), plain)


def test_init_outside_jit_holds_no_plain_moments(monkeypatch):
    seen, zeros_like = [], optax.tree.zeros_like
    monkeypatch.setattr(
        optax.tree, "zeros_like", lambda *a, **k: (seen.append(a[0]), zeros_like(*a, **k))[1]
    )
    params = jnp.zeros(2**18, BF16)
    for tx in (
        COMPACT,
        accumax.gated_adam(0.1, 2),
        accumax.master_weights(accumax.gated_adam(0.1, 2)),
    ):
        tx.init(params)
    assert seen
    assert all(isinstance(x, jax.core.Tracer) for x in seen)


@pytest.mark.parametrize("mu_dtype", [None, jnp.float32])
@pytest.mark.parametrize(
    ("stored", "given"), [(BF16, BF16), (jnp.float32, jnp.float16), (BF16, jnp.float32)]
)
@pytest.mark.parametrize("wrap", [lambda tx: tx, accumax.pack_moments], ids=["exact", "packed"])
def test_updates_have_optaxs_type_and_value(stored, given, mu_dtype, wrap):
    plain, w, g = optax.adam(2e-8, mu_dtype=mu_dtype), jnp.ones(4, stored), jnp.full(4, 0.5, given)
    tx, wanted = accumax.accumulate(wrap(plain), 2), plain.update(g, plain.init(w), w)[0]
    zeros, state = tx.update(g, tx.init(w), w)
    found, _ = tx.update(g, state, w)
    assert zeros.dtype == found.dtype == wanted.dtype
    np.testing.assert_allclose(np.float32(found), np.float32(wanted), rtol=0.01)


REFUSALS = {
    "32, 24 or 16, not 8": lambda: accumax.pack_moments(ADAMW, bits=8),
    "32, 24 or 16, not 20": lambda: accumax.master_weights(ADAMW, bits=20),
    "float32 or bfloat16": lambda: accumax.accumulate(ADAMW, 2, accumulator_dtype=jnp.float16),
    "not float8": lambda: COMPACT.init(jnp.zeros(2, jnp.float8_e4m3fn)),
    "needs the parameters": lambda: accumax.master_weights(ADAMW).update(1.0, None),
    "other dtypes": lambda: streamed(COMPACT, (WEIGHTS, started(COMPACT)[1]), micro_batches(GRADS)),
    "already": lambda: accumax.master_weights(COMPACT).init(jnp.zeros(2, BF16)),
    "no master weights": lambda: accumax.to_float32(WEIGHTS, ADAMW.init(WEIGHTS)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSALS[message]()


def test_half_precision_weights_are_not_widened_whole_on_their_way_into_a_state():
    tx = accumax.master_weights(optax.identity())
    weights = [jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)] * 4
    convert = jax.jit(lambda weights: accumax.from_float32(weights, weights, tx.init(weights)))
    assert convert.lower(weights).compile().memory_analysis().temp_size_in_bytes < 512 * 512


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX2 is x86's")
@pytest.mark.slow
def test_a_bfloat16_loop_compiles_for_a_cpu_with_only_avx2():
    script = "import drift; print(drift.drift(drift.FORMS['`master_weights`'], 0.95)[0])"
    environment = os.environ | {"XLA_FLAGS": "--xla_cpu_max_isa=AVX2", "JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, env=environment
    )
    assert float(printed) < 1e-3
