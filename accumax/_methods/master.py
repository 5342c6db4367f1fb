"""Half-precision parameters that learn as float32 ones do."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from accumax._methods import low_bits
from accumax._trees import Tree, dtype_of, find, is_absent, is_inexact, map_nodes, pruned, widened
from accumax._window.storage import as_plain, stored_like
from accumax._window.window import window_of
from accumax._xla.dither import bits_of
from accumax._xla.eager import init_in_one_program, is_array
from accumax._xla.sharding import place_like


class MasterState(NamedTuple):
    """What `master_weights` adds to a state.

    Attributes:
        age: The updates so far, which set the dither.
        low: For each half-precision leaf, the bits that it lacks. `None` at 16 bits.
        inner: The state of what is wrapped.
    """

    age: jax.Array
    low: Tree
    inner: optax.OptState

    def as_plain(self) -> optax.OptState:
        return as_plain(self.inner)

    def holding(self, plain: optax.OptState) -> "MasterState":
        return self._replace(inner=stored_like(plain, self.inner))


# Pickle stores a class under its module's name, and this one will not move.
MasterState.__module__ = "accumax"


def master_weights(
    tx: optax.GradientTransformation, bits: int = 32
) -> optax.GradientTransformationExtraArgs:
    """`tx`, with the bits that bfloat16 and float16 parameters lack kept in its state.

    In half precision, an update below half a weight's last bit is lost. Here `tx` runs in float32
    on the whole weights, and the parameters are those weights, rounded without bias. Other leaves
    are left to `tx`.

    The updates have the parameters' dtypes and must be applied as they are, so nothing may follow
    `master_weights` in an optax chain. An update has 8 bits of its own, so a weight that it carries
    across zero, or close to it, can miss by about a hundredth of that update.

    Args:
        tx: Any optax pipeline, or any accumax transformation.
        bits: Of a weight. 32 is float32, and takes 2 bytes of state. 24 takes 1, and rounds the
            rest without bias. 16 takes none, and only dithers the parameters: an estimator.

    Example:
        >>> import accumax, jax.numpy as jnp, optax
        >>> tx, w = accumax.master_weights(optax.sgd(2.0**-12)), jnp.ones(1, jnp.bfloat16)
        >>> state = tx.init(w)
        >>> for _ in range(3):
        ...     update, state = tx.update(jnp.ones(1, jnp.bfloat16), state, w)
        ...     w = optax.apply_updates(w, update)
        >>> print((1 - accumax.to_float32(w, state)) * 2**12)
        [3.]
    """
    if bits not in low_bits.LOW_DTYPES:
        raise ValueError(f"`master_weights` takes `bits` of 32, 24 or 16, not {bits!r}.")
    master = Master(low_bits.LOW_DTYPES[bits])
    if window := window_of(tx):
        if window.method.master:
            raise ValueError("`tx` has master weights already. Wrap it once.")
        method = dataclasses.replace(window.method, master=master)
        return dataclasses.replace(window, method=method).transformation()
    inner = optax.with_extra_args_support(tx)

    def init(params: Tree) -> MasterState:
        return init_in_one_program(lambda p: master.init(p, inner.init(widened(p))), params)

    def update(updates: Tree, state: Any, params: Tree = None, **extra_args: Any) -> Any:
        def run(weights: Tree, state: optax.OptState) -> Any:
            return inner.update(widened(updates), state, weights, **extra_args)

        return master.update(run, state, pruned(params, updates))

    return optax.GradientTransformationExtraArgs(init, update)


@dataclasses.dataclass(frozen=True)
class Master:
    low_dtype: Any

    def init(self, params: Tree, inner: optax.OptState) -> MasterState:
        def low(p: jax.Array) -> Any:
            return jnp.zeros_like(p, self.low_dtype) if _is_half(p) else optax.MaskedNode()

        if is_master(inner):
            raise ValueError("`tx` has master weights already. Wrap it once.")
        lows = jax.tree.map(low, params)
        return MasterState(jnp.zeros([], jnp.int32), lows if self.low_dtype else None, inner)

    def update(self, run: Callable[..., Any], state: MasterState, params: Tree) -> Any:
        """`run(weights, state.inner)` gives float32 updates. These are the parameters' own."""
        if params is None:
            raise ValueError(
                "`master_weights` needs the parameters: `tx.update(grads, state, params)`."
            )
        structure: Any
        leaves, structure = jax.tree.flatten(params)
        lows = [None] * len(leaves) if state.low is None else structure.flatten_up_to(state.low)
        weights = list(map(_joined, leaves, lows))
        updates, inner = run(structure.unflatten(weights), state.inner)
        updates = structure.flatten_up_to(updates)
        for i, p in enumerate(leaves):
            if _is_half(p) and not is_absent(updates[i]):
                updates[i], lows[i] = _land(p, lows[i], weights[i], updates[i], state.age)
        low = None if state.low is None else structure.unflatten(lows)
        return structure.unflatten(updates), MasterState(
            optax.safe_increment(state.age), low, inner
        )


def _land(p: jax.Array, low: Any, weight: jax.Array, update: jax.Array, age: jax.Array) -> Any:
    """The update that takes `p` to the new weight's visible part, and the new low bits."""
    # With a sharded state, both are the state's.
    p, weight = place_like(p, update), place_like(weight, update)
    new = (weight + update).astype(jnp.float32)
    target, rest = low_bits.split(new, p.dtype, None if low is None else low.dtype, age)
    # A weight that does not move is not dithered anew. At 32 bits it would get the same dither.
    moves = jnp.array(True) if low is None or low.dtype == jnp.uint16 else update != 0
    start = p.astype(jnp.float32)
    # In the parameter's own type, the sum is the same whether or not the caller casts it.
    step = low_bits.nearest(jnp.where(moves, target.astype(jnp.float32) - start, 0), p.dtype)
    if low is None:
        return step, None
    landed = low_bits.nearest(start + step.astype(jnp.float32), p.dtype)
    rest = jnp.where(bits_of(landed) == bits_of(target), rest, 0)
    return step, place_like(jnp.where(moves, rest, low), low)


def _is_half(p: Any) -> bool:
    dtype = dtype_of(p)
    if is_inexact(p) and dtype.itemsize < 2:
        raise TypeError(
            f"`master_weights` takes bfloat16, float16 and wider parameters, not {dtype}. Keep "
            "them in bfloat16, and cast them in the loss."
        )
    return dtype in (jnp.bfloat16, jnp.float16)


def _joined(p: jax.Array, low: Any) -> jax.Array:
    if low is not None and _is_half(p) == is_absent(low):
        raise TypeError(
            f"`master_weights` was initialised with other dtypes than those of the parameters, of "
            f"which one is {dtype_of(p)}. Cast them before `init`, and keep them so."
        )
    return low_bits.join(p, low) if _is_half(p) else p


def is_master(state: optax.OptState) -> bool:
    return bool(find(state, MasterState))


def _lows(params: Tree, state: optax.OptState, fn: Callable[[int, Any], Any]) -> optax.OptState:
    """`state`, with `fn(number, low)` for the low bits of each parameter."""
    if not is_master(state):
        raise ValueError("The state holds no master weights. Use `master_weights` or `compact`.")
    numbers = {_name(path): i for i, (path, _) in enumerate(jax.tree.leaves_with_path(params))}

    def visit(path: Any, low: jax.Array) -> jax.Array:
        if _name(path) not in numbers:
            raise ValueError(f"The parameters lack `{_name(path)}`. Pass those that `init` got.")
        return fn(numbers[_name(path)], low)

    return map_nodes(
        lambda node: node._replace(low=jax.tree.map_with_path(visit, node.low)), state, MasterState
    )


def _name(path: Any) -> str:
    # NNX wraps each array in a variable, in a model and in its optimizer but not in an update.
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def to_float32(params: Tree, state: optax.OptState) -> Tree:
    """The whole weights behind `params`, with the bits that `master_weights` keeps in `state`.

    `state` may also be a `TrainState` or an `nnx.Optimizer`. Jit this for a large model.
    """
    leaves, structure = jax.tree.flatten(params)
    weights = [widened(p) if is_array(p) and is_inexact(p) else p for p in leaves]

    def read(i: int, low: jax.Array) -> jax.Array:
        weights[i] = low_bits.join(leaves[i], low)
        return low

    _lows(params, state, read)
    return jax.tree.unflatten(structure, weights)


def from_float32(weights: Tree, params: Tree, state: optax.OptState) -> tuple[Tree, optax.OptState]:
    """`params` and `state`, set to float32 `weights`. At 32 bits, none of their bits is lost.

    `params` gives the dtypes. A model that was stored in half precision needs no such step.

    Example:
        >>> import accumax, jax.numpy as jnp, optax
        >>> tx, weights = accumax.master_weights(optax.adam(1e-3)), jnp.array([0.1, 0.2])
        >>> params = weights.astype(jnp.bfloat16)
        >>> params, state = accumax.from_float32(weights, params, tx.init(params))
        >>> print(params.dtype, accumax.to_float32(params, state) == weights)
        bfloat16 [ True  True]
    """
    structure: Any
    leaves, structure = jax.tree.flatten(params)
    wholes = structure.flatten_up_to(weights)
    new = [
        jnp.asarray(w, p.dtype) if is_array(p) else p for w, p in zip(wholes, leaves, strict=True)
    ]

    def write(i: int, low: jax.Array) -> jax.Array:
        new[i], low = low_bits.split(jnp.asarray(wholes[i]), new[i].dtype, low.dtype, -1)
        return low

    state = _lows(params, state, write)
    return structure.unflatten(new), state
