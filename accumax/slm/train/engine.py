"""The compiled training step of a run, over all devices, and the memory that it takes."""

import contextlib
import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh

import accumax
from accumax.slm import lora, packing, processes, storage
from accumax.slm.catalog import is_multiplied
from accumax.slm.config import Config
from accumax.slm.errors import UserError
from accumax.slm.model import Compute, Llama
from accumax.slm.ops import DEVICES
from accumax.slm.packing import Batch, Lengths
from accumax.slm.train import machine, methods, placement
from accumax.slm.train.settings import SEE_THE_MEAN, Settings

# A mesh, and how it divides each array of a model.
Places = tuple[Mesh | AbstractMesh, tuple[jax.P, ...]]


class Workload(NamedTuple):
    """What shapes a step, besides the settings.

    Attributes:
        config: The model's shape.
        lengths: Of the examples, if there are conversations among them. They are then packed.
        stored_dtypes: Of each weight, if they are frozen and so stay as they are stored.
    """

    config: Config
    lengths: Lengths | None = None
    stored_dtypes: dict[str, Any] | None = None


def summed_loss(llama: Llama, batch: Batch, compute: Compute) -> jax.Array:
    # Nearly all of an unpacked batch counts, so the output layer would have nothing to skip.
    counted = None if batch.layout is None else batch.counted
    losses = llama.token_losses(batch.inputs, batch.targets, compute, counted, batch.layout)
    return losses.sum(where=batch.counted)


def summed_on_devices(llama: Llama, batch: Batch, compute: Compute, places: Places) -> jax.Array:
    """Each device takes its own rows, and gathers a divided weight just where it uses it."""
    mesh, specs = places
    arrays, structure = jax.tree.flatten(llama)

    def own_sum(arrays: Any, batch: Batch) -> jax.Array:
        return summed_loss(jax.tree.unflatten(structure, arrays), batch, compute)[None]

    rows = jax.P(DEVICES)
    mapped = jax.shard_map(
        own_sum, mesh=mesh, in_specs=(specs, rows), out_specs=rows, check_vma=False
    )
    return mapped(tuple(arrays), batch).sum()


def places_of(llama: Llama, mesh: Mesh | AbstractMesh) -> Places:
    return mesh, tuple(getattr(x.sharding, "spec", jax.P()) for x in jax.tree.leaves(llama))


def divide(settings: Settings) -> tuple[int, int]:
    """How many devices a batch is divided over, and the examples on each."""
    devices = jax.device_count()
    if settings.method == "lazy":  # It would need an all-reduce for every micro-batch.
        if processes.several():
            raise UserError("--method lazy runs on one device. Use gated-adamw, or one process.")
        devices = 1
    elif not processes.several():  # No process can stand aside, so there a device may get padding.
        devices = min(devices, settings.batch_size)
    return devices, math.ceil(settings.batch_size / devices)


def total_bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


class Engine:
    """A jitted, donated `make_step` for each shape that a batch can have.

    A micro-batch of text is `micro_batch_size` windows. One of conversations is a single packed
    row, with room for that many of average length.
    """

    def __init__(self, workload: Workload, settings: Settings) -> None:
        self.workload, self.settings = workload, settings
        self.packs = workload.lengths is not None
        if self.packs and settings.method == "lazy":
            raise UserError("--method lazy cannot weigh conversations by tokens. Use gated-adamw.")
        self.devices, share = divide(settings)
        self.rows = share * self.devices  # Rows past the batch size are padding.
        self.micro_batch_size = min(settings.micro_batch_size or share, share)
        self.k = math.ceil(share / self.micro_batch_size)
        self.widths = [settings.context]
        if workload.lengths:
            mean, longest = workload.lengths
            self.widths = packing.row_widths(self.micro_batch_size * mean, longest)
        self.tx = methods.optimizer(settings, self.k)
        self.sharding = placement.data_sharding(self.devices)
        self.shards_weights = settings.shard_weights and self.devices > 1

        self.graph, params, frozen = lora.split(nnx.eval_shape(self._blank_model))
        params = jax.eval_shape(self._as_held, params)
        place = functools.partial(placement.placed, mesh=self.sharding.mesh)
        self.frozen_shapes = place(frozen, divides=self._divides)
        self.shapes = (
            place(params, divides=lambda path: not settings.lora and self._divides(path)),
            place(jax.eval_shape(self.tx.init, params), divides=lambda _: True),
        )
        self._steps: dict[tuple[int, ...], jax.stages.Compiled] = {}
        self.measures_noise = settings.method in SEE_THE_MEAN and self.k * self.devices > 1

    def _divides(self, path: Any) -> bool:
        return self.shards_weights and is_multiplied(path)

    @property
    def blank(self) -> Llama:
        """The model, with shapes and their shardings in place of arrays."""
        return nnx.merge(self.graph, self.shapes[0], self.frozen_shapes)

    def _blank_model(self) -> Llama:
        config, _, dtypes = self.workload
        llama = Llama(
            config, lambda name, shape: jnp.zeros(shape, dtypes[name] if dtypes else None)
        )
        if self.settings.lora:
            lora.attach(llama, self.settings.lora, self.settings.seed)
        return llama

    def _as_held(self, weights: Any) -> Any:
        if self.settings.has_master_weights:
            return storage.narrowed(weights)
        return optax.tree.cast(weights, jnp.float32)

    @functools.cached_property
    def compiled(self) -> dict[int, jax.stages.Compiled]:
        """The step for a usual batch of each width."""
        return {
            width: self._step(self._rows_for(self.k * self.devices), width) for width in self.widths
        }

    def _rows_for(self, filled: int) -> int:
        """How many rows to send of a batch that has that many `filled`.

        A CPU skips empty rows, but an accelerator runs them. Each number is compiled apart, so it
        is rounded up to three significant bits.
        """
        if not (self.packs and machine.is_accelerated()):
            return self.rows
        each = max(math.ceil(filled / self.devices), 1)
        unit = 2 ** max(each.bit_length() - 3, 0)
        return min(math.ceil(each / unit) * unit * self.devices, self.rows)

    def _step(self, rows: int, width: int) -> jax.stages.Compiled:
        if (rows, width) not in self._steps:
            self._steps[rows, width] = self._compile(rows, width)
        return self._steps[rows, width]

    def _compile(self, rows: int, width: int) -> jax.stages.Compiled:
        settings, head_size = self.settings, self.workload.config.head_dim
        # Under a budget, a few long conversations should not cost the others their speed.
        is_long = settings.max_memory is not None and width > 1.5 * self.widths[0]
        compute = Compute(settings.precision, settings.remat or is_long, machine.is_accelerated())
        is_fusable = not self.packs and compute.dtype == "bfloat16"
        if is_fusable and machine.has_fused_attention(head_size):
            # Only compiling tells whether the cuDNN that is installed takes these shapes.
            with contextlib.suppress(RuntimeError):
                fused = dataclasses.replace(compute, attention="cudnn")
                return self._lower(rows, width, fused).compile()
        return self._lower(rows, width, compute).compile(machine.compiler_options())

    def _lower(self, rows: int, width: int, compute: Compute) -> jax.stages.Lowered:
        settings = self.settings

        def loss(params: Any, batch: Batch, frozen: Any) -> jax.Array:
            llama = nnx.merge(self.graph, params, frozen)
            if not self.shards_weights:
                return summed_loss(llama, batch, compute) / batch.counted.sum()
            places = places_of(self.blank, self.sharding.mesh)
            return summed_on_devices(llama, batch, compute, places) / batch.counted.sum()

        train = accumax.make_step(
            loss,
            self.tx,
            weight_fn=None if settings.method == "lazy" else lambda batch: batch.counted.sum(),
            micro_batch_size=self.devices * (1 if self.packs else self.micro_batch_size),
            axis_name=DEVICES if self.devices > 1 and not self.shards_weights else None,
            measure_noise=self.measures_noise,
        )

        def step(params: Any, state: Any, batch: Batch, frozen: Any) -> Any:
            def seen(path: Any, weight: jax.Array) -> jax.Array:
                # A float32 base may hold an earlier fine-tune, which plain rounding would hide.
                is_rounded = weight.dtype == jnp.float32 and compute.dtype == "bfloat16"
                return storage.dithered(weight) if is_rounded and is_multiplied(path) else weight

            return train(params, state, batch, jax.tree.map_with_path(seen, frozen))

        results = *placement.shardings_of(self.shapes), self.sharding.update(spec=jax.P())
        jitted = jax.jit(step, donate_argnums=(0, 1), out_shardings=results)
        ids, marks = (
            jax.ShapeDtypeStruct((rows, width), dtype, sharding=self.sharding)
            for dtype in (np.int32, bool)
        )
        batch = Batch(ids, ids, marks, packing.Layout(ids, ids) if self.packs else None)
        # The optimizer has products too, in Muon, which a GPU would otherwise run in TF32.
        with jax.default_matmul_precision("highest" if compute.dtype == "float32" else None):
            return jitted.lower(*self.shapes, batch, self.frozen_shapes)

    @property
    def rows_to_read(self) -> range:
        """Of a batch's `rows`, this process's share. Packing must see all of them."""
        return range(self.rows) if self.packs else placement.own_rows(self.sharding, self.rows)

    def arrange(self, examples: Batch) -> Batch:
        """The batch that `update` takes, from the `rows_to_read`, with an example in each."""
        if not self.packs:
            send, shape = jax.make_array_from_process_local_data, (self.rows, self.widths[0])
            return jax.tree.map(lambda x: send(self.sharding, x, shape), examples)
        packed = packing.pack(examples, self.widths)
        # Packing fills the first rows, so they are dealt out to the devices in turn.
        rows = self._rows_for(int(packed.counted.any(1).sum()))
        dealt = np.arange(rows).reshape(-1, self.devices).T.ravel()
        return jax.tree.map(lambda x: placement.put(x[dealt], self.sharding), packed)

    def tokens(self, weight: float) -> int:
        """Those that an update has counted, by its metric. `lazy` weighs whole examples."""
        return round(weight) * (self.settings.context if self.settings.method == "lazy" else 1)

    def update(self, params: Any, state: Any, batch: Batch, frozen: Any) -> tuple[Any, Any, Any]:
        """The new parameters and state, in the old ones' memory, and the metrics."""
        return self._step(*batch.inputs.shape)(params, state, batch, frozen)

    def start(self, weights: Any, plain: Any = None) -> tuple[Any, Any]:
        """The parameters and the optimizer's first state, in the memory of `weights`.

        `plain` is the state of a run that has so far kept its weights in float32.
        """

        def split(weights: Any) -> tuple[Any, Any]:
            params = self._as_held(weights)
            if not self.settings.has_master_weights:
                return params, []
            params, state = accumax.from_float32(weights, params, self.tx.init(params))
            return params, storage.masters_of(state)

        def init(params: Any, masters: Any, plain: Any) -> tuple[Any, Any]:
            return params, storage.holding(self.tx.init(params), masters, plain)

        # In one program, the weights as they were read would be held beside the whole state.
        params, state = self.shapes
        weights = jax.tree.map(placement.put, weights, placement.shardings_of(params))
        halves = storage.in_place(split, (params, storage.masters_of(state)), weights)
        for weight in jax.tree.leaves(weights):
            weight.delete()
        return storage.in_place(init, self.shapes, *halves, plain)

    @property
    def parameters(self) -> int:
        """Those that are trained."""
        return sum(x.size for x in jax.tree.leaves(self.shapes[0]))

    @property
    def state_bytes(self) -> int:
        return total_bytes(self.shapes[1])

    @property
    def step_bytes(self) -> int:
        return max(map(accumax.step_memory, self.compiled.values()))
