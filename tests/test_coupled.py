"""Losses that are no single mean over examples: `map_batch`, and several denominators."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from support import METHODS, assert_same_path, tolerance

import accumax

RNG = np.random.default_rng(0)


def draw(*shape):
    return jnp.asarray(RNG.normal(size=shape), jnp.float32)


PARAMS = {"layers": draw(2, 4, 4), "temperature": jnp.float32(0.3)}
BATCH = {"a": draw(11, 4), "b": draw(11, 4)}


def encode(params, x):
    return jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, params["layers"])[0]


def towers(params, batch):
    return {name: encode(params, x) for name, x in batch.items()}


def info_nce(params, out):
    logits = out["a"] @ out["b"].T * jnp.exp(params["temperature"])
    return -jnp.mean(jnp.diag(jax.nn.log_softmax(logits)))


def load_balancing(params, out):
    gates = jax.nn.softmax(out["a"])
    return 4 * jnp.sum(jax.nn.one_hot(gates.argmax(1), 4).mean(0) * gates.mean(0))


def dice(params, out):
    found, wanted = jax.nn.sigmoid(out["a"]), out["b"] > 0
    return 1 - 2 * jnp.sum(found * wanted) / (found.sum() + wanted.sum())


@pytest.mark.parametrize("head", [info_nce, load_balancing, dice])
def test_map_batch_gives_the_big_batch_where_accumulation_does_not(head):
    def through(features):
        return lambda params, batch: head(params, features(params, batch))

    wanted = jax.jit(jax.value_and_grad(through(towers)))(PARAMS, BATCH)
    loss = through(accumax.map_batch(towers, micro_batch_size=3))
    chex.assert_trees_all_close(jax.jit(jax.value_and_grad(loss))(PARAMS, BATCH), wanted, atol=2e-6)
    tx = accumax.gated_sgd(1.0, 1)
    moved, _, _ = accumax.make_step(loss, tx)(PARAMS, tx.init(PARAMS), BATCH)
    chex.assert_trees_all_close(optax.tree.sub(PARAMS, moved), wanted[1], atol=2e-6)
    split = accumax.value_and_grad(through(towers), micro_batch_size=3)(PARAMS, BATCH)[1]
    assert optax.tree.norm(optax.tree.sub(split, wanted[1])) > 0.02 * optax.tree.norm(wanted[1])


def test_both_passes_see_the_same_dropout_and_arguments():
    def dropped(w, x, scale, *, key, shift):
        return scale * w * x * jax.random.bernoulli(key, shape=x.shape) + shift

    key, x = jax.random.key(0), draw(7, 16)
    mapped = accumax.map_batch(dropped, micro_batch_size=3)
    parts = enumerate((x[:3], x[3:6], x[6:]))
    wanted = jnp.concatenate(
        [dropped(1.0, p, 2.0, key=jax.random.fold_in(key, i), shift=0) for i, p in parts]
    )
    np.testing.assert_allclose(mapped(1.0, x, 2.0, key=key, shift=0), wanted, rtol=1e-6)
    grads = jax.grad(lambda w, s: jnp.sum(mapped(w, x, s, key=key, shift=1) * x), (0, 1))(1.0, 2.0)
    np.testing.assert_allclose(grads, np.array([1, 0.5]) * jnp.sum(wanted * x), rtol=1e-5)


def test_outputs_keep_their_layout():
    def fn(_, x):  # Time first, two views, and an axis that only happens to have the size.
        return x, jnp.stack([x.T, -x.T]), jnp.ones((3, 1), int) * x[:1].astype(int)

    x = 5 * draw(2, 7)
    found = accumax.map_batch(fn, micro_batch_size=3, batch_axis=1)(None, x)
    chex.assert_trees_all_equal(found, fn(None, x))
    for bad, message in (
        (lambda _, x: x.mean(0), "whatever the batch"),
        (lambda _, x: x @ x.T, "joined"),
        (lambda _, x: jnp.concatenate([x, -x]), "axis of their own"),
        (lambda _, x: x.reshape(4, 4), "no other size"),
    ):
        with pytest.raises(ValueError, match=message):
            accumax.map_batch(bad, micro_batch_size=4)(None, draw(8, 4))


def test_a_line_search_works_through_map_batch():
    def minimise(features):
        def loss(params):
            return info_nce(params, features(params, BATCH))

        def step(carry, _):
            params, state = carry
            value, grads = optax.value_and_grad_from_state(loss)(params, state=state)
            updates, state = tx.update(grads, state, params, value=value, grad=grads, value_fn=loss)
            return (optax.apply_updates(params, updates), state), value

        tx = optax.lbfgs()
        return jax.lax.scan(step, (PARAMS, tx.init(PARAMS)), length=4)[1]

    with jax.numpy_rank_promotion("allow"):
        found = minimise(accumax.map_batch(towers, micro_batch_size=11 // 2))
        np.testing.assert_allclose(found, minimise(towers), rtol=1e-3)
    assert found[-1] < found[0] - 0.1


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_map_batch_gathers_nothing(kind):
    def loss(features, params, batch):
        return dice(params, features(params, batch))

    batch = {"a": draw(20, 4), "b": draw(20, 4)}
    wanted = towers(PARAMS, batch), jax.grad(loss, 1)(towers, PARAMS, batch)
    mapped = accumax.map_batch(towers, micro_batch_size=8)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (kind,))):
        args = jax.device_put(PARAMS, jax.P()), jax.device_put(batch, jax.P("data"))
        both = jax.jit(lambda *args: (mapped(*args), jax.grad(loss, 1)(mapped, *args)))
        compiled = both.lower(*args).compile()
        found = jax.device_get(compiled(*args))
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())
    chex.assert_trees_all_close(found, wanted, atol=2e-6)


# Over micro-batches of two: both terms, one, the other, neither, and a remainder with both.
MASKS = {"a": [1, 1, 1, 0, 0, 0, 0, 0, 1], "b": [0, 1, 0, 0, 1, 1, 0, 0, 1], "c": [1] + [0] * 8}
TERMS = {"x": draw(9, 4)} | {name: jnp.array(mask, jnp.float32) for name, mask in MASKS.items()}


def counts(batch):
    return {name: batch[name].sum() for name in MASKS}


def terms(params, batch):
    """Each is NaN on a micro-batch that has none of it."""
    h = encode(params, batch["x"])
    return {k: jnp.sum(h[:, i] ** 2 * batch[k]) / batch[k].sum() for i, k in enumerate(MASKS)}


def total(params, batch):
    return sum(terms(params, batch).values())


@pytest.mark.parametrize("method", ["accumulate", "gated_sgd"])
def test_each_term_is_weighed_by_its_own_count(method):
    make, plain = METHODS[method]
    forwards = []

    def counted(params, batch):
        jax.debug.callback(lambda: forwards.append(1))
        return terms(params, batch)

    tx = make(0.1, 4)
    step = accumax.make_step(counted, tx, weight_fn=counts)
    found, _, metrics = step(PARAMS, tx.init(PARAMS), TERMS)
    updates, _ = plain(0.1).update(jax.grad(total)(PARAMS, TERMS), plain(0.1).init(PARAMS), PARAMS)
    assert_same_path(found, optax.apply_updates(PARAMS, updates), PARAMS, tolerance(method))
    chex.assert_trees_all_close(
        (metrics["loss"], metrics["terms"]), (total(PARAMS, TERMS), terms(PARAMS, TERMS)), rtol=1e-5
    )
    jax.effects_barrier()
    assert len(forwards) == 4


def test_terms_with_skipping_and_a_term_that_the_batch_lacks():
    fn = accumax.value_and_grad(terms, micro_batch_size=3, weight_fn=counts, skip_nonfinite=True)
    broken = TERMS | {"x": TERMS["x"].at[1].set(jnp.nan)}  # With it goes the only "c".
    rest = jax.tree.map(lambda x: x[3:], TERMS)
    wanted = jax.value_and_grad(lambda p: terms(p, rest)["a"] + terms(p, rest)["b"])(PARAMS)
    chex.assert_trees_all_close(fn(PARAMS, broken), wanted, atol=1e-6)


def test_terms_that_share_a_count_are_added():
    def pair(w, x):
        return {"linear": jnp.mean(w * x), "square": jnp.mean((w * x) ** 2)}

    assert accumax.value_and_grad(pair, micro_batch_size=2)(1.0, jnp.array([1.0, 2, 3, 4])) == (
        10,
        17.5,
    )


def test_terms_and_counts_must_match():
    fn = accumax.value_and_grad(total, micro_batch_size=3, weight_fn=counts)
    with pytest.raises(ValueError, match="same tree"):
        fn(PARAMS, TERMS)
    tx = accumax.accumulate(optax.sgd(1.0), 2)
    with pytest.raises(ValueError, match="whole batch"):
        accumax.make_micro_step(terms, tx, weight_fn=counts)(PARAMS, tx.init(PARAMS), TERMS)
