"""Ways in which accumax 0.1 gave a wrong result under default settings, and their relatives.

The kinds that have a file of their own are in `test_adding_in_place.py`, `test_wrappers.py`,
`test_sharded.py` and `test_diagnostics.py`.
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from support import assert_same_path, feed, feed_fused

import accumax

SGD, RNG = optax.sgd(1.0), np.random.default_rng(0)
W, X = (jnp.asarray(RNG.normal(size=(n, 4)), jnp.float32) for n in (6, 8))
ZEROS = jnp.zeros(4)


def linear(w, x):
    return jnp.mean(x @ w)


TIED = jax.jit(lambda embed, head, x: jnp.mean(jnp.sin(jnp.tanh(x @ embed.T) @ head)))
LOSSES = {
    "tied weights through jit": (lambda w, x: TIED(w, w, x), X),
    "padding index": (
        lambda w, ids: jnp.sin(
            w.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False) + 1
        ).mean(),
        jnp.array([0, 1, -1, 2, -1, -1, 3, 4]),
    ),
    "scanned and closed over": (
        lambda w, x: lax.scan(lambda h, r: (jnp.tanh(h * r[None] + w[:1]), None), x, w)[0].mean(),
        X,
    ),
    "barrier": (lambda w, x: jnp.sin(lax.optimization_barrier(w)[:1] * x).mean(), X),
}


@pytest.mark.parametrize("name", LOSSES)
def test_make_step_has_the_gradient_of_jax_grad(name):
    (loss, batch), tx = LOSSES[name], accumax.accumulate(SGD, 4)
    moved = accumax.make_step(loss, tx)(W, tx.init(W), batch)[0]
    np.testing.assert_allclose(W - moved, jax.grad(loss)(W, batch), atol=1e-6)


def ema(learning_rate, momentum):
    return optax.chain(
        optax.ema(momentum, debias=False), optax.scale_by_learning_rate(learning_rate)
    )


def changed(make, name, value, k, at):
    """Forty windows, with a hyperparameter changed before call number `at`."""
    tx, params = make, W

    def call(carry, i):
        params, state = carry
        state.hyperparams[name] = jnp.where(i == at, value, state.hyperparams[name])
        updates, state = tx.update(jnp.roll(X, i // k, 0)[:6] + 1, state, params)
        return (params + updates, state), None

    return lax.scan(call, (params, tx.init(params)), jnp.arange(40 * k))[0][0]


def inject(factory, **arguments):
    static = {"ns_steps"} if "muon" in factory.__name__ else ()
    return optax.inject_hyperparams(factory, static)(learning_rate=0.1, **arguments)


@pytest.mark.parametrize(
    ("name", "value", "ours", "plain"),
    [
        ("b2", 0.95, inject(accumax.gated_adam, every=2), inject(optax.adam)),
        ("b1", 0.5, inject(accumax.gated_adam, every=2), inject(optax.adam)),
        ("momentum", 0.5, inject(accumax.gated_sgd, every=2), inject(optax.sgd, momentum=0.9)),
        ("momentum", 0.5, inject(accumax.gated_sgd, every=2, ema=True), inject(ema, momentum=0.9)),
        (
            "beta",
            0.8,
            inject(accumax.gated_muon, every=2),
            inject(optax.contrib.muon, nesterov=False),
        ),
        # Both micro-gradients are the same, so Su's estimator is exact.
        (
            "b2",
            0.95,
            inject(accumax.gated_adam, every=2, second_moment="mean_of_squares"),
            inject(optax.adam),
        ),
    ],
)
def test_a_beta_that_changes_during_a_run(name, value, ours, plain):
    packed = isinstance(
        ours.init(W).inner_state.stages.optimizer[0:1][0] if name[1] in "12" else None,
        accumax.PackedAdamState,
    )
    assert_same_path(
        changed(ours, name, value, 2, 40),
        changed(plain, name, value, 1, 20),
        W,
        1e-3 if packed else 1e-4,
    )
    # Inside a window, an accumulator takes the new β at once, and a gated method with the next.
    wanted = changed(plain, name, value, 1, 20 if packed else 21)
    assert_same_path(changed(ours, name, value, 2, 41), wanted, W, 1e-3 if packed else 1e-4)


@pytest.mark.parametrize("ahead", [optax.scale_by_sign(), optax.normalize_by_update_norm()])
def test_parameters_come_to_rest_behind_a_member_that_normalises(ahead):
    def run(tx, k):
        def call(carry, i):
            updates, state = tx.update(X[i // k % 8] * (i // k < 10), carry[1], carry[0])
            return (carry[0] + updates, state), None

        return lax.scan(call, (ZEROS, tx.init(ZEROS)), jnp.arange(300 * k))[0][0]

    found = run(accumax.chain(ahead, accumax.gated_adam(0.1, 2)), 2)
    assert_same_path(found, run(optax.chain(ahead, optax.adam(0.1)), 1), ZEROS, 2e-3)


def test_the_gradient_norm_after_a_fall():
    tx = accumax.gated_adam(0.0, 2)
    step, state = jax.jit(accumax.make_step(linear, tx)), tx.init(ZEROS)
    for batch in [X] * 20 + [1e-3 * X]:
        _, state, metrics = step(ZEROS, state, batch)
    assert metrics["grad_norm"] == pytest.approx(np.linalg.norm(batch.mean(0)), rel=1e-5)


def test_a_batch_that_an_open_gated_window_has_no_room_for_is_refused():
    tx = accumax.gated_sgd(1.0, 4)
    _, state = tx.update(X[0], tx.init(ZEROS))
    with pytest.raises(ValueError, match="Finish the window"):
        accumax.make_step(linear, tx)(ZEROS, state, X)


@pytest.mark.parametrize(
    "tx",
    [
        accumax.accumulate(optax.adamw(0.1), 2),
        accumax.gated_adamw(0.1, 2),
        accumax.chain(accumax.gated_sgd(0.1, 2), optax.add_decayed_weights(-0.1)),
        accumax.lazy(optax.adamw(0.1), 2),
        optax.chain(accumax.gated_adamw(0.1, 2)),
    ],
)
def test_integer_leaves_are_left_alone(tx):
    def loss(params, x):
        return linear(params["w"], x[:, params["order"]])

    params = {"w": jnp.ones(4), "order": jnp.array([3, 2, 1, 0]), "big": jnp.int32(2**30 + 1)}
    stepped = accumax.make_step(loss, tx, micro_batch_size=4)(params, tx.init(params), X)[0]
    streamed, _ = feed(tx, [jax.grad(loss, allow_int=True)(params, X)] * 2, params)
    for found in (stepped, streamed):
        assert (found["w"] != 1).all()
        chex.assert_trees_all_equal(found | {"w": None}, params | {"w": None}, strict=True)


def test_frozen_leaves_have_no_buffer_unless_a_clip_reads_them():
    frozen = optax.partition({0: optax.adam(0.1), 1: optax.set_to_zero()}, (0, 1))
    params = ZEROS, W

    def loss(params, x):
        return jnp.mean(jnp.sin(x @ params[0] + (x @ params[1].T).sum(1)))

    for plain, buffers in ((frozen, 1), (optax.chain(optax.clip_by_global_norm(0.1), frozen), 2)):
        tx = accumax.accumulate(plain, 2)
        assert len(jax.tree.leaves(tx.init(params).buffer)) == buffers
        wanted, _ = feed(plain, [jax.grad(loss)(params, X)], params)
        streamed, _ = feed(tx, [jax.grad(loss)(params, x) for x in jnp.split(X, 2)], params)
        chex.assert_trees_all_close(
            streamed, accumax.make_step(loss, tx)(params, tx.init(params), X)[0], wanted, rtol=1e-5
        )


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_extra_arguments_that_are_no_floats_arrive_as_they_are(wrap):
    def update(g, state, params=None, *, stage, on):
        return jnp.where(on, g * W[stage, 0], 0), state

    tx = accumax.accumulate(
        optax.GradientTransformationExtraArgs(optax.init_empty_state, update), 2
    )
    found, _ = feed(tx._replace(update=wrap(tx.update)), [1.0, 1.0], stage=[0, 3], on=[False, True])
    assert found == W[3, 0]


@pytest.mark.parametrize(
    "tx",
    [accumax.accumulate(SGD, 2), accumax.gated_sgd(1.0, 2), optax.chain(accumax.gated_sgd(1.0, 2))],
)
def test_with_jit_disabled(tx):
    with jax.disable_jit():
        assert feed(tx, [1.0, 3.0])[0] == -2
        assert feed_fused(tx, [[1.0, 9.0, 3.0]], weights=[1, 0, 1])[0] == -2


def test_eager_calls_read_python_state_as_it_is_now():
    rate = [1.0]
    tx = accumax.accumulate(optax.sgd(lambda _: rate[0]), 1)
    steps = accumax.make_step(linear, tx), accumax.make_micro_step(linear, tx)
    for rate[0] in (1.0, 0.25):
        assert tx.update(1.0, tx.init(0.0))[0] == -rate[0]
        for step in steps:
            assert step(ZEROS, tx.init(ZEROS), jnp.ones((1, 4)))[0][0] == -rate[0]


def test_an_eager_optimizer_may_branch_on_values():
    tx = accumax.accumulate(optax.stateless(lambda g, _: -g if g > 0 else 0 * g), 2)
    assert feed(tx, [1.0, 3.0, -1.0, -1.0])[0] == -2


def test_eager_calls_stop_compiling(caplog):
    tx = optax.inject_hyperparams(accumax.gated_adam)(0.1, every=2)
    step = accumax.make_step(linear, tx, micro_batch_size=2)

    def calls(scale):
        _, state = feed(tx, list(scale * X[:4]), ZEROS)
        step(ZEROS, state, scale * X)

    calls(1.0)
    with jax.log_compiles():
        calls(2.0)
        assert "XLA compilation" not in caplog.text
        jax.jit(lambda x: x + 1)(1.0)
        assert "XLA compilation" in caplog.text


@pytest.mark.parametrize("tx", [accumax.accumulate(SGD, 512), accumax.gated_sgd(1.0, 512)])
def test_a_state_that_was_cast_is_refused(tx):
    state = tx.init(ZEROS)
    for cast in (
        state._replace(buffer=ZEROS.astype(jnp.bfloat16)),
        optax.tree.cast(state, jnp.float32),
    ):
        with pytest.raises(TypeError, match="dtypes that `init` gave"):
            tx.update(ZEROS, cast)
        with pytest.raises(TypeError, match="dtypes that `init` gave"):
            accumax.make_step(linear, tx)(ZEROS, cast, X)


@pytest.mark.parametrize("mu_dtype", [None, jnp.bfloat16, "float32"])
def test_optaxs_positional_arguments_do_not_turn_the_decay_off(mu_dtype):
    with pytest.raises(ValueError, match="by name"):
        accumax.gated_adamw(0.1, 2, 0.9, 0.999, 1e-8, 0.0, mu_dtype, 0.1)


def test_a_multisteps_that_sums_moves_there_and_back():
    multi = optax.MultiSteps(SGD, 4, use_grad_mean=False)
    tx = accumax.chain(optax.scale(4), accumax.accumulate(SGD, 4))
    state = accumax.from_optax(
        tx, feed(multi, [1.0, 2.0], jnp.zeros(()))[1], 0.0, use_grad_mean=False
    )
    _, state = feed(tx, [3.0], state=state)
    assert feed(tx, [4.0], state=state)[0] == -10
    back = accumax.to_optax(tx, state, multi.init(jnp.zeros(())), use_grad_mean=False)
    assert feed(multi, [4.0], jnp.zeros(()), back)[0] == -10


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, lambda f: f])
@pytest.mark.parametrize("array", [jnp.asarray, np.asarray])
def test_eager_calls_read_the_arrays_that_a_loss_now_closes_over(array, wrap):
    teacher = {}
    fn = accumax.value_and_grad(lambda w, x: x.mean() * teacher["distance"](w), micro_batch_size=4)
    for value in (1.0, 5.0):
        target = array(np.full(5000, value, np.float32))
        teacher["distance"] = wrap(lambda w, target=target: jnp.mean((w - target) ** 2))
        assert fn(jnp.zeros(5000), jnp.ones(8))[0] == pytest.approx(value**2)


@pytest.mark.parametrize("scale", [2.0**56, 2.0**66, 2.0**127])
@pytest.mark.parametrize("wrap", [lambda tx: tx, optax.chain])
def test_a_large_loss_scale_changes_nothing(scale, wrap):
    tx = wrap(accumax.accumulate(optax.chain(optax.clip_by_global_norm(1.0), SGD), 2))
    step, w = jax.jit(accumax.make_step(linear, tx, micro_batch_size=2)), jnp.zeros(64)
    moved, _, metrics = step(w, tx.init(w), jnp.ones((4, 64)), loss_scale=scale)
    np.testing.assert_allclose([*moved, metrics["grad_norm"]], [-1 / 8] * 64 + [8], rtol=1e-6)


def test_an_overflow_leaves_the_model_state():
    def loss(w, x, model_state):
        h = x.astype(jnp.float16) @ w.astype(jnp.float16)
        return jnp.mean(h.astype(jnp.float32) ** 2), model_state + h.mean()

    tx, x, given = accumax.accumulate(SGD, 2), jnp.full((4, 4), 3e4), {"model_state": 1.0}
    step = accumax.make_step(loss, tx, has_state=True)
    fn = accumax.value_and_grad(loss, micro_batch_size=2, has_state=True)
    assert step(ZEROS + 1, tx.init(ZEROS), x, loss_scale=8.0, **given)[3] == 1
    assert fn(ZEROS + 1, x, loss_scale=8.0, **given)[0][1] == 1


def test_no_tracer_leaks():
    tx, w = accumax.gated_adam(0.1, 1), jnp.zeros(100)
    with jax.checking_leaks():
        found = jax.jit(tx.update)(w + 1, tx.init(w))[0]
        stepped = jax.jit(accumax.make_step(linear, tx))(w, tx.init(w), jnp.ones((2, 100)))[0]
        step = jax.jit(accumax.make_step(linear, chained := optax.chain(tx), micro_batch_size=1))
        wrapped = step(w, chained.init(w), jnp.ones((2, 100)))[0]
    np.testing.assert_allclose([found, stepped, wrapped], -0.1, rtol=1e-4)


def test_a_gated_state_takes_a_tree_of_specs():
    tx, params = accumax.gated_sgd(0.1, 2), {"w": jnp.ones((4, 4))}
    specs = optax.tree.map_params(
        tx,
        lambda _, spec: spec,
        tx.init(params),
        {"w": jax.P("d")},
        transform_non_params=lambda _: jax.P(),
    )
    with jax.set_mesh(jax.make_mesh((4,), ("d",))):
        assert jax.device_put(tx.init(params), specs).buffer["w"].sharding.spec[0] == "d"


def test_many_small_leaves_each_keep_their_own_numbers():
    rates = {i: optax.adam(0.1 * (1 + i % 2), b1=0.5 + i / 20) for i in range(6)}
    plain, params = optax.partition(rates, list(range(6))), [W + i for i in range(6)]
    tx, grads = accumax.accumulate(plain, 1), [params, [jnp.sin(w) for w in params]]
    found, _ = feed(tx._replace(update=jax.jit(tx.update)), grads, params)
    chex.assert_trees_all_close(found, feed(plain, grads, params)[0], atol=1e-6)
