"""What a run leaves for others to load, and the commands on an adapter's folder."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from slm_support import CHATS, TEXT, adapted, read, saved_model, write
from tokenizer_kinds import LLAMA_3, changed

from accumax.slm import adapters, weights
from accumax.slm.data.tokenizer import Tokenizer
from accumax.slm.description import Description
from accumax.slm.errors import UserError

CONFIG, TENSORS = Path("adapter/adapter_config.json"), Path("adapter/adapter_model.safetensors")


def edit(path, **changes):
    write(path, json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.mark.parametrize(
    ("kind", "settings", "closing"),
    [
        ("qwen", {"eos_token": "<|endoftext|>"}, ["<|im_end|>"]),
        ("llama3", {"eos_token": "<|begin_of_text|>"}, ["<|eot_id|>", "<|eom_id|>"]),
        (
            "llama3",
            {"chat_template": LLAMA_3.replace(" if add_generation_prompt", "")},
            ["<|eom_id|>"],
        ),
    ],
    ids=["qwen", "llama3", "always-asking"],
)
def test_a_base_model_stops_at_the_tokens_that_it_learns(kind, settings, closing, tmp_path):
    base = changed(kind, tokenizer_config=settings, config={"bos_token_id": 3})
    tokenizer = Tokenizer(base)
    for data, more in ((CHATS, closing), ([{"text": "a"}], [])):
        with read(write(tmp_path / "a.jsonl", data), description=base, context=200) as corpus:
            generation = base.stopping_at(corpus.stops).json("generation_config.json")
        stops = {tokenizer.decode([token]) for token in generation["eos_token_id"]}
        assert stops == {tokenizer.decode(tokenizer.end), *more}
        assert generation["bos_token_id"] == 3


@pytest.mark.exhaustive
def test_a_run_exports_those_tokens(cli):
    saved_model(Path("tiny"))
    edit("tiny/generation_config.json", eos_token_id=256, _from_model_config=True)
    options = "--lora", 2, "--steps", 1, "--batch-size", 1, "--out", "run"
    cli("train", write("a.jsonl", CHATS), "--from", "tiny", *options)
    for folder in ("model", "adapter"):
        generation = json.loads(Path("run", folder, "generation_config.json").read_text())
        assert generation == {"eos_token_id": [256, 258], "pad_token_id": 256}


def test_an_array_in_any_order_is_saved_as_it_reads(tmp_path):
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    tensors = {"turned": x.T, "strided": x[:, ::2], "reversed": x[::-1]}
    weights.write_tensors(tensors, tmp_path / "a")
    np.testing.assert_equal(load_file(tmp_path / "a"), tensors)


def test_the_bfloat16_export_keeps_changes_below_the_last_bit(cli):
    base = jax.tree.map(lambda w: w.astype(jnp.bfloat16), saved_model(Path("tiny")))
    spread = lambda w: np.random.default_rng(0).uniform(1, 1 + 2**-9, w.shape)  # noqa: E731
    tuned = jax.tree.map(lambda w: np.float32(np.float32(w) * spread(w)), base)
    weights.save_model(tuned, Description.read("tiny"), Path("tuned"))
    cli("export", "tuned", "new/half.v1")
    assert Description.read("new/half.v1").json("config.json")["dtype"] == "bfloat16"
    half = weights.Stored("new/half.v1", base.config).load(widen=False)
    assert half.head.dtype == jnp.bfloat16

    before, wanted, found = (
        np.concatenate([np.float32(w).ravel() for w in jax.tree.leaves(model)])
        for model in (base, tuned, half)
    )
    np.testing.assert_array_equal(np.float32(wanted.astype(jnp.bfloat16)), before)  # To nearest.
    np.testing.assert_allclose(found, wanted, rtol=2**-7)
    assert np.mean(found / before - 1) == pytest.approx(np.mean(wanted / before - 1), rel=0.05)
    assert "already exists" in cli("export", "tuned", "tiny", status=1)


@pytest.fixture
def llama(cli):
    """An adapted model whose base is a run's. Its adapter is in the working directory."""
    Path("run").mkdir()
    write("run/run.json", "{}")
    llama = adapted(saved_model(Path("run/model")))
    adapters.save(llama, str(Path("run").absolute()), Description.read("run"), Path("adapter"))
    return llama


def test_the_commands_take_an_adapter_as_its_merged_model(cli, llama):
    assert json.loads(CONFIG.read_text())["base_model_name_or_path"] == str(
        Path.cwd() / "run/model"
    )
    assert "accumax export" in cli("train", "--from", "adapter", status=1)
    cli("export", "adapter", "merged", "--dtype", "float32")
    merged = weights.load_model("merged", llama.config)
    pair = llama.layers.adapters["up_proj"]
    wanted = llama.weight("up_proj") + pair.b.get_value() @ pair.a.get_value()
    np.testing.assert_allclose(merged.weight("up_proj"), wanted, atol=1e-6)

    data, folders = write("a.txt", TEXT[:100]), ("adapter", "merged")
    found, wanted = (json.loads(cli("eval", f, data, "--context", 64, "--json")) for f in folders)
    assert found == pytest.approx(wanted, rel=1e-4)
    found, wanted = (cli("sample", f, "--prompt", "The", "--max-tokens", 8) for f in folders)
    assert found == wanted


def test_pefts_scale_and_choice_of_layers(llama):
    edit(CONFIG, lora_alpha=6, use_rslora=True)
    save_file({k: x for k, x in load_file(TENSORS).items() if "1.mlp.up" in k}, TENSORS)
    found = adapters.Saved(Path("adapter")).load(llama.config, widen=True).layers.adapters
    assert list(found) == ["up_proj"]
    wanted = llama.layers.adapters["up_proj"].b.get_value() * np.array([0, 3])[:, None, None]
    np.testing.assert_allclose(found["up_proj"].b.get_value(), wanted, rtol=1e-6)


def retrain_the_base():
    tensors = load_file("run/model/model.safetensors")
    save_file({name: -x for name, x in tensors.items()}, "run/model/model.safetensors")


FAULTS = {
    "have changed since": retrain_the_base,
    "not a folder.*base_model_name_or_path": lambda: shutil.rmtree("run"),
    "init_lora_weights='pissa'": lambda: edit(CONFIG, init_lora_weights="pissa"),
    "has shape": lambda: edit(CONFIG, r=2),
    "magnitude": lambda: save_file(load_file(TENSORS) | {"magnitude": np.ones(1)}, TENSORS),
    "is damaged": lambda: write(CONFIG, "{"),
    "missing or damaged": TENSORS.unlink,
}


@pytest.mark.parametrize("message", FAULTS)
def test_an_adapter_that_would_give_another_result_is_refused(message, llama):
    FAULTS[message]()
    with pytest.raises(UserError, match=message):
        saved = adapters.Saved(Path("adapter"))
        saved.load(saved.description.config, widen=True)
