"""How far packed Adam's update is from the big batch's."""

import optax
import patterns as hard

from benchmarks import harness as h


def patterns():
    """The update's relative error over 10,000 windows, mean and worst, for each (β₁, β₂)."""
    settings = {str((b1, b2)): {"b1": b1, "b2": b2} for b1, b2 in ((0.9, 0.999), (0.99, 0.99999))}
    h.header("Gradients", *settings)
    for name in hard.PATTERNS:
        runs = (hard.update_errors(name, 10_000, k=1, **s) for s in settings.values())
        h.row(name, *(f"{e.sum() / n.sum():.2%}, {(e / n)[n > 0].max():.1%}" for e, n in runs))


def extremes():
    """The worst update of 600, where |m| / √v is far from Adam's usual."""
    long = optax.adam(1.0, 0.99, 0.9)
    h.header("Case", "Worst update")
    for name, plain, gradient in [
        ("Yogi on gradients of 1e-6", optax.yogi(1.0), lambda t, x: 1e-6 * (0.3 + x)),
        ("Adam after one spike of 1e6", optax.adam(1.0), lambda t, x: x * (1 + 1e6 * (t == 20))),
        ("(0.99, 0.9), a gradient every 100 steps", long, lambda t, x: x * (t % 100 == 0)),
        ("(0.99, 0.9), 2% of the entries at random", long, lambda t, x: x[::-1] * (x > 2.05)),
    ]:
        h.row(name, f"{hard.worst_error(plain, gradient, 600):.1%}")


def language_model():
    """The update's mean relative error along 300 updates of a small transformer, at K = 8."""
    h.header("Clip", *(f"`{name}`" for name in hard.SECOND_MOMENTS))
    for clip in (None, 0.1):
        errors = hard.language_model_errors(8, 300, width=64, layers=2, clip=clip)
        h.row(clip or "none", *(f"{error:.3%}" for error in errors.values()))


def optimizers():
    """The mean relative error of `pack_moments` over 300 steps, at each optimizer's defaults."""
    names = "adamw nadam radam lamb yogi optimistic_adam_v2"
    txs = {name: getattr(optax, name)(0.01) for name in names.split()}
    txs |= {"muon": optax.contrib.muon(0.01), "galore": optax.contrib.galore(0.01, rank=4)}
    h.header(*(f"`{name}`" for name in txs))
    h.row(*(f"{hard.pipeline_error(tx, 300):.2%}" for tx in txs.values()))
