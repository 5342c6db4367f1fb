"""Gradient accumulation for JAX: K micro-batches give what the one big batch gives."""

from accumax._diagnostics.equivalence import Report, check_equivalence
from accumax._diagnostics.memory import Explanation, explain_memory
from accumax._diagnostics.noise import noise_scale
from accumax._diagnostics.scaling import half_life_rule, linear_rule, square_root_rule
from accumax._methods.adam import gated_adam, gated_adamw
from accumax._methods.compact import compact
from accumax._methods.exact import accumulate
from accumax._methods.lazy import lazy, rescale_decay
from accumax._methods.master import MasterState, from_float32, master_weights, to_float32
from accumax._methods.momentum import gated_muon, gated_sgd
from accumax._methods.packed import pack_moments
from accumax._methods.word import ExactMoments, PackedAdamState, SplitWords
from accumax._step.gradient import value_and_grad
from accumax._step.map_batch import map_batch
from accumax._step.memory import DoesNotFit, Fit, fit_micro_batch, largest_fit, step_memory
from accumax._step.micro import make_micro_step
from accumax._step.whole import make_step
from accumax._window.chain import chain
from accumax._window.convert import from_optax, to_optax
from accumax._window.progress import Progress, progress
from accumax._window.state import Stages, WindowState
from accumax._window.upgrade import upgrade
from accumax._xla.switch import plain_path

__all__ = [
    "DoesNotFit",
    "ExactMoments",
    "Explanation",
    "Fit",
    "MasterState",
    "PackedAdamState",
    "Progress",
    "Report",
    "SplitWords",
    "Stages",
    "WindowState",
    "accumulate",
    "chain",
    "check_equivalence",
    "compact",
    "explain_memory",
    "fit_micro_batch",
    "from_float32",
    "from_optax",
    "gated_adam",
    "gated_adamw",
    "gated_muon",
    "gated_sgd",
    "half_life_rule",
    "largest_fit",
    "lazy",
    "linear_rule",
    "make_micro_step",
    "make_step",
    "map_batch",
    "master_weights",
    "noise_scale",
    "pack_moments",
    "plain_path",
    "progress",
    "rescale_decay",
    "square_root_rule",
    "step_memory",
    "to_float32",
    "to_optax",
    "upgrade",
    "value_and_grad",
]
