"""What `--resume` may change about a run, and whether its data is still the same."""

import dataclasses
import itertools
from pathlib import Path
from typing import Any

from accumax.slm.data.files import Source
from accumax.slm.data.tokenizer import is_bytes
from accumax.slm.errors import UserError
from accumax.slm.train.folder import Record, RunFolder
from accumax.slm.train.job import Job
from accumax.slm.train.settings import Settings, flag, given_options

LENGTHS = ("steps", "epochs")
# Those that would not make it another run. The files are for data that has moved.
_CHANGEABLE = (
    *LENGTHS,
    "learning_rate",
    "max_memory",
    "micro_batch_size",
    "checkpoint_every",
    "tensorboard",
)
_PLACES = ("files", "validation")


def check_changes(options: dict[str, Any]) -> dict[str, Any]:
    changes = given_options(options)
    if fixed := [name for name in changes if name not in _CHANGEABLE + _PLACES]:
        raise UserError(
            f"--resume takes {flag(fixed[0])} from the run, so leave it out. It can change "
            f"{', '.join(map(flag, _CHANGEABLE))}, and take the new place of data that has moved."
        )
    return changes


def differing(settings: Settings, changes: dict[str, Any]) -> dict[str, Any]:
    """Leaves out what the run has already, so that repeating a command changes nothing."""
    own = vars(settings) | {"learning_rate": settings.peak_rate}
    if settings.epochs is not None and settings.examples is None:
        del own["steps"]  # It was stopped before it had counted them.
    changes = {name: value for name, value in changes.items() if value != own.get(name)}
    if "learning_rate" in changes and not changes.keys() & LENGTHS:
        raise UserError("--resume takes a --learning-rate only with more --steps or --epochs.")
    return changes


def changed(folder: RunFolder, record: Record, done: int, changes: dict[str, Any]) -> Settings:
    """The settings with which the run goes on after update `done`."""
    settings = record.settings
    if "validation" in changes and not settings.validation:
        raise UserError(f"{folder.path} holds out its own examples, so leave out --validation.")
    places: dict[str, Any] = {n: tuple(map(folder.locate, getattr(settings, n))) for n in _PLACES}
    if settings.source and Path(settings.source).is_absolute():
        places["source"] = folder.locate(settings.source)
    if "max_memory" in changes:
        places |= {"micro_batch_size": None, "remat": False, "shard_weights": False}
    elif "micro_batch_size" in changes:
        places["max_memory"] = None
    if done < settings.start_step:  # The checkpoint from which it was made longer is gone too.
        taken = min(done * settings.batch_size, settings.start_example)
        settings = dataclasses.replace(
            settings, start_step=done, start_example=taken, examples=None
        )
    if changes.keys() & LENGTHS:
        # The rest of the run gets a schedule of its own, and takes up the data where it was left.
        taken = settings.position(done)
        places |= {"start_step": done, "start_example": taken, "epochs": None, "examples": None}
        if changes.get("steps", done + 1) <= done:
            raise UserError(
                f"{folder.path} has had {done} steps. Give --steps the new total, which is more."
            )
        places["steps"] = done + 1  # Until the data's size gives the number for --epochs.
    settings = dataclasses.replace(settings, **places | changes).with_absolute_paths()
    for name in settings.files + settings.validation:
        if not Path(name).exists():
            raise UserError(
                f"{name} does not exist. If the data has moved, give its new place: "
                f"accumax train FILES --resume {folder.path}"
            )
    if record.tokens and record.content is None:
        settings = _reading_of_format_1(settings)
    return settings


def _reading_of_format_1(settings: Settings) -> Settings:
    """Format 1 read a table as plain text, and of a record only its "messages" or its "text".

    Where today's rules refuse the data, the run goes on reading it as it did.
    """
    tables = (".csv", ".tsv")
    for columns, plain in itertools.product(((), ("messages", "text")), ((), tables)):
        try:
            for _ in Source(settings.files, columns, plain=plain).read():
                pass
        except UserError:
            continue
        return dataclasses.replace(settings, columns=columns, plain=plain)
    return settings


def check_data(folder: RunFolder, record: Record, job: Job, may_differ: bool) -> str | None:
    """Refuses data that has changed, unless it `may_differ`. Returns a line to print, if any."""
    settings, same_tokens = job.settings, record.tokens == job.corpus.token_digest
    if record.content is not None:
        same_data = record.content == job.content_digests
    else:
        # Format 1 knew only the tokens. A text's bytes are what they were, but any other tokens
        # may differ because of today's rules.
        is_text = all(Path(name).suffix.lower() in (".txt", ".md") for name in settings.files)
        same_data = same_tokens or not (is_text and is_bytes(job.description))
    names = ", ".join(settings.files + settings.validation) or "the text of this Python"
    if not same_data:
        # An earlier version misread some records, and only what it made of them is known.
        doubt = "" if record.settings.whole_answers else ", or an earlier accumax misread it"
        if may_differ:
            return f"The data has changed{doubt}: {names}. The run goes on with it as it is now."
        raise UserError(
            f"The data has changed since {folder.path} started{doubt}: {names}. Restore it, start "
            "a new run, or add --changed-data to go on with it as it is now."
        )
    if same_tokens:
        return None
    doubt = "" if record.content else ", or has changed"
    return (
        f"The data now tokenizes differently than when the run started{doubt}: {names}. The run "
        "goes on with the new tokens."
    )
