"""Small random models against transformers and peft: `pytest -m hub`. Needs PyTorch and peft."""

import jax
import numpy as np
import pytest
from slm_support import adapted, saved_model

from accumax.slm import adapters, weights
from accumax.slm.catalog import weights_of
from accumax.slm.config import Config
from accumax.slm.description import Description
from accumax.slm.model import Compute

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("default")]
TOKENS = np.random.default_rng(0).integers(0, 259, (2, 150))


def theirs(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def assert_same_logits(network, llama):
    import torch

    wanted = network(torch.tensor(TOKENS)).logits.detach()
    np.testing.assert_allclose(llama(TOKENS), wanted, atol=2e-4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "attention_dropout": 0.1}),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}, "hidden_act": "swish"}),
        ("qwen2", {"tie_word_embeddings": True, "rope_theta": 1e6}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 150, "max_window_layers": 1}),
        ("qwen3", {"tie_word_embeddings": True, "head_dim": 16}),
        ("qwen3", {"attention_bias": True}),
    ],
)
def test_logits_and_gradients_of_a_model_that_transformers_saved(family, changes, tmp_path):
    import torch
    import transformers

    sizes = {"vocab_size": 259, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, **changes)
    torch.manual_seed(0)
    network = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in network.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    network.save_pretrained(tmp_path, max_shard_size="50kB")
    llama = weights.load_model(tmp_path, Config.from_json(config.to_dict()))
    assert_same_logits(network, llama)

    network(torch.tensor(TOKENS), labels=torch.tensor(TOKENS)).loss.backward()
    grads = jax.grad(lambda m: m.token_losses(TOKENS[:, :-1], TOKENS[:, 1:], Compute()).mean())(
        llama
    )
    for name, weight in weights_of(llama.config).items():
        wanted = np.stack([network.get_parameter(t).grad for t in weight.tensors(llama.config)])
        assert np.linalg.norm(grads.weight(name) - wanted.squeeze()) < 1e-4 * np.linalg.norm(wanted)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_peft_loads_the_adapter_and_transformers_the_merged_model(family, tmp_path, monkeypatch):
    import peft

    monkeypatch.setattr(weights, "_MERGED_SHARD_BYTES", 40_000)
    llama = adapted(saved_model(base := tmp_path / "base", model_type=family))
    adapters.save(llama, str(base), Description.read(base), tmp_path / "adapter")
    weights.save_model(llama, Description.read(base), tmp_path / "merged")
    assert_same_logits(peft.PeftModel.from_pretrained(theirs(base), tmp_path / "adapter"), llama)
    assert_same_logits(theirs(tmp_path / "merged"), llama)


@pytest.mark.parametrize("options", [{}, {"use_rslora": True, "layers_to_transform": [1]}])
def test_an_adapter_that_peft_saved_computes_the_same(options, tmp_path):
    import peft

    config = saved_model(base := tmp_path / "base").config
    settings = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **options)
    network = peft.get_peft_model(theirs(str(base)), settings)
    network.save_pretrained(tmp_path / "adapter")
    assert_same_logits(network, adapters.Saved(tmp_path / "adapter").load(config, widen=True))


def test_peft_finds_a_base_that_is_a_run(tmp_path):
    import peft

    (run := tmp_path / "run").mkdir()
    (run / "run.json").touch()
    llama = adapted(saved_model(run / "model"))
    adapters.save(llama, str(run), Description.read(run), tmp_path / "adapter")
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"), llama)


def test_transformers_takes_the_exports_type_and_its_stops(tmp_path):
    llama = saved_model(base := tmp_path / "base")
    description = Description.read(base).stopping_at({7})
    weights.save_model(llama, description, tmp_path / "half", "bfloat16")
    network = theirs(tmp_path / "half")
    assert str(network.dtype) == "torch.bfloat16"
    assert network.generation_config.eos_token_id == [256, 258, 7]
    assert_same_logits(network.float(), weights.load_model(tmp_path / "half", llama.config))
