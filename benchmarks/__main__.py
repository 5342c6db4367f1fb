"""accumax beside its peers: `python -m benchmarks [SECTION ...]`. Prints Markdown tables."""

import argparse
import importlib
import os
import platform

import jax
import optax

# Each is imported when it runs, so that the library's sections need no Flax.
SECTIONS = {
    "memory": "memory.steps_on_one_device",
    "precisions": "memory.precisions",
    "storage": "storage.held_and_moved",
    "8b": "storage.eight_billion",
    "drift": "storage.drift",
    "storage-time": "storage.time",
    "frameworks": "wide.frameworks",
    "sharded": "memory.sharded",
    "streaming": "library.streaming",
    "window": "library.window",
    "gradients": "library.gradients",
    "coupled": "library.coupled",
    "wide-streaming": "wide.streaming",
    "wide-fused": "wide.fused",
    "leaves": "wide.leaves",
    "nnx": "wide.nnx_optimizer",
    "eager": "wide.eager",
    "precision": "trainer.precision",
    "trainer": "trainer.training",
    "chats": "trainer.chats",
    "long-chats": "trainer.long_chats",
    "lora": "trainer.lora",
    "long-contexts": "trainer.long_contexts",
    "compact-adamw": "trainer.compact",
    "prime-vocabulary": "trainer.prime_vocabulary",
    "inference": "trainer.inference",
    "trainer-h100": "accelerator.steps",
    "gpu-window": "gpu.window",
    "gpu-trainer": "gpu.text",
    "gpu-chats": "gpu.chats",
    "gpu-8b": "gpu.eight_billion",
    "packing": "accuracy.patterns",
    "packing-extremes": "accuracy.extremes",
    "packing-lm": "accuracy.language_model",
    "packing-optimizers": "accuracy.optimizers",
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
parser.add_argument("--torch-python", help="another Python, with torch, transformers and peft")
parser.add_argument("--rounds", type=int, help="of the trainer's runs")
parser.add_argument("--precision", choices=["float32", "bfloat16"], help="of the trainer's runs")
arguments = parser.parse_args()
if unknown := set(arguments.sections) - SECTIONS.keys():
    parser.error(f"no section is called {', '.join(unknown)}")

# JAX would take most of a GPU at once, and leave none to the trainer's and PyTorch's processes.
if any(SECTIONS[name].startswith("gpu.") for name in arguments.sections or SECTIONS):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
print(
    f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, Python {platform.python_version()}, "
    f"JAX {jax.__version__}, optax {optax.__version__}"
)
for name in arguments.sections or SECTIONS:
    file, function = SECTIONS[name].split(".")
    module = importlib.import_module(f"benchmarks.{file}")
    if file == "trainer":
        module.TORCH_PYTHON = arguments.torch_python or module.TORCH_PYTHON
        module.ROUNDS = arguments.rounds or module.ROUNDS
        module.PRECISION = arguments.precision
    print(f"\n## {name}\n\n{getattr(module, function).__doc__}\n")
    getattr(module, function)()
    jax.clear_caches()
