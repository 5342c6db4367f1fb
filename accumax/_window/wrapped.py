"""How `make_step` reaches a window that stands inside optax's wrappers.

A wrapper may drop extra arguments, but it always passes state on. So the step puts a `WholeBatch`
in the place of each window's state, and the window then takes that one call as a whole batch.
"""

import dataclasses
from typing import Any

import jax

from accumax._trees import Tree
from accumax._window.state import WindowState


@dataclasses.dataclass(eq=False)
class Visit:
    """What a window has been given, for the step to check afterwards."""

    skips: bool  # Whether the step drops non-finite micro-gradients itself.
    method: Any = None
    grads: set[int] | None = None  # Their ids, since a traced program may keep this.
    changed: bool = False  # Whether a member ahead of the window has changed the step's gradient.

    def record(self, window: Any, grads: Tree) -> None:
        if not window.method.adds_parts or (window.skip_nonfinite and not self.skips):
            needs = "`skip_nonfinite`" if window.skip_nonfinite else window.method.name
            raise ValueError(
                f"{needs} needs each micro-gradient, but inside an optax wrapper, or with a loss "
                "scale, it would see only their mean. Give `make_step` the accumax transformation "
                "itself: join its neighbours with `accumax.chain(...)`, and move any other wrapper "
                "inside, as in `accumax.accumulate(wrapper(optimizer), every)`."
            )
        self.method, self.grads = window.method, set(map(id, jax.tree.leaves(grads)))

    def compare(self, sent: Tree) -> None:
        """Notes whether the window has got the very arrays that the step `sent` into `tx`."""
        if self.grads is None:
            raise ValueError(
                "A wrapper in `tx` never called the accumax transformation inside it with its "
                "state, so the window did not close. Move the wrapper inside: "
                "`accumax.accumulate(wrapper(optimizer), every)`."
            )
        self.changed = not self.grads <= set(map(id, jax.tree.leaves(sent)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WholeBatch:
    state: WindowState  # With no buffer, if the step has summed the gradient in it.
    weight: jax.Array
    visit: Visit = dataclasses.field(metadata={"static": True})
