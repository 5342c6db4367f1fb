"""What the trainer asks of the machine: its faster precision, and its memory."""

import ctypes
import gc
import platform
import sys
from pathlib import Path

import jax
import psutil


def faster_precision(width: int) -> str:
    device = jax.devices()[0]
    if device.platform == "cpu":
        flags = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
        native = "avx512_bf16" in flags or "amx_bf16" in flags
        # On older JAX, a narrow model loses more to the casts than it gains on the products.
        native &= width >= 512 or jax.__version_info__ >= (0, 11, 2)
    else:
        native = device.platform == "tpu" or float(getattr(device, "compute_capability", 0)) >= 8
    return "bfloat16" if native else "float32"


def release_memory() -> None:
    """Hands freed memory back to the system. glibc would keep some hundred MB after compiling."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def resident_bytes() -> int:
    gc.collect()
    release_memory()
    return psutil.Process().memory_info().rss
