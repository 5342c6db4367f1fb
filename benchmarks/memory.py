"""Memory as XLA counts it. Figures for an H100 are compiled, not run, and need `jax[cuda12]`."""

import collections
import math
import re

import steps
from compilers import HAS_GPU_COMPILER

import accumax
from benchmarks import harness as h

ROWS = [
    ("MultiSteps", "gated_adamw"),
    ("microbatch", "gated_adamw"),
    *(("make_step", method) for method in steps.METHODS),
    ("make_micro_step", "gated_adamw"),
    ("streaming", "gated_adamw"),
    ("streaming", "accumulate(adamw)"),
]
PLAIN = ("MultiSteps", "microbatch")  # These run the plain optimizer.


def steps_on_one_device():
    """Bytes per parameter of a step: rematerialised, with 256 tokens a micro-batch."""
    columns = {"CPU, stacked": ("cpu", steps.STACKED)}
    if HAS_GPU_COMPILER:
        columns |= {
            "H100, stacked": ("h100", steps.STACKED),
            "H100, listed": ("h100", steps.LISTED),
        }
    h.header("Interface", "Method", *columns)
    for interface, method in ROWS:
        cells = (steps.bytes_per_parameter(*c, interface, method) for c in columns.values())
        h.row(
            f"`{interface}`",
            "adamw" if interface in PLAIN else method,
            *(f"{x:.1f}" for x in cells),
        )


def precisions():
    """Bytes per parameter of a packed step, for each way of using bfloat16."""
    compilers = ["cpu"] + ["h100"] * HAS_GPU_COMPILER
    h.header("Parameters", *compilers)
    for precision in steps.PRECISIONS:
        args = (steps.at_precision(compiler, precision, "gated_adamw") for compiler in compilers)
        h.row(precision, *(f"{steps.bytes_per_parameter(*x):.1f}" for x in args))


def sharded():
    """Eight H100s: bytes per parameter on each, and the collectives on arrays of parameters."""
    if not HAS_GPU_COMPILER:
        return print("Skipped: install jax[cuda12], and set JAX_PLATFORMS=cpu.")
    h.header("Sharded", "Layers", "Interface", "Bytes", "MB exchanged a window")
    named, plain, peer = ("make_step", "data"), ("make_step", None), ("MultiSteps", None)
    for layout, stacked, rows in (
        ("data", True, (named, peer)),
        ("state", True, (named, plain, peer)),
        ("fsdp", False, (plain, peer)),
    ):
        for interface, axis in rows:
            compiled = steps.sharded_step(
                "h100", 8, layout, interface, stacked=stacked, axis_name=axis
            )
            h.row(
                layout,
                "stacked" if stacked else "listed",
                f"`{interface}`{', `axis_name`' if axis else ''}",
                f"{accumax.step_memory(compiled) / h.size(steps.LISTED.shapes()):.1f}",
                _traffic(compiled.as_text(), 1 if interface == "make_step" else steps.K),
            )


def _traffic(text, calls):
    """For each kind of collective, the size of its results, with every loop's trips counted."""
    bodies = dict(re.findall(r"(?ms)^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text))

    def sizes(name):
        for line in bodies[name].splitlines():
            if found := re.search(
                r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all)(-start)?\(", line
            ):
                shapes = re.findall(r"f32\[([\d,]+)\]", found[1])
                if (
                    found[2] == "all-gather" and found[3]
                ):  # It lists its operands, then its results.
                    shapes = shapes[len(shapes) // 2 :]
                yield found[2], sum(4 * math.prod(map(int, shape.split(","))) for shape in shapes)
            trips = re.search(r'known_trip_count":\{"n":"(\d+)"', line)
            for callee in re.findall(r"(?:body|calls)=%([^\s,]+)", line):
                yield from ((kind, n * int(trips[1] if trips else 1)) for kind, n in sizes(callee))

    totals = collections.Counter()
    for kind, size in sizes(re.search(r"ENTRY %(\S+)", text)[1]):
        totals[kind] += calls * size / 1e6
    return ", ".join(f"{kind} {size:,.0f}" for kind, size in sorted(totals.items()) if size >= 1)
