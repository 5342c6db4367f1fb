"""Hugging Face model folders: finding, reading and writing them."""

import contextlib
import dataclasses
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.utils
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from flax import nnx

from accumax.slm.config import Config
from accumax.slm.errors import UserError
from accumax.slm.model import Llama

# All of a model but its weights.
_DESCRIPTION = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_PREFIXES = {"embed_tokens": "model.", "norm": "model.", "lm_head": ""}


@dataclasses.dataclass(frozen=True)
class Description:
    """A model's configuration and tokenizer files, by name."""

    files: dict[str, str]

    @classmethod
    def read(cls, model: str | Path) -> "Description":
        folder = _folder(model, _DESCRIPTION)
        paths = [folder / name for name in _DESCRIPTION]
        description = cls({p.name: p.read_text("utf-8-sig") for p in paths if p.exists()})
        for name in ("config.json", "tokenizer.json"):
            if name not in description.files:
                raise UserError(
                    f"{model} has no {name}. Give a Hugging Face model's name or folder."
                )
            _ = description.config  # Refuses a wrong architecture before anything else.
        return description

    def write(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        for name, text in self.files.items():
            (folder / name).write_text(text, "utf-8")

    def json(self, name: str) -> dict[str, Any]:
        try:
            return json.loads(self.files.get(name, "{}"))
        except ValueError as error:
            raise UserError(f"The model's {name} is not valid JSON: {error}.") from error

    @property
    def config(self) -> Config:
        return Config.from_json(self.json("config.json"))


def _folder(model: str | Path, patterns: tuple[str, ...]) -> Path:
    """`model` as a folder, a run folder, or a name whose files match `patterns`."""
    path = Path(model)
    if (path / "run.json").exists():
        if not (path / "model").exists():
            raise UserError(f"{path} has no model yet. Finish it: accumax train --resume {path}")
        return path / "model"
    if path.is_dir():
        return path
    try:
        # Its bars would also appear for files that are cached, and ahead of a one-line error.
        quiet = patterns is _DESCRIPTION or not sys.stderr.isatty()
        with huggingface_hub.utils.disable_progress_bars() if quiet else contextlib.nullcontext():
            return Path(
                huggingface_hub.snapshot_download(str(model), allow_patterns=list(patterns))
            )
    except Exception as error:  # The client raises its own, its HTTP library's and Python's.
        raise UserError(
            f"{model} is not a folder, and fetching it from the Hugging Face Hub failed "
            f"({type(error).__name__}). Check the name, your access to it and the network."
        ) from error


def _tensor_names(name: str, config: Config) -> list[str]:
    """The tensors that make up one of our weights: one, or one per layer."""
    if name in _PREFIXES:
        return [f"{_PREFIXES[name]}{name}.weight"]
    block = "" if "norm" in name else "self_attn." if name[1] == "_" else "mlp."
    return [f"model.layers.{i}.{block}{name}.weight" for i in range(config.num_hidden_layers)]


def load_model(model: str | Path, config: Config) -> Llama:
    """Reads the weights as float32, one tensor at a time."""
    folder = _folder(model, ("model*.safetensors", "model.safetensors.index.json"))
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
