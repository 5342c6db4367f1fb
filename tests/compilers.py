"""Devices to compile for. An H100 needs `jax[cuda12]` and `JAX_PLATFORMS=cpu`, but no GPU."""

import importlib.util

import jax
from jax.experimental import topologies

HAS_GPU_COMPILER = any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13))

# The H100 SXM, with the figures that OpenXLA lists for it.
_H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84942979072,
    "memory_bandwidth": 3352320000000,
    "l2_cache_size": 52428800,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 49152,
    "shared_memory_per_block_optin": 232448,
    "shared_memory_per_core": 233472,
    "registers_per_block_limit": 65536,
    "registers_per_core_limit": 65536,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
}


def devices(compiler, count=1):
    """`count` devices of the compiler "cpu" or "h100". Nothing can run on the latter."""
    if compiler == "cpu":
        return jax.devices("cpu")[:count]
    fields = " ".join(f"{name}: {value}" for name, value in _H100.items())
    target = (
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        f"gpu_device_info {{ cuda_compute_capability {{ major: 9 }} {fields} }}"
    )
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=target, topology=f"1x1x{count}"
    ).devices


def placed(tree, sharding):
    """The shapes of `tree`, on a device or with a sharding."""
    if not isinstance(sharding, jax.sharding.Sharding):
        sharding = jax.sharding.make_single_device_sharding(sharding)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)
