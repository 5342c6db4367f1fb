"""Memory by XLA's own analysis, which is deterministic. Nothing here runs a step."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import accumax
from accumax.slm.config import Config
from accumax.slm.model import Compute, Llama

SMOLLM2 = Config(49152, 576, 1536, 30, 9, 3, 64, tie_word_embeddings=True)
GRAPH, PARAMS = nnx.split(nnx.eval_shape(lambda: Llama(SMOLLM2, lambda _, s: jnp.zeros(s))))
COUNT = sum(x.size for x in jax.tree.leaves(PARAMS))
CLIP = optax.clip_by_global_norm(1.0)
ADAMW = optax.chain(CLIP, optax.adamw(1e-4))
METHODS = {
    "gated_adamw": lambda k: accumax.chain(CLIP, accumax.gated_adamw(1e-4, k)),
    "gated_sgd": lambda k: accumax.gated_sgd(1e-4, k),
    "accumulate": lambda k: accumax.accumulate(ADAMW, k),
}


def step_bytes(method, k):
    def loss(params, tokens):
        return nnx.merge(GRAPH, params).token_losses(tokens, tokens, Compute(remat=True)).mean()

    tx, batch = METHODS[method](k), jax.ShapeDtypeStruct((k, 256), jnp.int32)
    step = accumax.make_step(loss, tx, weight_fn=jnp.sum)
    return accumax.step_memory(step, PARAMS, jax.eval_shape(tx.init, PARAMS), batch) / COUNT


@pytest.mark.parametrize(
    ("method", "floor"), [("gated_adamw", 12), ("gated_sgd", 8), ("accumulate", 16)]
)
def test_a_step_is_near_its_floor(method, floor):
    copies = 0 if jax.__version_info__ >= (0, 11, 1) else 4  # Older JAX holds a whole gradient.
    assert floor <= step_bytes(method, 8) < floor + copies + 0.5


def test_memory_does_not_grow_with_k():
    assert step_bytes("gated_adamw", 512) < step_bytes("gated_adamw", 2) + 0.01


@pytest.mark.parametrize(
    ("tx", "size"),
    [
        (METHODS["gated_adamw"](8), 8),
        (accumax.gated_adam(1.0, 8, second_moment="mean_of_squares"), 8),
        (accumax.gated_sgd(1.0, 8), 4),
        (accumax.gated_muon(1.0, 8), 4),
        (accumax.lazy(optax.adam(1.0), 8), 8),
        (accumax.accumulate(ADAMW, 8), 12),
    ],
)
def test_bytes_of_state(tx, size):
    state = jax.eval_shape(tx.init, jax.ShapeDtypeStruct((1000, 1000), jnp.float32))
    assert 0 < sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) - size * 10**6 < 200


@pytest.mark.parametrize(("method", "size"), [("gated_adamw", 16), ("gated_sgd", 12)])
def test_streaming_copies_nothing(method, size):
    tx = METHODS[method](8)

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    used = accumax.step_memory(step, PARAMS, jax.eval_shape(tx.init, PARAMS), PARAMS)
    assert used / COUNT < size + 0.1


def test_fit_micro_batch():
    def losses(wrap):
        layer = wrap(lambda x, w: (jnp.tanh(jnp.tanh(x @ w) @ w.T), None))
        return lambda weights, x: jax.lax.scan(layer, x, weights)[0].mean()

    loss, remat_loss, tx = losses(lambda f: f), losses(jax.checkpoint), accumax.gated_sgd(0.1, 2)
    weights, batch = jnp.zeros((16, 8, 256)), jnp.zeros((12, 128, 8))

    def fit(max_bytes):
        return accumax.fit_micro_batch(
            loss, tx, weights, batch, max_bytes=max_bytes, remat_loss_fn=remat_loss
        )

    step = accumax.make_step(loss, tx, micro_batch_size=4)
    needed = accumax.step_memory(step, weights, tx.init(weights), batch)
    assert fit(needed) == (4, False, needed)
    assert fit(needed - 1).micro_batch_size == 3
    with pytest.raises(accumax.DoesNotFit) as refusal:
        fit(1000)
    assert fit(refusal.value.needed)[:2] == (1, True)
