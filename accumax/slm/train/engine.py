"""The compiled training step of a run, over all devices, and the memory that it takes."""

import dataclasses
import functools
import math
from collections.abc import Callable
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
from accumax.slm.train import machine, methods
from accumax.slm.train.settings import SEE_THE_MEAN, Settings, format_bytes

# What a process adds to its size after planning: threads' scratch, checkpoint buffers, the plot.
_HEADROOM = 120 * 10**6


def summed_loss(llama: Llama, batch: Batch, compute: Compute) -> jax.Array:
    return llama.token_losses(batch.inputs, batch.targets, compute).sum(where=batch.counted)


def data_sharding(devices: int) -> NamedSharding:
    mesh = jax.make_mesh((devices,), ("data",), (AxisType.Auto,), devices=jax.devices()[:devices])
    return NamedSharding(mesh, PartitionSpec("data"))


def device_count(settings: Settings) -> int:
    # `lazy` would need an all-reduce for every micro-batch.
    return 1 if settings.method == "lazy" else min(jax.device_count(), settings.batch_size)


class Engine:
    """One jitted, donated `make_step`. `masked` says that some targets do not count."""

    def __init__(self, config: Config, settings: Settings, masked: bool) -> None:
        if masked and settings.method == "lazy":
            raise UserError("--method lazy cannot weigh conversations by tokens. Use gated-adamw.")
        self.settings, self.devices = settings, device_count(settings)
        share = math.ceil(settings.batch_size / self.devices)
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


def plan(config: Config, settings: Settings, masked: bool) -> Engine:
    """Settles the precision, the micro-batch and rematerialisation."""
    if settings.precision == "auto":
        settings = dataclasses.replace(
            settings, precision=machine.faster_precision(config.hidden_size)
        )

    def engine(size: int, remat: bool) -> Engine:
        chosen = dataclasses.replace(settings, micro_batch_size=size, remat=remat or settings.remat)
        return Engine(config, chosen, masked)

    share = math.ceil(settings.batch_size / device_count(settings))
    if settings.micro_batch_size or settings.max_memory is None:
        default = 1 if settings.source else max(min(share // 4, 1024 // settings.context), 1)
        return engine(settings.micro_batch_size or default, False)
    return _fit(engine, share, settings.max_memory)


def _fit(make: Callable[[int, bool], Engine], share: int, budget: int) -> Engine:
    @functools.lru_cache(1)  # Each compiled step that is kept takes memory of its own.
    def engine(size: int, remat: bool) -> Engine:
        return make(size, remat)

    @functools.cache
    def step_bytes(size: int, remat: bool) -> int:
        jax.clear_caches()
        return engine(size, remat).step_bytes

    def process_bytes(size: int, remat: bool) -> int:
        if jax.default_backend() != "cpu":
            return step_bytes(size, remat)
        return (
            step_bytes(size, remat) * engine(size, remat).devices
            + machine.resident_bytes()
            + _HEADROOM
        )

    try:
        fit = accumax.largest_fit(process_bytes, share, budget, can_remat=True)
    except accumax.DoesNotFit as error:
        enough = math.ceil(error.needed * 1.02 / 1e7) / 100
        raise UserError(
            f"Nothing fits in {format_bytes(budget)}. The smallest micro-batch, rematerialised, "
            f"fits in --max-memory {enough}GB. A shorter --context or "
            "--method gated-sgd needs less."
        ) from error
    return engine(fit.micro_batch_size, fit.remat)
