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

# All of a model but its weights.
_DESCRIPTION = (
    "config.json",
    "generation_config.json",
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
        folder = model_folder(model, _DESCRIPTION)
        paths = [path for pattern in _DESCRIPTION for path in sorted(folder.glob(pattern))]
        description = cls({p.relative_to(folder).as_posix(): _read(p) for p in paths})
        for name in ("config.json", "tokenizer.json"):
            if name not in description.files:
                raise UserError(
                    f"{model} has no {name}. Give a Hugging Face model's name or folder."
                )
            _ = description.config  # Refuses a wrong architecture before anything else.
        return description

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

    @property
    def config(self) -> Config:
        return Config.from_json(self.json("config.json"))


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
