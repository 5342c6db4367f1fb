"""optax's combinators and wrappers around accumax: the big batch, or the line to write instead."""

import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib
from support import (
    METHODS,
    assert_same_path,
    big_batch,
    feed,
    feed_fused,
    fused,
    make_batch,
    make_params,
    streaming,
    tolerance,
)

import accumax

RATE, NAN = 0.02, float("nan")
PARAMS, BATCHES = make_params(), [make_batch(6, i) for i in range(3)]
MASK = {"w": True, "b": False, "out": True}
REST = {name: not kept for name, kept in MASK.items()}
SCHEDULE, SGD = optax.linear_schedule(1.0, 0.1, 4), optax.sgd(1.0)


def behind(member):
    return lambda tx: optax.chain(tx, member)


def ahead(member):
    return lambda tx: optax.chain(member, tx)


def dropping_extras(tx):
    return optax.GradientTransformation(tx.init, lambda g, s, params=None: tx.update(g, s, params))


HARMLESS = {
    "chain": lambda tx: optax.chain(optax.zero_nans(), optax.scale(2.0), tx, optax.scale(0.5)),
    "named_chain": lambda tx: optax.named_chain(("ours", tx), ("clip", optax.clip(0.01))),
    "decay ahead": ahead(optax.add_decayed_weights(0.1)),
    "trust ratio behind": lambda tx: optax.chain(tx, optax.scale_by_trust_ratio(0.0, 0.01)),
    "a constant injected behind": behind(optax.inject_hyperparams(optax.scale)(0.5)),
    "snapshot": behind(optax.snapshot("norm", optax.tree.norm)),
    "partition": lambda tx: optax.partition({True: tx, False: optax.set_to_zero()}, MASK),
    "partition of two": lambda tx: optax.partition({True: tx, False: tx}, MASK),
    "masked": lambda tx: optax.chain(optax.masked(tx, MASK), optax.freeze(REST)),
    "selective_transform": lambda tx: optax.selective_transform(tx, freeze_mask=REST),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "flatten": optax.flatten,
    "split_real_and_imaginary": contrib.split_real_and_imaginary,
    "inject_hyperparams": lambda tx: optax.inject_hyperparams(
        lambda size: optax.chain(tx, optax.scale(size))
    )(0.5),
    "a wrapper that drops extra arguments": dropping_extras,
}
# Wrong when streaming, with what the refusal must say.
ONLY_FUSED = {
    "decay behind": (behind(optax.add_decayed_weights(-0.01)), "accumax.chain"),
    "schedule behind": (behind(optax.scale_by_schedule(SCHEDULE)), "accumax.chain"),
    "schedule ahead": (ahead(optax.scale_by_schedule(SCHEDULE)), "accumax.chain"),
    "ema behind": (behind(optax.ema(0.5)), "accumax.chain"),
    "adam ahead": (ahead(optax.scale_by_adam()), "accumax.chain"),
    "noise ahead": (ahead(optax.add_noise(0.01, 0.0, key=0)), "noise.*accumax.chain"),
    "plateau behind": (behind(contrib.reduce_on_plateau(patience=1)), "accumax.chain"),
    "decay behind a wrapper": (
        lambda tx: optax.chain(optax.apply_if_finite(tx, 3), optax.add_decayed_weights(-0.01)),
        "accumax.chain",
    ),
    "a plain group": (
        lambda tx: optax.partition({True: tx, False: optax.sgd(RATE)}, MASK),
        r"accumulate\(partition",
    ),
    "an injected schedule": (
        lambda tx: optax.inject_hyperparams(lambda size: optax.chain(tx, optax.scale(size)))(
            SCHEDULE
        ),
        r"K times too fast.*accumulate\(inject_hyperparams",
    ),
    "schedule_free": (lambda tx: contrib.schedule_free(tx, RATE), r"accumulate\(schedule_free"),
    "mechanize": (lambda tx: contrib.mechanize(tx, s_init=0.1), r"accumulate\(mechanize"),
    "conditionally_mask": (
        lambda tx: optax.conditionally_mask(tx, lambda step: step != 1),
        r"accumulate\(conditionally_mask",
    ),
    "conditionally_transform": (
        lambda tx: optax.conditionally_transform(tx, lambda step: step > 0),
        r"accumulate\(conditionally_transform",
    ),
    "sam": (lambda tx: contrib.sam(tx, optax.sgd(RATE)), r"accumulate\(sam"),
}
# One method for each wrapper, in turn, and all three for the commonest.
TRIO = ("accumulate", "gated_sgd", "gated_adamw")
PAIRS = {(TRIO[i % 3], name) for i, name in enumerate(HARMLESS)}
PAIRS |= {(method, name) for method in TRIO for name in ("chain", "partition", "apply_if_finite")}


@pytest.mark.parametrize(("method", "wrapper"), sorted(PAIRS))
@pytest.mark.exhaustive
def test_a_harmless_wrapper_runs_in_silence(method, wrapper):
    (make, plain), wrap = METHODS[method], HARMLESS[wrapper]
    wanted, _ = big_batch(wrap(plain(RATE)), PARAMS, BATCHES)
    for run in (streaming, fused):
        found, state = run(wrap(make(RATE, 3)), PARAMS, BATCHES, 2, wrap=jax.jit)
        assert_same_path(found, wanted, PARAMS, tolerance(method))
        assert accumax.progress(state) == (0, 3, True, 0)


@pytest.mark.parametrize(("i", "wrapper"), list(enumerate(ONLY_FUSED)))
@pytest.mark.exhaustive
def test_any_other_is_refused_when_streaming_and_right_under_make_step(i, wrapper):
    (make, plain), (wrap, remedy) = METHODS[TRIO[i % 2]], ONLY_FUSED[wrapper]
    tx = wrap(make(RATE, 3))
    extras = {} if wrapper == "sam" else {"value": 1.0}
    with pytest.raises(ValueError, match=remedy):
        jax.eval_shape(
            lambda p: optax.with_extra_args_support(tx).update(p, tx.init(p), p, **extras), PARAMS
        )
    wanted, _ = big_batch(wrap(plain(RATE)), PARAMS, BATCHES)
    assert_same_path(fused(tx, PARAMS, BATCHES, 2)[0], wanted, PARAMS, 5e-5)


def test_lookahead():
    start = optax.LookaheadParams.init_synced(jnp.zeros(()))
    tx = optax.lookahead(accumax.accumulate(SGD, 2), 2, 0.5)
    with pytest.raises(ValueError, match=r"accumulate\(lookahead"):
        feed(tx, [1.0], start)
    wanted, _ = feed(optax.lookahead(SGD, 2, 0.5), [2.0, 4.0, 1.0], start)
    chex.assert_trees_all_close(
        feed_fused(tx, [[1.0, 3.0], [4.0, 4.0], [0.0, 2.0]], start)[0], wanted
    )


def test_a_private_aggregate_ahead_is_refused():
    private = contrib.differentially_private_aggregate(1.0, 1.0, key=0)
    with pytest.raises(ValueError, match="noise"):
        feed(optax.chain(private, accumax.accumulate(SGD, 2)), [jnp.ones((4, 3))], jnp.zeros(3))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("clip", [optax.clip(1.0), optax.clip_by_global_norm(1.0)])
def test_a_clip_ahead_runs_as_written_with_one_warning(clip, wrap):
    tx = optax.chain(clip, accumax.accumulate(SGD, 2))
    with pytest.warns(UserWarning, match=r"accumax\.chain") as caught:
        found, _ = feed(tx._replace(update=wrap(tx.update)), list(jnp.array([10.0, -0.5])))
    assert (found, len(caught)) == (-0.25, 1)
    assert feed_fused(tx, [[10.0, -0.5]])[0] == -1


def test_the_check_works_on_a_mesh():
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,))
    tx = optax.chain(accumax.accumulate(SGD, 2), optax.add_decayed_weights(-0.1))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="weight decay"):
        params = jax.device_put(jnp.ones(8), jax.P("data"))
        jax.jit(tx.update)(params, tx.init(params), params)


def test_a_pipeline_that_cannot_be_probed_still_runs():
    def needs_values(updates, _):
        return updates * float(updates > -100)

    with warnings.catch_warnings(action="error"):
        tx = optax.chain(optax.stateless(needs_values), accumax.accumulate(SGD, 2))
        assert feed(tx, [1.0, 3.0])[0] == -2


@pytest.mark.parametrize("factory", [accumax.gated_sgd, accumax.gated_adamw])
def test_constants_injected_into_a_factory(factory):
    tx = optax.inject_hyperparams(factory)(learning_rate=RATE, every=3)
    plain = optax.sgd(RATE, 0.9) if factory is accumax.gated_sgd else optax.adamw(RATE)
    for run in (streaming, fused):
        found, _ = run(tx, PARAMS, BATCHES, 2, wrap=jax.jit)
        assert_same_path(found, big_batch(plain, PARAMS, BATCHES)[0], PARAMS, 1e-3)
    with pytest.raises(ValueError, match="K times too fast"):
        feed(optax.inject_hyperparams(factory)(SCHEDULE, every=2), [1.0])


def test_make_step_skips_inside_a_wrapper():
    for inner in (
        accumax.accumulate(SGD, 3, skip_nonfinite=True),
        accumax.gated_sgd(1.0, 3, skip_nonfinite=True),
    ):
        found, state = feed_fused(optax.chain(inner), [[1.0, NAN, 3.0]])
        assert (found, *accumax.progress(state)) == (-2, 0, 1, True, 1)


def test_make_step_ends_an_open_window_inside_a_wrapper():
    tx = optax.apply_if_finite(optax.chain(accumax.accumulate(SGD, 4), optax.scale(2.0)), 3)
    _, state = feed(tx, [1.0, 2.0])
    assert feed_fused(tx, [[3.0, 4.0, 5.0]], state=state)[0] == -6
    assert feed_fused(tx, [[NAN], [7.0]], state=state)[0] == -14
    _, untouched = feed_fused(tx, [[NAN]], state=state, weights=[0])
    assert feed(tx, [3.0, 6.0], state=untouched)[0] == -6


def test_make_step_does_not_scale_pending_gradients_twice():
    tx = optax.chain(optax.scale(2.0), accumax.accumulate(SGD, 4))
    _, state = feed(tx, [1.0])
    step = accumax.make_step(lambda p, x: jnp.mean(p * x), tx, micro_batch_size=1)
    with pytest.raises(ValueError, match="Finish the window"):
        step(0.0, state, jnp.ones(3))
    assert np.isnan(jax.jit(step)(0.0, state, jnp.ones(3))[0])


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (
            optax.chain(accumax.gated_adam(0.1, 2, second_moment="mean_of_squares")),
            "each micro-grad",
        ),
        (optax.chain(accumax.lazy(SGD, 2)), "each micro-gradient"),
        (optax.MultiSteps(SGD, 2), "accumax.accumulate"),
        (optax.chain(SGD, optax.apply_every(2)), "accumax.accumulate"),
        (accumax.accumulate(optax.MultiSteps(SGD, 2).gradient_transformation(), 2), "MultiSteps"),
        (
            optax.GradientTransformation(accumax.accumulate(SGD, 2).init, lambda g, s, p: (g, s)),
            "did not close",
        ),
    ],
)
def test_what_make_step_cannot_close_is_refused(tx, message):
    with pytest.raises(ValueError, match=message):
        feed_fused(tx, [[1.0, 2.0]])


@pytest.mark.parametrize(
    "decay",
    [
        optax.add_decayed_weights(0.1, lambda params: jax.tree.map(lambda x: x.size > 100, params)),
        optax.add_decayed_weights(1.0),
    ],
    ids=["a mask by size", "a rate of 1"],
)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("shape", [(2,) * 7, (64, 64)])
def test_no_decay_behind_is_missed(decay, wrap, shape):
    inner, params = accumax.accumulate(SGD, 4), {"w": jnp.ones(shape)}
    tx = optax.chain(inner._replace(update=wrap(inner.update)), decay)
    with pytest.raises(ValueError, match="weight decay"):
        tx.update(params, tx.init(params), params)
