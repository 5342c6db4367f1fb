"""Reading and writing a model's weights as Hugging Face stores them."""

import contextlib
import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx

from accumax.slm.config import Config
from accumax.slm.description import Description, model_folder
from accumax.slm.errors import UserError
from accumax.slm.model import Llama

_PREFIXES = {"embed_tokens": "model.", "norm": "model.", "lm_head": ""}


def _tensor_names(name: str, config: Config) -> list[str]:
    """The tensors that make up one of our weights: one, or one per layer."""
    if name in _PREFIXES:
        return [f"{_PREFIXES[name]}{name}.weight"]
    block = "" if "norm" in name else "self_attn." if name[1] == "_" else "mlp."
    return [f"model.layers.{i}.{block}{name}.weight" for i in range(config.num_hidden_layers)]


def load_model(model: str | Path, config: Config) -> Llama:
    """Reads the weights as float32, one tensor at a time."""
    folder = model_folder(model, ("model*.safetensors", "model.safetensors.index.json"))
    with contextlib.ExitStack() as stack:
        try:
            paths = sorted(folder.glob("model*.safetensors"))
            files = [stack.enter_context(safetensors.safe_open(path, "numpy")) for path in paths]
        except safetensors.SafetensorError as error:
            raise UserError(
                f"The weights of {model} are damaged ({error}). Fetch them again."
            ) from error
        unread = {tensor: file for file in files for tensor in file.keys()}  # noqa: SIM118

        def init(name: str, shape: tuple[int, ...]) -> jax.Array:
            weight = np.empty(shape, np.float32)
            slots = weight[None] if name in _PREFIXES else weight
            for slot, tensor in zip(slots, _tensor_names(name, config), strict=True):
                if tensor not in unread:
                    raise UserError(
                        f"{model} has no {tensor} in model*.safetensors, the only format read."
                    )
                value = unread.pop(tensor).get_tensor(tensor)
                if value.shape != slot.shape:
                    raise UserError(
                        f"{tensor} in {model} has shape {value.shape}, but its config.json "
                        f"implies {slot.shape}."
                    )
                slot[...] = value
            return jnp.asarray(weight)

        llama = Llama(config, init)
        for tensor, file in unread.items():
            copy = tensor == "lm_head.weight" and np.array_equal(
                file.get_tensor(tensor), llama.head
            )
            if not copy and not tensor.endswith("rotary_emb.inv_freq"):
                raise UserError(f"{model} has the weight {tensor}, which its Llama does not use.")
    return llama


def save_model(llama: Llama, description: Description, folder: Path) -> None:
    """Writes a complete folder, or none. Float32, since bfloat16 would erase a short fine-tune."""
    tensors: dict[str, np.ndarray] = {}
    for path, variable in nnx.to_flat_state(nnx.state(llama)):
        name, weight = str(path[-1]), np.asarray(variable.get_value())
        parts = weight[None] if name in _PREFIXES else weight
        tensors.update(zip(_tensor_names(name, llama.config), parts, strict=True))
    config = description.json("config.json") | {"dtype": "float32", "torch_dtype": "float32"}

    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    Description(description.files | {"config.json": json.dumps(config, indent=2)}).write(partial)
    try:
        safetensors.numpy.save_file(tensors, partial / "model.safetensors", {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    shutil.copymode(partial / "config.json", partial / "model.safetensors")
    partial.rename(folder)
