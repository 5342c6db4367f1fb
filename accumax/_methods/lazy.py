"""Lazy updates (Jianlin Su, 2021): run the optimizer every time, and keep every K-th update."""

import dataclasses

import optax

from accumax._trees import Scalar, Tree, cast_like, zero_buffer
from accumax._window.method import Call, Kind, Method, narrowed, run
from accumax._window.refusals import Every, check_count, check_decay
from accumax._window.state import Fields
from accumax._window.window import Window
from accumax._xla.gates import when


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Lazy(Method):
    """The buffer holds the latest update, and only for the length of a call."""

    inner: optax.GradientTransformation
    may_skip: bool

    kind = Kind.LAZY

    def init_optimizer(self, params: Tree) -> tuple[Tree, optax.OptState]:
        return None, self.inner.init(params)

    def gradient_shapes(self, buffer: Tree, grads: Tree) -> Tree:
        return grads

    def reopen(self, old: Fields, new: Fields, template: Tree) -> Tree:
        return zero_buffer(template)

    def add(
        self, buffer: Tree, state: optax.OptState, grads: Tree, factor: Scalar, call: Call
    ) -> tuple[Tree, optax.OptState]:
        def update(carry: Tree) -> Tree:
            updates, (state,) = run([self.inner], narrowed(grads, call.template), (carry[1],), call)
            return cast_like((updates, state), carry)

        return when(factor != 0 if self.may_skip else True, update, (buffer, state))


def lazy(
    inner: optax.GradientTransformation, every: Every, *, skip_nonfinite: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` on every micro-gradient and keeps every K-th update. An estimator.

    With each β passed through `rescale_decay`, this approximates gated momentum and Su's Adam in
    no more than `inner`'s own state. It does not match the big batch, and it takes no weights.
    Schedules inside `inner` count micro-steps. The rescaling assumes the averaging form of
    momentum, so with `optax.sgd` also divide the learning rate by K.

    Example:
        >>> import accumax, optax
        >>> b1, b2 = accumax.rescale_decay(0.9, 8), accumax.rescale_decay(0.999, 8)
        >>> tx = accumax.lazy(optax.adam(1e-3, b1, b2), every=8)
    """
    method = Lazy(
        name="lazy",
        optimizer=optax.identity(),
        cheap=True,
        inner=inner,
        may_skip=skip_nonfinite,
    )
    return Window(method, every, skip_nonfinite).transformation()


def rescale_decay(beta: Scalar, every: int) -> Scalar:
    """`1 − (1 − β)/K`: the decay per micro-step that forgets about as fast as β does per window.

    Example:
        >>> import accumax
        >>> accumax.rescale_decay(0.9, every=4)
        0.975
    """
    check_decay("beta", beta)
    check_count("every", every)
    return 1 - (1 - beta) / every
