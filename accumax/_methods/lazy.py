"""Lazy updates (Jianlin Su, 2021): run the optimizer every time, and keep every K-th update."""

import dataclasses

import optax

from accumax._trees import Scalar, Tree, cast_like, zero_buffer
from accumax._window.method import Call, Method, narrowed, run
from accumax._window.refusals import Every, check_count, check_decay
from accumax._window.state import Fields
from accumax._window.window import Window
from accumax._xla.addition import Addition
from accumax._xla.gates import when


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Lazy(Method):
    """The buffer holds the latest update and `inner`'s state, and only for the length of a call."""

    inner: optax.GradientTransformation

    adds_parts = False

    def init_optimizer(self, params: Tree) -> tuple[Tree, optax.OptState]:
        return None, self.inner.init(params)

    def reopen(self, old: Fields, new: Fields, template: Tree) -> Tree:
        return zero_buffer(template), old.stages.optimizer

    def add(self, buffer: Tree, grads: Tree, add: Addition, call: Call) -> Tree:
        def update(old: Tree) -> Tree:
            given = narrowed(grads, call.template)
            updates, (state,) = run([self.inner], given, (old[1],), call)
            return cast_like((updates, state), old)

        return when(add.keep, update, buffer)

    def filled(self, state: Fields, buffer: Tree) -> Fields:
        return state._replace(buffer=buffer[0], stages=state.stages._replace(optimizer=buffer[1]))

    def check_weighs(self, feature: str) -> None:
        raise ValueError(
            f"{self.name} runs its optimizer on each micro-gradient, so it cannot take "
            f"{feature}. Use `accumax.accumulate` or a gated method."
        )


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
    method = Lazy(name="lazy", optimizer=optax.identity(), cheap=True, inner=inner)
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
