"""Keeps the control tokens that stand in users' text from becoming real ones.

Each control token has an alias, a random number that no text contains. `swap` exchanges the two,
once in the messages and once more in what the template made of them. After that the users' strings
are as they were, and only the template's own tokens are aliases. `guarded` is a tokenizer that
knows the control tokens by their aliases alone.
"""

import re
import secrets
from collections.abc import Collection
from typing import Any

import numpy as np
import tokenizers


class Controls:
    """The control tokens of `tokenizer`, one of transformers', which ends a sample at `stops`."""

    def __init__(self, tokenizer: Any, stops: Collection[int]) -> None:
        core, templates = tokenizer.backend_tokenizer, str(tokenizer.chat_template or "")
        added = core.get_added_tokens_decoder()
        ending = [added[i].content for i in stops if i in added and added[i].content.strip()]
        named = {*ending, *(getattr(tokenizer, "chat_control_tokens", None) or ())}
        self.nonce = str(10**30 + secrets.randbelow(10**30))
        aliases = {
            token.content: f"{self.nonce}{i:09}"
            for i, token in added.items()
            if token.special or token.content in named or _is_marker(token.content, templates)
        }
        self.pattern, self.stops = _any_of(aliases), _any_of(ending)
        self._other = aliases | {alias: token for token, alias in aliases.items()}
        self._either = re.compile(rf"{self.pattern.pattern}|{self.nonce}\d{{9}}")

        self.guarded = guarded = tokenizers.Tokenizer(core.model)  # Shared, not copied.
        for part in ("normalizer", "pre_tokenizer", "post_processor"):
            if getattr(core, part) is not None:
                setattr(guarded, part, getattr(core, part))
        renamed = {
            i: tokenizers.AddedToken(
                aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False
            )
            if t.content in aliases
            else t
            for i, t in added.items()
        }
        guarded.add_tokens(list(renamed.values()))
        self._ids = np.arange(core.get_vocab_size() + max(added, default=0) + len(added) + 1)
        for i, token in renamed.items():
            self._ids[guarded.token_to_id(token.content)] = i

    def ids(self, encoding: tokenizers.Encoding) -> np.ndarray:
        """The model's ids for what `guarded` encoded."""
        return self._ids[encoding.ids].astype(np.int32)

    def swap(self, value: Any) -> Any:
        """In a string, or in all the strings of lists and objects."""
        if isinstance(value, str):
            return self._either.sub(lambda match: self._other.get(match[0], match[0]), value)
        if isinstance(value, dict):
            return {self.swap(key): self.swap(item) for key, item in value.items()}
        return list(map(self.swap, value)) if isinstance(value, list) else value

    def swap_message(self, message: dict[str, Any]) -> dict[str, Any]:
        """The tags around the reasoning that opens an assistant's message are meant as tags."""
        swapped = self.swap(message)
        if message["role"] == "assistant" and (
            parts := re.fullmatch(r"(\s*<think>)(.*?)(</think>)(.*)", message["content"], re.DOTALL)
        ):
            swapped["content"] = parts[1] + self.swap(parts[2]) + parts[3] + self.swap(parts[4])
        return swapped


def _is_marker(token: str, templates: str) -> bool:
    """Tokenizers flag many markers `special: false`, just as they do added words and spaces."""
    in_template = token in templates and re.search(r"[^\w\s]", token)
    return bool(in_template or re.fullmatch(r"<[|｜].+[|｜]>", token))


def _any_of(strings: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")
