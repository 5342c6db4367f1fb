"""Where a run stands."""

from typing import NamedTuple

import jax
import numpy as np

from accumax._trees import Tree, find, is_traced
from accumax._window.state import WindowState


class Progress(NamedTuple):
    """What `progress` returns.

    Attributes:
        micro_step: Micro-batches in the open window; 0 between windows.
        step: Updates so far.
        updated: Whether the last call made an update.
        skipped: Micro-gradients that `skip_nonfinite` has dropped so far.
    """

    micro_step: jax.Array
    step: jax.Array
    updated: jax.Array
    skipped: jax.Array


def progress(state: Tree) -> Progress:
    """Reads the counters of the accumax transformation in `state`, under `jit` too.

    It looks inside optax's wrappers, a `TrainState` and an `nnx.Optimizer`. If `state` holds
    several windows, as under `optax.partition`, they must be in step; under `jit` it reads the
    first.

    Example:
        >>> import accumax
        >>> tx = accumax.gated_sgd(0.1, every=4)
        >>> _, state = tx.update(1.0, tx.init(0.0))
        >>> print(accumax.progress(state).micro_step)
        1
    """
    # NNX wraps each array in a variable, whose one leaf is the array.
    counters = [jax.tree.leaves(window.counts)[0] for window in find(state, WindowState)]
    found = [Progress(c[..., 0], c[..., 1], c[..., 2] != 0, c[..., 3]) for c in counters]
    if not found:
        raise ValueError(
            f"This {type(state).__name__} holds no accumax state. Pass the optimizer's state."
        )
    first, *others = found
    if not is_traced(first.step) and any(not np.array_equal(p[:2], first[:2]) for p in others):
        raise ValueError(
            f"This state holds {len(found)} accumax windows that are not in step. "
            "Pass the part of the state that you want to read."
        )
    return first
