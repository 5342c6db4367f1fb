"""`value_and_grad` and `make_micro_step` in the loops that people have, and the steps' options."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    METHODS,
    assert_same_path,
    big_batch,
    count,
    grad,
    loss,
    make_batch,
    make_params,
    tolerance,
)

import accumax

PARAMS, NAN = make_params(), float("nan")
MASKED = make_batch(7, mask=[1, 1, 0, 0, 0, 1, 1])
SGD = accumax.accumulate(optax.sgd(1.0), 2)


def linear(w, x):
    return jnp.mean(w * x)


def both(loss_fn, params, batch, *args, options, **kwargs):
    """The gradient through `value_and_grad`, after a check that `make_step` has the same."""
    grads = accumax.value_and_grad(loss_fn, **options)(params, batch, *args, **kwargs)[-1]
    moved = accumax.make_step(loss_fn, SGD, **options)(
        params, SGD.init(params), batch, *args, **kwargs
    )[0]
    chex.assert_trees_all_close(optax.tree.sub(params, moved), grads, atol=1e-6)
    return grads


def test_value_and_grad_is_that_of_the_big_batch():
    def with_rest(params, batch, model_state):
        return loss(params, batch), (batch["y"], model_state + 1)

    options = {"micro_batch_size": 2, "weight_fn": count, "has_aux": True, "has_state": True}
    (value, (aux, calls)), grads = accumax.value_and_grad(with_rest, **options)(
        PARAMS, MASKED, model_state=0
    )
    chex.assert_trees_all_close(
        (value, grads, aux), (*grad(PARAMS, MASKED), MASKED["y"]), atol=1e-6
    )
    assert calls == 3  # The empty micro-batch leaves no trace in it.


def test_keyword_arguments_and_batch_axes():
    def transposed(params, batch, *, scale, mode):
        assert mode == "train"
        return scale * loss(params, batch | {"x": batch["x"].T})

    options = {"micro_batch_size": 3, "batch_axis": {"x": -1, "y": 0, "mask": 0}}
    batch = make_batch(7)
    found = both(
        transposed,
        PARAMS,
        batch | {"x": batch["x"].T},
        options=options,
        scale=jnp.float32(2),
        mode="train",
    )
    chex.assert_trees_all_close(found, optax.tree.scale(2, grad(PARAMS, batch)[1]), atol=2e-6)


def half(w, x):
    return 1e-9 * jnp.mean((w.astype(jnp.float16) * x).astype(jnp.float32))


def test_a_loss_scale_keeps_float16_gradients():
    x, options = jnp.array([1, 2, 3, 6], jnp.float16), {"micro_batch_size": 2}
    assert both(half, 0.0, x, options=options) == 0
    assert both(half, 0.0, x, options=options, loss_scale=2.0**30) == pytest.approx(3e-9, rel=2e-3)


@pytest.mark.parametrize("tx", [SGD, accumax.gated_sgd(1.0, 2), optax.chain(SGD)])
def test_a_step_that_overflows_changes_nothing(tx):
    step = jax.jit(accumax.make_step(half, tx, micro_batch_size=2))
    x = jnp.array([1, 2, 3, 6], jnp.float16)
    w, state, metrics = step(0.0, tx.init(0.0), x, loss_scale=2.0**60)
    assert (w, metrics["finite"], accumax.progress(state).step) == (0, False, 0)
    w, state, metrics = step(w, state, x, loss_scale=2.0**30)
    assert (w, metrics["finite"]) == (pytest.approx(-3e-9, rel=2e-3), True)


def clip(grads):
    return optax.clip_by_global_norm(0.5).update(grads, ())[0]


def test_dp_sgd_equals_optaxs_on_the_big_batch():
    batch, rate, sigma = make_batch(7), 0.1, 0.8
    examples = jax.vmap(lambda e: grad(PARAMS, jax.tree.map(lambda x: x[None], e))[1])(batch)
    theirs = optax.contrib.dpsgd(rate, 0.5, sigma, key=3)
    wanted = optax.apply_updates(PARAMS, theirs.update(examples, theirs.init(PARAMS))[0])

    # Given the clipped mean as a batch of one, their noise for a multiplier of σ/7 is the same
    # draw.
    as_batch = optax.stateless_with_tree_map(lambda g, _: g[None])
    tx = optax.chain(as_batch, optax.contrib.dpsgd(rate, 0.5, sigma / 7, key=3))
    step = accumax.make_step(loss, tx, micro_batch_size=3, per_example=clip)
    assert_same_path(step(PARAMS, tx.init(PARAMS), batch)[0], wanted, PARAMS, 5e-5)
    clipped, _ = optax.per_example_global_norm_clip(examples, 0.5)
    found = both(loss, PARAMS, batch, options={"micro_batch_size": 3, "per_example": clip})
    chex.assert_trees_all_close(found, optax.tree.scale(1 / 7, clipped), atol=1e-6)


def test_the_recipes_noise_is_that_of_dpsgd():
    zeros, examples = jnp.zeros(20_000), 8
    theirs = optax.contrib.dpsgd(1.0, 0.5, 2.0, key=0)
    wanted = float(theirs.update(jnp.zeros((examples, zeros.size)), theirs.init(zeros))[0].std())
    tx = accumax.accumulate(
        optax.chain(optax.add_noise((2.0 * 0.5 / examples) ** 2, 0.0, key=0), optax.sgd(1.0)), 4
    )
    step = accumax.make_step(lambda w, x: w.sum() * x.mean(), tx, per_example=clip)
    assert step(zeros, tx.init(zeros), jnp.zeros(examples))[0].std() == pytest.approx(
        wanted, rel=0.02
    )


def test_per_example_with_padding_keys_and_aux():
    def noisy(w, batch, key):
        value = jnp.sum(w * batch[0] * batch[1]) / batch[1].sum()
        return value, {"draw": jax.random.uniform(key, batch[0].shape), "mean": value}

    fn = accumax.value_and_grad(
        noisy,
        micro_batch_size=2,
        weight_fn=lambda b: b[1].sum(),
        has_aux=True,
        reduce_aux={"mean": "mean"},
        per_example=jnp.sign,
    )
    batch = jnp.array([5.0, 9, -3, 2]), jnp.array([1.0, 0, 1, 1])
    (value, aux), grads = fn(1.0, batch, key=jax.random.key(0))
    np.testing.assert_allclose([value, aux["mean"], grads], [4 / 3, 4 / 3, 1 / 3], rtol=1e-6)
    assert len(set(aux["draw"].tolist())) == 4


def test_aux_by_its_kind():
    def with_aux(w, batch):
        x, mask = batch
        aux = {"rows": jnp.stack([x, -x]), "labels": x.astype(int), "three": jnp.ones(3) * x.mean()}
        return jnp.sum(w * x * mask) / mask.sum(), (aux, mask.sum(dtype=int), x.max(), x.min() > 0)

    x, mask = jnp.array([1.0, 2, 3, 9, 8, 7, 5, 6]), jnp.array([1, 1, 1, 0, 0, 0, 1, 1])
    options = {"micro_batch_size": 3, "weight_fn": lambda b: b[1].sum(), "has_aux": True}
    fn = accumax.value_and_grad(
        with_aux, reduce_aux=({"three": "mean"}, "sum", "max", "min"), **options
    )
    (_, found), _ = fn(0.0, (x, mask))
    wanted = with_aux(0.0, (x, mask))[1]
    wanted[0]["three"] = jnp.full(3, (3 * 2 + 2 * 5.5) / 5)
    chex.assert_trees_all_close(found, wanted)
    with pytest.raises(ValueError, match=r"aux\[1\].*reduce_aux"):
        accumax.value_and_grad(with_aux, reduce_aux=({"three": "mean"},), **options)(0.0, (x, mask))


def test_a_whole_equinox_model():
    key = jax.random.key(0)
    model = eqx.nn.Sequential(
        [eqx.nn.MLP(4, 1, 8, 1, key=key), eqx.nn.Dropout(0.5, inference=True)]
    )

    def model_loss(model, batch):
        return jnp.mean((jax.vmap(model)(batch["x"])[:, 0] - batch["y"]) ** 2)

    wanted = eqx.filter_value_and_grad(model_loss)(model, MASKED)
    fn = accumax.value_and_grad(model_loss, micro_batch_size=3)
    for found in (fn(model, MASKED), eqx.filter_jit(fn)(model, MASKED)):
        chex.assert_trees_all_close(found, wanted, atol=1e-6)
    step = eqx.filter_jit(accumax.make_step(model_loss, SGD))
    moved = step(model, SGD.init(eqx.filter(model, eqx.is_array)), MASKED)[0]
    assert eqx.tree_equal(
        moved, eqx.apply_updates(model, optax.tree.scale(-1, wanted[1])), atol=1e-6
    )


def cut(batch, sizes):
    ends = np.cumsum(sizes)
    return [
        jax.tree.map(lambda x, a=a, b=b: x[a:b], batch)
        for a, b in zip(ends - sizes, ends, strict=True)
    ]


@pytest.mark.parametrize(
    ("method", "weighted"),
    [("accumulate", False), ("gated_adamw", True), ("gated_sgd", False), ("gated_muon", True)],
)
def test_micro_steps_of_any_shape_follow_the_big_batch(method, weighted):
    (make, plain), windows = METHODS[method], [(2, 1, 2), (1, 2), (2, 2, 1)]
    masks = [[0, 0, 1, 1, 0], [1, 1, 0], [1, 0, 0, 0, 1]] if weighted else [None] * 3
    batches = [make_batch(sum(sizes), i, masks[i]) for i, sizes in enumerate(windows)]
    tx = make(0.05, 3)
    step = jax.jit(accumax.make_micro_step(loss, tx, weight_fn=count if weighted else None))
    params, state = PARAMS, tx.init(PARAMS)
    for batch, sizes in zip(batches, windows, strict=True):
        value, grads = grad(params, batch)
        total = {} if method in ("accumulate", "gated_adamw") else {"total_weight": count(batch)}
        for i, micro in enumerate(cut(batch, sizes), 1):
            params, state, metrics = step(params, state, micro, flush=len(sizes) == i == 2, **total)
            assert metrics["updated"] == (i == len(sizes))
        np.testing.assert_allclose(
            [metrics["loss"], metrics["weight"]], [value, count(batch)], rtol=1e-5
        )
        if not total:
            np.testing.assert_allclose(metrics["grad_norm"], optax.tree.norm(grads), rtol=1e-5)
    assert_same_path(params, big_batch(plain(0.05), PARAMS, batches)[0], PARAMS, tolerance(method))


def test_a_micro_steps_metrics_are_the_windows_so_far():
    def with_aux(w, x):
        return linear(w, x), {"mean": x.mean(), "count": jnp.int32(x.size), "top": x.max(), "x": x}

    tx = accumax.accumulate(optax.sgd(1.0), 3, skip_nonfinite=True)
    rules = {"mean": None, "count": "sum", "top": "max", "x": None}
    step = jax.jit(accumax.make_micro_step(with_aux, tx, has_aux=True, reduce_aux=rules))
    point, seen = (1.0, tx.init(1.0)), []
    for micro in ([-4.0], [NAN], [-1.0, -1.0], [2.0], [9.0]):
        *point, metrics = step(*point, jnp.array(micro))
        seen.append(
            [
                metrics["loss"],
                metrics["weight"],
                *(metrics["aux"][k] for k in ("mean", "count", "top")),
            ]
        )
    wanted = [
        [-4, 1, -4, 1, -4],
        [-4, 1, -4, 1, -4],
        [-2, 3, -2, 3, -1],
        [-1, 4, -1, 4, 2],
        [18, 1, 9, 1, 9],
    ]
    np.testing.assert_allclose(seen, wanted, rtol=1e-6)
    assert accumax.progress(point[1]) == (1, 1, False, 1)


def test_a_window_may_pass_between_the_steps():
    tx = accumax.accumulate(optax.sgd(1.0), 4)
    _, state, _ = accumax.make_micro_step(linear, tx)(0.0, tx.init(0.0), jnp.array([1.0, 2.0, 3.0]))
    assert accumax.make_step(linear, tx)(0.0, state, jnp.array([4.0, 5.0]))[0] == pytest.approx(-3)


def test_micro_steps_get_make_steps_keys():
    def noisy(w, x, key):
        return w * jax.random.uniform(key)

    key, point = jax.random.key(0), (0.0, SGD.init(0.0))
    for _ in range(2):
        point = accumax.make_micro_step(noisy, SGD)(*point, jnp.ones(1), key=key)[:2]
    assert point[0] == pytest.approx(
        -np.mean([jax.random.uniform(jax.random.fold_in(key, i)) for i in range(2)])
    )


@pytest.mark.parametrize(
    "tx",
    [accumax.lazy(optax.adam(0.1), 2), accumax.gated_adam(0.1, 2, second_moment="sum_of_squares")],
)
def test_an_estimator_is_the_same_through_micro_steps(tx):
    step, update = jax.jit(accumax.make_micro_step(linear, tx)), jax.jit(tx.update)
    point, w, state = (0.0, tx.init(0.0)), 0.0, tx.init(0.0)
    for g in (3.0, -1.0, 2.0, 5.0):
        point = step(*point, jnp.array([g]))[:2]
        change, state = update(g, state)
        w += change
    assert point[0] == pytest.approx(float(w), rel=1e-5)


def test_a_gated_micro_step_refuses_sizes_that_it_was_not_told_of():
    tx = accumax.gated_sgd(1.0, 2)
    step = accumax.make_micro_step(linear, tx)
    point = step(0.0, tx.init(0.0), jnp.ones(2))[:2]
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="total_weight"):
        jax.block_until_ready(step(*point, jnp.ones(1)))
