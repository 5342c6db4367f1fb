"""Faults that accumulation has had in other libraries, for each method at its real β and ε.

A micro-gradient is given as one number g, which stands for the arrays `g·A + B`. Every run begins
with an ordinary window, so that Adam's scale and the momentum matter in what follows.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_same_path, feed, feed_fused

import accumax

NAN, INF = float("nan"), float("inf")
RNG = np.random.default_rng(0)
START, A, B = (
    {"matrix": np.float32(RNG.normal(size=(3, 4))), "vector": np.float32(RNG.normal(size=4))}
    for _ in range(3)
)
FIRST = [2.0, -1.0]


def rate(count):
    return 0.1 / (count + 1)


def estimator(name):
    return lambda k, **kw: accumax.gated_adamw(rate, k, weight_decay=0.1, second_moment=name, **kw)


ADAMW = optax.adamw(rate, weight_decay=0.1)
METHODS = {
    "accumulate": (lambda k, **kw: accumax.accumulate(ADAMW, k, **kw), ADAMW),
    "gated_sgd": (lambda k, **kw: accumax.gated_sgd(rate, k, **kw), optax.sgd(rate, 0.9)),
    "gated_muon": (
        lambda k, **kw: accumax.gated_muon(rate, k, **kw),
        optax.contrib.muon(rate, nesterov=False),
    ),
    "square_of_mean": (estimator("square_of_mean"), ADAMW),
    "mean_of_squares": (estimator("mean_of_squares"), 1),
    "sum_of_squares": (estimator("sum_of_squares"), 2),
}
each_method = pytest.mark.parametrize("name", METHODS)


def arrays(g):
    return jax.tree.map(lambda a, b: g * a + b, A, B)


@functools.cache
def compiled(name, k=2, **options):
    """A method with its jitted `update` and step. The step's batch holds each g and its weight."""
    tx = METHODS[name][0](k, **options)

    def loss(params, batch):
        return optax.tree.vdot(params, arrays(batch[0][0]))

    step = accumax.make_step(loss, tx, micro_batch_size=1, weight_fn=lambda batch: batch[1].sum())
    return tx, jax.jit(tx.update), jax.jit(step)


@functools.cache
def warmed_up(name):
    return stream(compiled(name), FIRST, (START, compiled(name)[0].init(START)))


def stream(method, gradients, point, **per_call):
    params, state = point
    for i, g in enumerate(gradients):
        options = {key: values[i] for key, values in per_call.items()}
        updates, state = method[1](arrays(g), state, params, **options)
        params = optax.apply_updates(params, updates)
    return params, state


def fuse(method, windows, point, weights=None):
    for window in windows:
        batch = np.float32(window), np.float32(weights or [1] * len(window))
        point = method[2](*point, batch)[:2]
    return point


def check(name, point, windows, weights=None):
    """Compares with plain optax on each window's mean, or with an estimator's formula."""
    plain, params = METHODS[name][1], START
    state = optax.tree.zeros_like((START, START)) if plain in (1, 2) else plain.init(params)
    for n, window in enumerate([FIRST, *windows], 1):
        shares = np.array(weights if weights and n > 1 else [1.0] * len(window))
        shares, grads = (
            shares / shares.sum(),
            jax.tree.map(lambda *g: np.array(g, float), *map(arrays, window)),
        )
        mean = jax.tree.map(lambda g, s=shares: np.tensordot(s, g, 1), grads)
        if plain in (1, 2):
            q = jax.tree.map(lambda g, s=shares: np.tensordot(s**plain, g**2, 1), grads)
            state = [
                jax.tree.map(lambda old, new, b=b: b * np.array(old, float) + (1 - b) * new, *pair)
                for b, *pair in zip((0.9, 0.999), state, (mean, q), strict=True)
            ]

            def move(p, m, v, n=n):
                direction = m / (1 - 0.9**n) / (np.sqrt(v / (1 - 0.999**n)) + 1e-8)
                return np.float32(p - rate(n - 1) * (direction + 0.1 * p))

            params = jax.tree.map(move, params, *state)
        else:
            updates, state = plain_update(name)(jax.tree.map(np.float32, mean), state, params)
            params = optax.apply_updates(params, updates)
    assert_same_path(point[0], params, START, 5e-4 if name == "square_of_mean" else 5e-5)
    assert accumax.progress(point[1])[:2] == (0, 1 + len(windows))


@functools.cache
def plain_update(name):
    return jax.jit(METHODS[name][1].update)


@each_method
@pytest.mark.parametrize(
    ("gradients", "weights", "right"),
    [([4.0, 0.0], [1, 3], ([[4.0, 0.0]], [1, 3])), ([NAN, 2.0], [0, 3], ([[2.0]],))],
    ids=["mean of means", "fully masked micro-batch"],
)
@pytest.mark.slow
def test_weights(name, gradients, weights, right):
    method, point = compiled(name), warmed_up(name)
    check(
        name,
        stream(method, gradients, point, weight=weights, total_weight=[sum(weights)] * 2),
        *right,
    )
    check(name, fuse(method, [gradients], point, weights), *right)


@pytest.mark.parametrize("name", ["accumulate", "square_of_mean"])
def test_an_accumulator_needs_no_total(name):
    point = stream(compiled(name), [4.0, 0.0], warmed_up(name), weight=[1, 3])
    check(name, point, [[4.0, 0.0]], [1, 3])
    check(name, stream(compiled(name), [4.0], warmed_up(name), flush=[True]), [[4.0]])
    method = compiled(name, skip_nonfinite=True)
    check(
        name,
        stream(method, [NAN, 2.0], warmed_up(name), weight=[5, 3], total_weight=[8, 8]),
        [[2.0]],
    )


@each_method
def test_a_window_of_no_weight_changes_nothing(name):
    method, start = compiled(name), warmed_up(name)
    for point in (
        stream(method, [NAN, NAN], start, weight=[0, 0], total_weight=[0, 0]),
        fuse(method, [[NAN, NAN]], start, [0, 0]),
    ):
        assert accumax.progress(point[1]) == (0, 1, False, 0)
        check(name, stream(method, [1.0, 3.0], point), [[1.0, 3.0]])


@each_method
def test_a_short_last_window_and_the_schedule_count_windows(name):
    method, windows = compiled(name, 3), [[1.0, 5.0, -2.0], [4.0, 1.0]]
    options = {"flush": [False] * 4 + [True], "total_weight": [3] * 3 + [2] * 2}
    check(name, stream(method, windows[0] + windows[1], warmed_up(name), **options), windows)
    check(name, fuse(compiled(name), windows, warmed_up(name)), windows)


@each_method
def test_a_nan_is_not_hidden_by_default(name):
    method, start = compiled(name), warmed_up(name)
    np.testing.assert_array_equal(stream(method, [NAN], start)[0]["vector"], start[0]["vector"])
    assert np.isnan(stream(method, [NAN, 1.0], start)[0]["vector"]).all()
    assert np.isnan(fuse(method, [[NAN, 1.0]], start)[0]["vector"]).all()


@each_method
def test_skipping_gives_the_big_batch_of_the_rest(name):
    method, start = compiled(name, skip_nonfinite=True), warmed_up(name)
    for point in (
        stream(method, [1.0, NAN, 3.0, INF, 1.0, -4.0], start),
        fuse(method, [[1.0, NAN, 3.0], [INF, 1.0, -4.0]], start),
    ):
        check(name, point, [[1.0, 3.0], [1.0, -4.0]])
        assert accumax.progress(point[1]).skipped == 2
    check(name, fuse(method, [[4.0, NAN, 0.0]], start, [1, 9, 3]), [[4.0, 0.0]], [1, 3])
    check(name, fuse(method, [[NAN] * 3, [1.0, 3.0, 0.0]], start), [[1.0, 3.0, 0.0]])
    metrics = method[2](*start, (np.float32([NAN] * 3), np.ones(3, np.float32)))[2]
    assert np.isnan([metrics["loss"], metrics.get("grad_norm", NAN)]).all()


@each_method
def test_resuming_with_another_k_finishes_the_open_window(name):
    point = stream(compiled(name, 3), [1.0, 2.0], warmed_up(name))
    check(name, stream(compiled(name), [6.0, 1.0, -3.0], point), [[1.0, 2.0, 6.0], [1.0, -3.0]])


@each_method
def test_make_step_inside_a_window_gives_the_mean_or_refuses(name):
    method, point = compiled(name), stream(compiled(name, 3), [1.0], warmed_up(name))
    check(name, fuse(method, [[3.0, 6.0]], point), [[1.0, 3.0, 6.0]])
    untouched = fuse(method, [[NAN, NAN]], point, [0, 0])
    check(name, stream(method, [3.0, 6.0], untouched), [[1.0, 3.0, 6.0]])
    longer = fuse(method, [[3.0, 6.0, 2.0]], point)
    if name in ("accumulate", "square_of_mean"):
        check(name, longer, [[1.0, 3.0, 6.0, 2.0]])
    else:  # Outside `jit` this raises: see `test_cases.py`.
        assert np.isnan(longer[0]["vector"]).all()


@each_method
def test_a_weight_that_only_run_time_shows_to_be_invalid_gives_nan(name):
    method, start = compiled(name), warmed_up(name)
    for bad in (-1, INF):
        assert np.isnan(fuse(method, [[1.0, 2.0]], start, [bad, 3])[0]["vector"]).all()
    found, _ = stream(method, [1.0, 2.0], start, weight=[-1, 3], total_weight=[2, 2])
    assert np.isnan(found["vector"]).all()


@each_method
def test_sums_in_low_precision(name):
    tx, ones = METHODS[name][0](512), jnp.ones(4, jnp.bfloat16)
    grads = jnp.ones((512, 4), jnp.bfloat16).at[0].set(-384)  # In bfloat16, −384 + 1 is −384.

    def micro(state, g):
        updates, state = tx.update(g, state, 0 * ones)
        return state, updates

    streamed = jax.lax.scan(micro, tx.init(ones), grads)[1][-1]
    stepped = accumax.make_step(lambda w, g: jnp.sum(w * g[0]), tx)(0 * ones, tx.init(ones), grads)[
        0
    ]
    mean = 127 / 512
    root = {"mean_of_squares": (384**2 + 511) / 512, "sum_of_squares": (384**2 + 511) / 512**2}
    wanted = -0.1 * mean / (1 if name == "gated_sgd" else root.get(name, mean**2) ** 0.5)
    np.testing.assert_allclose(np.float32([streamed, stepped]), wanted, rtol=2.0**-7)


def test_one_nan_does_not_poison_later_windows():
    tx = accumax.accumulate(optax.apply_if_finite(optax.sgd(1.0), 5), 2)
    assert feed(tx, [NAN] + [1.0] * 5)[0] == -2
    assert feed_fused(tx, [[NAN, 1.0], [1.0, 1.0], [1.0, 1.0]])[0] == -2


def test_lazy_skips_and_flushes():
    tx = accumax.lazy(optax.sgd(1.0, 0.5), 2, skip_nonfinite=True)
    assert feed(tx, [2.0, NAN, 1.0])[0] == feed_fused(tx, [[2.0, 1.0, NAN]])[0] == -2
    assert feed(tx, [2.0], flush=[True])[0] == -2


def near(value):
    return pytest.approx(value, rel=1e-5)


@pytest.mark.parametrize(
    "tx",
    [
        accumax.accumulate(optax.adamw(0.1, weight_decay=0.5), 2),
        accumax.gated_adamw(0.1, 2, weight_decay=0.5),
        accumax.gated_adamw(0.1, 2, weight_decay=0.5, second_moment="mean_of_squares"),
        accumax.gated_muon(0.1, 2, adam_weight_decay=0.5),
        accumax.lazy(optax.adamw(0.1, weight_decay=0.5), 2),
    ],
)
def test_weight_decay_once_per_window(tx):
    assert feed(tx, [0.0], 1.0)[0] == 1
    assert feed(tx, [0.0, 0.0], 1.0)[0] == near(0.95)
    assert feed_fused(tx, [[0.0, 0.0]], 1.0)[0] == near(0.95)


@each_method
def test_clipping_after_averaging(name):
    clip, (make, plain) = optax.clip_by_global_norm(1.0), METHODS[name]
    if name not in ("accumulate", "square_of_mean"):
        with pytest.raises(ValueError, match=r"accumax\.accumulate"):
            accumax.chain(clip, make(2))
        return
    wanted = pytest.approx(
        float(feed(optax.chain(clip, plain), jnp.array([0.5, 5.0]))[0]), rel=5e-4
    )
    assert feed(accumax.chain(clip, make(2)), [10.0, -9.0, 10.0, 0.0])[0] == wanted
    assert feed_fused(accumax.chain(clip, make(2)), [[10.0, -9.0], [10.0, 0.0]])[0] == wanted


def _emit(name):
    def update(updates, state, params=None, **extras):
        return jnp.asarray(extras[name], jnp.float32), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


@each_method
def test_extra_arguments_are_the_windows_mean(name):
    tx = accumax.chain(METHODS[name][0](2), _emit("value"))
    assert feed(tx, [0.0] * 4, value=[1, 9, 2.0, 4.0], other=[5.0] * 4, note="abcd")[0] == 5 + 3
    weights = {"weight": [0, 3], "total_weight": [3, 3]}
    assert feed(tx, [0.0, 0.0], value=[NAN, 9.0], **weights)[0] == 9
    assert feed_fused(tx, [[1.0, 9.0]], 1.0)[0] == 1 + 5


def test_extra_arguments_may_come_and_go():
    tx = accumax.accumulate(_emit("value"), 2)
    _, state = tx.update(0.0, tx.init(0.0), value=1.0, another=100.0)
    assert tx.update(0.0, state, value=9.0)[0] == 5


def test_each_micro_batch_has_its_own_key():
    def loss(p, x, key):
        return jnp.sum(p * jax.random.bernoulli(key, shape=(64,)))

    tx, key = accumax.accumulate(optax.sgd(1.0), 2), jax.random.key(0)
    zeros = jnp.zeros(64)
    found, _, _ = accumax.make_step(loss, tx)(zeros, tx.init(zeros), jnp.zeros(2), key=key)
    masks = [jax.random.bernoulli(jax.random.fold_in(key, i), shape=(64,)) for i in range(2)]
    np.testing.assert_array_equal(found, -np.mean(masks, 0))
    assert (found == -0.5).any()


def test_momentum_decays_once_per_window():
    tx = accumax.gated_sgd(1.0, 2, 0.9)
    _, state = feed(tx, [1.0, 1.0])
    assert feed(tx, [2.0, 4.0], state=state)[0] == near(-3.9)
    assert feed_fused(tx, [[2.0, 4.0]], state=state)[0] == near(-3.9)


@pytest.mark.parametrize(
    ("second_moment", "right"),
    [
        ("square_of_mean", -0.1),
        ("mean_of_squares", -0.1 / 5**0.5),
        ("sum_of_squares", -0.1 / 2.5**0.5),
    ],
)
def test_adam_has_the_square_of_the_mean(second_moment, right):
    tx = accumax.gated_adam(0.1, 2, second_moment=second_moment)
    assert feed(tx, [3.0, -1.0])[0] == near(right)
    assert feed_fused(tx, [[3.0, -1.0]])[0] == near(right)


@each_method
def test_every_is_checked(name):
    for k in (0, -2, 2.5, True, "2", None, lambda step: 0, lambda step: 2.5):
        with pytest.raises(ValueError, match="every"):
            METHODS[name][0](k)
    assert accumax.progress(feed(METHODS[name][0](np.int64(2)), [1.0, 3.0])[1]).step == 1
