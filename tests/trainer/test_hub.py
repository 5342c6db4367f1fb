"""Against the real SmolLM2 and transformers: `pytest -m hub`. Needs the network and PyTorch."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from slm_support import TEXT, TINY, chat, metrics, saved_model, write

from accumax.slm import weights
from accumax.slm.data.tokenizer import Tokenizer
from accumax.slm.description import Description

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("default")]
BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Naïve  café, 東京!\n\nThe capital of France is"


def theirs(model):
    import torch
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return network.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(model)


def assert_same_model(model):
    (network, tokenizer), description = theirs(model), Description.read(model)
    ids = tokenizer(PROMPT + TEXT[:1200], return_tensors="pt").input_ids
    assert Tokenizer(description).encode([PROMPT + TEXT[:1200]])[0].tolist() == ids[0].tolist()
    ids = ids[:, : description.config.max_position_embeddings]
    found = weights.load_model(model, description.config)(ids.numpy())
    np.testing.assert_allclose(found, network(ids).logits, atol=2e-3)


def test_smollm2(cli):
    assert_same_model(BASE)
    network, tokenizer = theirs(BASE)
    ids = tokenizer(PROMPT, return_tensors="pt")
    wanted = tokenizer.decode(network.generate(**ids, do_sample=False, max_new_tokens=30)[0])
    assert (
        cli("sample", BASE, "--prompt", PROMPT, "--temperature", 0, "--max-tokens", 30)
        == wanted + "\n"
    )
    loss = json.loads(cli("eval", BASE, write("a.txt", PROMPT), "--json"))["loss"]
    assert loss == pytest.approx(network(**ids, labels=ids.input_ids).loss.item(), rel=1e-4)


@pytest.mark.parametrize(
    "rope", [("default", ()), ("linear", (4.0,)), ("llama3", (8.0, 1.0, 4.0, 64))]
)
def test_other_llamas(rope, tmp_path):
    saved_model(tmp_path / "model", rope_type=rope[0], rope_settings=rope[1])
    assert_same_model(tmp_path / "model")


def test_a_model_from_scratch(cli):
    cli("train", *TINY, "--steps", 5, "--out", "run")
    assert_same_model(Path("run/model"))


def test_a_chat_fine_tune(cli):
    messages = chat("Hello", "Hi there.") + chat("Who?", "Me!")
    ours = Tokenizer(Description.read(INSTRUCT))
    ids, counted, _ = ours.encode_chat(messages)
    assert ids.tolist() == theirs(INSTRUCT)[1].apply_chat_template(messages, return_dict=False)
    assert ours.decode(ids[counted]) == "Hi there.<|im_end|>Me!<|im_end|>"

    def parquet(name, numbers):
        pairs = [(f"What follows {i}?", f"Arr, {i + 1}!") for i in numbers]
        turns = [[{"from": "human", "value": q}, {"from": "gpt", "value": a}] for q, a in pairs]
        pyarrow.parquet.write_table(pyarrow.table({"conversations": turns}), name)
        return name

    data = parquet("a.parquet", range(32)), "--validation", parquet("b.parquet", range(40, 44))
    options = "--context", 64, "--epochs", 1, "--batch-size", 4, "--out", "run"
    cli("train", *data, "--from", INSTRUCT, *options)
    assert metrics("run", "val_loss")[-1] < metrics("run", "initial_val_loss")[0] / 2
    assert_same_model(Path("run/model"))
    network, tokenizer = theirs("run/model")
    assert ids.tolist() == tokenizer.apply_chat_template(messages, return_dict=False)
    question = chat("What follows 70?", "")[:1]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    assert "Arr" in tokenizer.decode(network.generate(**prompt, max_new_tokens=10)[0])
