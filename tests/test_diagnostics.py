"""`check_equivalence` on planted mistakes, the rules for a changed batch, and the noise scale."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import count, loss, make_batch, make_params

import accumax

PARAMS, BATCH = make_params(), make_batch(16)
MASKED = make_batch(16, mask=[1, 1, 1, 1, 1, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 1])
CLIP, DECAY = optax.clip_by_global_norm(1.0), optax.add_decayed_weights(-1e-3)
SCHEDULE = optax.scale_by_schedule(optax.cosine_decay_schedule(1.0, 10_000))
SGD, ADAMW = optax.sgd(0.1, 0.9), optax.adamw(optax.linear_schedule(0, 1e-3, 100))


def batch_norm_loss(params, batch):
    x = batch["x"]
    return loss(params, batch | {"x": (x - x.mean(0)[None]) / (x.std(0)[None] + 1e-3)})


def contrastive_loss(params, batch):
    features = batch["x"] @ params["w"]
    return -jnp.mean(jnp.diag(jax.nn.log_softmax(features @ jnp.tanh(features).T)))


def multi(inner):
    return optax.MultiSteps(inner, 4).gradient_transformation()


def planted(cause, wrap, inner=SGD):
    """A wrapper around `MultiSteps`, where accumax would refuse it."""
    return cause, wrap(multi(inner)), wrap(inner)


@pytest.mark.parametrize(
    ("cause", "loss_fn", "batch"),
    [
        ("summed loss", lambda p, b: loss(p, b) * len(b["y"]), BATCH),
        ("missing 1/K", lambda p, b: loss(p, b) * 16 / len(b["y"]), BATCH),
        ("unequal token counts", loss, MASKED),
        ("coupled examples", batch_norm_loss, BATCH),
        ("coupled examples", contrastive_loss, BATCH),
        (
            "several denominators",
            lambda p, b: loss(p, b) + loss(p, b | {"mask": b["y"] > 0}),
            MASKED,
        ),
        ("non-finite gradient", lambda p, b: loss(p, b) * jnp.nan, BATCH),
    ],
)
@pytest.mark.exhaustive
def test_mistakes_in_the_loss(cause, loss_fn, batch):
    report = accumax.check_equivalence(loss_fn, PARAMS, batch)
    assert report.causes == (cause,)
    assert not report
    assert cause in str(report)


@pytest.mark.parametrize(
    ("cause", "tx", "plain"),
    [
        ("missing 1/K", optax.chain(optax.apply_every(4), optax.sgd(0.1)), optax.sgd(0.1)),
        ("missing 1/K", optax.chain(optax.scale(4.0), accumax.gated_sgd(0.1, 4)), SGD),
        ("doubled 1/K", optax.chain(optax.scale(0.25), accumax.gated_sgd(0.1, 4)), SGD),
        (
            "clip on every micro-step",
            optax.chain(CLIP, accumax.accumulate(SGD, 4)),
            optax.chain(CLIP, SGD),
        ),
        (
            "clip on every micro-step",
            optax.chain(CLIP, accumax.gated_adam(0.1, 4)),
            optax.chain(CLIP, optax.adam(0.1)),
        ),
        (
            "decay on every micro-step",
            optax.chain(accumax.gated_sgd(0.1, 4), DECAY),
            optax.chain(SGD, DECAY),
        ),
        (
            "decay on every micro-step",
            optax.chain(optax.adamw(0.1), optax.apply_every(4)),
            optax.adamw(0.1),
        ),
        (
            "schedule on every micro-step",
            optax.chain(accumax.gated_sgd(0.1, 4), SCHEDULE),
            optax.chain(SGD, SCHEDULE),
        ),
        ("different optimizers", accumax.gated_sgd(0.15, 4), SGD),
        ("missing 1/K", optax.MultiSteps(SGD, 4, use_grad_mean=False), SGD),
        (
            "clip on every micro-step",
            accumax.gated_adam(0.1, 4, second_moment="mean_of_squares"),
            optax.adam(0.1),
        ),
        planted("decay on every micro-step", lambda tx: optax.chain(tx, DECAY)),
        planted("schedule on every micro-step", lambda tx: optax.chain(tx, SCHEDULE)),
        planted("schedule on every micro-step", lambda tx: optax.chain(tx, optax.ema(0.9))),
        planted(
            "schedule on every micro-step",
            lambda tx: optax.chain(optax.add_noise(1.0, 0.0, key=0), tx),
        ),
        planted("clip on every micro-step", lambda tx: optax.contrib.mechanize(tx, s_init=0.1)),
        planted(
            "state on every micro-step",
            lambda tx: optax.contrib.schedule_free(tx, 0.1),
            optax.sgd(0.1),
        ),
        planted("clip on every micro-step", lambda tx: optax.chain(optax.scale_by_sign(), tx)),
    ],
)
@pytest.mark.exhaustive
def test_mistakes_in_the_pipeline(cause, tx, plain):
    assert accumax.check_equivalence(loss, PARAMS, BATCH, tx, plain, ks=[2]).causes == (cause,)


@pytest.mark.parametrize(
    ("tx", "plain"),
    [
        (None, None),
        (accumax.chain(CLIP, accumax.accumulate(ADAMW, 4)), optax.chain(CLIP, ADAMW)),
        (accumax.chain(CLIP, accumax.gated_adamw(0.1, 3)), optax.chain(CLIP, optax.adamw(0.1))),
        (
            accumax.chain(accumax.gated_sgd(0.1, 4), DECAY, SCHEDULE),
            optax.chain(SGD, DECAY, SCHEDULE),
        ),
        (accumax.accumulate(ADAMW, lambda step: 2 + step % 2 * 2), ADAMW),
    ],
)
@pytest.mark.slow
def test_right_set_ups(tx, plain):
    report = accumax.check_equivalence(loss, PARAMS, MASKED, tx, plain, weight_fn=count, ks=[3, 8])
    assert report.ok, report
    assert list(report.grad_norms) == [1, 3, 8]
    np.testing.assert_allclose(list(report.grad_norms.values()), report.grad_norms[1], rtol=1e-5)


def test_the_verdict_comes_from_the_users_own_gradients():
    clip = optax.clip_by_global_norm(50.0)
    tx, plain = optax.chain(clip, multi(SGD)), optax.chain(clip, SGD)
    assert accumax.check_equivalence(loss, PARAMS, BATCH, tx, plain, ks=[2]).ok
    large = accumax.check_equivalence(lambda *a: 100 * loss(*a), PARAMS, BATCH, tx, plain, ks=[2])
    assert large.causes == ("clip on every micro-step",)


def test_a_pipeline_that_takes_no_weights_fails_on_unequal_counts():
    inner = accumax.accumulate(SGD, 4)
    dropping = optax.GradientTransformation(inner.init, lambda g, s, p: inner.update(g, s, p))
    for tx in (optax.MultiSteps(SGD, 4), dropping):
        report = accumax.check_equivalence(loss, PARAMS, MASKED, tx, SGD, weight_fn=count, ks=[2])
        assert report.causes == ("weights not used",)


def test_lookahead_around_multisteps():
    params = optax.LookaheadParams.init_synced(PARAMS)
    plain = optax.lookahead(SGD, 2, 0.5)
    assert not accumax.check_equivalence(
        loss, params, BATCH, optax.lookahead(multi(SGD), 2, 0.5), plain, ks=[2]
    )
    assert accumax.check_equivalence(
        loss, params, BATCH, accumax.accumulate(plain, 4), plain, ks=[2]
    )


def test_sums_in_half_precision_fail():
    tx = optax.MultiSteps(SGD, 16, accumulator_dtype=jnp.bfloat16)
    assert not accumax.check_equivalence(loss, PARAMS, BATCH, tx, SGD, ks=[2], tolerance=1e-3)


def test_each_recipe_is_named_and_passes():
    assert "map_batch" in str(accumax.check_equivalence(contrastive_loss, PARAMS, BATCH, ks=[2]))

    def parts(fn):
        return lambda *args: [fn(*args), fn(*args[:-1], args[-1] | {"mask": args[-1]["y"] > 0})]

    assert accumax.check_equivalence(parts(loss), PARAMS, MASKED, weight_fn=parts(count), ks=[8])


def test_rules_for_a_changed_batch():
    assert accumax.linear_rule(lambda n: n + 1, 4)(2) == 12
    wanted = {"learning_rate": 0.2, "b1": 0.6, "b2": 0.96, "eps": 0.5}
    assert accumax.square_root_rule(0.1, 4, 0.9, 0.99, 1.0) == pytest.approx(wanted)
    assert accumax.half_life_rule(0.81, 0.5) == pytest.approx(0.9)
    with pytest.raises(ValueError, match=r"factor < 1/\(1 − b1\) = 10"):
        accumax.square_root_rule(0.1, 10)
    with pytest.raises(ValueError, match="positive"):
        accumax.linear_rule(0.1, 0)


@pytest.mark.parametrize("tx", [accumax.accumulate(optax.sgd(0.0), 8), accumax.gated_adam(0.0, 8)])
def test_noise_scale_of_a_known_problem(tx):
    # Each example's gradient is 0.5 + 3·N(0, 1) in each coordinate, so the scale is 3² / 0.5².
    step = accumax.make_step(lambda w, x: jnp.mean(x @ w), tx, measure_noise=True)
    batches = 0.5 + 3 * jax.random.normal(jax.random.key(0), (300, 32, 100))

    def update(carry, batch):
        *carry, metrics = step(*carry, batch)
        return carry, metrics

    _, metrics = jax.lax.scan(update, [jnp.zeros(100), tx.init(jnp.zeros(100))], batches)
    del metrics["loss"]
    assert accumax.noise_scale(**metrics) == pytest.approx(36, rel=0.05)


def test_noise_scale_needs_two_sizes():
    with pytest.raises(ValueError, match="two micro-batches"):
        accumax.noise_scale(1.0, 4, 1.0, 4)
