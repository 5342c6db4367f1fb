"""Text and conversations to tokens. Special-token strings in the user's text stay text."""

import functools
import json
import re
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import numpy as np
import tokenizers

from accumax.slm.description import Description
from accumax.slm.errors import UserError

Messages = list[dict[str, str]]

# Unicode noncharacters, which are reserved for a program's internal use.
_BREAK, _ALIAS = "\ufdd0", "\ufdd1"
_BYTE_SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
BYTE_VOCABULARY = 256 + len(_BYTE_SPECIALS)
_BYTE_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@functools.cache
def byte_tokenizer_files() -> dict[str, str]:
    """A tokenizer whose first 256 ids are the bytes, in the form that transformers loads."""
    # ByteLevel spells a printable byte as itself, and the others as chr(256), chr(257), ...
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    substitutes = iter(sorted(c for c in alphabet if ord(c) > 255))
    vocabulary = {chr(b) if chr(b) in alphabet else next(substitutes): b for b in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(_BYTE_SPECIALS)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _BYTE_SPECIALS[0],
        "chat_template": _BYTE_TEMPLATE,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps(settings, indent=2),
        "generation_config.json": json.dumps({"eos_token_id": [256, 258], "pad_token_id": 256}),
    }


class Tokenizer:
    def __init__(self, description: Description) -> None:
        source = description.files["tokenizer.json"]
        self._is_bytes = source == byte_tokenizer_files()["tokenizer.json"]
        try:
            self._core = core = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing more specific.
            raise UserError(f"The model's tokenizer.json cannot be read: {error}.") from error
        if core.get_vocab_size() > description.config.vocab_size:
            raise UserError(
                f"The tokenizer has {core.get_vocab_size()} tokens, but the model embeds only "
                f"{description.config.vocab_size}. Use the tokenizer that it was trained with."
            )
        core.no_truncation()
        core.no_padding()

        settings = description.json("special_tokens_map.json")
        settings |= description.json("tokenizer_config.json")
        self._names = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        template = description.files.get("chat_template.jinja", settings.get("chat_template"))
        if isinstance(template, list):
            template = {t["name"]: t["template"] for t in template}.get("default")
        self._template_source = template

        eos = core.token_to_id(self._names.get("eos_token", ""))
        self.end: list[int] = [] if eos is None else [eos]
        stops = description.json("generation_config.json").get("eos_token_id")
        self.stops = {*self.end, *([] if stops is None else np.ravel(stops).tolist())}
        probe = core.encode("a")
        self.start: list[int] = probe.ids[: probe.special_tokens_mask.index(0)]

        # Special tokens are never matched in text. A template reaches them through aliases.
        core.encode_special_tokens = True
        specials = {i: t for i, t in core.get_added_tokens_decoder().items() if t.special}
        self._aliases = {t.content: f"{_ALIAS}{i}{_ALIAS}" for i, t in specials.items()}
        by_length = sorted(self._aliases, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, by_length)) or "(?!)")
        core.add_tokens(
            [
                tokenizers.AddedToken(
                    self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False
                )
                for t in specials.values()
            ]
        )
        self._ids = np.arange(description.config.vocab_size + len(specials), dtype=np.int32)
        for i, token in specials.items():
            self._ids[core.token_to_id(self._aliases[token.content])] = i

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        if self._is_bytes:  # Some hundred times faster.
            return [np.frombuffer(text.encode(), np.uint8).astype(np.int32) for text in texts]
        encodings = self._core.encode_batch_fast(texts, add_special_tokens=False)
        return [self._ids[encoding.ids] for encoding in encodings]

    def decode(self, ids: Any) -> str:
        return self._core.decode([int(i) for i in ids], skip_special_tokens=False)

    def encode_chat(
        self, messages: Messages, *, prompt: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of the whole conversation, and which of them the assistant produces."""
        text = self._render(messages, prompt)
        encoding = self._core.encode(text, add_special_tokens=False)
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        counted = np.zeros(len(starts), bool)
        for i, message in enumerate(messages):
            if message["role"] == "assistant":
                before = self._render(messages[:i], prompt=True)
                through = self._render(messages[: i + 1], prompt=False).rstrip()
                if not (text.startswith(through) and through.startswith(before.rstrip())):
                    raise UserError(
                        "the model's chat template rewrites earlier turns, so the assistant's "
                        'tokens cannot be found. Give the conversations as {"text": ...}.'
                    )
                counted |= (ends > len(before)) & (starts < len(through))
        return self._ids[encoding.ids], counted

    def _render(self, messages: Messages, prompt: bool) -> str:
        def broken(text: str) -> str:
            return self._special.sub(lambda m: m[0][0] + _BREAK + m[0][1:], text)

        safe = [{"role": m["role"], "content": broken(m["content"])} for m in messages]
        try:
            text = self._template.render(messages=safe, add_generation_prompt=prompt, **self._names)
        except jinja2.TemplateError as error:
            raise UserError(
                f"the model's chat template refuses this conversation: {error}"
            ) from error
        return self._special.sub(lambda m: self._aliases[m[0]], text).replace(_BREAK, "")

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        if not self._template_source:
            raise UserError(
                "the model has no chat template. Use an instruction-tuned one, such as "
                "HuggingFaceTB/SmolLM2-135M-Instruct, or plain text."
            )

        def fail(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # The tags that mark the assistant's span for transformers print nothing.
        source = re.sub(
            r"({%-?\s*)(end)?generation\b",
            lambda m: m[1] + ("endif" if m[2] else "if true"),
            self._template_source,
        )
        return environment.from_string(source, {"raise_exception": fail})
