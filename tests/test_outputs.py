"""What a step returns is the big batch's, or is refused with the line to write."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import accumax

RNG = np.random.default_rng(0)
W, X = (jnp.asarray(RNG.normal(size=(n, 4)), jnp.float32) for n in (4, 8))
TX, ADAM = accumax.accumulate(optax.sgd(1.0), 2), optax.adam(0.1, eps=1e-3)


def square(w, x):
    return jnp.mean(jnp.tanh(x @ w) ** 2)


def aux_through(interface, aux_fn, batch=X, **options):
    def loss(w, x):
        return square(w, x), aux_fn(x)

    if interface == "value_and_grad":
        return accumax.value_and_grad(loss, micro_batch_size=4, has_aux=True, **options)(W, batch)[
            0
        ][1]
    point, step = (W, TX.init(W)), getattr(accumax, interface)(loss, TX, has_aux=True, **options)
    for x in [batch] if interface == "make_step" else jnp.split(batch, 2):
        *point, metrics = step(*point, x)
    return metrics["aux"]


each_step = pytest.mark.parametrize("interface", ["value_and_grad", "make_step", "make_micro_step"])


@each_step
@pytest.mark.parametrize(
    ("aux_fn", "message"),
    [
        (lambda x: jnp.concatenate([x[:, 0], x[:, 1]]), "axis of their own"),
        (lambda x: x.ravel(), "axis of their own"),
        (lambda x: {"n": jnp.sum(x > 0, dtype=float)}, "reduce_aux={'n': 'sum'}"),
        (lambda x: 2 * x.sum(0) + 1, "reduce_aux='sum'"),
        (lambda x: jnp.float32(len(x)), "reduce_aux='sum'"),
        (lambda x: jnp.zeros(3).at[x.argmax(1)].add(1.0), "reduce_aux='sum'"),
        (lambda x: abs(x).max(), "reduce_aux='max'"),
        (lambda x: jnp.exp(x.mean()), "function of one"),
        (lambda x: x.std(), "function of one"),
        (lambda x: x.reshape(4, 4)[:, 0], "per_example"),
    ],
)
def test_what_would_not_be_the_big_batchs_is_refused(interface, aux_fn, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: aux_through(interface, aux_fn))


@each_step
def test_rules_for_some_leaves(interface):
    def aux_fn(x):
        means = {
            "mean": x.mean(),
            "scaled": x.sum() / x.size,
            "rms": jnp.sqrt((x**2).sum(1)).mean(),
        }
        large = jnp.sum(x > 0) + len(x) * 2**24
        return means | {"fixed": jnp.linalg.norm(W), "more": [x.max(), large]}

    found = aux_through(interface, aux_fn, reduce_aux={"more": {0: "max", 1: "sum"}})
    chex.assert_trees_all_close(found, aux_fn(X), atol=1e-6, rtol=0)
    assert found["more"][1] == aux_fn(X)["more"][1]
    with pytest.raises(ValueError, match="has only"):
        aux_through(interface, aux_fn, reduce_aux={"moor": "max"})


@each_step
@pytest.mark.parametrize("first", [0, 1])
def test_a_mean_beside_weights_needs_its_rule(interface, first):
    batch = X.at[:, 0].set(jnp.array([first] * 4 + [100] * 4))
    options = {"batch": batch, "weight_fn": lambda x: x[:, 0].sum()}
    with pytest.raises(ValueError, match="example_mean"):
        aux_through(interface, lambda x: x[:, 1].mean(), **options)

    def aux_fn(x):
        return x[:, 1].mean(), jnp.average(x[:, 1], weights=x[:, 0])

    found = aux_through(interface, aux_fn, reduce_aux=("example_mean", "mean"), **options)
    np.testing.assert_allclose(found, aux_fn(batch), rtol=1e-5)


def test_a_loss_of_one_size_can_say_what_is_per_example():
    found = aux_through("make_step", lambda x: x.reshape(4, 4)[:, 0], reduce_aux="per_example")
    np.testing.assert_array_equal(found, X[:, 0])


@pytest.mark.parametrize("per_example", [None, lambda g: g])
def test_a_part_of_the_batch_that_is_not_split_and_a_term_that_is_a_python_zero(per_example):
    def loss(w, batch):
        return {"main": square(w, batch["x"] * batch["scale"]), "off": 0.0}

    batch, axes = {"x": X, "scale": 2.0}, {"x": 0, "scale": None}
    fn = accumax.value_and_grad(loss, micro_batch_size=3, batch_axis=axes, per_example=per_example)
    chex.assert_trees_all_close(fn(W, batch), jax.value_and_grad(square)(W, 2 * X), atol=1e-6)
    mapped = accumax.map_batch(
        lambda w, b: b["x"] * b["scale"], micro_batch_size=3, batch_axis=axes
    )
    np.testing.assert_array_equal(mapped(W, batch), 2 * X)


class Model(eqx.Module):
    w: jax.Array
    frozen: jax.Array
    order: jax.Array
    key: jax.Array
    activation: object


MODEL = Model(W, W + 1, jnp.arange(4)[::-1], jax.random.key(0), jnp.tanh)


def model_loss(model, x):
    return square(model.w[model.order], model.activation(x @ model.frozen))


@pytest.mark.parametrize(
    "wrt",
    [eqx.is_inexact_array, eqx.is_array, Model(True, False, False, False, False)],
    ids=["is_inexact_array", "is_array", "a tree"],
)
@pytest.mark.slow
def test_equinoxs_filters(wrt):
    floats, rest = eqx.partition(MODEL, eqx.is_inexact_array if wrt is eqx.is_array else wrt)
    grad = jax.grad(lambda part, x: model_loss(eqx.combine(part, rest), x))
    updates, _ = ADAM.update(grad(floats, X), ADAM.init(floats))
    wanted, tx = (
        eqx.apply_updates(MODEL, updates),
        accumax.accumulate(accumax.pack_moments(ADAM), 2),
    )
    state = tx.init(eqx.filter(MODEL, wrt))
    ends = [eqx.filter_jit(accumax.make_step(model_loss, tx))(MODEL, state, X)[0]]
    point, streamed = (MODEL, state), MODEL
    for x in jnp.split(X, 2):
        point = accumax.make_micro_step(model_loss, tx)(*point, x)[:2]
        updates, state = tx.update(grad(floats, x), state, streamed)
        streamed = eqx.apply_updates(streamed, updates)
    for found in (*ends, point[0], streamed):
        chex.assert_trees_all_close(*((m.w, m.frozen, m.order) for m in (found, wanted)), atol=1e-5)
        assert found.key == MODEL.key
    found = accumax.value_and_grad(model_loss, micro_batch_size=4, wrt=wrt)(MODEL, X)[1]
    chex.assert_trees_all_close(found, grad(floats, X), atol=1e-6)


def step_on(params, state=None, batch=X, **options):
    state = TX.init(params) if state is None else state
    return accumax.make_step(lambda p, x, **_: square(W, x), TX, **options)(params, state, batch)


MISUSES = {
    r"only the parameters have `\['b'\]`": lambda: step_on({"a": W, "b": W}, TX.init({"a": W})),
    r"the gradients lack `\['b'\]`": lambda: TX.update({"a": W}, TX.init({"a": W, "b": W})),
    "another tree than the parameters": lambda: TX.update([W], TX.init([W]), {"a": W}),
    "a tree like the batch": lambda: step_on(W, batch_axis={"x": 0}),
    "only arrays and numbers": lambda: step_on(W, batch={"x": X, "name": "a"}),
    "needs `model_state=`": lambda: accumax.value_and_grad(
        lambda w, x, model_state: (square(w, x), 1.0), micro_batch_size=4, has_state=True
    )(W, X),
}


@pytest.mark.parametrize("message", MISUSES)
def test_no_misuse_ends_in_a_raw_error(message):
    with pytest.raises((ValueError, TypeError), match=message):
        MISUSES[message]()


def test_check_equivalence_takes_the_steps_options():
    def loss(w, x, key, model_state, scale):
        kept = jax.random.bernoulli(key, 0.8, x.shape)
        return scale * square(w, (x * kept).T), (x.var(), model_state + 1)

    options = {"has_aux": True, "has_state": True, "batch_axis": 1, "micro_batch_size": 3}
    options |= {"key": jax.random.PRNGKey(0), "model_state": 0, "kwargs": {"scale": 2.0}}
    report = accumax.check_equivalence(loss, W, X.T, **options)
    assert (report.causes, report.grad_errors[3] < 1e-5) == (("another aux",), True)


def test_check_equivalence_names_the_cheapest_remedy():
    def causes(loss, *args):
        return accumax.check_equivalence(loss, W, X, args=args, ks=[2]).causes

    def normalised(x):
        return (x - x.mean()) / x.std()

    dropped = lambda w, x, key: square(w, x * jax.random.bernoulli(key, 0.5, x.shape))  # noqa: E731
    assert causes(dropped, jax.random.key(0)) == ("repeated key",)
    for loss, remedy in (
        (lambda w, x: jnp.mean((x @ w)[:, 0] * normalised(x[:, 1])), "before the step"),
        (lambda w, x: jnp.mean(normalised((x @ w)[:, 0]) * x[:, 1]), "map_batch"),
    ):
        report = accumax.check_equivalence(loss, W, X, ks=[2])
        assert report.causes == ("coupled examples",)
        assert remedy in str(report)


def test_explain_memory():
    def loss(params, x):
        for ws in (params["plain"], jnp.tanh(params["squashed"])):
            x = lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, ws)[0]
        return x.mean()

    tx, stack = accumax.gated_adam(0.1, 2), jax.ShapeDtypeStruct((16, 64, 64), jnp.float32)
    params = {"plain": stack, "squashed": stack}
    args = params, jax.eval_shape(tx.init, params), jnp.ones((2, 64))
    step = accumax.make_step(loss, tx)
    found = accumax.explain_memory(step, *args)
    assert found.whole.keys() == {"`squashed`"}
    assert "test_outputs.py" in found.whole["`squashed`"]
    assert [round(found.parts[name], 2) for name in ("parameters", "state", "sum")] == [4, 4, 4]
    assert found.total == pytest.approx(
        accumax.step_memory(step, *args) / found.parameters, rel=1e-3
    )

    jitted = jax.jit(step, donate_argnums=1)
    jitted.lower(*args)
    found = accumax.explain_memory(jitted, *args)
    assert (found.not_donated, len(found.whole)) == (("the parameters",), 1)
    assert "Not donated" in str(found)
