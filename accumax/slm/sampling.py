"""Generating text, with a key-value cache."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from accumax.slm import output
from accumax.slm.data.tokenizer import Tokenizer
from accumax.slm.errors import UserError
from accumax.slm.model import Cache, Compute, Llama


@jax.jit(static_argnums=0, donate_argnums=3)
def _advance(
    graph: nnx.GraphDef[Llama], params: Any, tokens: jax.Array, cache: Cache, count: jax.Array
) -> tuple[jax.Array, Cache]:
    """The logits after the first `count` of `tokens`. The others are padding."""
    llama = nnx.merge(graph, params)
    features, filled = llama.hidden(tokens[None], Compute(), cache)
    assert filled is not None
    last = output.logits(features[count - 1][None], llama.head)[0]
    return last, filled._replace(length=cache.length + count)


def generate(
    llama: Llama, prompt: Sequence[int], count: int, temperature: float, seed: int
) -> Iterator[int]:
    """`count` tokens after `prompt`. Out of positions, it goes on from the last half."""
    positions = min(_rounded(len(prompt) + count), llama.config.max_position_embeddings)
    if len(prompt) > positions:
        raise UserError(
            f"The prompt has {len(prompt)} tokens, but the model takes {positions}. Shorten it."
        )
    graph, params = nnx.split(llama)
    generator = np.random.default_rng(seed)
    cache, seen, unseen = llama.empty_cache(1, positions), 0, len(prompt)
    tokens = list(prompt)
    for _ in range(count):
        if seen + unseen > positions:
            cache, seen, unseen = cache._replace(length=jnp.int32(0)), 0, max(positions // 2, 1)
        width = 1 if unseen == 1 else min(_rounded(unseen), positions)
        padded = np.pad(np.array(tokens[-unseen:], np.int32), (0, width - unseen))
        logits, cache = _advance(graph, params, padded, cache, np.int32(unseen))
        seen, unseen = seen + unseen, 1
        scores = np.asarray(logits)
        if temperature:
            scores = scores + temperature * generator.gumbel(size=scores.shape)
        tokens.append(int(scores.argmax()))
        yield tokens[-1]


def _rounded(size: int) -> int:
    """Few distinct sizes, so that the compilation cache is of use."""
    return -(-size // 32) * 32


def complete(
    llama: Llama,
    tokenizer: Tokenizer,
    prompt: str,
    *,
    chat: bool = False,
    max_tokens: int = 200,
    temperature: float = 0.8,
    seed: int = 0,
) -> str:
    """What the model writes after `prompt`, or with `chat` its answer to it."""
    if chat:
        ids = tokenizer.encode_chat([{"role": "user", "content": prompt}], prompt=True)[0].tolist()
    else:
        ids = tokenizer.start + tokenizer.encode([prompt])[0].tolist()
    ids = ids or tokenizer.end or tokenizer.encode(["\n"])[0].tolist()
    written, stops = [], tokenizer.chat_stops if chat else tokenizer.stops
    for token in generate(llama, ids, max_tokens, temperature, seed):
        if token in stops:
            break
        written.append(token)
    # Together, since some tokenizers drop a space at the start of what they decode.
    return tokenizer.decode(ids + written)[len(tokenizer.decode(ids)) :]
