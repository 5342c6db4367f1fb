"""Orbax checkpoints of the parameters and the optimizer's state."""

import logging
import shutil
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from accumax.slm.errors import UserError
from accumax.slm.train.settings import format_bytes


def latest_step(folder: Path) -> int:
    """0 if there is none. A checkpoint gets its plain number for a name only once it is whole."""
    return max((int(p.name) for p in folder.glob("*") if p.name.isdigit()), default=0)


def _named(tree: Any) -> dict[str, Any]:
    # Flat names keep the format apart from Flax's classes.
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


def _checkpointer() -> ocp.Checkpointer:
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Failures are raised as well.
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False, use_ocdbt=False))


def save(folder: Path, step: int, tree: Any) -> None:
    """Writes a checkpoint, and only then removes the one before."""
    folder.mkdir(exist_ok=True)
    needed = sum(x.nbytes for x in jax.tree.leaves(tree))
    if needed + 10**6 > shutil.disk_usage(folder).free:
        raise OSError(f"the disk has no room for a checkpoint of {format_bytes(needed)}")
    try:
        with _checkpointer() as checkpointer:
            checkpointer.save(folder.absolute() / str(step), _named(tree))
    except ValueError as error:  # TensorStore's word for a failed write.
        raise OSError(
            "No space left on device" if "No space" in str(error) else str(error)
        ) from error
    finally:
        kept = str(latest_step(folder))
        for path in folder.iterdir():
            if path.name != kept:
                shutil.rmtree(path, ignore_errors=True)


def restore(folder: Path, step: int, shapes: Any) -> Any:
    named, arrays = _named(shapes), {}
    try:
        with _checkpointer() as checkpointer:
            # Reading an array takes a few copies of it, so one at a time and the largest first.
            for name in sorted(named, key=lambda name: -named[name].size):
                item = {name: named[name]}
                how = ocp.checkpoint_utils.construct_restore_args(item)
                request = ocp.args.PyTreeRestore(item, restore_args=how, partial_restore=True)
                array = checkpointer.restore(folder.absolute() / str(step), request)[name]
                arrays[name] = array.block_until_ready()
    except Exception as error:  # Orbax raises a bare Exception for an array that it cannot read.
        raise UserError(
            f"The checkpoint {folder / str(step)} is damaged ({type(error).__name__}). Restore it "
            "from a copy, or remove it to run again from step 0."
        ) from error
    return jax.tree.unflatten(jax.tree.structure(shapes), [arrays[name] for name in named])
