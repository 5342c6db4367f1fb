"""Choosing the micro-batch for a memory budget, by compiling and never by running."""

import bisect
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

from accumax._step.split import batch_size
from accumax._step.whole import make_step
from accumax._trees import Tree


class Fit(NamedTuple):
    """What `fit_micro_batch` returns.

    Attributes:
        micro_batch_size: The largest that fits.
        remat: Whether it takes `remat_loss_fn`.
        bytes: The step's memory at that size.
    """

    micro_batch_size: int
    remat: bool
    bytes: int


class DoesNotFit(ValueError):
    """No micro-batch fits the budget. `needed` is the least budget, in bytes, that would do."""

    def __init__(self, needed: int, budget: int) -> None:
        super().__init__(
            f"The smallest step needs {needed:,} bytes, but the budget is {budget:,}. Raise the "
            "budget, shorten the examples, rematerialise the loss or use a gated method."
        )
        self.needed = needed


def step_memory(step: Callable[..., Any] | jax.stages.Compiled, *args: Any, **kwargs: Any) -> int:
    """The bytes per device that `step(params, state, ...)` needs, with those two donated.

    This is XLA's own count: arguments, outputs and temporaries, less what they share. Nothing runs,
    and the arguments may be `jax.ShapeDtypeStruct`s. A step that is already compiled takes no
    arguments. On a backend that keeps no such count, the result is the size of the arguments, which
    is a lower bound.

    Example:
        >>> import accumax, jax, jax.numpy as jnp
        >>> params = jax.ShapeDtypeStruct((1000,), jnp.float32)
        >>> accumax.step_memory(lambda p, m: (p + 1, m + 1), params, params) // 1000
        8
    """
    if not isinstance(step, jax.stages.Compiled):
        jitted = jax.jit(step, donate_argnums=(0, 1), keep_unused=True)
        step = jitted.lower(*args, **kwargs).compile()
    usage: Any = step.memory_analysis()
    if usage is None:
        arguments = jax.tree.leaves(step.args_info)
        shardings = jax.tree.leaves(step.input_shardings, is_leaf=lambda x: x is None)
        return sum(
            math.prod(sharding.shard_shape(x.shape)) * x.dtype.itemsize
            for x, sharding in zip(arguments, shardings, strict=True)
            if sharding is not None
        )
    held = usage.argument_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
    return held + usage.temp_size_in_bytes


def largest_fit(
    memory: Callable[[int, bool], int], examples: int, max_bytes: int, *, can_remat: bool
) -> Fit:
    """Bisects `memory(micro_batch_size, remat)` over the sizes from 1 to `examples`.

    This is the search of `fit_micro_batch`, for a step that you build and measure yourself.

    Example:
        >>> import accumax
        >>> accumax.largest_fit(lambda size, remat: 100 * size, 64, 1050, can_remat=False)
        Fit(micro_batch_size=10, remat=False, bytes=1000)
    """
    memory = functools.cache(memory)
    choices = (False, True) if can_remat else (False,)
    for remat in choices:
        if memory(1, remat) <= max_bytes:
            break
    else:
        raise DoesNotFit(min(memory(1, remat) for remat in choices), max_bytes)
    size = examples
    if memory(size, remat) > max_bytes:
        size = 1 + bisect.bisect(range(2, examples), max_bytes, key=lambda n: memory(n, remat))
    return Fit(size, remat, memory(size, remat))


def fit_micro_batch(
    loss_fn: Callable[..., Any],
    tx: optax.GradientTransformation,
    params: Tree,
    batch: Tree,
    *args: Any,
    max_bytes: int,
    remat_loss_fn: Callable[..., Any] | None = None,
    weight_fn: Callable[[Tree], Any] | None = None,
    has_aux: bool = False,
    key: jax.Array | None = None,
    model_state: Tree = None,
) -> Fit:
    """The largest `micro_batch_size` at which `make_step` needs at most `max_bytes`.

    It compiles the step at a few sizes and reads `step_memory`, so nothing runs out of memory.
    `remat_loss_fn`, the same loss with `jax.checkpoint` around its layers, is tried only if
    `loss_fn` does not fit even one example. If nothing fits, it raises `DoesNotFit`. The other
    arguments are those of `make_step` and its step; arrays may be `jax.ShapeDtypeStruct`s.

    Example:
        >>> import accumax, jax.numpy as jnp
        >>> loss = lambda w, x: jnp.mean(jnp.tanh(x @ w) ** 2)
        >>> w, x, tx = jnp.zeros((8, 4096)), jnp.zeros((256, 8)), accumax.gated_sgd(0.1, every=2)
        >>> fit = accumax.fit_micro_batch(loss, tx, w, x, max_bytes=2_000_000)
        >>> fit.micro_batch_size < 256 and fit.bytes <= 2_000_000
        True
    """
    state = jax.eval_shape(tx.init, params)

    def memory(size: int, remat: bool) -> int:
        step = make_step(
            remat_loss_fn if remat and remat_loss_fn else loss_fn,
            tx,
            weight_fn=weight_fn,
            micro_batch_size=size,
            has_aux=has_aux,
            has_state=model_state is not None,
        )
        return step_memory(step, params, state, batch, *args, key=key, model_state=model_state)

    return largest_fit(memory, batch_size(batch), max_bytes, can_remat=remat_loss_fn is not None)
