"""Choosing a run's step for the machine and the budget, and refusing what could never fit."""

import dataclasses
import math

import jax

import accumax
from accumax.slm.config import Config
from accumax.slm.errors import UserError
from accumax.slm.train import machine
from accumax.slm.train.engine import Engine, divide
from accumax.slm.train.settings import Settings, format_bytes

# What a process adds to its size after planning: threads' scratch, checkpoint buffers, the plot.
_HEADROOM = 120 * 10**6


def _check(needed: int, available: int, what: str, remedy: str) -> None:
    if needed > available:
        raise UserError(
            f"{what} needs at least {format_bytes(needed)} of memory, but there is only "
            f"{format_bytes(available)}. {remedy}"
        )


def check_attention(config: Config, context: int, examples: int, devices: int) -> None:
    """The scores of one layer's last block of queries are a quarter of the square, in float32."""
    scores = examples * config.num_attention_heads * context**2
    what = f"Attention over {examples} × {context} tokens"
    _check(scores, machine.device_bytes(devices), what, "Lower --context or the micro-batch.")


def check_sizes(config: Config, settings: Settings) -> None:
    """By lower bounds, before the data is read. The compiler can crash on absurd shapes."""
    devices, heads = divide(settings)[0], config.num_attention_heads + config.num_key_value_heads
    layer = 2 * heads * config.head_dim + 3 * config.intermediate_size
    parameters = config.hidden_size * (config.num_hidden_layers * layer + config.vocab_size)
    remedy = "Choose a smaller model." if settings.source else "Lower --width or --layers."
    # Every method holds the weights and at least one more float32 for each.
    what = f"Training {parameters:,} parameters"
    _check(8 * parameters, machine.device_bytes(devices), what, remedy)
    check_attention(config, settings.context, settings.micro_batch_size or 1, devices)
    # Inputs, targets and their mask, for the update that runs and for the next.
    what = f"A batch of {settings.batch_size} × {settings.context} tokens"
    _check(
        18 * settings.batch_size * settings.context,
        machine.host_bytes(),
        what,
        "Lower --batch-size.",
    )


def plan(config: Config, settings: Settings, masked: bool) -> Engine:
    """Settles the precision, the micro-batch and rematerialisation, and compiles the step."""
    if settings.precision == "auto":
        precision = machine.faster_precision(config.hidden_size)
        settings = dataclasses.replace(settings, precision=precision)
    devices, share = divide(settings)
    if settings.micro_batch_size is None and settings.max_memory is not None:
        settings = _fit(config, settings, masked, settings.max_memory)
    elif settings.micro_batch_size is None:
        size = 1 if settings.source else max(min(share // 4, 1024 // settings.context), 1)
        settings = dataclasses.replace(settings, micro_batch_size=size)
    engine = Engine(config, settings, masked)
    remedy = "Lower --context or --micro-batch-size, or let --max-memory choose the step."
    _check(engine.step_bytes, machine.device_bytes(devices), "A step", remedy)
    return engine


def _fit(config: Config, settings: Settings, masked: bool, budget: int) -> Settings:
    devices, share = divide(settings)

    def chosen(size: int, remat: bool) -> Settings:
        return dataclasses.replace(settings, micro_batch_size=size, remat=remat or settings.remat)

    def process_bytes(size: int, remat: bool) -> int:
        jax.clear_caches()  # Each compiled step that is kept takes memory of its own.
        engine = Engine(config, chosen(size, remat), masked)
        if engine.compiled.memory_analysis() is None:
            raise UserError(
                "This backend does not tell how much memory a step takes, so --max-memory cannot "
                "be kept. Give --micro-batch-size instead."
            )
        if jax.default_backend() != "cpu":
            return engine.step_bytes
        return engine.step_bytes * devices + machine.resident_bytes() + _HEADROOM

    try:
        fit = accumax.largest_fit(process_bytes, share, budget, can_remat=True)
    except accumax.DoesNotFit as error:
        enough = math.ceil(error.needed * 1.02 / 1e7) / 100
        raise UserError(
            f"Nothing fits in {format_bytes(budget)}. The smallest micro-batch, rematerialised, "
            f"fits in --max-memory {enough}GB. A shorter --context or "
            "--method gated-sgd needs less."
        ) from error
    return chosen(fit.micro_batch_size, fit.remat)
