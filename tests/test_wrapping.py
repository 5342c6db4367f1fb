"""Whatever runs unwrapped runs wrapped."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib
from support import (
    INTERFACES,
    METHODS,
    assert_same_path,
    big_batch,
    count,
    feed,
    feed_fused,
    fused,
    loss,
    make_batch,
    make_params,
    micro_batches,
)

import accumax

RATE = 0.02
BY_RATE = """adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad fromage
lamb lars lion nadam nadamw novograd optimistic_adam_v2 optimistic_gradient_descent radam rmsprop
rprop sgd sign_sgd signum sm3 yogi"""
CONTRIB = """acprop ademamix adopt cocob dadapt_adamw dog dowg galore madgrad momo momo_adam muon
prodigy schedule_free_adamw schedule_free_sgd simplified_ademamix"""
LABELS = {"w": "a", "b": "b", "out": "b"}
MASK = {"w": True, "b": False, "out": True}
OPTIMIZERS = (
    {name: getattr(optax, name)(RATE) for name in BY_RATE.split()}
    | {name: getattr(contrib, name)(RATE) for name in CONTRIB.split()}
    | {
        "cocob": contrib.cocob(),
        "dadapt_adamw": contrib.dadapt_adamw(estim_lr0=RATE),
        "prodigy": contrib.prodigy(estim_lr0=RATE),
        "dog": contrib.dog(1.0, ("distance", 0.1)),
        "galore": contrib.galore(RATE, rank=2),
        "noisy_sgd": optax.noisy_sgd(RATE, key=0),
        "polyak_sgd": optax.polyak_sgd(),
        "lbfgs": optax.lbfgs(RATE, linesearch=None),
        "mechanize": contrib.mechanize(optax.adam(1.0), s_init=0.1),
        "plateau": optax.chain(optax.sgd(RATE), contrib.reduce_on_plateau(patience=1)),
        "partition": optax.partition({"a": optax.adam(RATE), "b": optax.set_to_zero()}, LABELS),
        "masked": optax.masked(optax.adam(RATE), MASK),
        "inject": optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0, 4)),
        "apply_if_finite": optax.apply_if_finite(optax.adam(RATE), 3),
        "flatten": optax.flatten(optax.adam(RATE)),
    }
)
PARAMS, BATCHES = make_params(), [make_batch(6, i) for i in range(4)]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.exhaustive
def test_optimizer(name):
    with jax.numpy_rank_promotion("allow"):  # Some of optax's own do.
        wanted, _ = big_batch(OPTIMIZERS[name], PARAMS, BATCHES)
        for run in INTERFACES:
            found, _ = run(accumax.accumulate(OPTIMIZERS[name], 3), PARAMS, BATCHES, 2)
            assert_same_path(found, wanted, PARAMS, 5e-5)


@pytest.mark.parametrize(
    ("name", "inner"),
    [
        ("line search", optax.lbfgs()),
        ("line search", optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5))),
        ("sophia", contrib.sophia(RATE)),
        ("dpsgd", contrib.dpsgd(RATE, 1.0, 1.0, 0)),
    ],
)
def test_optimizers_that_need_the_batch_are_refused(name, inner):
    with pytest.raises(ValueError, match=name):
        accumax.accumulate(inner, 2).init(PARAMS)


def test_sam_which_takes_no_value():
    plain = contrib.sam(optax.sgd(1.0), optax.sgd(0.5))
    tx, (wanted, _) = accumax.accumulate(plain, 2), feed(plain, [2.0, 4.0, 1.0], jnp.zeros(()))
    assert feed(tx, [1.0, 3.0, 4.0, 4.0, 0.0, 2.0])[0] == wanted
    assert feed_fused(tx, [[1.0, 3.0], [4.0, 4.0], [0.0, 2.0]])[0] == wanted


def test_lookahead():
    plain = optax.lookahead(optax.sgd(1.0), 2, 0.5)
    start = optax.LookaheadParams.init_synced(jnp.zeros(()))
    wanted, _ = feed(plain, [2.0, 4.0, 1.0], start)
    found, _ = feed(accumax.accumulate(plain, 2), [1.0, 3.0, 4.0, 4.0, 0.0, 2.0], start)
    chex.assert_trees_all_close(found, wanted)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.slow
def test_every_kind_of_leaf(method, x64):
    make, plain = METHODS[method]
    with jax.enable_x64(x64):
        dtypes = ["bfloat16", "float16", "float32", "complex64"] + ["float64"] * x64
        params = {dtype: jnp.ones(3, dtype) for dtype in dtypes}
        params |= {
            "python": 1.0,
            "numpy": np.ones(2, np.float32),
            "none": None,
            "empty": jnp.ones(0),
        }
        if method == "gated_muon":
            del params["python"]  # Which optax's Muon does not take.
        tx, plain = make(0.5, 2), plain(0.5)
        state, plain_state = tx.init(params), plain.init(params)
        types = jax.tree.map(jax.typeof, state)
        for factor in (1.0, 3.0, 2.0, 2.0):
            found, state = tx.update(optax.tree.scale(factor, params), state, params)
            assert jax.tree.map(jax.typeof, state) == types
        for _ in range(2):
            wanted, plain_state = plain.update(optax.tree.scale(2.0, params), plain_state, params)
        chex.assert_trees_all_equal_shapes_and_dtypes(found, jax.tree.map(jnp.asarray, wanted))
        for name in params.keys() - {"none"}:
            rtol = 0.02 if name.endswith("16") else 1e-3
            np.testing.assert_allclose(*(np.array(x[name], complex) for x in (found, wanted)), rtol)


def test_frozen_integer_leaves_and_missing_gradients():
    params = {"w": jnp.ones(2), "n": jnp.int32(2**30 + 1)}
    frozen = optax.partition({"a": optax.adam(1.0), "b": optax.set_to_zero()}, {"w": "a", "n": "b"})
    tx = accumax.accumulate(frozen, 2)
    linear = lambda p, x: jnp.sum(p["w"]) * x.mean()  # noqa: E731
    grads = jax.grad(linear, allow_int=True)(params, jnp.ones(1))
    stepped = accumax.make_step(linear, tx)(params, tx.init(params), jnp.ones(2))[0]
    for found in (feed(tx, [grads] * 2, params)[0], stepped):
        assert found["n"] == 2**30 + 1
        np.testing.assert_allclose(found["w"], 0, atol=1e-5)
    assert tx.update(grads | {"n": None}, tx.init(params))[0]["n"] is None


@pytest.mark.parametrize("method", ["accumulate", "gated_sgd", "gated_adamw"])
def test_tree_map_params_finds_the_buffer(method):
    tx = METHODS[method][0](RATE, 2)
    marked = optax.tree.map_params(tx, jnp.ones_like, tx.init(PARAMS))
    assert marked.buffer["w"].all()
    assert not marked.counts.any()


@pytest.mark.parametrize("method", ["accumulate", "gated_sgd", "gated_adamw"])
def test_vmap_over_rates_and_windows_out_of_step(method):
    make = METHODS[method][0]
    rates, ks, gradients = jnp.array([0.1, 0.2]), jnp.array([2, 3]), [1.0, 2.0, 4.0, 3.0, 5.0, 1.0]
    found = jax.vmap(lambda rate, k: feed(make(rate, k), gradients)[0])(rates, ks)
    wanted = [feed(make(rate, k), gradients)[0] for rate, k in ((0.1, 2), (0.2, 3))]
    np.testing.assert_allclose(found, wanted, rtol=1e-5)


@pytest.mark.parametrize("method", ["accumulate", "gated_sgd", "gated_muon"])
@pytest.mark.parametrize("interface", ["streaming", "fused"])
@pytest.mark.exhaustive
def test_differentiating_through_the_exact_methods(interface, method):
    make, plain = METHODS[method]
    batch = make_batch(6, mask=[1, 1, 0, 1, 1, 1])

    def after_training(rate, params, accumulated):
        tx = make(rate, 3) if accumulated else plain(rate)

        def window(carry, _):
            if accumulated and interface == "fused":
                return accumax.make_step(loss, tx, weight_fn=count)(*carry, batch)[:2], None
            params, state = carry
            for micro in micro_batches(batch, 2 if accumulated else 6):
                weights = {"weight": count(micro), "total_weight": count(batch)}
                updates, state = tx.update(jax.grad(loss)(params, micro), state, params, **weights)
                params = optax.apply_updates(params, updates)
            return (params, state), None

        return loss(jax.lax.scan(window, (params, tx.init(params)), length=2)[0][0], BATCHES[1])

    meta = jax.jit(jax.grad(after_training, (0, 1)), static_argnums=2)
    chex.assert_trees_all_close(
        meta(RATE, PARAMS, True), meta(RATE, PARAMS, False), atol=1e-4, rtol=1e-3
    )


def test_any_optax_transformation_in_make_step():
    plain = optax.chain(optax.clip_by_global_norm(1.0), optax.polyak_sgd())
    found, _ = fused(plain, PARAMS, BATCHES, 4)
    assert_same_path(found, big_batch(plain, PARAMS, BATCHES)[0], PARAMS, 5e-5)
