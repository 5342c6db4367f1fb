"""Which models load, from which files, and what is refused."""

import json

import chex
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file
from slm_support import saved_model

from accumax.slm import weights
from accumax.slm.config import Config
from accumax.slm.description import Description
from accumax.slm.errors import UserError

INDEX, TABLE, HEAD = "model.safetensors.index.json", "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "model"


def load(folder):
    return weights.load_model(folder, Description.read(folder).config)


def assert_loads_as(folder, llama):
    chex.assert_trees_all_equal(nnx.state(load(folder)), nnx.state(llama))


def edit_config(folder, change):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))


def take_tensors(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    return tensors


def write_shards(folder, tensors):
    files = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True, "rope_type": "llama3", "rope_settings": (8.0, 1.0, 4.0, 64)},
        {"attention_bias": True, "mlp_bias": True},
        {"model_type": "qwen2"},
        {"model_type": "qwen3"},
    ],
)
def test_a_saved_model_loads_unchanged(changes, folder):
    llama = saved_model(folder, **changes)
    assert Description.read(folder).config == llama.config
    assert_loads_as(folder, llama)
    modes = {(folder / name).stat().st_mode for name in ("config.json", "model.safetensors")}
    assert len(modes) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"attention_dropout": 0.1},
        {"sliding_window": 8},
        {"hidden_act": "swish"},
        {"architectures": ["LLaMAForCausalLM"], "pretraining_tp": 2},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}},
        {"partial_rotary_factor": None, "mlp_bias": None},
    ],
)
def test_settings_that_change_no_output_are_accepted(change, folder):
    llama = saved_model(folder)
    edit_config(folder, change)
    assert_loads_as(folder, llama)
    np.testing.assert_array_equal(load(folder).config.frequencies(), llama.config.frequencies())
    assert load(folder).config.max_position_embeddings == llama.config.max_position_embeddings


@pytest.mark.parametrize(
    ("change", "positions"),
    [
        ({"use_sliding_window": False, "max_window_layers": 0}, 2048),
        ({"max_window_layers": 2}, 2048),
        ({"max_window_layers": 1}, 64),
        ({"max_window_layers": 0, "sliding_window": None}, 2048),
        ({"layer_types": ["full_attention", "sliding_attention"]}, 64),
    ],
)
def test_a_sliding_window_in_use_becomes_the_limit(change, positions):
    plain = Config(8, 8, 8, 2, 1, 1, 8, model_type="qwen2").to_json()
    window = {"use_sliding_window": True, "sliding_window": 64}
    assert Config.from_json(plain | window | change).max_position_embeddings == positions


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"architectures": ["LlamaForTokenClassification"]}, "TokenClassification"),
        ({"attention_bias": True}, "q_proj.bias"),
        ({"num_hidden_layers": 3}, "layers.2"),
        ({"num_hidden_layers": 1}, "layers.1"),
        ({"tie_word_embeddings": True}, "lm_head"),
        ({"intermediate_size": 64}, "shape"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"num_key_value_heads": 3}, "divides"),
        ({"rope_scaling": "linear"}, "damaged"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, named, folder):
    saved_model(folder)
    edit_config(folder, change)
    with pytest.raises(UserError, match=named):
        load(folder)


@pytest.mark.parametrize("kind", ["only the head", "both", "no prefix"])
def test_the_ways_to_store_a_tied_model(kind, folder):
    llama, tensors = saved_model(folder, tie_word_embeddings=True), take_tensors(folder)
    if kind == "no prefix":
        tensors = {name.removeprefix("model."): x for name, x in tensors.items()}
    else:
        tensors[HEAD] = tensors[TABLE] if kind == "both" else tensors.pop(TABLE)
    save_file(tensors, folder / "model.safetensors")
    assert_loads_as(folder, llama)


def test_only_the_files_that_transformers_would_load_are_read(folder):
    llama, real = saved_model(folder), take_tensors(folder)
    stale = {name: x + 1 for name, x in real.items()}
    for name in ("model_old", "model-00003-of-00003"):
        save_file(stale, folder / f"{name}.safetensors")
    with pytest.raises(UserError, match=f"no model.safetensors or {INDEX}"):
        load(folder)

    write_shards(folder, real)
    assert_loads_as(folder, llama)

    write_shards(folder, stale)
    save_file(real, folder / "model.safetensors")
    assert_loads_as(folder, llama)

    (folder / "model.safetensors").rename(folder / "named.safetensors")
    edit_config(folder, {"transformers_weights": "named.safetensors"})
    assert_loads_as(folder, llama)
    weights.save_model(llama, Description.read(folder), folder.with_name("again"))
    assert_loads_as(folder.with_name("again"), llama)


@pytest.mark.parametrize(
    ("file", "content", "named"),
    [
        ("model-00002-of-00002.safetensors", None, "00002-of-00002.* missing"),
        ("model-00002-of-00002.safetensors", "cut", "00002-of-00002.* damaged"),
        (INDEX, "{", "index.json is damaged"),
        (INDEX, '{"weight_map": {"a": "../other.safetensors"}}', "outside"),
    ],
)
def test_damaged_shards_are_named(file, content, named, folder):
    saved_model(folder)
    write_shards(folder, take_tensors(folder))
    (folder / file).unlink()
    if content:
        (folder / file).write_text(content)
    with pytest.raises(UserError, match=named):
        load(folder)


def test_weights_are_widened_or_kept_as_stored(folder):
    llama = saved_model(folder)
    tensors = {name: x.astype(jnp.bfloat16) for name, x in take_tensors(folder).items()}
    write_shards(folder, tensors)
    stored = weights.Stored(folder, llama.config)
    for widen, dtype in ((True, jnp.float32), (False, jnp.bfloat16)):
        wanted = llama.head.astype(jnp.bfloat16).astype(dtype)
        np.testing.assert_array_equal(stored.load(widen=widen).head, wanted, strict=True)
    write_shards(folder, tensors | {HEAD: tensors[HEAD].astype(np.int8)})
    with pytest.raises(UserError, match="quantized"):
        load(folder)
