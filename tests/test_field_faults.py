"""Faults that accumulation has had in other libraries. One parameter at 0, rate 1, K = 2."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import feed, feed_fused

import accumax

NAN = float("nan")
SGDS = {
    "accumulate": lambda k=2, rate=1.0, **kw: accumax.accumulate(optax.sgd(rate), k, **kw),
    "gated_sgd": lambda k=2, rate=1.0, **kw: accumax.gated_sgd(rate, k, 0.0, **kw),
    # With a huge ε and no memory, Adam and the Adam half of Muon are SGD.
    "gated_muon": lambda k=2, rate=1.0, **kw: accumax.chain(
        accumax.gated_muon(rate, k, eps=2.0**30, adam_b1=0.0, **kw), optax.scale(2.0**30)
    ),
} | {
    name: lambda k=2, rate=1.0, name=name, **kw: accumax.chain(
        accumax.gated_adam(rate, k, 0.0, eps=2.0**30, second_moment=name, **kw),
        optax.scale(2.0**30),
    )
    for name in ("square_of_mean", "mean_of_squares", "sum_of_squares")
}
each_method = pytest.mark.parametrize("sgd", SGDS.values(), ids=SGDS)


def near(value):
    return pytest.approx(value, rel=1e-5)


@each_method
@pytest.mark.parametrize(
    ("gradients", "weights", "right"),
    [([4.0, 0.0], [1, 3], -1), ([NAN, 2.0], [0, 3], -2)],
    ids=["mean of means", "fully masked micro-batch"],
)
def test_weights(sgd, gradients, weights, right):
    assert feed(sgd(), gradients, weight=weights, total_weight=[sum(weights)] * 2)[0] == near(right)
    assert feed_fused(sgd(), [gradients], weights=weights)[0] == near(right)


def test_accumulate_needs_no_total():
    assert feed(SGDS["accumulate"](), [4.0, 0.0], weight=[1, 3])[0] == -1
    assert feed(SGDS["accumulate"](4), [1.0] * 6, flush=[False] * 5 + [True])[0] == -2


@each_method
def test_a_window_of_no_weight_changes_nothing(sgd):
    for parameter, state in (
        feed(sgd(), [NAN, NAN], weight=[0, 0], total_weight=[0, 0]),
        feed_fused(sgd(), [[NAN, NAN]], weights=[0, 0]),
    ):
        assert (parameter, *accumax.progress(state)) == (0, 0, 0, False, 0)
        assert feed(sgd(), [1.0, 3.0], state=state)[0] == near(-2)


@each_method
def test_short_last_window(sgd):
    options = {"flush": [False] * 5 + [True], "total_weight": [4] * 4 + [2] * 2}
    assert feed(sgd(4), [1.0] * 6, **options)[0] == near(-2)
    assert feed_fused(sgd(4), [[1.0] * 4, [1.0] * 2])[0] == near(-2)


def test_one_nan_does_not_poison_later_windows():
    tx = accumax.accumulate(optax.apply_if_finite(optax.sgd(1.0), 5), 2)
    assert feed(tx, [NAN] + [1.0] * 5)[0] == -2
    assert feed_fused(tx, [[NAN, 1.0], [1.0, 1.0], [1.0, 1.0]])[0] == -2


@each_method
def test_a_nan_is_not_hidden_by_default(sgd):
    assert feed(sgd(), [NAN])[0] == 0
    assert np.isnan(feed(sgd(), [NAN, 1.0])[0])
    assert np.isnan(feed_fused(sgd(), [[NAN, 1.0]])[0])


@each_method
def test_skip_nonfinite(sgd):
    tx = sgd(skip_nonfinite=True)
    for parameter, state in (
        feed(tx, [1.0, NAN, 3.0, float("inf"), 1.0, 1.0]),
        feed_fused(tx, [[1.0, NAN, 3.0], [float("inf"), 1.0, 1.0]]),
    ):
        assert parameter == near(-3)
        assert accumax.progress(state)[1:] == (2, True, 2)
    assert feed_fused(tx, [[4.0, NAN, 0.0]], weights=[1, 9, 3])[0] == near(-1)
    assert feed_fused(tx, [[NAN, NAN], [1.0, 3.0]])[0] == near(-2)


def test_a_dropped_micro_batch_keeps_its_place_in_a_declared_window():
    tx = SGDS["accumulate"](skip_nonfinite=True)
    assert feed(tx, [NAN, 2.0], weight=[5, 3], total_weight=[8, 8])[0] == -2


def test_lazy_skips_and_flushes():
    tx = accumax.lazy(optax.sgd(1.0, 0.5), 2, skip_nonfinite=True)
    assert feed(tx, [2.0, NAN, 1.0])[0] == feed_fused(tx, [[2.0, 1.0, NAN]])[0] == -2
    assert feed(tx, [2.0], flush=[True])[0] == -2


@each_method
def test_sums_in_low_precision(sgd):
    zero, ones = jnp.zeros((), jnp.bfloat16), jnp.ones(512, jnp.bfloat16)
    assert feed(sgd(512), list(ones), zero)[0] == -1
    assert feed_fused(sgd(512), [ones], zero)[0] == -1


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


@pytest.mark.parametrize("name", SGDS)
def test_clipping_after_averaging(name):
    if name not in ("accumulate", "square_of_mean"):
        with pytest.raises(ValueError, match=r"accumax\.accumulate"):
            accumax.chain(optax.clip_by_global_norm(1.0), SGDS[name]())
        return
    tx = accumax.chain(optax.clip_by_global_norm(1.0), SGDS[name]())
    assert feed(tx, [10.0, -8.0])[0] == near(-1)
    assert feed_fused(tx, [[10.0, -8.0], [10.0, 0.0]])[0] == near(-2)


@each_method
def test_schedules_count_windows(sgd):
    tx = sgd(rate=lambda n: 1 / (n + 1))
    assert feed(tx, [1.0] * 4)[0] == near(-1.5)
    assert feed_fused(tx, [[1.0] * 2] * 2)[0] == near(-1.5)


def test_a_schedule_injected_from_outside_is_refused():
    tx = optax.inject_hyperparams(accumax.gated_sgd)(lambda n: 1 / (n + 1), every=2)
    with pytest.raises(ValueError, match="K times too fast"):
        tx.init(0.0)


@each_method
@pytest.mark.parametrize("k", [1, 2, 8])
def test_resuming_with_another_k_finishes_the_open_window(sgd, k):
    _, state = feed(sgd(4), [1.0, 2.0, 3.0])
    assert feed(sgd(k), [6.0] + [1.0] * k, state=state)[0] == near(-4)


@each_method
def test_make_step_inside_a_window_loses_no_gradient(sgd):
    _, state = feed(sgd(4), [1.0, 2.0])
    parameter, after = feed_fused(sgd(4), [[3.0, 6.0]], state=state)
    assert parameter == near(-3)
    assert accumax.progress(after)[:2] == (0, 1)
    longer = feed_fused(sgd(4), [[3.0] * 4], state=state)[0]
    assert longer == near(-15 / 6 if sgd is SGDS["accumulate"] else -(3 / 4 + 3 / 2))
    _, untouched = feed_fused(sgd(4), [[NAN]], state=state, weights=[0])
    assert feed(sgd(4), [3.0, 6.0], state=untouched)[0] == near(-3)


def _emit(name):
    def update(updates, state, params=None, **extras):
        return jnp.asarray(extras[name], jnp.float32), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


@each_method
def test_extra_arguments_are_the_windows_mean(sgd):
    tx = accumax.chain(sgd(), _emit("value"))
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

    tx, key = SGDS["accumulate"](), jax.random.key(0)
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
def test_every_is_checked(sgd):
    for k in (0, -2, 2.5, True, "2", None, lambda step: 0, lambda step: 2.5):
        with pytest.raises(ValueError, match="every"):
            sgd(k)
    assert feed(sgd(np.int64(2)), [1.0, 3.0])[0] == near(-2)
