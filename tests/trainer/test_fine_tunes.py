"""Packed chats, LoRA and Qwen, from the command line. The tests' four CPU devices are all used."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file
from slm_support import BYTES, CHATS, chat, metrics, saved_model, tiny_model, write

from accumax.slm import lora, weights
from accumax.slm.config import Config
from accumax.slm.packing import Lengths
from accumax.slm.train import checkpoints, methods
from accumax.slm.train.engine import Engine, Workload
from accumax.slm.train.settings import Settings


def summed_loss(llama, records):
    """Each conversation alone, through the whole output layer. Also returns the count."""
    tokens = [BYTES.encode_chat(record["messages"]) for record in records]
    width = max(len(t.ids) for t in tokens)
    ids, counted = (
        np.stack([np.pad(t[i], (0, width - len(t.ids))) for t in tokens]) for i in (0, 1)
    )
    losses = optax.softmax_cross_entropy_with_integer_labels(llama(ids[:, :-1]), ids[:, 1:])
    return losses.sum(where=counted[:, 1:]), counted[:, 1:].sum()


@pytest.mark.exhaustive
def test_an_update_on_packed_chats_is_that_on_the_unpacked_ones(cli):
    llama = saved_model(Path("tiny"), model_type="qwen2")
    records = [*CHATS[:10], {"messages": chat("Long?", "very " * 80)}]
    options = "--steps", 1, "--batch-size", 11, "--method", "sgd", "--learning-rate", 0.1
    data = write("a.jsonl", records), "--validation", "a.jsonl"
    output = cli(
        "train", *data, "--from", "tiny", *options, "--precision", "float32", "--out", "run"
    )
    assert "for long ones" in output and "truncated" not in output

    mean = lambda llama: jnp.divide(*summed_loss(llama, records))  # noqa: E731
    loss, grads = jax.jit(jax.value_and_grad(mean))(llama)
    assert metrics("run") == pytest.approx([float(loss)], rel=1e-5)
    assert metrics("run", "initial_val_loss") == pytest.approx([float(loss)], rel=1e-5)
    found = weights.load_model("run", llama.config)
    for new, old, grad in zip(*map(jax.tree.leaves, (found, llama, grads)), strict=True):
        np.testing.assert_allclose(new, old - 0.1 * grad, atol=2e-6)


def test_by_default_a_chat_is_cut_only_at_the_limit(cli):
    saved_model(Path("tiny"), max_position_embeddings=4096)
    data = write("a.jsonl", [{"messages": chat("?", "a" * size)} for size in (1900, 3000)])
    both = json.loads(cli("eval", "tiny", data, "--json"))["tokens"]
    prompt = len(BYTES.encode_chat(chat("?", "")[:1], prompt=True).ids)
    assert both == 1901 + 2049 - prompt
    assert Settings.of(source="tiny").chat_context == 2048
    assert Settings.of(source="tiny", context=64).chat_context is None


@pytest.mark.exhaustive
def test_lora_learns_resumes_and_leaves_the_base_alone(cli, monkeypatch):
    config = saved_model(base := Path("tiny"), model_type="qwen3").config
    stored = {k: x.astype(jnp.bfloat16) for k, x in load_file(base / "model.safetensors").items()}
    save_file(stored, base / "model.safetensors")
    command = "train", write("a.jsonl", CHATS), "--from", base, "--lora", 4, "--steps", 6
    command += "--learning-rate", 0.02, "--checkpoint-every", 3
    assert "width of 32" in cli(*command, "--lora", 33, status=1)

    with monkeypatch.context() as patch:  # Keeps the checkpoint of step 3, as if stopped there.
        save = checkpoints.save

        def save_and_copy(folder, step, arrays):
            save(folder, step, arrays)
            if step == 3:
                shutil.copytree("run", "stopped")

        patch.setattr(checkpoints, "save", save_and_copy)
        assert "adapters of rank 4" in cli(*command, "--out", "run")
    assert metrics("run", "val_loss")[-1] < metrics("run", "initial_val_loss")[0] - 1

    merged, pairs = (
        load_file("run/model/model.safetensors"),
        load_file("run/adapter/adapter_model.safetensors"),
    )
    for name, weight in stored.items():
        module = f"base_model.model.{name.removesuffix('.weight')}"
        a, b = (pairs.get(f"{module}.lora_{x}.weight") for x in "AB")
        assert (a is not None) == ("_proj" in name)
        wanted = weight.astype(np.float32) + (0 if a is None else b @ a)
        np.testing.assert_array_equal(merged[name], wanted)
    assert weights.load_model("run", config).head.dtype == jnp.float32

    save_file({k: -x for k, x in stored.items()}, base / "model.safetensors")
    assert "have changed" in cli("train", "--resume", "stopped", status=1)
    save_file(stored, base / "model.safetensors")
    cli("train", "--resume", "stopped")
    assert metrics("stopped") == metrics("run")
    assert "adapter-6" in cli("train", "--resume", "run", "--steps", 7)


@pytest.mark.parametrize("rank", [None, 2])
def test_only_matrices_and_tables_decay(rank):
    llama = tiny_model(model_type="qwen3", attention_bias=True)
    if rank:
        lora.attach(llama, rank, 0)
    params = jax.tree.map(jnp.ones_like, lora.split(llama)[1])
    tx = methods.optimizer(Settings.of(method="adamw"), 1)
    updates, _ = jax.jit(tx.update)(jax.tree.map(jnp.zeros_like, params), tx.init(params), params)
    for path, update in nnx.to_flat_state(updates):
        assert update.get_value().any() != path[-1].endswith(("norm", "bias")), path


@pytest.mark.parametrize("lengths", [None, Lengths(128, 250)])
@pytest.mark.exhaustive
def test_the_step_never_holds_a_whole_gradient(lengths, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    smollm2 = Config(49152, 576, 1536, 30, 9, 3, 64, tie_word_embeddings=True)
    options = {"micro_batch_size": 2 if lengths else 1, "precision": "float32", "remat": True}
    engine = Engine(Workload(smollm2, lengths), Settings.of(source="any", **options))
    assert engine.step_bytes / engine.parameters < 12.6
