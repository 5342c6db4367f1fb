"""Gradient accumulation for JAX: K micro-batches give what the one big batch gives."""

from accumax._diagnostics.equivalence import Report, check_equivalence
from accumax._diagnostics.noise import noise_scale
from accumax._diagnostics.scaling import half_life_rule, linear_rule, square_root_rule
from accumax._methods.adam import gated_adam, gated_adamw
from accumax._methods.exact import accumulate
from accumax._methods.lazy import lazy, rescale_decay
from accumax._methods.momentum import gated_muon, gated_sgd
from accumax._step.memory import DoesNotFit, Fit, fit_micro_batch, largest_fit, step_memory
from accumax._step.whole import make_step
from accumax._window.chain import chain
from accumax._window.convert import from_optax, to_optax
from accumax._window.progress import Progress, progress
from accumax._window.state import WindowState

__all__ = [
    "DoesNotFit",
    "Fit",
    "Progress",
    "Report",
    "WindowState",
    "accumulate",
    "chain",
    "check_equivalence",
    "fit_micro_batch",
    "from_optax",
    "gated_adam",
    "gated_adamw",
    "gated_muon",
    "gated_sgd",
    "half_life_rule",
    "largest_fit",
    "lazy",
    "linear_rule",
    "make_step",
    "noise_scale",
    "progress",
    "rescale_decay",
    "square_root_rule",
    "step_memory",
    "to_optax",
]
