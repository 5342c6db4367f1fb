"""LoRA: small trainable pairs beside a frozen model's matrices, and the adapter that peft loads."""

import hashlib
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from accumax.slm import weights
from accumax.slm.catalog import WEIGHTS, Role, weights_of
from accumax.slm.model import Adapter, Llama


def attach(llama: Llama, rank: int, seed: int) -> None:
    """Gives every linear layer an adapter. It starts as peft's does, and so changes nothing yet."""
    generator = np.random.default_rng(seed)
    for name, weight in weights_of(llama.config).items():
        if weight.role is Role.MATRIX:
            layers, outputs, inputs = weight.shape(llama.config)
            a = generator.uniform(-1, 1, (layers, rank, inputs)) / np.sqrt(inputs)
            b = np.zeros((layers, outputs, rank))
            llama.layers.adapters[name] = Adapter(*(jnp.asarray(x, jnp.float32) for x in (a, b)))


def split(llama: Llama) -> tuple[nnx.GraphDef[Llama], Any, Any]:
    """The graph, the weights to train and the frozen ones. With no adapter, none is frozen."""
    kind = nnx.LoRAParam if llama.layers.adapters else nnx.Param
    graph, trained, frozen = nnx.split(llama, kind, ...)  # type: ignore[misc]
    return graph, trained, frozen


def digest(frozen: Any) -> str | None:
    """Of the frozen weights, which no checkpoint holds. `None` if there are none."""
    leaves, hasher = jax.tree.leaves(frozen), hashlib.sha256()
    for leaf in leaves:
        hasher.update(np.asarray(leaf).ravel().view(np.uint8).data)
    return hasher.hexdigest() if leaves else None


def save_adapter(llama: Llama, base: str, folder: Path) -> None:
    """Writes the adapters in peft's format, for the model that is named `base`."""
    tensors = {}
    for name, adapter in llama.layers.adapters.items():
        for letter, stacked in (("A", adapter.a), ("B", adapter.b)):
            matrices = np.asarray(stacked.get_value())
            for tensor, matrix in zip(WEIGHTS[name].tensors(llama.config), matrices, strict=True):
                module = tensor.removesuffix(".weight")
                tensors[f"base_model.model.{module}.lora_{letter}.weight"] = matrix
    rank = adapter.a.shape[1]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "target_modules": sorted(llama.layers.adapters),
        "r": rank,
        "lora_alpha": rank,  # peft scales the pair's product by alpha / r, and we by 1.
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    with weights.whole_folder(folder) as partial:
        (partial / "adapter_config.json").write_text(json.dumps(config, indent=2), "utf-8")
        weights.write_tensors(tensors, partial / "adapter_model.safetensors")
