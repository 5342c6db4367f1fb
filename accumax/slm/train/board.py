"""A run's metrics as TensorBoard's scalars."""

# Only `--tensorboard` needs them.
__lazy_modules__ = [
    "tensorboardX.event_file_writer",
    "tensorboardX.proto.event_pb2",
    "tensorboardX.summary",
]

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from accumax.slm.train.plots import History


@contextlib.contextmanager
def scalars(folder: Path | None, history: History) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives a function that writes a line of metrics into `folder`, or nowhere if that is `None`.

    The events start over from `history`, so that a resumed run has each update exactly once.
    """
    if folder is None:
        yield lambda line: None
        return

    def write(line: dict[str, Any]) -> None:
        for name, value in line.items():
            if name != "step":
                tag, step = ("val_loss", 0) if name == "initial_val_loss" else (name, line["step"])
                writer.write_event(
                    Event(wall_time=time.time(), step=step, summary=scalar(tag, value))
                )

    def show(line: dict[str, Any]) -> None:
        write(line)
        writer.flush()

    folder.mkdir(exist_ok=True)
    for earlier in folder.glob("events.out.tfevents.*.accumax"):
        earlier.unlink()
    # `SummaryWriter` writes in a thread, and would wait for that forever once the disk is full.
    with contextlib.closing(EventsWriter(str(folder.absolute() / "events"), ".accumax")) as writer:
        # This tells a TensorBoard that is running to forget what it has read.
        writer.write_event(Event(step=0, session_log=SessionLog(status=SessionLog.START)))
        for line in history:
            write(line)
        yield show
