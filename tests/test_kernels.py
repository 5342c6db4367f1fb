"""The tricks that only make a step faster on a CPU, read from the program that XLA compiles.

If one fails on a new JAX, XLA has changed. Time the step with and without the trick, and remove
whichever is no longer needed: the trick, or this reading of it.
"""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from transformer import Transformer

import accumax
from accumax._xla import carried


def compiled(loss, params, x):
    tx = accumax.gated_adam(0.1, 2)
    step = jax.jit(accumax.make_step(loss, tx), donate_argnums=(0, 1))
    return step.lower(params, jax.eval_shape(tx.init, params), x).compile().as_text()


def test_a_cotangent_is_not_computed_again_to_be_transposed(monkeypatch):
    model = Transformer(16, 64, 256, 1, 1, 1, stacked=False)

    def multiplications():
        text = compiled(model.loss, model.shapes(), jnp.ones((2, 97), int))
        return len(re.findall(r"96,256\]\S* multiply\(", text))

    stored = multiplications()
    monkeypatch.setattr(carried, "_stored", lambda x: x)
    assert 0 < stored < multiplications()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_a_scanned_layer_is_added_without_being_copied_out(wrap):
    def loss(weights, x):
        return jax.lax.scan(wrap(lambda x, w: (jnp.tanh(x @ w), None)), x, weights)[0].mean()

    text = compiled(loss, jnp.ones((4, 96, 96)), jnp.ones((64, 96)))
    # The weight is cut out once in each pass, and the sum never.
    assert len(re.findall(r"dynamic-slice\S* = f32\[(1,)?96,96\]\S* fusion", text)) <= 2
    assert not re.search(r"= f32\[4,96,96\]\S* copy", text)


def test_many_small_leaves_are_updated_as_one():
    def roots(count):
        tx, params = accumax.gated_adam(0.1, 2), [jnp.ones((8, 8))] * count
        return jax.jit(tx.update).lower(params, tx.init(params)).as_text().count("stablehlo.sqrt")

    assert roots(40) == roots(10) > 0


@pytest.mark.parametrize(("width", "is_one_kernel"), [(50, True), (500, False)])
def test_only_a_small_update_is_a_single_kernel(width, is_one_kernel):
    tx, params = accumax.gated_adam(0.1, 2), jnp.ones((width, width))
    text = jax.jit(tx.update).lower(params, tx.init(params)).compile().as_text()
    assert ("xla_cpu_small_call" in text) == is_one_kernel


def test_stacked_leaves_hold_little_memory():
    tx, params = accumax.gated_adam(0.1, 2), [jnp.ones((128, 64))] * 64

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    # The parameters, the state and the gradient take 16 bytes.
    assert accumax.step_memory(step, params, tx.init(params), params) < 19 * 2**19
