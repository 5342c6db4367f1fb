"""The steps whose memory the tests bound and the benchmarks print."""

import dataclasses
import functools

import compilers
import jax
import jax.numpy as jnp
import optax
from transformer import LLAMA_8B, SMOLLM2, WIDE, Transformer

import accumax

K = 8
STACKED, LISTED = SMOLLM2, Transformer(32000, 768, 2048, 12, 12, 12, stacked=False, remat=True)
# What changes in a model for each use of bfloat16.
PRECISIONS = {
    "float32": {},
    "cast at the top": {"products": "bfloat16", "casts_first": True},
    "bfloat16": {"products": "bfloat16", "stored": "bfloat16"},
}

CLIP = optax.clip_by_global_norm(1.0)
ADAMW = optax.chain(CLIP, optax.adamw(1e-4))


def _groups(embedding, rest):
    def labels(params):
        return jax.tree.map_with_path(lambda path, _: "embed" in jax.tree_util.keystr(path), params)

    return optax.chain(CLIP, optax.partition({True: embedding, False: rest}, labels))


def _matrices(params):
    def axes(path, x):
        name = jax.tree_util.keystr(path)
        is_matrix = x.ndim > 1 and "norm" not in name and "embed" not in name
        return optax.contrib.MuonDimensionNumbers(x.ndim - 2, x.ndim - 1) if is_matrix else None

    return jax.tree.map_with_path(axes, params)


def stored(plain, k, bits):
    """`plain` for bfloat16 parameters, with `bits` for a weight and as many for its moments."""
    inner = accumax.master_weights(accumax.pack_moments(plain, bits), bits)
    return accumax.accumulate(inner, k, accumulator_dtype=None if bits == 32 else jnp.bfloat16)


def _packed(plain):
    return lambda k: accumax.accumulate(accumax.pack_moments(plain), k), plain


GROUPS = _groups(optax.adam(1e-3), optax.adamw(1e-4))
MUON = optax.contrib.muon(1e-4, nesterov=False, muon_weight_dimension_numbers=_matrices)
# Ours for a given K, and the plain optimizer that the peers wrap.
METHODS = {
    "gated_adamw": (lambda k: accumax.chain(CLIP, accumax.gated_adamw(1e-4, k)), ADAMW),
    "gated_adamw, no clip": (lambda k: accumax.gated_adamw(1e-4, k), optax.adamw(1e-4)),
    "packed groups": _packed(GROUPS),
    "gated groups in optax": (
        lambda k: _groups(accumax.gated_adam(1e-3, k), accumax.gated_adamw(1e-4, k)),
        GROUPS,
    ),
    "packed lamb": _packed(optax.lamb(1e-3)),
    "packed apply_if_finite": _packed(optax.apply_if_finite(ADAMW, 3)),
    "accumulate(adamw)": (lambda k: accumax.accumulate(ADAMW, k), ADAMW),
    "gated_sgd": (lambda k: accumax.gated_sgd(1e-4, k), optax.sgd(1e-4, 0.9)),
    "gated_muon": (
        lambda k: accumax.gated_muon(1e-4, k, muon_weight_dimension_numbers=_matrices),
        MUON,
    ),
    "accumulate(muon)": (lambda k: accumax.accumulate(MUON, k), MUON),
}
# For bfloat16 parameters.
STORAGE = {
    "master_weights, packed": (lambda k: stored(ADAMW, k, 32), ADAMW),
    "compact": (lambda k: accumax.compact(ADAMW, k), ADAMW),
    "all three at 16 bits": (lambda k: stored(ADAMW, k, 16), ADAMW),
}


def applying(tx, gradient=lambda params, grads: grads):
    """The step of a plain optax loop."""

    def step(params, state, x):
        updates, state = tx.update(gradient(params, x), state, params)
        return optax.apply_updates(params, updates), state

    return step


def build(interface, method, loss, k, size, **options):
    """A step on micro-batches of `size`, its transformation, and how many a call takes."""
    make, plain = (METHODS | STORAGE)[method]
    tx = {"MultiSteps": optax.MultiSteps(plain, k)}.get(interface) or make(k)
    if interface == "microbatch":
        mean = optax.microbatching.AccumulationType.MEAN
        return applying(plain, optax.microbatch(jax.grad(loss), 1, size, mean)), plain, k
    if interface in ("make_step", "weighted"):
        weight_fn = jnp.sum if interface == "weighted" else None
        options |= {"micro_batch_size": size, "weight_fn": weight_fn}
        return accumax.make_step(loss, tx, **options), tx, k
    if interface == "make_micro_step":
        return accumax.make_micro_step(loss, tx), tx, 1
    return applying(tx) if interface == "update" else applying(tx, jax.grad(loss)), tx, 1


def _count(params):
    return sum(x.size for x in jax.tree.leaves(params))


def compiled(compiler, step, tx, params, x):
    args = compilers.placed(
        (params, jax.eval_shape(tx.init, params), x), compilers.devices(compiler)[0]
    )
    return jax.jit(step, donate_argnums=(0, 1), keep_unused=True).lower(*args).compile()


@functools.cache
def compiled_step(compiler, model, interface, method, context=256):
    """With one text in each micro-batch. For "update", the gradient is an argument."""
    step, tx, micro_batches = build(interface, method, model.loss, K, 1)
    tokens = jax.ShapeDtypeStruct((micro_batches, context + 1), jnp.int32)
    params = model.shapes()
    return compiled(compiler, step, tx, params, params if interface == "update" else tokens)


def bytes_per_parameter(compiler, model, *args):
    return accumax.step_memory(compiled_step(compiler, model, *args)) / _count(model.shapes())


def at_precision(compiler, precision, method, interface="make_step", **changes):
    """The arguments of `compiled_step` for the model that stands for each compiler's users."""
    model, context = (SMOLLM2, 256) if compiler == "cpu" else (WIDE, 512)
    model = dataclasses.replace(model, **PRECISIONS[precision], **changes)
    return compiler, model, interface, method, context


def eight_billion_bytes():
    """Of a step with `compact` on an H100, and of its `init` with the parameters."""
    params, tx = LLAMA_8B.shapes(), STORAGE["compact"][0](K)
    placed = compilers.placed(params, compilers.devices("h100")[0])
    init = jax.jit(tx.init, keep_unused=True).lower(placed).compile()
    step = compiled_step("h100", LLAMA_8B, "make_step", "compact", 2048)
    return accumax.step_memory(step), accumax.step_memory(init)


ENCODER = Transformer(256, 256, 512, 12, 4, 4)


def coupled_step(interface, model=ENCODER, size=2):
    """InfoNCE on a transformer's mean features, with AdamW: the step and its transformation."""

    def encode(params, tokens):
        return model.features(params, tokens).mean(1)

    def by_hand(params, tokens):
        parts = tokens.reshape(-1, size, tokens.shape[1])
        return jax.lax.map(jax.checkpoint(lambda x: encode(params, x)), parts).reshape(
            len(tokens), -1
        )

    joined = optax.microbatching.AccumulationType.CONCAT
    peer = optax.microbatch(jax.checkpoint(encode), 1, size, joined)
    features = {"big batch": encode, "lax.map": by_hand, "microbatch": peer}.get(interface)
    features = features or accumax.map_batch(encode, micro_batch_size=size)

    def loss(params, tokens):
        a, b = jnp.split(features(params, tokens), 2)
        return -jnp.mean(jnp.diag(jax.nn.log_softmax(a @ b.T)))

    if interface == "make_step":
        return accumax.make_step(loss, tx := METHODS["gated_adamw"][0](1)), tx
    return applying(ADAMW, jax.grad(loss)), ADAMW


def coupled_bytes(compiler, interface):
    tokens = jax.ShapeDtypeStruct((128, 16), jnp.int32)
    step = compiled(compiler, *coupled_step(interface), ENCODER.shapes(), tokens)
    return accumax.step_memory(step) / _count(ENCODER.shapes())


def sharded_step(
    compiler,
    count,
    layout,
    interface,
    method="gated_adamw",
    layers=12,
    stacked=False,
    axis_name=None,
):
    """A step compiled for `count` devices. `layout` is "data", "state" or "fsdp"."""
    model = dataclasses.replace(LISTED, layers=layers, stacked=stacked)
    kind = jax.sharding.AxisType.Explicit if layout == "data" else jax.sharding.AxisType.Auto
    mesh = jax.sharding.Mesh(compilers.devices(compiler, count), ("data",), axis_types=(kind,))

    def placed(tree, divided):
        def spec(x):
            return (
                jax.P(*[None] * (x.ndim - 2), "data")
                if divided and x.ndim > 1 and x.size > 10**5
                else jax.P()
            )

        return jax.tree.map(lambda x: compilers.placed(x, jax.NamedSharding(mesh, spec(x))), tree)

    step, tx, micro_batches = build(interface, method, model.loss, K, count, axis_name=axis_name)
    params = placed(model.shapes(), layout == "fsdp")
    state = placed(jax.eval_shape(tx.init, model.shapes()), layout != "data")
    tokens = jax.ShapeDtypeStruct((micro_batches * count, 257), jnp.int32)
    tokens = compilers.placed(tokens, jax.NamedSharding(mesh, jax.P("data")))
    shardings = jax.tree.map(lambda x: x.sharding, (params, state))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        jitted = jax.jit(
            lambda *args: step(*args)[:2], donate_argnums=(0, 1), out_shardings=shardings
        )
        traced = jitted.trace(params, state, tokens)
    return traced.lower(lowering_platforms=("cpu" if compiler == "cpu" else "cuda",)).compile()
