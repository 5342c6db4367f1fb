"""How far gated Adam's update is from the big batch's."""

import optax

from benchmarks import harness as h
from tests import patterns as hard


def patterns():
    """The update's mean relative error over 50,000 windows, for each (β₁, β₂)."""
    clip = {"before": [optax.clip_by_global_norm(0.01)]}
    settings = {"(0.9, 0.999)": {}, "with a very active clip": clip} | {
        str((b1, b2)): {"b1": b1, "b2": b2}
        for b1, b2 in ((0.9, 0.95), (0.95, 0.999), (0.99, 0.99999))
    }
    h.header("Gradients", *settings)
    for name in hard.PATTERNS:
        h.row(name, *(f"{hard.mean_error(name, 50_000, **s):.2%}" for s in settings.values()))


def language_model():
    """The update's mean relative error along 300 updates of Adam on the trainer's model."""
    h.header("K", "Clip", *(f"`{name}`" for name in hard.SECOND_MOMENTS))
    for k in (8, 32):
        for clip in (None, 1.0):
            errors = hard.language_model_errors(k, 300, width=128, layers=2, clip=clip)
            h.row(k, clip or "none", *(f"{error:.3%}" for error in errors.values()))
