"""A folder of LoRA adapters in peft's format: writing it, and reading it onto its base."""

import json
import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from accumax.slm import lora, weights
from accumax.slm.catalog import WEIGHTS, Role, weights_of
from accumax.slm.config import Config
from accumax.slm.description import ADAPTER_CONFIG, GENERATION, Description, model_folder
from accumax.slm.errors import UserError
from accumax.slm.model import Adapter, Llama

_TENSORS, _BASE = "adapter_model.safetensors", "base_model_name_or_path"
# Settings that would change the computation, with the values that are implemented. Most of peft's
# other variants bring tensors of their own, and are refused for those.
_FIXED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # Others change the base.
    "alpha_pattern": ({}, None),
    "layer_replication": (None,),
    "alora_invocation_tokens": (None,),
    "use_qalora": (False, None),
}
_REMEDY = "Merge it into its base with peft's merge_and_unload, and give that model."


def _tensors(name: str, letter: str, config: Config) -> list[str]:
    """peft's names for one half of the pair beside the weight `name`, in each layer."""
    modules = (tensor.removesuffix(".weight") for tensor in WEIGHTS[name].tensors(config))
    return [f"base_model.model.{module}.lora_{letter}.weight" for module in modules]


def save(llama: Llama, base: str, description: Description, folder: Path) -> None:
    """Writes the adapters of `llama`, whose other weights are those of the model `base`."""
    tensors: dict[str, np.ndarray] = {}
    for name, adapter in llama.layers.adapters.items():
        for letter, stacked in (("A", adapter.a), ("B", adapter.b)):
            matrices = np.asarray(stacked.get_value())
            tensors |= zip(_tensors(name, letter, llama.config), matrices, strict=True)
    rank = adapter.a.shape[1]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        # peft does not know that a run's folder stands for the model in it.
        _BASE: str(model_folder(base, ())) if Path(base).is_dir() else base,
        "target_modules": sorted(llama.layers.adapters),
        "r": rank,
        "lora_alpha": rank,  # peft scales the pair's product by alpha / r, and we by 1.
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    files = {name: file for name, file in description.files.items() if name == GENERATION}
    with weights.whole_folder(folder) as partial:
        Description(files | {ADAPTER_CONFIG: json.dumps(config, indent=2)}).write(partial)
        base_digest = str(lora.digest(lora.split(llama)[2]))
        weights.write_tensors(tensors, partial / _TENSORS, base_digest=base_digest)


class Saved:
    """An adapter's folder, whoever wrote it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / ADAPTER_CONFIG
        try:
            settings = json.loads(self._file.read_text("utf-8-sig"))
            self._base, self._rank = str(settings[_BASE]), int(settings["r"])
            divisor = math.sqrt(self._rank) if settings.get("use_rslora") else self._rank
            self._scale = settings["lora_alpha"] / divisor
        except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
            raise UserError(
                f"{self._file} is damaged or is not LoRA's ({error!r}). Fetch or save it again."
            ) from error
        for name, values in _FIXED.items():
            if settings.get(name, values[0]) not in values:
                raise UserError(
                    f"{folder}'s {name}={settings[name]!r} is not implemented. {_REMEDY}"
                )

    @property
    def description(self) -> Description:
        try:
            return Description.read(self._base).overlaid(self._folder)
        except UserError as error:
            raise UserError(f"{error} It is the {_BASE} in {self._file}.") from error

    def load(self, config: Config, *, widen: bool) -> Llama:
        """The base with the adapters on it. `widen` makes its weights float32."""
        with weights.open_tensors(self._folder / _TENSORS) as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            trained_on = (file.metadata() or {}).get("base_digest")
        llama = weights.Stored(self._base, config).load(widen=False)
        if trained_on and trained_on != lora.digest(lora.split(llama)[1]):
            raise UserError(
                f"The weights of {self._base} have changed since {self._folder} was trained on "
                f"them. Put the place of the earlier ones in {self._file}, as its {_BASE}."
            )
        for name, weight in weights_of(config).items():
            is_adapted = tensors.keys() & _tensors(name, "A", config)
            if weight.role is Role.MATRIX and is_adapted:
                _, outputs, inputs = weight.shape(config)
                a = self._take(tensors, _tensors(name, "A", config), (self._rank, inputs))
                b = self._take(tensors, _tensors(name, "B", config), (outputs, self._rank))
                llama.layers.adapters[name] = Adapter(a, self._scale * b)
        if tensors or not llama.layers.adapters:
            found = next(iter(tensors), "no weight")
            raise UserError(f"{self._folder} has {found}, which is not plain LoRA's. {_REMEDY}")
        return jax.tree.map(lambda w: w.astype(jnp.float32), llama) if widen else llama

    def _take(self, tensors: dict[str, Any], names: list[str], shape: tuple[int, int]) -> jax.Array:
        """Removes them from `tensors`, and stacks them. A layer with no adapter gets zeros."""
        layers = [tensors.pop(name, np.zeros(shape)) for name in names]
        for name, layer in zip(names, layers, strict=True):
            if layer.shape != shape:
                raise UserError(
                    f"{name} in {self._folder} has shape {layer.shape}, not {shape}. Check the "
                    f"rank and the {_BASE} in {self._file}."
                )
        return jnp.asarray(np.stack([layer.astype(np.float32) for layer in layers]))
