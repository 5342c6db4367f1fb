"""The language model against a plain transcription, and the law on it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from slm_support import tiny_model
from support import METHODS, assert_same_path, tolerance

import accumax
from accumax.slm import output, sampling, storage
from accumax.slm.model import Compute

TOKENS = jax.random.randint(jax.random.key(0), (2, 261), 0, 259)


def reference_logits(llama, tokens):
    """As published, with a loop for the layers and JAX's own attention and derivatives."""
    c, weights = llama.config, nnx.to_pure_dict(nnx.state(llama))
    angle = jnp.outer(jnp.arange(tokens.shape[1]), c.rope_theta ** (-jnp.arange(0, 16, 2) / 16))

    def norm(x, scale):
        return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + c.rms_norm_eps) * scale

    def project(x, w, name):
        return x @ w[f"{name}_proj"] + w.get(f"{name}_bias", 0)

    def rope(x):
        z = (x[..., :8] + 1j * x[..., 8:]) * jnp.exp(1j * angle)[:, None]
        return jnp.concatenate([z.real, z.imag], -1)

    with jax.numpy_rank_promotion("allow"):
        x = weights["embed_tokens"][tokens]
        for i in range(c.num_hidden_layers):
            w = {name: stacked[i].T for name, stacked in weights["layers"].items()}
            y = norm(x, w["input_layernorm"])
            q, k, v = (project(y, w, n).reshape(*tokens.shape, -1, 16) for n in "qkv")
            if c.model_type == "qwen3":
                q, k = norm(q, w["q_norm"]), norm(k, w["k_norm"])
            y = jax.nn.dot_product_attention(rope(q), rope(k), v, is_causal=True)
            x += project(y.reshape(*tokens.shape, -1), w, "o")
            y = norm(x, w["post_attention_layernorm"])
            x += project(jax.nn.silu(project(y, w, "gate")) * project(y, w, "up"), w, "down")
        return norm(x, weights["norm"]) @ llama.head.T


@pytest.mark.parametrize(
    ("compute", "changes", "error"),
    [
        (Compute(), {"model_type": "qwen3", "attention_bias": True}, 1e-5),
        (Compute(remat=True), {"tie_word_embeddings": True, "mlp_bias": True}, 1e-5),
        (Compute(is_accelerated=True, attention="xla"), {}, 1e-5),
        (Compute("bfloat16"), {"tie_word_embeddings": True}, 0.04),
    ],
)
@pytest.mark.slow
def test_loss_and_gradient(compute, changes, error, monkeypatch):
    monkeypatch.setattr(output, "_VOCABULARY_CHUNK", 48)  # It does not divide the 259 tokens.
    llama, inputs, targets = tiny_model(**changes), TOKENS[:, :-1], TOKENS[:, 1:]

    def reference(llama):
        logits = reference_logits(llama, inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    ours = lambda llama: llama.token_losses(inputs, targets, compute).mean()  # noqa: E731
    found, wanted = (jax.jit(jax.value_and_grad(f))(llama) for f in (ours, reference))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert np.linalg.norm(a - b) < error * np.linalg.norm(b)


def test_bfloat16_keeps_the_small_gradient_of_a_token_that_is_nearly_certain():
    head, targets = jnp.eye(64, dtype=jnp.bfloat16), jnp.arange(8)
    x = 12.0 * jax.nn.one_hot(targets, 64)  # Each target lacks 4e-4 to 1: less than a last bit.

    def loss(x):
        return output.cross_entropy(x, head, targets, None, "bfloat16", False, False).sum()

    wanted = jax.nn.softmax(x) - jax.nn.one_hot(targets, 64)
    np.testing.assert_allclose(jax.grad(loss)(x), wanted, rtol=2**-6)


@pytest.mark.parametrize("method", ["accumulate", "gated_sgd"])
@pytest.mark.exhaustive
def test_the_law_with_unequal_token_counts(method):
    (make, plain), (graph, start) = METHODS[method], nnx.split(tiny_model())
    batch = (
        TOKENS[:, :36].reshape(8, 9),
        jnp.arange(8)[None] < jnp.array([8, 1, 0, 0, 3, 5, 2, 7])[:, None],
    )

    def loss(params, batch):
        llama, (tokens, mask) = nnx.merge(graph, params), batch
        return llama.token_losses(tokens[:, :-1], tokens[:, 1:], Compute()).mean(where=mask)

    def stream(tx, parts):
        @jax.jit
        def micro_step(params, state, micro):
            weights = {"weight": micro[1].sum(), "total_weight": batch[1].sum()}
            updates, state = tx.update(jax.grad(loss)(params, micro), state, params, **weights)
            return optax.apply_updates(params, updates), state

        carry = start, tx.init(start)
        for micro in 3 * list(zip(*(jnp.split(x, parts) for x in batch), strict=True)):
            carry = micro_step(*carry, micro)
        return carry[0]

    tx = make(0.01, 4)
    step = jax.jit(accumax.make_step(loss, tx, weight_fn=lambda batch: batch[1].sum()))
    carry = start, tx.init(start)
    for _ in range(3):
        carry = step(*carry, batch)[:2]
    wanted = stream(plain(0.01), 1)
    for found in (carry[0], stream(tx, 4)):
        assert_same_path(found, wanted, start, tolerance(method))


def test_the_cache_gives_what_recomputing_gives():
    llama, prompt = tiny_model(model_type="qwen3"), TOKENS[0, :5].tolist()
    written = list(sampling.generate(llama, prompt, 40, temperature=0, seed=0))
    logits = reference_logits(llama, jnp.array([prompt + written]))
    assert written == logits[0, 4:-1].argmax(-1).tolist()


def test_sampling_goes_on_past_the_last_position():
    llama, prompt = tiny_model(max_position_embeddings=16), TOKENS[0, :5].tolist()
    tokens = prompt + list(sampling.generate(llama, prompt, 14, temperature=0, seed=0))
    assert tokens[17:] == llama(jnp.array([tokens[9:-1]]))[0, -2:].argmax(-1).tolist()


def test_dithering_shows_changes_below_the_last_bit():
    exact = jax.random.normal(jax.random.key(0), (2**18,)).astype(jnp.bfloat16).astype(float)
    np.testing.assert_array_equal(storage.dithered(exact).astype(float), exact)
    for change in (1e-3, -1e-4):  # Half a last bit is 2e-3 to 4e-3 of a weight.
        moved = exact * (
            1 + change * jax.random.uniform(jax.random.key(1), exact.shape, minval=0.5, maxval=1.5)
        )
        np.testing.assert_array_equal(moved.astype(jnp.bfloat16).astype(float), exact)
        seen = storage.dithered(moved).astype(float) / exact - 1
        assert float(seen.mean()) == pytest.approx(change, rel=0.05)
        assert abs(seen).max() <= 2**-7


def test_bfloat16_sees_a_small_step_as_float32_does():
    llama = jax.tree.map(lambda w: w.astype(jnp.bfloat16).astype(float), tiny_model())

    def loss(llama, dtype):
        llama = jax.tree.map(storage.dithered, llama) if dtype == "bfloat16" else llama
        return llama.token_losses(TOKENS[:, :-1], TOKENS[:, 1:], Compute(dtype)).mean()

    grads = jax.jit(jax.grad(loss), static_argnums=1)(llama, "float32")
    # Only the matrices move, and each weight by less than half its last bit.
    step = lambda w, g: w - 1.5e-3 * abs(w) * jnp.sign(g) * (w.ndim == 3)  # noqa: E731
    moved, loss = jax.tree.map(step, llama, grads), jax.jit(loss, static_argnums=1)
    wanted, found = (loss(llama, dtype) - loss(moved, dtype) for dtype in ("float32", "bfloat16"))
    assert float(found) == pytest.approx(float(wanted), rel=0.15)


def test_float32_products_are_not_left_to_tf32():
    llama = tiny_model()
    loss = jax.grad(lambda llama: llama.token_losses(TOKENS, TOKENS, Compute()).sum())
    cached = lambda llama: llama.hidden(TOKENS, Compute(), llama.empty_cache(2, 300))  # noqa: E731
    for f in (loss, cached, lambda llama: llama(TOKENS)):
        lines = jax.jit(f).trace(llama).lower(lowering_platforms=("cuda",)).as_text().splitlines()
        products = [line for line in lines if "dot_general" in line]
        assert products
        assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
