"""The tokenizer and the chat template of a model that is trained from scratch."""

import functools
import json

import tokenizers

_BYTE_SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
BYTE_VOCABULARY = 256 + len(_BYTE_SPECIALS)
_BYTE_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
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
