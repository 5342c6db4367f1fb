"""The compiled training step of a run, over all devices, and the memory that it takes."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import accumax
from accumax.slm import lora, packing, storage
from accumax.slm.catalog import is_multiplied
from accumax.slm.config import Config
from accumax.slm.errors import UserError
from accumax.slm.model import Compute, Llama
from accumax.slm.packing import Batch, Lengths
from accumax.slm.train import methods
from accumax.slm.train.settings import SEE_THE_MEAN, Settings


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


def data_sharding(devices: int) -> NamedSharding:
    mesh = jax.make_mesh((devices,), ("data",), (AxisType.Auto,), devices=jax.devices()[:devices])
    return NamedSharding(mesh, PartitionSpec("data"))


def divide(settings: Settings) -> tuple[int, int]:
    """How many devices a batch is divided over, and the examples on each."""
    # `lazy` would need an all-reduce for every micro-batch.
    devices = 1 if settings.method == "lazy" else min(jax.device_count(), settings.batch_size)
    return devices, math.ceil(settings.batch_size / devices)


def total_bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


class Engine:
    """A jitted, donated `make_step` for each width that a batch can have.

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
        self.sharding = data_sharding(self.devices)
        self.replicated = self.sharding.update(spec=PartitionSpec())

        self.graph, params, frozen = lora.split(nnx.eval_shape(self._blank_model))
        params = jax.eval_shape(self._as_held, params)
        self.shapes, self.frozen_shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.replicated),
            ((params, jax.eval_shape(self.tx.init, params)), frozen),
        )
        self.measures_noise = settings.method in SEE_THE_MEAN and self.k * self.devices > 1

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
        return {width: self._compile(width) for width in self.widths}

    def _compile(self, width: int) -> jax.stages.Compiled:
        settings = self.settings
        # Under a budget, a few long conversations should not cost the others their speed.
        is_long = settings.max_memory is not None and width > 1.5 * self.widths[0]
        compute = Compute(settings.precision, settings.remat or is_long)

        def loss(params: Any, batch: Batch, frozen: Any) -> jax.Array:
            if self.devices > 1:  # A custom derivative must give each input's own type back.
                frozen = jax.lax.pcast(frozen, "data", to="varying")
            llama = nnx.merge(self.graph, params, frozen)
            return summed_loss(llama, batch, compute) / batch.counted.sum()

        train = accumax.make_step(
            loss,
            self.tx,
            weight_fn=None if settings.method == "lazy" else lambda batch: batch.counted.sum(),
            micro_batch_size=1 if self.packs else self.micro_batch_size,
            axis_name="data" if self.devices > 1 else None,
            measure_noise=self.measures_noise,
        )

        def step(params: Any, state: Any, batch: Batch, frozen: Any) -> Any:
            def seen(path: Any, weight: jax.Array) -> jax.Array:
                # A float32 base may hold an earlier fine-tune, which plain rounding would hide.
                is_rounded = weight.dtype == jnp.float32 and compute.dtype == "bfloat16"
                return storage.dithered(weight) if is_rounded and is_multiplied(path) else weight

            return train(params, state, batch, jax.tree.map_with_path(seen, frozen))

        shardings = self.replicated, self.replicated, self.sharding, self.replicated
        if self.devices > 1:
            specs = tuple(sharding.spec for sharding in shardings)
            step = jax.shard_map(
                step, mesh=self.sharding.mesh, in_specs=specs, out_specs=self.replicated.spec
            )
        jitted = jax.jit(
            step, donate_argnums=(0, 1), in_shardings=shardings, out_shardings=self.replicated
        )
        ids, marks = (jax.ShapeDtypeStruct((self.rows, width), t) for t in (np.int32, bool))
        batch = Batch(ids, ids, marks, packing.Layout(ids, ids) if self.packs else None)
        # The optimizer has products too, in Muon, which a GPU would otherwise run in TF32.
        with jax.default_matmul_precision("highest" if compute.dtype == "float32" else None):
            return jitted.lower(*self.shapes, batch, self.frozen_shapes).compile()

    def arrange(self, examples: Batch) -> Batch:
        """The batch that `update` takes, from `rows` examples that stand one in each row."""
        if not self.packs:
            return examples
        # Packing fills the first rows, so they are dealt out to the devices in turn.
        dealt = np.arange(self.rows).reshape(-1, self.devices).T.ravel()
        return jax.tree.map(lambda x: x[dealt], packing.pack(examples, self.widths))

    def update(self, params: Any, state: Any, batch: Batch, frozen: Any) -> tuple[Any, Any, Any]:
        """The new parameters and state, in the old ones' memory, and the metrics."""
        return self.compiled[batch.inputs.shape[1]](params, state, batch, frozen)

    def start(self, weights: Any, plain: Any = None) -> tuple[Any, Any]:
        """The parameters and the optimizer's first state, in the memory of `weights`.

        `plain` is the state of a run that has so far kept its weights in float32.
        """

        def start(weights: Any, plain: Any) -> tuple[Any, Any]:
            params = self._as_held(weights)
            state = self.tx.init(params)
            if not self.settings.has_master_weights:
                return params, state
            state = state if plain is None else storage.holding(state, plain)
            return accumax.from_float32(weights, params, state)

        weights = jax.device_put(weights, self.replicated)
        return storage.in_place(start, self.shapes, weights, plain)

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
