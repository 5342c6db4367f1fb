"""Choosing a run's step for the machine and the budget, and refusing what could never fit."""

import dataclasses
import functools
import gc
import math

import jax

import accumax
from accumax.slm import processes
from accumax.slm.config import Config
from accumax.slm.description import Description
from accumax.slm.errors import UserError
from accumax.slm.train import machine, placement
from accumax.slm.train.engine import Engine, Workload, divide
from accumax.slm.train.settings import COMPACT, Settings, format_bytes

# What a process adds to its size while it trains: threads' scratch and checkpoint buffers.
_HEADROOM = 120 * 10**6
# What it adds before and after, when it holds no step: the compiler at work, or the plot and
# transformers for the sample. A tokenizer takes some multiple of its file on top.
_AROUND_TRAINING, _PER_TOKENIZER_BYTE = 220 * 10**6, 30
# A process that compiles is this much larger than one that finds its step in the cache.
_COLD_CACHE = 60 * 10**6
# A micro-batch on an accelerator, by default. With far fewer, reading the weights takes the time.
_ACCELERATED_TOKENS = 8192


def _check(needed: int, available: int, what: str, remedy: str) -> None:
    if needed > available:
        raise UserError(
            f"{what} needs at least {format_bytes(needed)} of memory, but there is only "
            f"{format_bytes(available)}. {remedy}"
        )


def check_sizes(config: Config, settings: Settings) -> None:
    """By lower bounds, before the data is read. The compiler can crash on absurd shapes."""
    devices, heads = divide(settings)[0], config.num_attention_heads + config.num_key_value_heads
    layer = 2 * heads * config.head_dim + 3 * config.intermediate_size
    parameters = config.hidden_size * (config.num_hidden_layers * layer + config.vocab_size)
    remedy = "Choose a smaller model." if settings.source else "Lower --width or --layers."
    if (settings.lora or 0) > config.hidden_size:
        raise UserError(
            f"--lora {settings.lora} is more than the model's width of {config.hidden_size}. "
            "Lower it; 16 is usual."
        )
    # Every method holds at least 8 bytes for each weight, unless they are frozen.
    what = f"Training {parameters:,} parameters"
    _check(
        (2 if settings.lora else 8) * parameters,
        devices * machine.device_bytes(devices),
        what,
        remedy,
    )
    # Even rematerialised, a pass keeps each layer's input.
    tokens = (settings.micro_batch_size or 1) * settings.context
    kept = 2 * tokens * config.hidden_size * config.num_hidden_layers
    what, remedy = f"A micro-batch of {tokens:,} tokens", "Lower --context or --micro-batch-size."
    _check(kept, machine.device_bytes(devices), what, remedy)
    # Inputs, targets and their mask, for the update that runs and for the next.
    what = f"A batch of {settings.batch_size} × {settings.context} tokens"
    _check(
        18 * settings.batch_size * settings.context,
        machine.host_bytes(),
        what,
        "Lower --batch-size.",
    )


def plan(description: Description, workload: Workload, settings: Settings) -> Engine:
    """Settles the precision, the micro-batch and rematerialisation, and compiles the step."""
    if settings.precision == "auto":
        settings = dataclasses.replace(settings, precision=machine.faster_precision())
    devices, share = divide(settings)
    available = machine.device_bytes(devices)
    if settings.micro_batch_size is None and settings.max_memory is not None:
        engine = _within_budget(description, workload, settings, settings.max_memory)
    else:
        size = settings.micro_batch_size or _default_micro_batch(workload, settings, share)
        for choice in _divisions(dataclasses.replace(settings, micro_batch_size=size)):
            if (engine := Engine(workload, choice)).step_bytes <= available:
                break
        else:
            if machine.is_accelerated() and settings.micro_batch_size is None:
                engine = _within_budget(description, workload, settings, available)
    remedy = "Lower --context or --micro-batch-size, or let --max-memory choose the step."
    _check(engine.step_bytes, available, "A step", remedy)
    return engine


def _divisions(settings: Settings) -> list[Settings]:
    """Dividing the weights comes last, since they then cross the devices in every micro-batch."""
    can_divide = divide(settings)[0] > 1 and not settings.shard_weights
    return [settings] + [dataclasses.replace(settings, shard_weights=True)] * can_divide


def _within_budget(
    description: Description, workload: Workload, settings: Settings, budget: int
) -> Engine:
    least = []
    for choice in _divisions(settings):
        try:
            return _fit(description, workload, choice, budget)
        except accumax.DoesNotFit as error:
            least.append(error.needed)
    enough = math.ceil((min(least) * 1.01 + _COLD_CACHE) / 1e7) / 100
    method = "" if settings.lora or settings.method == COMPACT else f" or --method {COMPACT}"
    raise UserError(
        f"Nothing fits in {format_bytes(budget)}. The smallest micro-batch, rematerialised, "
        f"fits in --max-memory {enough}GB. A shorter --context{method} needs less."
    )


def _default_micro_batch(workload: Workload, settings: Settings, share: int) -> int:
    length = workload.lengths.mean if workload.lengths else settings.context
    if machine.is_accelerated():
        # Equal parts, since a remainder would be compiled as a second, smaller micro-batch.
        return math.ceil(share / math.ceil(share / max(_ACCELERATED_TOKENS // length, 1)))
    if not settings.source:
        return max(min(share // 4, 1024 // length), 1)
    # More tokens are a little faster and take more memory. Conversations need more to pack well,
    # but LoRA is chosen to save memory, much of which is then the activations.
    tokens = 512 if workload.lengths and not settings.lora else 256
    return max(min(share, tokens // length), 1)


def _fit(description: Description, workload: Workload, settings: Settings, budget: int) -> Engine:
    devices, share = divide(settings)
    around = _AROUND_TRAINING + _PER_TOKENIZER_BYTE * len(description.files["tokenizer.json"])
    earlier_peak = machine.peak_bytes()  # A notebook may have been larger, for reasons of its own.

    # For each K, the size that divides the batch most evenly. A larger one would save no pass.
    sizes = sorted({math.ceil(share / k) for k in range(1, share + 1)})

    @functools.lru_cache(1)
    def engine(rank: int, remat: bool) -> Engine:
        size = sizes[rank - 1]
        chosen = dataclasses.replace(settings, micro_batch_size=size, remat=remat or settings.remat)
        return Engine(workload, chosen)

    def needed(rank: int, remat: bool) -> int:
        # Each compiled step that is kept takes memory of its own.
        candidate = engine(rank, remat)
        jax.clear_caches()
        gc.collect()
        machine.release_memory()
        if any(step.memory_analysis() is None for step in candidate.compiled.values()):
            raise UserError(
                "This backend does not tell how much memory a step takes, so --max-memory cannot "
                "be kept. Give --micro-batch-size instead."
            )
        if jax.default_backend() != "cpu":
            return candidate.step_bytes
        own = machine.own_devices(devices)
        training = candidate.step_bytes * own + _HEADROOM
        frozen = placement.bytes_on_a_device(candidate.frozen_shapes)
        afterwards = (4 * candidate.parameters + frozen) * own + around
        peak = machine.peak_bytes()
        size = max(
            machine.resident_bytes() + max(training, afterwards), peak * (peak > earlier_peak)
        )
        return max(processes.of_all(size))  # All must choose the same step.

    fit = accumax.largest_fit(needed, len(sizes), budget, can_remat=True)
    return engine(fit.micro_batch_size, fit.remat)
