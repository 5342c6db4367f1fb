"""The optimizer behind each `--method`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax

import accumax
from accumax.slm.catalog import Role, is_multiplied, role_at
from accumax.slm.train.settings import COMPACT, Settings

_B1, _B2 = 0.9, 0.99


def schedule(settings: Settings) -> optax.Schedule:
    """Warm-up over a twentieth of the run, then a cosine down to a tenth of the peak.

    In a run that was made longer, this spans the part that was added.
    """
    steps = settings.steps - settings.start_step
    peak, warmup = settings.peak_rate, steps // 20
    rate = optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, steps, peak / 10)
    return lambda count: rate(count - settings.start_step)


def _by_path(choose: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return functools.partial(jax.tree.map_with_path, lambda path, _: choose(path))


def optimizer(settings: Settings, k: int) -> optax.GradientTransformation:
    rate, name = schedule(settings), settings.method
    decay: dict[str, Any] = {"weight_decay": settings.weight_decay, "mask": _by_path(is_multiplied)}
    stacked = optax.contrib.MuonDimensionNumbers(reduction_axis=2, output_axis=1)
    muon: dict[str, Any] = {
        "weight_decay": settings.weight_decay,
        "adam_b2": _B2,
        "consistent_rms": 0.2,  # Sizes Muon's steps like Adam's, so that one rate serves both.
        "muon_weight_dimension_numbers": _by_path(lambda p: {Role.MATRIX: stacked}.get(role_at(p))),
    }

    def gated_adamw(**options: Any) -> optax.GradientTransformation:
        return accumax.gated_adamw(rate, k, _B1, _B2, **decay, **options)

    def lazy() -> optax.GradientTransformation:
        adam = optax.scale_by_adam(*(accumax.rescale_decay(beta, k) for beta in (_B1, _B2)))
        tail = optax.add_decayed_weights(**decay), optax.scale_by_learning_rate(rate)
        return accumax.chain(accumax.lazy(adam, k), *tail)

    tx = {
        "gated-adamw": gated_adamw,
        "adamw": lambda: accumax.accumulate(optax.adamw(rate, _B1, _B2, **decay), k),
        "compact-adamw": lambda: accumax.compact(optax.adamw(rate, _B1, _B2, **decay), k),
        "gated-adam": lambda: accumax.gated_adam(rate, k, _B1, _B2),
        "adam": lambda: accumax.accumulate(optax.adam(rate, _B1, _B2), k),
        "gated-sgd": lambda: accumax.gated_sgd(rate, k, _B1),
        "sgd": lambda: accumax.accumulate(optax.sgd(rate, _B1), k),
        "gated-muon": lambda: accumax.gated_muon(rate, k, **muon),
        "muon": lambda: accumax.accumulate(optax.contrib.muon(rate, nesterov=False, **muon), k),
        "mean-of-squares": lambda: gated_adamw(second_moment="mean_of_squares"),
        "sum-of-squares": lambda: gated_adamw(second_moment="sum_of_squares"),
        "lazy": lazy,
    }[name]()
    if settings.has_master_weights and name != COMPACT:  # That one brings its own.
        tx = accumax.master_weights(tx)
    return accumax.chain(optax.clip_by_global_norm(settings.clip), tx) if settings.clip else tx
