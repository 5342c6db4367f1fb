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
CLIP, DECAY = optax.clip_by_global_norm(5.0), optax.add_decayed_weights(-1e-3)
SCHEDULE = optax.scale_by_schedule(optax.cosine_decay_schedule(1.0, 10_000))
SGD, ADAMW = optax.sgd(0.1, 0.9), optax.adamw(optax.linear_schedule(0, 1e-3, 100))


def batch_norm_loss(params, batch):
    x = batch["x"]
    return loss(params, batch | {"x": (x - x.mean(0)[None]) / (x.std(0)[None] + 1e-3)})


@pytest.mark.parametrize(
    ("cause", "loss_fn", "batch"),
    [
        ("summed loss", lambda p, b: loss(p, b) * len(b["y"]), BATCH),
        ("missing 1/K", lambda p, b: loss(p, b) * 16 / len(b["y"]), BATCH),
        ("unequal token counts", loss, MASKED),
        ("coupled examples", batch_norm_loss, BATCH),
        ("non-finite gradient", lambda p, b: loss(p, b) * jnp.nan, BATCH),
    ],
)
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
    ],
)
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
        (optax.MultiSteps(ADAMW, 4), ADAMW),
    ],
)
def test_right_set_ups(tx, plain):
    report = accumax.check_equivalence(loss, PARAMS, MASKED, tx, plain, weight_fn=count, ks=[3, 8])
    assert report.ok, report
    assert list(report.grad_norms) == [1, 3, 8]
    np.testing.assert_allclose(list(report.grad_norms.values()), report.grad_norms[1], rtol=1e-5)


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
