"""The language model against a plain transcription, and the law on it."""

import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx
from slm_support import saved_model, tiny_model
from support import METHODS, assert_same_path, tolerance

import accumax
from accumax.slm import model, sampling, weights
from accumax.slm.description import Description
from accumax.slm.errors import UserError
from accumax.slm.model import Compute

TOKENS = jax.random.randint(jax.random.key(0), (2, 261), 0, 259)


def reference_logits(llama, tokens):
    """Llama as published, with a loop for the layers and JAX's own attention and derivatives."""
    c, weights = llama.config, nnx.to_pure_dict(nnx.state(llama))
    angle = jnp.outer(jnp.arange(tokens.shape[1]), c.rope_theta ** (-jnp.arange(0, 16, 2) / 16))

    def norm(x, scale):
        return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + c.rms_norm_eps) * scale

    def rope(x):
        z = (x[..., :8] + 1j * x[..., 8:]) * jnp.exp(1j * angle)[:, None]
        return jnp.concatenate([z.real, z.imag], -1)

    with jax.numpy_rank_promotion("allow"):
        x = weights["embed_tokens"][tokens]
        for i in range(c.num_hidden_layers):
            w = {name: stacked[i].T for name, stacked in weights["layers"].items()}
            y = norm(x, w["input_layernorm"])
            q, k, v = ((y @ w[f"{n}_proj"]).reshape(*tokens.shape, -1, 16) for n in "qkv")
            y = jax.nn.dot_product_attention(rope(q), rope(k), v, is_causal=True)
            x += y.reshape(*tokens.shape, -1) @ w["o_proj"]
            y = norm(x, w["post_attention_layernorm"])
            x += (jax.nn.silu(y @ w["gate_proj"]) * (y @ w["up_proj"])) @ w["down_proj"]
        return norm(x, weights["norm"]) @ llama.head.T


@pytest.mark.parametrize(
    ("compute", "tied", "error"),
    [
        (Compute(), False, 1e-5),
        (Compute(remat=True), True, 1e-5),
        (Compute("bfloat16"), True, 0.04),
    ],
)
def test_loss_and_gradient(compute, tied, error, monkeypatch):
    monkeypatch.setattr(model, "_VOCABULARY_CHUNK", 37)
    llama, inputs, targets = tiny_model(tie_word_embeddings=tied), TOKENS[:, :-1], TOKENS[:, 1:]

    def reference(llama):
        logits = reference_logits(llama, inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()

    ours = lambda llama: llama.token_losses(inputs, targets, compute).mean()  # noqa: E731
    found, wanted = (jax.jit(jax.value_and_grad(f))(llama) for f in (ours, reference))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert np.linalg.norm(a - b) < error * np.linalg.norm(b)


@pytest.mark.parametrize("method", ["accumulate", "gated_sgd", "gated_adamw"])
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
    llama, prompt = tiny_model(), TOKENS[0, :5].tolist()
    written = list(sampling.generate(llama, prompt, 40, temperature=0, seed=0))
    logits = reference_logits(llama, jnp.array([prompt + written]))
    assert written == logits[0, 4:-1].argmax(-1).tolist()


def test_sampling_goes_on_past_the_last_position():
    llama, prompt = tiny_model(max_position_embeddings=16), TOKENS[0, :5].tolist()
    tokens = prompt + list(sampling.generate(llama, prompt, 14, temperature=0, seed=0))
    assert tokens[17:] == llama(jnp.array([tokens[9:-1]]))[0, -2:].argmax(-1).tolist()


@pytest.mark.parametrize("tied", [False, True])
def test_a_saved_model_loads_unchanged(tied, tmp_path):
    rope = {"rope_type": "llama3", "rope_settings": (8.0, 1.0, 4.0, 64)}
    llama = saved_model(tmp_path / "model", tie_word_embeddings=tied, **rope)
    config = Description.read(tmp_path / "model").config
    assert config == llama.config
    chex.assert_trees_all_equal(
        nnx.state(weights.load_model(tmp_path / "model", config)), nnx.state(llama)
    )


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"architectures": ["LlamaForTokenClassification"]}, "TokenClassification"),
        ({"num_hidden_layers": 3}, "layers.2"),
        ({"num_hidden_layers": 1}, "layers.1"),
        ({"tie_word_embeddings": True}, "lm_head"),
        ({"intermediate_size": 64}, "shape"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, named, tmp_path):
    folder = tmp_path / "model"
    config = saved_model(folder).config.to_json() | change
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=named):
        weights.load_model(folder, Description.read(folder).config)


def test_sharded_bfloat16_weights_and_the_newer_spelling(tmp_path):
    llama = saved_model(folder := tmp_path / "model")
    tensors = list(safetensors.numpy.load_file(folder / "model.safetensors").items())
    (folder / "model.safetensors").unlink()
    for i in range(2):
        shard = {name: x.astype(jnp.bfloat16) for name, x in tensors[i::2]}
        safetensors.numpy.save_file(shard, folder / f"model-0000{i + 1}-of-00002.safetensors")
    config = llama.config.to_json()
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    (folder / "config.json").write_text(json.dumps(config))
    loaded = weights.load_model(folder, Description.read(folder).config)
    assert loaded.config == llama.config
    np.testing.assert_array_equal(loaded.head, llama.head.astype(jnp.bfloat16).astype(float))
