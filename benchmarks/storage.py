"""bfloat16 training: bytes held and moved, drift, and time, beside the peers.

`flashoptim-jax` is a peer and no dependency. Its rows appear if it is installed.
"""

import dataclasses
import importlib.util

import compilers
import drift as synthetic
import jax
import jax.numpy as jnp
import optax
import steps
from transformer import LLAMA_8B, WIDE, Transformer

import accumax
from benchmarks import harness as h
from benchmarks.traffic import traffic

HAS_FLASH = importlib.util.find_spec("flashoptim_jax") is not None
# The parameters' precision, the method and the interface of each row.
ROWS = {
    "`MultiSteps`, float32": ("float32", "gated_adamw", "MultiSteps"),
    "`optax.microbatch`, float32": ("float32", "gated_adamw", "microbatch"),
    "packed, float32": ("float32", "gated_adamw", "make_step"),
    "`master_weights`, packed": ("bfloat16", "master_weights, packed", "make_step"),
    "`compact`": ("bfloat16", "compact", "make_step"),
    "all three at 16 bits": ("bfloat16", "all three at 16 bits", "make_step"),
}
LISTED = {"stacked": False, "layers": 4, "remat": False}


def _flash(rate, **options):
    import flashoptim_jax

    # Its fused kernels need a GPU.
    fused = jax.default_backend() == "gpu"
    return flashoptim_jax.flash_adamw(rate, weight_decay=1e-4, fused=fused, **options)


def _flash_step(loss):
    """FlashOptim does not accumulate or clip, so optax does both for it."""
    tx, mean = _flash(1e-4), optax.microbatching.AccumulationType.MEAN

    def step(params, state, tokens):
        grads = optax.microbatch(jax.grad(loss), 1, 1, mean)(params, tokens)
        return tx.step(params, state, steps.CLIP.update(grads, ())[0])

    return step, tx


def held_and_moved():
    """Bytes per parameter: held, and on an H100 also moved for each micro-batch."""
    columns = [("cpu", {})] + [("h100", {}), ("h100", LISTED)] * compilers.HAS_GPU_COMPILER

    def cells(compile_for):
        for compiler, changes in columns:
            compiled, model, micro_batches = compile_for(compiler, changes)
            yield f"{accumax.step_memory(compiled) / h.size(model.shapes()):.1f}"
            if compiler == "h100":
                moved = traffic(compiled.as_text())
                yield f"{moved / micro_batches / h.size(model.shapes()):.0f}"

    def ours(precision, method, interface):
        def compile_for(compiler, changes):
            args = steps.at_precision(compiler, precision, method, interface, **changes)
            return steps.compiled_step(*args), args[1], 1 if interface == "MultiSteps" else steps.K

        return compile_for

    def flash(compiler, changes):
        _, model, *_, context = steps.at_precision(compiler, "bfloat16", None, **changes)
        tokens = jax.ShapeDtypeStruct((steps.K, context + 1), jnp.int32)
        return (
            steps.compiled(compiler, *_flash_step(model.loss), model.shapes(), tokens),
            model,
            steps.K,
        )

    names = "CPU, held", "Stacked, held", "moved", "Listed, held", "moved"
    h.header("Form", *names[: 2 * len(columns) - 1])
    for name, row in ROWS.items():
        h.row(name, *cells(ours(*row)))
    if HAS_FLASH:
        h.row("FlashOptim, not fused", *cells(flash))


def eight_billion():
    """GB on one H100 for Llama 3 8B's shape with `compact`: 2,048 tokens a micro-batch."""
    if not compilers.HAS_GPU_COMPILER:
        return print("Skipped: install jax[cuda12], and set JAX_PLATFORMS=cpu.")
    h.header("Parameters", "Step", "`init`")
    h.row(
        f"{h.size(LLAMA_8B.shapes()):,}", *(f"{n / 1e9:.1f}" for n in steps.eight_billion_bytes())
    )


def drift():
    """Drift from float32 AdamW over 400 windows: of the whole weights, and of the visible ones."""

    def cells(run):
        return (", ".join(f"{x:.2%}" for x in run(b2)) for b2 in (0.95, 0.999))

    def flash(b2):
        from flashoptim_jax import reconstruct_weights

        tx = _flash(synthetic.RATE, b2=b2)
        return synthetic.drift_of(
            lambda params, state, grads: tx.step(params, state, grads.astype(float).mean(0)),
            tx.init(synthetic.start()),
            lambda params, state: reconstruct_weights(params, state.ecc),
            b2,
        )

    h.header("Form", "β₂ = 0.95", "β₂ = 0.999")
    for name, form in synthetic.FORMS.items():
        h.row(name, *cells(lambda b2, form=form: synthetic.drift(form, b2)))
    if HAS_FLASH:
        h.row("FlashOptim", *cells(flash))


def time():
    """Milliseconds for a window with bfloat16 products, on this machine's first device.

    An accelerator runs the H100's models, and needs 40 GB. A CPU runs 25M parameters.
    """
    on_cpu = jax.default_backend() == "cpu"
    small = Transformer(4096, 512, 1408, 8, 8, 4, remat=True, products="bfloat16")
    base, tokens = (small, h.tokens(steps.K, 128)) if on_cpu else (WIDE, h.tokens(steps.K, 512))
    h.header("Form", "Stacked", "Listed")

    def timed(build, precision):
        for changes in ({}, LISTED):  # One at a time, since a device may hold no more.
            model = dataclasses.replace(base, **steps.PRECISIONS[precision], **changes)
            yield h.ms(h.race(build(model.loss, model.random()).run, seconds=1, rounds=3)[0])

    for name, (precision, method, interface) in ROWS.items():
        row = interface, method, steps.K
        h.row(name, *timed(lambda *model, row=row: h.contender(*row, *model, tokens), precision))
    if HAS_FLASH:
        h.row(
            "FlashOptim",
            *timed(lambda loss, p: h.Contender(*_flash_step(loss), p, [tokens]), "bfloat16"),
        )
