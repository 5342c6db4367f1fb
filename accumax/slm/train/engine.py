"""The compiled training step of a run, over all devices, and the memory that it takes."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import accumax
from accumax.slm.config import Config
from accumax.slm.data.corpus import Batch
from accumax.slm.errors import UserError
from accumax.slm.model import Compute, Llama
from accumax.slm.train import methods
from accumax.slm.train.settings import SEE_THE_MEAN, Settings


def summed_loss(llama: Llama, batch: Batch, compute: Compute) -> jax.Array:
    return llama.token_losses(batch.inputs, batch.targets, compute).sum(where=batch.counted)


def data_sharding(devices: int) -> NamedSharding:
    mesh = jax.make_mesh((devices,), ("data",), (AxisType.Auto,), devices=jax.devices()[:devices])
    return NamedSharding(mesh, PartitionSpec("data"))


def divide(settings: Settings) -> tuple[int, int]:
    """How many devices a batch is divided over, and the examples on each."""
    # `lazy` would need an all-reduce for every micro-batch.
    devices = 1 if settings.method == "lazy" else min(jax.device_count(), settings.batch_size)
    return devices, math.ceil(settings.batch_size / devices)


class Engine:
    """One jitted, donated `make_step`. `masked` says that some targets do not count."""

    def __init__(self, config: Config, settings: Settings, masked: bool) -> None:
        if masked and settings.method == "lazy":
            raise UserError("--method lazy cannot weigh conversations by tokens. Use gated-adamw.")
        self.settings = settings
        self.devices, share = divide(settings)
        self.rows = share * self.devices  # Rows past the batch size are padding.
        self.micro_batch_size = min(settings.micro_batch_size or share, share)
        self.k = math.ceil(share / self.micro_batch_size)
        self.compute = Compute(settings.precision, settings.remat)
        self.tx = methods.optimizer(settings, self.k)
        self.sharding = data_sharding(self.devices)
        self.replicated = self.sharding.update(spec=PartitionSpec())

        shell = nnx.eval_shape(lambda: Llama(config, lambda _, shape: jnp.zeros(shape)))
        self.graph, params = nnx.split(shell)
        self.shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.replicated),
            (params, jax.eval_shape(self.tx.init, params)),
        )
        self.measures_noise = settings.method in SEE_THE_MEAN and self.k * self.devices > 1

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        def loss(params: Any, batch: Batch) -> jax.Array:
            llama = nnx.merge(self.graph, params)
            return summed_loss(llama, batch, self.compute) / batch.counted.sum()

        step = accumax.make_step(
            loss,
            self.tx,
            weight_fn=None if self.settings.method == "lazy" else lambda batch: batch.counted.sum(),
            micro_batch_size=self.micro_batch_size,
            axis_name="data" if self.devices > 1 else None,
            measure_noise=self.measures_noise,
        )
        if self.devices > 1:
            whole, split = self.replicated.spec, self.sharding.spec
            step = jax.shard_map(
                step, mesh=self.sharding.mesh, in_specs=(whole, whole, split), out_specs=whole
            )
        shape = (self.rows, self.settings.context)
        batch = Batch(*(jax.ShapeDtypeStruct(shape, t) for t in (np.int32, np.int32, bool)))
        shardings = self.replicated, self.replicated, self.sharding
        jitted = jax.jit(
            step, donate_argnums=(0, 1), in_shardings=shardings, out_shardings=self.replicated
        )
        return jitted.lower(*self.shapes, batch).compile()

    def start(self, llama: Llama) -> tuple[Any, Any]:
        """The parameters and the optimizer's first state, on every device."""
        params = jax.device_put(nnx.state(llama), self.replicated)
        return params, jax.jit(self.tx.init, out_shardings=self.replicated)(params)

    @property
    def parameters(self) -> int:
        return sum(x.size for x in jax.tree.leaves(self.shapes[0]))

    @property
    def state_bytes(self) -> int:
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.shapes[1]))

    @property
    def step_bytes(self) -> int:
        return accumax.step_memory(self.compiled)
