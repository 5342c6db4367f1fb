"""Reading and writing a model's weights as Hugging Face stores them."""

import contextlib
import glob
import json
import math
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from accumax.slm import storage
from accumax.slm.catalog import WEIGHTS, weights_of
from accumax.slm.config import Config
from accumax.slm.description import Description, model_folder
from accumax.slm.errors import UserError, raise_if_the_machines
from accumax.slm.model import Llama

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {"F64": jnp.float32, "F32": jnp.float32, "F16": jnp.float16, "BF16": jnp.bfloat16}
_TABLE, _HEAD = WEIGHTS["embed_tokens"].tensor, WEIGHTS["lm_head"].tensor
# A merged model is made a shard at a time, so this bounds the memory that saving it takes.
_MERGED_SHARD_BYTES = 200 * 10**6

Put = Callable[[str, np.ndarray], jax.Array]


def _files(model: str | Path) -> list[Path]:
    """The files that transformers would load. Any others in the folder may be stale."""

    def fetch(*names: str) -> list[Path]:
        folder = model_folder(model, tuple(map(glob.escape, names)))
        return [folder / name for name in names]

    def names_in(path: Path, key: str) -> list[str]:
        try:
            found = json.loads(path.read_text("utf-8-sig")).get(key) or {}
            names = sorted(set(found.values())) if isinstance(found, dict) else [found]
            outside = any(Path(name).anchor or ".." in Path(name).parts for name in names)
        except (ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged ({error}). Fetch it again.") from error
        if outside:
            raise UserError(f"{path} names weights outside its folder. Move them into it.")
        return names

    wanted = names_in(fetch("config.json")[0], "transformers_weights") or [_SINGLE, _INDEX]
    path = next((path for name in wanted for path in fetch(name) if path.is_file()), None)
    if path is None:
        raise UserError(f"{model} has no {' or '.join(wanted)}. Save its weights as safetensors.")
    return fetch(*names_in(path, "weight_map")) if path.suffix == ".json" else [path]


def open_tensors(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "numpy")
    except (safetensors.SafetensorError, FileNotFoundError) as error:
        if path.is_file():
            path.open("rb").close()  # safetensors calls a file missing if it may not be read.
        raise_if_the_machines(error, f"Reading {path}")
        raise UserError(f"{path} is missing or damaged ({error}). Fetch it again.") from error


class Stored:
    """A model's weights on disk, checked against its `config` but not yet read."""

    def __init__(self, model: str | Path, config: Config) -> None:
        self.model, self.config = model, config
        self._places: dict[str, tuple[Path, str]] = {}
        self._kinds: dict[str, tuple[tuple[int, ...], str]] = {}
        for path in _files(model):
            with open_tensors(path) as file:
                for key in file.keys():  # noqa: SIM118
                    # A model that was saved without its output layer has no prefix.
                    tensor = key if key.startswith(("model.", "lm_head.")) else f"model.{key}"
                    header = file.get_slice(key)
                    self._places[tensor] = path, key
                    self._kinds[tensor] = tuple(header.get_shape()), header.get_dtype()
        if config.tie_word_embeddings and _HEAD in self._places:
            self._tie()
        self._check()

    def _tie(self) -> None:
        """A tied checkpoint may hold its one table under either name, or under both."""
        if _TABLE in self._places and not np.array_equal(self._read(_TABLE), self._read(_HEAD)):
            raise UserError(
                f"{self.model} has an lm_head that differs from its embeddings, but its "
                "config.json ties them. Set tie_word_embeddings to false."
            )
        self._places[_TABLE], self._kinds[_TABLE] = self._places.pop(_HEAD), self._kinds.pop(_HEAD)

    def _check(self) -> None:
        unused = dict(self._kinds)
        mismatch = "Its config.json and its weights do not belong together; fetch both again."
        for weight in weights_of(self.config).values():
            wanted = weight.shape(self.config)[weight.in_layers :]
            for tensor in weight.tensors(self.config):
                if tensor not in unused:
                    raise UserError(f"{self.model} has no weight {tensor}. {mismatch}")
                shape, dtype = unused.pop(tensor)
                if shape != wanted:
                    raise UserError(
                        f"{tensor} in {self.model} has shape {shape}, not {wanted}. {mismatch}"
                    )
                if dtype not in _DTYPES:
                    raise UserError(
                        f"{tensor} in {self.model} is stored as {dtype}. "
                        "Choose a model that is not quantized."
                    )
        for tensor in unused:
            if not tensor.endswith("rotary_emb.inv_freq"):
                raise UserError(f"{self.model} has the unused weight {tensor}. {mismatch}")

    def _read(self, tensor: str) -> np.ndarray:
        # Opened for each tensor, since the pages read from an open file count as our memory.
        path, key = self._places[tensor]
        with open_tensors(path) as file:
            return file.get_tensor(key)

    def dtype(self, name: str) -> Any:
        """The narrowest type that holds the weight `name` as it is stored."""
        tensors = WEIGHTS[name].tensors(self.config)
        return jnp.result_type(*(_DTYPES[self._kinds[tensor][1]] for tensor in tensors))

    def load(self, *, widen: bool = True, put: Put = lambda _, x: jax.device_put(x)) -> Llama:
        """Reads the model one tensor at a time: as float32 if `widen`, or else as it is stored.

        `put(name, weight)` sends a weight to its devices.
        """

        def init(name: str, shape: tuple[int, ...]) -> jax.Array:
            weight = np.empty(shape, np.float32 if widen else self.dtype(name))
            slots = weight if WEIGHTS[name].in_layers else weight[None]
            for slot, tensor in zip(slots, WEIGHTS[name].tensors(self.config), strict=True):
                slot[...] = self._read(tensor)
            return put(name, weight).block_until_ready()

        return Llama(self.config, init)


def load_model(model: str | Path, config: Config) -> Llama:
    """The model in a folder or on the Hub, in float32."""
    return Stored(model, config).load()


@contextlib.contextmanager
def whole_folder(folder: Path) -> Iterator[Path]:
    """A folder to write in, which gets the name `folder` only once it is complete."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    yield partial
    partial.rename(folder)


def write_tensors(tensors: dict[str, np.ndarray], path: Path, **metadata: str) -> None:
    # safetensors writes an array's memory as it lies, whatever its strides.
    tensors = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
    path.touch()
    mode = path.stat().st_mode  # safetensors would leave the file readable by its owner alone.
    try:
        safetensors.numpy.save_file(tensors, path, {"format": "pt"} | metadata)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)


def save_model(
    llama: Llama, description: Description, folder: Path, dtype: str = "float32"
) -> None:
    """Writes the model with any adapters merged in.

    For bfloat16 it dithers the weights: rounding to nearest can erase much of a fine-tune.
    """
    config, adapters = llama.config, llama.layers.adapters
    table = weights_of(config)
    places = {
        tensor: (name, layer)
        for name, weight in table.items()
        for layer, tensor in enumerate(weight.tensors(config))
    }

    def value(name: str, layer: int) -> np.ndarray:
        whole = np.asarray(llama.weight(name))
        part = np.asarray(whole[layer] if table[name].in_layers else whole, np.float32)
        if name in adapters:
            a, b = (np.asarray(x.get_value())[layer] for x in (adapters[name].a, adapters[name].b))
            part = part + b @ a
        return part if dtype == "float32" else np.asarray(storage.dithered(part))

    def size(place: tuple[str, int]) -> int:
        weight = table[place[0]]
        return jnp.dtype(dtype).itemsize * math.prod(weight.shape(config)[weight.in_layers :])

    limit = _MERGED_SHARD_BYTES if adapters else sum(map(size, places.values()))
    shards = huggingface_hub.split_state_dict_into_shards_factory(
        places,
        get_storage_size=size,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=limit,
    )
    settings = description.json("config.json") | {"dtype": dtype, "torch_dtype": dtype}
    settings["architectures"] = [config.architecture]
    settings.pop("transformers_weights", None)
    files = description.files | {"config.json": json.dumps(settings, indent=2)}
    with whole_folder(folder) as partial:
        Description(files).write(partial)
        for file, tensors in shards.filename_to_tensors.items():
            write_tensors({tensor: value(*places[tensor]) for tensor in tensors}, partial / file)
        if shards.is_sharded:
            index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
            (partial / _INDEX).write_text(json.dumps(index, indent=2), "utf-8")
