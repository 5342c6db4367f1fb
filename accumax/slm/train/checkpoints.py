"""Orbax checkpoints of the parameters and the optimizer's state, with a checksum of each array."""

import contextlib
import json
import logging
import math
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import traverse_util

import accumax
from accumax.slm import processes, storage
from accumax.slm.errors import UserError, causes, raise_if_the_machines
from accumax.slm.train.settings import format_bytes

# One more array of the checkpoint, so that the two are written at one stroke. Format 1 lacks it.
_CHECKSUMS = "checksums"


class NotFinite(ArithmeticError):
    """The arrays hold a NaN or an infinity, so they were not saved."""


def _manager(folder: Path) -> ocp.CheckpointManager:
    """It finds and removes checkpoints. It writes none, since it would put each a folder deeper.

    A checkpoint gets its plain number for a name only once it is whole. What has any other name is
    the user's.
    """
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Failures are raised as well.
    own = jax.process_index()  # It acts alone, and must not wait for other processes.
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    options = ocp.CheckpointManagerOptions(
        create=False, save_root_metadata=False, multiprocessing_options=alone
    )
    return ocp.CheckpointManager(folder.absolute(), options=options)


def latest_step(folder: Path) -> int:
    """0 if there is none."""
    with _manager(folder) as manager:
        return manager.latest_step() or 0


def _named(tree: Any) -> dict[str, Any]:
    # Flat names keep the format apart from Flax's classes.
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


def _checkpointer() -> ocp.Checkpointer:
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Failures are raised as well.
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False, use_ocdbt=False))


def _checksums(named: dict[str, Any]) -> np.ndarray:
    """In the order of the names. On a CPU, NumPy reads the arrays where they are."""
    flat = (processes.on_host(named[name]).reshape(-1) for name in sorted(named))
    return np.array([zlib.crc32(x.view(np.uint8)) for x in flat], np.uint32)


def _is_finite(array: Any) -> bool:
    # The extremes show any NaN or infinity, and need no second array.
    values = processes.on_host(array)
    if values.dtype == jnp.bfloat16:  # NumPy is slow on those, and warns of a NaN.
        values = values.reshape(-1)
        parts = (values[i : i + 2**20].astype(np.float32) for i in range(0, values.size, 2**20))
        return all(map(_is_finite, parts))
    return bool(np.isfinite([values.min(initial=0), values.max(initial=0)]).all())


def save(folder: Path, step: int, tree: Any) -> None:
    """Writes a checkpoint, and only then removes the one before."""
    named = _named(tree)
    if not all(map(_is_finite, named.values())):
        raise NotFinite
    folder.mkdir(exist_ok=True)
    _remove_stale(folder)
    needed = sum(x.nbytes for x in named.values())
    if needed + 10**6 > shutil.disk_usage(folder).free:
        raise OSError(f"the disk has no room for a checkpoint of {format_bytes(needed)}")
    try:
        with _checkpointer() as checkpointer:
            checkpointer.save(
                folder.absolute() / str(step), named | {_CHECKSUMS: _checksums(named)}
            )
    except ValueError as error:  # TensorStore's word for a failed write.
        raise OSError(
            "No space left on device" if "No space" in str(error) else str(error)
        ) from error
    finally:
        _remove_stale(folder)


def _remove_stale(folder: Path) -> None:
    """Older and half-written checkpoints."""
    if not processes.leads():
        return
    with _manager(folder) as manager, contextlib.suppress(OSError):
        for step in sorted(manager.all_steps())[:-1]:
            manager.delete(step)
    # The manager would remove these in the background, and with them the next that is written.
    for path in folder.glob("[1-9]*.orbax-checkpoint-tmp*"):
        shutil.rmtree(path, ignore_errors=True)


def has_float32_weights(folder: Path, step: int) -> bool:
    """As all have before format 3, whatever the precision of the products."""
    with _failure_explained(path := folder / str(step)):
        return all(x.dtype != jnp.bfloat16 for x in _stored_shapes(path, None).values())


def restore(folder: Path, step: int, shapes: Any, tx: optax.GradientTransformation) -> Any:
    """The parameters and the state of `tx`, as `shapes` describes the two."""
    path, named = folder / str(step), _named(shapes)
    with _failure_explained(path):
        stored = _stored_shapes(path, next(iter(named.values())).sharding.update(spec=jax.P()))
        if _CHECKSUMS not in stored:
            return _upgraded(_read(path, stored), shapes, tx)
        arrays = _read(path, named)
        saved = np.asarray(_read(path, {_CHECKSUMS: stored[_CHECKSUMS]})[_CHECKSUMS])
        if (wrong := saved != _checksums(arrays)).any():
            raise _Damage(f"{sorted(named)[wrong.argmax()]} is not what was saved")
    return _filled(shapes, arrays)


def _filled(shapes: Any, arrays: dict[str, Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(shapes), [arrays[name] for name in _named(shapes)])


def _upgraded(arrays: dict[str, Any], shapes: Any, tx: optax.GradientTransformation) -> Any:
    """From a checkpoint of format 1. With no checksums, only weights that cannot be show damage."""
    (params,) = _filled(shapes[:1], arrays)
    for name, weight in _named((params,)).items():
        if not (processes.on_host(weight).any() and _is_finite(weight)):
            raise _Damage(f"{name} is not what was saved")
    stored = traverse_util.unflatten_dict(arrays, sep=".")["1"]

    def upgrade(params: Any, stored: Any) -> Any:
        return params, accumax.upgrade(tx, stored, params)

    return storage.in_place(upgrade, shapes, params, stored)


def _stored_shapes(path: Path, sharding: jax.sharding.Sharding | None) -> dict[str, Any]:
    with _checkpointer() as checkpointer:
        stored = checkpointer.metadata(path.absolute()).item_metadata.tree
    return {k: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for k, x in stored.items()}


def _read(path: Path, named: dict[str, Any]) -> dict[str, Any]:
    arrays = {}
    with _checkpointer() as checkpointer:
        # Reading an array takes a few copies of it, so one at a time and the largest first.
        for name in sorted(named, key=lambda name: -named[name].size):
            item = {name: named[name]}
            how = ocp.checkpoint_utils.construct_restore_args(item)
            request = ocp.args.PyTreeRestore(item, restore_args=how, partial_restore=True)
            arrays[name] = checkpointer.restore(path.absolute(), request)[name].block_until_ready()
    return arrays


class _Damage(Exception):
    """Says what is wrong with a checkpoint that Orbax read without complaint."""


@contextlib.contextmanager
def _failure_explained(path: Path) -> Iterator[None]:
    """Calls a checkpoint damaged only on evidence, since the remedy is to delete it."""
    try:
        yield
    except Exception as error:  # Orbax raises a bare Exception for an array that it cannot read.
        raise_if_the_machines(error, f"Restoring {path}")
        if reason := str(error) if isinstance(error, _Damage) else _broken_file(path):
            raise UserError(
                f"The checkpoint {path} is damaged: {reason}. Restore it from a copy, or remove it "
                "to run again from step 0."
            ) from error
        raise UserError(
            f"Restoring {path} failed ({causes(error).splitlines()[0][:300]}). Its files look "
            "whole, so keep it. Check that run.json is the run's own, and try again."
        ) from error


def _broken_file(path: Path) -> str | None:
    """Says which file is missing or cut short, if one is. Orbax's errors do not tell."""
    file = path / "_METADATA"
    try:
        entries = json.loads(file.read_bytes())["tree_metadata"].values()
        for name in (entry["key_metadata"][0]["key"] for entry in entries):
            array = json.loads((file := path / name / ".zarray").read_bytes())
            needed = math.prod(array["shape"]) * np.dtype(array["dtype"]).itemsize
            if sum(chunk.stat().st_size for chunk in file.parent.glob("[0-9]*")) < needed:
                return f"{name} is missing or cut short"
        for file in (*path.glob("_sharding"), *path.glob("array_metadatas/*")):
            json.loads(file.read_bytes())
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return f"{file.relative_to(path)} is missing or cut short"
    return None
