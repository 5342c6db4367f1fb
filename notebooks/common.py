"""The small language model and the text that the notebooks share."""

import os
import pydoc_data.topics

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx

from accumax.slm.config import Config
from accumax.slm.model import Compute, Llama

# CI sets this, to check at a reduced size that the notebooks run.
QUICK = bool(os.environ.get("ACCUMAX_QUICK"))

plt.rcParams.update({"figure.figsize": (9, 3.4), "figure.dpi": 90, "axes.grid": True})
plt.rcParams.update({"grid.alpha": 0.3, "figure.constrained_layout.use": True})

_TOPICS = [text.encode() for text in dict.fromkeys(pydoc_data.topics.topics.values())]
_BLOCKS = np.array_split(np.frombuffer(b"".join(_TOPICS), np.uint8).astype(np.int32), 400)
TRAINING = np.concatenate([block for i, block in enumerate(_BLOCKS) if i % 10])
HELD_OUT = np.concatenate(_BLOCKS[::10])


def examples(shape, context, seed=0, text=TRAINING):
    """Random passages of Python's help text, as bytes: `[*shape, context + 1]`."""
    starts = np.random.default_rng(seed).integers(len(text) - context, size=(*shape, 1))
    return text[starts + np.arange(context + 1)]


class LanguageModel:
    """The trainer's decoder as pure functions of its parameters."""

    def __init__(self, width=64, layers=2, context=32):
        self.config = Config(
            256, width, 3 * width, layers, width // 32, 1, 32, context, tie_word_embeddings=True
        )
        self.graph = nnx.graphdef(Llama.random(self.config, 0))
        self.held_out = examples((256,), context, text=HELD_OUT)

    def init(self, seed=0):
        return nnx.state(Llama.random(self.config, seed))

    def token_losses(self, params, tokens, remat=False):
        llama = nnx.merge(self.graph, params)
        return llama.token_losses(tokens[:, :-1], tokens[:, 1:], Compute(remat=remat))

    def loss(self, params, tokens, remat=False):
        return self.token_losses(params, tokens, remat).mean()

    def train(self, tx, params, micro_batches):
        """Streams `[rounds, steps, examples, tokens]`. Gives the held-out loss of each round."""

        def micro_step(carry, tokens):
            params, state = carry
            updates, state = tx.update(jax.grad(self.loss)(params, tokens), state, params)
            return (optax.apply_updates(params, updates), state), None

        def one_round(carry, tokens):
            carry, _ = jax.lax.scan(micro_step, carry, tokens)
            return carry, self.loss(carry[0], self.held_out)

        return jax.lax.scan(one_round, (params, tx.init(params)), micro_batches)[1]
