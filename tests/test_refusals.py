"""What a method cannot do right, it refuses, and it names the remedy."""

import jax
import jax.numpy as jnp
import optax
import pytest
from support import feed

import accumax

SGD = accumax.gated_sgd(1.0, 2)
EXACT = accumax.accumulate(optax.sgd(1.0), 2)
LAZY = accumax.lazy(optax.sgd(1.0), 2)


def update(tx, gradient=1.0, **options):
    return tx.update(gradient, tx.init(0.0), 0.0, **options)


def step(loss=lambda p, x: jnp.mean(p * x), batch=(1.0, 2.0, 3.0, 4.0, 5.0), tx=EXACT, **options):
    batch = jnp.array(batch) if isinstance(batch, tuple) else batch
    return accumax.make_step(loss, tx, **options)(0.0, tx.init(0.0), batch)


REFUSALS = {
    "total_weight=.*accumax.accumulate": lambda: update(SGD, weight=2),
    "flush=.*total_weight=": lambda: update(SGD, flush=True),
    "skip_nonfinite.*make_step": lambda: update(
        accumax.gated_sgd(1.0, 2, skip_nonfinite=True), total_weight=2
    ),
    "`weight` must be one finite": lambda: update(EXACT, weight=-1),
    "mask.sum": lambda: update(EXACT, weight=jnp.ones(3)),
    "lazy.*weight=": lambda: update(LAZY, weight=2),
    "lazy.*weight_fn": lambda: step(tx=LAZY, weight_fn=jnp.sum),
    r"shape \(3,\)": lambda: update(EXACT, jnp.ones(3)),
    "complex64": lambda: update(EXACT, 1j),
    "At most 8": lambda: update(EXACT, **dict.fromkeys("abcdefghi", 1.0)),
    "value_fn": lambda: update(EXACT, value_fn=abs),
    "`b2` must be": lambda: accumax.gated_adam(1.0, 2, b2=1.0),
    "`momentum` must be": lambda: accumax.gated_sgd(1.0, 2, -0.1),
    "`second_moment` must be": lambda: accumax.gated_adam(1.0, 2, second_moment="mean"),
    "nesterov": lambda: accumax.gated_adam(1.0, 2, nesterov=True, second_moment="sum_of_squares"),
    "exactly one.*got 0": lambda: accumax.chain(optax.sgd(1.0)),
    "exactly one.*got 2": lambda: accumax.chain(SGD, EXACT),
    "no accumax state": lambda: accumax.progress(optax.adam(1.0).init(0.0)),
    "needs `micro_batch_size`": lambda: step(tx=optax.sgd(1.0)),
    "`micro_batch_size` must be": lambda: step(micro_batch_size=0),
    "same, non-empty first axis": lambda: step(batch=[jnp.ones(2), jnp.ones(3)]),
    "scalar mean loss": lambda: step(lambda p, x: p * x),
    r"\(loss, aux\)": lambda: step(has_aux=True),
    "`weight_fn` must return one": lambda: step(weight_fn=lambda x: x),
    "measure_noise": lambda: step(tx=SGD, measure_noise=True),
    "no derivative": lambda: jax.grad(lambda g: feed(accumax.gated_adam(1.0, 2), [g] * 4)[0])(1.0),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSALS[message]()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_total_given_too_late_is_an_error(wrap):
    tx = accumax.gated_sgd(1.0, 4)
    _, state = update(tx)
    flush = wrap(lambda state: tx.update(1.0, state, flush=True, total_weight=2))
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="opened with a total of 4"):
        jax.block_until_ready(flush(state))
