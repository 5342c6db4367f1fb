"""A source's documents and conversations as tokens, a group at a time."""

import collections
import functools
import hashlib
import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from accumax.slm.data.files import Source, Text
from accumax.slm.data.omissions import Omission, refuse_broken_answers
from accumax.slm.data.records import Chat
from accumax.slm.data.tokenizer import Tokenizer, Tokens
from accumax.slm.description import Description
from accumax.slm.errors import UserError

_CHARACTERS_AT_ONCE = 2**18
_PIECES_AT_ONCE = 2**10
# In the keys of `Group.cuts`, these stand before the name of a part and that of a column.
OMITTED, UNUSED = "omitted ", "unused "


class Group(NamedTuple):
    """Part of one source.

    Attributes:
        source: Its place in the list of sources.
        text: Tokens to go on the end of the source's text.
        chats: Each cut to the context. A token that does not count is stored as its complement.
        cuts: What was left out: see `Corpus.describe_cuts`.
        digest: Of all that the source has held so far, as it was before tokenizing.
        stops: The tokens that end its documents and its answers.
    """

    source: int
    text: np.ndarray
    chats: list[np.ndarray]
    cuts: collections.Counter[str]
    digest: str
    stops: set[int]


def encode(sources: list[Source], description: Description, context: int) -> Iterator[Group]:
    tokenizer = Tokenizer(description)
    for number, source in enumerate(sources):
        digest = hashlib.sha256()
        for pieces in _groups(source.read()):
            cuts: collections.Counter[str] = collections.Counter()
            for piece in pieces:
                digest.update(_spelling(piece).encode())
            given = (piece for piece in pieces if isinstance(piece, Chat))
            kept = (_cut(chat, tokenizer, context + 1, cuts, source) for chat in given)
            chats = [chat for chat in kept if chat is not None]
            text = _joined([piece for piece in pieces if isinstance(piece, Text)], tokenizer)
            stops = tokenizer.chat_stops if chats else tokenizer.stops
            yield Group(number, text, chats, cuts, digest.hexdigest(), stops)


def _groups(pieces: Iterator[Text | Chat]) -> Iterator[list[Text | Chat]]:
    """Enough to tokenize in parallel, and little enough to hold."""
    group, characters = [], 0
    for piece in pieces:
        group.append(piece)
        characters += len(_spelling(piece))
        if characters > _CHARACTERS_AT_ONCE or len(group) == _PIECES_AT_ONCE:
            yield group
            group, characters = [], 0
    yield group


def _spelling(piece: Text | Chat) -> str:
    """The same for the same data, whatever its container and wherever its text was cut."""
    if isinstance(piece, Chat):
        parts = [piece.messages, piece.tools, *filter(None, [piece.options])]
        return "\0" + json.dumps(parts, sort_keys=True, ensure_ascii=False)
    return "\0" * piece.starts + piece.text


def _joined(texts: list[Text], tokenizer: Tokenizer) -> np.ndarray:
    encoded = tokenizer.encode([t.text for t in texts], [t.starts for t in texts])
    start, end = np.array(tokenizer.start, np.int32), np.array(tokenizer.end, np.int32)
    parts = [np.zeros(0, np.int32)]
    for text, ids in zip(texts, encoded, strict=True):
        parts += [start] * text.starts + [ids] + [end] * text.ends
    return np.concatenate(parts)


def _tokens(chat: Chat, tokenizer: Tokenizer, enough: int) -> tuple[Tokens, list[Omission]]:
    if chat.plain and not tokenizer.has_template:
        lost = [Omission(name) for name in ["tools"] * bool(chat.tools) + list(chat.options or ())]
        return tokenizer.encode_completion(*chat.plain, enough), lost
    render = functools.partial(
        tokenizer.encode_chat, chat.messages, chat.tools, options=chat.options, enough=enough
    )
    try:
        tokens = render()
    except UserError:
        # A conversation is rendered several times, and a template that writes the date disagrees
        # with itself at midnight. A real fault fails again.
        tokens = render()
    return tokens, tokenizer.omissions(chat)


def _cut(
    chat: Chat, tokenizer: Tokenizer, kept: int, cuts: collections.Counter[str], source: Source
) -> np.ndarray | None:
    cuts.update(UNUSED + column for column in chat.unused)
    if not any(m["role"] == "assistant" and m.get("weight", 1) for m in chat.messages):
        cuts["weightless"] += 1
        return None
    try:
        (ids, counted, whole), lost = _tokens(chat, tokenizer, kept)
        if source.whole_answers:
            refuse_broken_answers(lost)
    except UserError as error:
        raise UserError(f"{chat.where}: {error}") from error
    cuts.update(OMITTED + omission.part for omission in lost)
    if not counted[1:kept].any():
        cuts["dropped"] += 1
        return None
    cuts["truncated"] += bool(counted[kept:].any() or not whole)
    cuts["tokens"] += int(counted[kept:].sum())
    cuts["uncounted"] += not whole
    return np.where(counted, ids, ~ids)[:kept].copy()
