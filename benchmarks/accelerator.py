"""The trainer's step, compiled for H100s and not run. Needs `jax[cuda12]` and the `train` extra."""

import dataclasses
from unittest import mock

import compilers
import jax

from accumax.slm.config import Config
from accumax.slm.train.engine import Engine, Workload
from accumax.slm.train.settings import Settings
from benchmarks import harness as h

SHAPES = {
    "SmolLM2-135M": dataclasses.replace(h.SMOLLM2, max_position_embeddings=8192),
    "SmolLM2-1.7B": Config(49152, 2048, 8192, 24, 32, 32, 64, 8192, tie_word_embeddings=True),
    "Llama 3 8B": Config(128256, 4096, 14336, 32, 32, 8, 128, 8192),
}


def steps():
    """GB on each H100, with 16 × 2,048 tokens an update for each."""
    if not compilers.HAS_GPU_COMPILER:
        return print("Skipped: install jax[cuda12], and set JAX_PLATFORMS=cpu.")
    h.header("Shape", "H100s", "Options", "GB on each")
    for shape, count, options in [
        ("SmolLM2-1.7B", 1, {"micro_batch_size": 4}),
        ("Llama 3 8B", 1, {"micro_batch_size": 1, "remat": True, "method": "compact-adamw"}),
        ("Llama 3 8B", 8, {"micro_batch_size": 1, "remat": True}),
        ("Llama 3 8B", 8, {"micro_batch_size": 4, "remat": True, "shard_weights": True}),
    ]:
        devices = mock.Mock(return_value=compilers.devices("h100", count))
        with mock.patch.multiple(
            jax, devices=devices, local_devices=devices, device_count=mock.Mock(return_value=count)
        ):
            settings = Settings.of(
                source=shape, context=2048, batch_size=16 * count, precision="bfloat16", **options
            )
            used = Engine(Workload(SHAPES[shape]), settings).step_bytes
        h.row(shape, count, options, f"{used / 1e9:.1f}")
