"""Finding a Hugging Face model, and all of it but its weights."""

import contextlib
import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

import huggingface_hub
import huggingface_hub.utils

from accumax.slm.config import Config
from accumax.slm.errors import UserError

ADAPTER_CONFIG, GENERATION = "adapter_config.json", "generation_config.json"
# All of a model but its weights.
_DESCRIPTION = (
    "config.json",
    GENERATION,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)


@dataclasses.dataclass(frozen=True)
class Description:
    """A model's configuration and tokenizer files, by name."""

    files: dict[str, Any]  # Each is text or bytes.

    @classmethod
    def read(cls, model: str | Path) -> "Description":
        if is_adapter(model):
            raise UserError(
                f"{model} holds only an adapter. Merge it into its base first: accumax export "
                f"{model} OUT --dtype float32"
            )
        description = cls(_files_in(model_folder(model, _DESCRIPTION)))
        for name in ("config.json", "tokenizer.json"):
            if name not in description.files:
                raise UserError(
                    f"{model} has no {name}. Give a Hugging Face model's name or folder."
                )
            _ = description.config  # Refuses a wrong architecture before anything else.
        return description

    def overlaid(self, folder: Path) -> "Description":
        """With any files that an adapter's folder brings. A tokenizer is replaced as a whole."""
        own = {name: file for name, file in _files_in(folder).items() if name != "config.json"}
        kept = ("config.json", GENERATION) if "tokenizer.json" in own else self.files
        return Description({name: f for name, f in self.files.items() if name in kept} | own)

    def write(self, folder: Path) -> None:
        for name in self.files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self.content(name))

    def content(self, name: str) -> bytes:
        content = self.files[name]
        return content.encode() if isinstance(content, str) else content

    def json(self, name: str) -> dict[str, Any]:
        try:
            value = json.loads(self.files.get(name, "{}"))
        except ValueError as error:
            raise UserError(f"The model's {name} is not valid JSON: {error}.") from error
        if not isinstance(value, dict):
            raise UserError(f"The model's {name} is not a JSON object. Fetch the model again.")
        return value

    def stopping_at(self, tokens: set[int]) -> "Description":
        """With `tokens` among those at which transformers' `generate` stops."""
        special = {k: v for k, v in self.json("config.json").items() if k.endswith("_token_id")}
        settings = self.json(GENERATION) or special
        settings.pop("_from_model_config", None)  # Or transformers may go back to config.json.
        settings["eos_token_id"] = self.stops + sorted(tokens - set(self.stops))
        return Description(self.files | {GENERATION: json.dumps(settings, indent=2)})

    @property
    def stops(self) -> list[int]:
        """As `generate` does, it reads config.json only where the other file does not say."""
        found = (self.json(name).get("eos_token_id") for name in (GENERATION, "config.json"))
        stops: Any = next((ids for ids in found if ids is not None), [])
        return stops if isinstance(stops, list) else [stops]

    @property
    def config(self) -> Config:
        return Config.from_json(self.json("config.json"))


def is_adapter(model: str | Path) -> bool:
    return Path(model, ADAPTER_CONFIG).is_file() and not Path(model, "config.json").exists()


def _files_in(folder: Path) -> dict[str, Any]:
    paths = (path for pattern in _DESCRIPTION for path in sorted(folder.glob(pattern)))
    return {path.relative_to(folder).as_posix(): _read(path) for path in paths}


def _read(path: Path) -> str | bytes:
    try:
        return path.read_bytes() if path.suffix == ".model" else path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Fetch or save it again.") from error


def model_folder(model: str | Path, patterns: tuple[str, ...]) -> Path:
    """`model` as a folder, a run folder, or a name whose files match `patterns`."""
    path = Path(model)
    if (path / "run.json").exists():
        if not (path / "model").exists():
            raise UserError(f"{path} has no model yet. Finish it: accumax train --resume {path}")
        return path / "model"
    if path.is_dir():
        return path
    if path.exists() or path.is_absolute() or str(model).startswith(".") or len(path.parts) > 2:
        raise UserError(f"{model} is not a folder. Give a Hugging Face model's name or folder.")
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
