"""Where a step's memory goes, from shapes alone."""

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax

from accumax._step.models import is_train_state
from accumax._trees import Tree, find, is_inexact
from accumax._window.state import WindowState
from accumax._xla.carried import recording

# A leaf is large if it has this part of the parameters.
_LARGE = 0.02


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What `explain_memory` found. Print it.

    Attributes:
        parameters: How many there are.
        parts: The bytes per parameter on each device, by what holds them.
        whole: For each large leaf whose gradient is held whole, the reason.
        not_donated: The arguments that the step replaces, and so holds twice.
    """

    parameters: int
    parts: dict[str, float]
    whole: dict[str, str]
    not_donated: tuple[str, ...]

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    def __str__(self) -> str:
        lines = [f"Bytes for each of {self.parameters:,} parameters, on each device:"]
        lines += [f"{size:7.2f}  {part}" for part, size in self.parts.items()]
        lines.append(f"{self.total:7.2f}  in all, or {self.total * self.parameters / 1e9:.3g} GB")
        lines += [
            f"The gradient of {name} is held whole: {why}." for name, why in self.whole.items()
        ]
        lines += [f"Not donated, and so held twice: {name}." for name in self.not_donated]
        return "\n".join(lines)


def explain_memory(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Compiles `step(*args, **kwargs)`, and says what it holds. Nothing runs.

    The arguments may be `jax.ShapeDtypeStruct`s. The first is the parameters, a model or a
    `TrainState`, and the second may be the optimizer or its state. A step that is jitted is taken
    as it is, with what it donates. Any other is jitted with those two donated.

    Example:
        >>> import accumax, jax, jax.numpy as jnp, optax
        >>> tx = accumax.gated_adam(1e-3, every=2)
        >>> step = accumax.make_step(lambda w, x: jnp.mean(jnp.tanh(x @ w)), tx)
        >>> w = jax.ShapeDtypeStruct((1000, 1000), jnp.float32)
        >>> print(accumax.explain_memory(step, w, jax.eval_shape(tx.init, w), jnp.ones((2, 1000))))
        Bytes for each of 1,000,000 parameters, on each device:
           4.00  parameters
           4.00  state
           4.00  sum
        ...
        The gradient of the parameters is held whole: one product makes it...
    """
    if is_train_state(args[0]):
        params, state, replaced = args[0].params, args[0].opt_state, {"the TrainState": args[0]}
    else:
        params, state = args[0], args[1] if len(args) > 1 and _is_state(args[1]) else None
        replaced = {} if state is None else {"the parameters": params, "the state": state}
    with recording() as notes:
        lowered = _lower(step, args, kwargs, len(replaced))
    usage = lowered.compile().memory_analysis()
    if usage is None:
        raise ValueError("This backend does not tell how much memory a step takes.")

    count = sum(x.size for x in _arrays(params) if is_inexact(x))
    sums = [window.buffer for window in find(state, WindowState)]
    sizes = {
        "parameters": _bytes(params),
        "state": _bytes(state) - _bytes(sums),
        "sum": _bytes(sums),
    }
    sizes["temporaries"] = usage.temp_size_in_bytes
    # XLA does not count an argument that the step never reads.
    sizes["other arguments"] = max(usage.argument_size_in_bytes - _bytes((params, state)), 0)
    sizes["results in new memory"] = usage.output_size_in_bytes - usage.alias_size_in_bytes

    infos = jax.tree.leaves(lowered.args_info)
    donated = collections.Counter((x.shape, x.dtype) for x in infos if x.donated)
    kept: list[str] = []
    # NNX and Equinox rearrange the arguments, so they are matched by their arrays' types.
    for name, tree in reversed(replaced.items()):
        own = collections.Counter((x.shape, x.dtype) for x in _arrays(tree) if x.size > 1)
        if own <= donated:
            donated -= own
        else:
            kept.insert(0, name)
    whole = {name: why for name, size, why in notes if size >= _LARGE * count}
    return Explanation(count, {name: n / count for name, n in sizes.items()}, whole, tuple(kept))


def _lower(step: Any, args: Any, kwargs: Any, donated: int) -> Any:
    if hasattr(step, "lower"):
        lowered = step.lower(*args, **kwargs)
        return getattr(lowered, "lowered", lowered)  # NNX and Equinox wrap JAX's.
    parts = args[:donated], (args[donated:], kwargs)

    def on_arrays(*arrays: list[Any]) -> list[Any]:
        given = iter([x for own in arrays for x in own])
        first, (rest, keywords) = jax.tree.map(lambda x: next(given) if _is_array(x) else x, parts)
        return _arrays(step(*first, *rest, **keywords))

    return jax.jit(on_arrays, donate_argnums=0, keep_unused=True).lower(*map(_arrays, parts))


def _is_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype")


def _arrays(tree: Tree) -> list[Any]:
    return list(filter(_is_array, jax.tree.leaves(tree)))


def _bytes(tree: Tree) -> int:
    def shape(x: Any) -> Any:
        return x.sharding.shard_shape(x.shape) if getattr(x, "sharding", None) else x.shape

    return sum(math.prod(shape(x)) * x.dtype.itemsize for x in _arrays(tree))


def _is_state(tree: Tree) -> bool:
    def is_ours(node: Any) -> bool:
        return type(node).__module__.startswith(("optax", "accumax"))

    return any(map(is_ours, jax.tree.leaves(tree, is_leaf=is_ours)))
