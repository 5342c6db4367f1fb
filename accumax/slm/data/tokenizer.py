"""Text and conversations to the tokens that transformers gives. Users' text stays text."""

import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from accumax.slm.data.byte_tokenizer import byte_tokenizer_files
from accumax.slm.data.controls import Controls
from accumax.slm.data.messages import Messages
from accumax.slm.data.omissions import Omission, omissions
from accumax.slm.data.records import Chat
from accumax.slm.data.template import Span, Template
from accumax.slm.description import Description
from accumax.slm.errors import UserError, raise_if_the_machines

# Some tokenizers put a space in front of whatever they encode. In the middle of a document, this
# goes in front to take that space, and its tokens are dropped.
_LEAD = "a\n"


class Tokens(NamedTuple):
    """`counted` marks those that are learnt. `whole` is false if the end was not tokenized."""

    ids: np.ndarray
    counted: np.ndarray
    whole: bool


def is_bytes(description: Description) -> bool:
    """Whether this is our own tokenizer, which needs transformers only for conversations."""
    ours = Description(dict(byte_tokenizer_files()))
    return {name for name in description.files if "token" in name} == {
        name for name in ours.files if "token" in name
    } and all(
        description.json(name) | {"chat_template": 0} == ours.json(name) | {"chat_template": 0}
        for name in ("tokenizer_config.json", "tokenizer.json")
    )


class Tokenizer:
    """`start` and `end` are the tokens around a document, and `stops` those that end a sample."""

    def __init__(self, description: Description) -> None:
        self._description, self._is_bytes = description, is_bytes(description)
        if self._is_bytes:
            self._core = core = tokenizers.Tokenizer.from_str(description.files["tokenizer.json"])
            eos = core.token_to_id(description.json("tokenizer_config.json")["eos_token"])
        else:
            self._core, eos = self._served.backend_tokenizer, self._served.eos_token_id
        self._core.no_truncation()
        self._core.no_padding()
        self._core.encode_special_tokens = False

        stops = description.stops
        self.end: list[int] = stops[:1] if eos is None else [eos]
        self.stops = {*self.end, *stops}
        probe = self._core.encode("a")
        self.start: list[int] = probe.ids[: probe.special_tokens_mask.index(0)]
        self._vocabulary = description.config.vocab_size
        self._embedded(np.array(self.start + self.end, np.int32))

    @functools.cached_property
    def _served(self) -> Any:
        """The tokenizer as transformers loads it from the folder that a run exports."""
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # It warns of a missing PyTorch.
        from transformers import AutoTokenizer

        with tempfile.TemporaryDirectory() as folder:
            self._description.write(Path(folder))
            try:
                served = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
                _ = served.backend_tokenizer
            except Exception as error:  # The libraries raise nothing more specific.
                raise_if_the_machines(error, "Loading the tokenizer")
                raise UserError(
                    f"The model's tokenizer.json or tokenizer_config.json cannot be loaded "
                    f"({type(error).__name__}: {error}). Fetch the model again."
                ) from error
        return served

    @functools.cached_property
    def _controls(self) -> Controls:
        return Controls(self._served, self.stops)

    @property
    def has_template(self) -> bool:
        return bool(self._served.chat_template)

    def _embedded(self, ids: np.ndarray) -> np.ndarray:
        """Tokenizers often have a token or two more than the model, which do no harm unused."""
        if ids.max(initial=0) >= self._vocabulary:
            raise UserError(
                f"The tokenizer gives the id {ids.max()}, but the model embeds only "
                f"{self._vocabulary} tokens. Use the tokenizer that it was trained with."
            )
        return ids

    def encode(self, texts: list[str], starts: Sequence[bool] | None = None) -> list[np.ndarray]:
        """With no `start` or `end`. A text whose `starts` is false is the middle of a document."""
        if self._is_bytes:  # Some hundred times faster.
            return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]
        starts = starts or [True] * len(texts)
        led = [text if first else _LEAD + text for text, first in zip(texts, starts, strict=True)]
        encodings = self._controls.guarded.encode_batch_fast(
            [_LEAD, *led], add_special_tokens=False
        )
        lead, *results = (self._embedded(self._controls.ids(e)) for e in encodings)
        for i in (i for i, first in enumerate(starts) if not first):
            apart = np.array_equal(results[i][: len(lead)], lead)
            results[i] = results[i][len(lead) :] if apart else self.encode([texts[i]])[0]
        return results

    def decode(self, ids: Any) -> str:
        return self._core.decode([int(i) for i in ids], skip_special_tokens=False)

    def _template(self, tools: Any = None, options: Any = None) -> Template:
        controls = self._controls
        return Template(self._served, controls, controls.swap(tools), controls.swap(options))

    @functools.cached_property
    def chat_stops(self) -> set[int]:
        """`stops`, and the tokens that close a turn, which a base model's files do not name."""
        closing = self._template().closing_tokens() if self.has_template else []
        return self.stops | set(self._served.convert_tokens_to_ids(closing))

    def omissions(self, chat: Chat) -> list[Omission]:
        """The parts of `chat` that the model's template does not write."""
        safe = chat._replace(messages=list(map(self._controls.swap_message, chat.messages)))
        return omissions(safe, self._template)

    def encode_chat(
        self,
        messages: Messages,
        tools: list[dict[str, Any]] | None = None,
        *,
        options: dict[str, Any] | None = None,
        prompt: bool = False,
        enough: int | None = None,
    ) -> Tokens:
        """The conversation in the model's template. The assistant's tokens count.

        With `prompt`, it ends by asking for an answer. A long one is tokenized only until it has
        given `enough` tokens.
        """
        controls, template = self._controls, self._template(tools, options)
        safe = list(map(controls.swap_message, messages))
        text, spans = template.render_with_spans(safe, prompt)
        # Nearly every conversation has no alias, and takes transformers' own tokenizer.
        guard = controls.swap if controls.nonce in text else None
        return self._encode_spans(text, spans, enough, guard)

    def encode_completion(self, prompt: str, completion: str, enough: int | None = None) -> Tokens:
        """One document, of which the completion and the end count."""
        text = prompt + completion
        ids, counted, whole = self._encode_spans(text, [(len(prompt), len(text))], enough, str)
        end = self.end if whole else []
        ids = np.concatenate([self.start, ids, end]).astype(np.int32)
        marks = np.concatenate([[False] * len(self.start), counted, [True] * len(end)])
        return Tokens(ids, marks.astype(bool), whole)

    def _encode_spans(
        self,
        text: str,
        spans: Iterable[Span],
        enough: int | None,
        guard: Callable[[str], str] | None,
    ) -> Tokens:
        """With a `guard`, what it makes of the text goes through the guarded tokenizer."""
        core = self._controls.guarded if guard else self._core
        convert = guard or str
        # Tokenizing takes some hundred bytes a character. Twice the tokens that are needed keep
        # the cut, where tokens can differ, far from them.
        size = len(text) if enough is None else max(2**14, 12 * enough)
        while True:
            encoding = core.encode(convert(text[:size]), add_special_tokens=False)
            if size >= len(text) or len(encoding) >= 2 * (enough or 0):
                break
            size *= 2
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        counted = np.zeros(len(starts), bool)
        for span in itertools.takewhile(lambda span: span[0] < size, spans):
            first, last = (len(convert(text[: min(i, size)])) for i in span)
            counted |= (ends > first) & (starts < last)
        ids = self._controls.ids(encoding) if guard else np.array(encoding.ids, np.int32)
        return Tokens(self._embedded(ids), counted, size >= len(text))
