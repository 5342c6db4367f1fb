"""Adapters against the matrices that they stand for."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from slm_support import adapted, saved_model, tiny_model

from accumax.slm import adapters, lora, output, weights
from accumax.slm.description import Description
from accumax.slm.model import Compute

TOKENS = jax.random.randint(jax.random.key(0), (2, 21), 0, 259)


def test_new_adapters_change_nothing_and_are_all_that_trains():
    llama = tiny_model()
    before = llama(TOKENS)
    lora.attach(llama, 4, seed=0)
    np.testing.assert_array_equal(llama(TOKENS), before)
    _, trained, frozen = lora.split(llama)
    assert len(jax.tree.leaves(trained)) == 2 * 7
    assert jax.tree.structure(frozen) == jax.tree.structure(nnx.state(tiny_model()))


def test_the_gradient_is_that_of_the_merged_matrices():
    narrow = jax.tree.map(lambda w: w.astype(jnp.bfloat16), tiny_model(model_type="qwen2"))
    graph, trained, frozen = lora.split(adapted(nnx.clone(narrow)))

    def loss(llama):
        return llama.token_losses(TOKENS[:, :-1], TOKENS[:, 1:], Compute()).mean()

    def merged(trained):
        plain = jax.tree.map(lambda w: w.astype(float), narrow)
        for name, pair in nnx.to_pure_dict(trained)["layers"]["adapters"].items():
            getattr(plain.layers, name).set_value(plain.weight(name) + pair["b"] @ pair["a"])
        return loss(plain)

    ours = lambda trained: loss(nnx.merge(graph, trained, frozen))  # noqa: E731
    found, wanted = (jax.jit(jax.value_and_grad(f))(trained) for f in (ours, merged))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert np.linalg.norm(a - b) < 1e-5 * np.linalg.norm(b)


@pytest.mark.parametrize("shard_bytes", [40_000, 10**9])
def test_the_merged_model_computes_the_same(shard_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_MERGED_SHARD_BYTES", shard_bytes)
    monkeypatch.setattr(output, "_VOCABULARY_CHUNK", 48)
    llama = adapted(jax.tree.map(lambda w: w.astype(jnp.bfloat16), saved_model(tmp_path / "base")))
    weights.save_model(llama, Description.read(tmp_path / "base"), tmp_path / "merged")
    assert (tmp_path / "merged/model.safetensors").exists() == (shard_bytes == 10**9)
    merged = weights.load_model(tmp_path / "merged", llama.config)
    np.testing.assert_allclose(merged(TOKENS), llama(TOKENS), atol=1e-4)

    base = tmp_path / "base"
    adapters.save(llama, str(base), Description.read(base), tmp_path / "adapter")
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert config["r"] == config["lora_alpha"] == 4
