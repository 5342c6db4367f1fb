"""A chat template, rendered by transformers, and where in its text the assistant speaks."""

import bisect
import re
import secrets
from collections.abc import Iterator
from typing import Any

from accumax.slm.data.controls import Controls
from accumax.slm.data.messages import Messages
from accumax.slm.errors import UserError

Span = tuple[int, int]  # Of characters.

# Digits, because no filter of a template changes them.
PROBE = str(10**30 + secrets.randbelow(10**30))


class Template:
    """The template that `tokenizer`, one of transformers', has for a conversation with `tools`.

    `options` are more variables for it, such as `enable_thinking`.
    """

    def __init__(
        self,
        tokenizer: Any,
        controls: Controls,
        tools: list[Any] | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        if not tokenizer.chat_template:
            raise UserError(
                "the model has no chat template. Use an instruction-tuned one, such as "
                "HuggingFaceTB/SmolLM2-135M-Instruct, or plain text."
            )
        self._tokenizer, self._tools, self._controls = tokenizer, tools, controls
        self._options = options or {}

    @property
    def source(self) -> str:
        return self._tokenizer.get_chat_template(tools=self._tools)

    def render(self, messages: Messages, prompt: bool = False) -> str:
        return self._render(messages, prompt)[0]

    def _render(self, messages: Messages, prompt: bool) -> tuple[str, list[Span] | None]:
        """The text, and the spans of `{% generation %}` if the template has that tag."""
        # `apply_chat_template` calls this too, but gives the spans only as a mask of its own ids.
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            tagged = bool(re.search(r"{%[-+]?\s*generation\s*[-+]?%}", self.source))
            rendered: Any = render_jinja_template(
                conversations=[messages],
                tools=self._tools,
                chat_template=self.source,
                return_assistant_tokens_mask=tagged,
                add_generation_prompt=prompt,
                **self._tokenizer.special_tokens_map,
                **self._options,
            )
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            raise UserError(
                f"the model's chat template refuses this conversation: {error}"
            ) from error
        texts, spans = rendered
        return texts[0], spans[0] if tagged else None

    def render_with_spans(self, messages: Messages, prompt: bool) -> tuple[str, Iterator[Span]]:
        """The text, and the spans in it that are learnt. Each is found only when asked for."""
        text, tagged = self._render(messages, prompt)
        turns = {i: m.get("weight", 1) for i, m in enumerate(messages) if m["role"] == "assistant"}
        found = (self._find(messages, i, text, prompt) for i, weight in turns.items() if weight)
        if tagged is None:
            return text, (self._until_stop(text, *span) for span in found)
        if all(turns.values()):
            return text, iter(tagged)
        return text, ((a, b) for start, stop in found for a, b in tagged if a < stop and b > start)

    def closing_tokens(self) -> list[str]:
        """The control tokens that end an assistant's turn: one of text, and one of a tool call."""
        question = {"role": "user", "content": "?"}
        call = {"id": "123456789", "type": "function", "function": {"name": PROBE, "arguments": {}}}

        def after(answer: dict[str, Any]) -> list[str]:
            text = self.tries([question, {"role": "assistant"} | answer], prompt=False) or ""
            return self._controls.pattern.findall(text.partition(PROBE)[2])

        closing = after({"content": PROBE})[:1]
        # Some templates always end by asking for another answer.
        asking = (self.tries([question], prompt=True) or "").rpartition("?")[2]
        called = after({"content": "", "tool_calls": [call]})
        if set(closing) & set(called):
            return closing
        return closing + [token for token in called if token not in asking][-1:]

    def _until_stop(self, text: str, start: int, end: int) -> Span:
        """Some templates write more after a turn's closing token, but a model stops at it."""
        stop = self._controls.stops.search(text, start, end)
        return start, stop.end() if stop else end

    def tries(self, messages: Messages, prompt: bool) -> str | None:
        """For a conversation of our own making, whose refusal is not the user's fault."""
        try:
            return self.render(messages, prompt)
        except UserError:
            return None

    def _find(self, messages: Messages, i: int, text: str, prompt: bool) -> Span:
        """Turn `i` runs from the end of the prompt that asks for it through its closing token."""
        is_last = i == len(messages) - 1 and not prompt
        before = self.tries(messages[:i], prompt=True) if i else None
        through = text if is_last else self.tries(messages[: i + 1], prompt=False)
        if before is not None and through is not None:
            through = through.rstrip()
            if text.startswith(through) and through.startswith(before.rstrip()):
                return self._shared(before, text), len(through)
        return self._find_by_probe(messages, i, text, prompt)

    def _find_by_probe(self, messages: Messages, i: int, text: str, prompt: bool) -> Span:
        """For a template whose text for a part of the conversation does not start the whole.

        Such a template drops old reasoning, say, or ends its prompt in `<think>`. With a probe in
        place of the turn, the rest of the conversation renders as it did, and so frames the turn.
        """
        opening = [*messages[:i], {"role": "assistant", "content": PROBE}]
        head, probe, tail = self.render([*opening, *messages[i + 1 :]], prompt).partition(PROBE)
        # What follows the probe even where the conversation ends with it is the turn's closing.
        closing = self.render(opening).partition(PROBE)[2]
        rest = tail[len(tail[: self._shared(closing, tail)].rstrip()) :]
        start = self._shared(head, text)
        # The probe may have come with an empty block of reasoning, where the turn has a full one.
        if not (probe and text.endswith(rest) and len(head) - start < 32):
            raise UserError(
                f"message {i + 1} cannot be found in what the model's chat template writes. Put "
                '{% generation %} tags in the template, or give the conversations as {"text": ...}.'
            )
        return start, len(text) - len(rest)

    def _shared(self, a: str, b: str) -> int:
        """The length of what both start with. It never ends inside a control token."""
        length = bisect.bisect(range(len(a)), False, key=lambda i: not b.startswith(a[: i + 1]))
        for token in self._controls.pattern.finditer(b, max(length - 128, 0), length + 128):
            if token.start() < length < token.end():
                return token.start()
        return length
