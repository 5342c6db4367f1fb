"""LoRA: small trainable pairs beside a frozen model's matrices."""

import hashlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from accumax.slm.catalog import Role, weights_of
from accumax.slm.model import Adapter, Llama
from accumax.slm.processes import on_host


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
        hasher.update(on_host(leaf).ravel().view(np.uint8).data)
    return hasher.hexdigest() if leaves else None
