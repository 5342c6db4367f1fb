"""What the trainer asks of the machine: its faster precision, and its memory."""

import contextlib
import ctypes
import gc
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil

from accumax.slm import processes

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def faster_precision() -> str:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        flags = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
        native = "avx512_bf16" in flags or "amx_bf16" in flags
    else:
        native = device.platform == "tpu" or _has_bfloat16(
            getattr(device, "compute_capability", "")
        )
    native = all(processes.of_all(native))
    return "bfloat16" if native else "float32"


def is_accelerated() -> bool:
    return jax.local_devices()[0].platform != "cpu"


def compiler_options() -> dict[str, Any]:
    """XLA's own kernels would use half of an AVX-512 register. Other CPUs ignore the wish."""
    return {} if is_accelerated() else {"xla_cpu_prefer_vector_width": 512}


def has_fused_attention(head_size: int) -> bool:
    """cuDNN's, for bfloat16. Only NVIDIA's GPUs give a number as their capability."""
    capability = getattr(jax.local_devices()[0], "compute_capability", "")
    is_able = capability[:1].isdigit() and _has_bfloat16(capability)
    return is_able and head_size <= 128 and head_size % 8 == 0


def _has_bfloat16(capability: str) -> bool:
    """NVIDIA's GPUs give a number such as "8.6", and AMD's a name such as "gfx942"."""
    if number := re.match(r"(\d+)\.", capability):
        return int(number[1]) >= 8
    return bool(re.match("gfx(90a|9[45]|1[12])", capability))  # From MI200 and RDNA 3 on.


def host_bytes() -> int:
    """The most memory that this process could ever have, with swap and in its container."""
    limits = [psutil.virtual_memory().total]
    for path in _limit_files():
        with contextlib.suppress(OSError, ValueError):  # No limit is spelled "max".
            limits.append(int(path.read_text()))
    return min(limits) + psutil.swap_memory().total


def _limit_files() -> Iterator[Path]:
    """Of the process's control groups and all above them. Slurm and systemd limit inner ones."""
    memberships = _MEMBERSHIPS.read_text() if _MEMBERSHIPS.exists() else ""
    for controllers, name in re.findall(r"(?m)^\d+:([^:]*):/(.*)", memberships):
        for group in (Path(name), *Path(name).parents):
            if not controllers:  # Version 2 has one tree for all of them.
                yield _CGROUPS / group / "memory.max"
            elif "memory" in controllers.split(","):
                yield _CGROUPS / "memory" / group / "memory.limit_in_bytes"


def device_bytes(devices: int) -> int:
    """The most memory that each of `devices` could have. Those of a CPU share the host's."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return min(processes.of_all(limit or host_bytes() // own_devices(devices)))


def own_devices(devices: int) -> int:
    """How many of a run's `devices` this process has."""
    return min(devices, jax.local_device_count())


def host() -> jax.Device | None:
    """This process's CPU, unless JAX was told to leave that out."""
    with contextlib.suppress(RuntimeError):
        return jax.local_devices(backend="cpu")[0]
    return None


def release_memory() -> None:
    """Hands freed memory back to the system. glibc would keep some hundred MB after compiling."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def peak_bytes() -> int:
    """The largest that this process has been, or 0 where the system does not say."""
    status = Path("/proc/self/status").read_bytes() if sys.platform == "linux" else b""
    peak = re.search(rb"VmHWM:\s*(\d+)", status)
    return 1024 * int(peak[1]) if peak else 0


def resident_bytes() -> int:
    gc.collect()
    release_memory()
    return psutil.Process().memory_info().rss
