"""Small tokenizers and chat templates with the habits of Llama 2's, Llama 3's and Qwen's."""

import functools
import json

from slm_support import TEXT, tiny_model
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from accumax.slm.description import Description

# No header for the assistant, no generation prompt, and the system's text inside the first turn.
LLAMA_2 = """
{%- set lead = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' -%}
{%- for m in messages if m.role != 'system' -%}
  {%- if (m.role == 'user') != loop.index is odd -%}
    {{ raise_exception('Turns must alternate.') }}
  {%- elif m.role == 'user' -%}
    {{ bos_token }}[INST] {{ lead if loop.first }}{{ m.content | trim }} [/INST]
  {%- else -%}
    {{ ' ' + m.content | trim + ' ' + eos_token }}
  {%- endif -%}
{%- endfor -%}
"""

# The date, tools as JSON, and a closing token of its own for a call.
LLAMA_3 = """
{%- macro head(role) %}<|start_header_id|>{{ role }}<|end_header_id|>{{ '\\n\\n' }}{% endmacro -%}
{{ bos_token + head('system') }}Year: {{ strftime_now('%Y') }}
{%- if tools is not none %} Tools: {{ tools | tojson(indent=2) }}{% endif %}<|eot_id|>
{%- for m in messages -%}
  {{ head('ipython' if m.role == 'tool' else m.role) }}
  {%- if 'tool_calls' in m -%}
    {{ m.tool_calls[0].function | tojson }}<|eom_id|>
  {%- else -%}
    {{ m.content | trim }}<|eot_id|>
  {%- endif -%}
{%- endfor -%}
{{ head('assistant') if add_generation_prompt }}
"""

# Reasoning is kept only after the last question, where the last turn always has a block of it.
QWEN = """
{%- set last = namespace(question=-1) -%}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}
{%- endfor -%}
{%- if tools %}{{ '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif -%}
{%- for m in messages -%}
  {{ '<|im_start|>' + m.role + '\\n' }}
  {%- if m.role == 'assistant' -%}
    {%- set thought, closed, said = m.content.rpartition('</think>') -%}
    {%- set thought = m.reasoning_content or thought.removeprefix('<think>').strip() -%}
    OPEN
    {%- if loop.index0 > last.question and (thought or loop.last) -%}
      {{ '<think>\\n' + thought + '\\n</think>\\n\\n' }}
    {%- endif -%}
    {{ said.lstrip() }}
    {%- for call in m.tool_calls or [] -%}
      <tool_call>{{ call.function | tojson }}</tool_call>
    {%- endfor -%}
    <|im_end|>CLOSE{{ '\\n' }}
  {%- else -%}
    {{ m.content + '<|im_end|>\\n' }}
  {%- endif -%}
{%- endfor -%}
{{ '<|im_start|>assistant\\nPROMPT' if add_generation_prompt }}
"""
_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def qwen_template(tagged=False, prompt=""):
    tags = ("{%- generation -%}", "{% endgeneration %}") if tagged else ("", "")
    return QWEN.replace("OPEN", tags[0]).replace("CLOSE", tags[1]).replace("PROMPT", prompt)


def _sentencepiece():
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=700, special_tokens=first, show_progress=False)
    learner.train_from_iterator(TEXT.split(), trainer)
    learnt = json.loads(learner.to_str())["model"]
    merges = list(map(tuple, learnt["merges"]))
    core = Tokenizer(models.BPE(learnt["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    core.add_special_tokens(first[:3])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return core


def _byte_level(specials):
    core = Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = pre_tokenizers.Split(Regex(_WORDS), "isolated")
    core.pre_tokenizer, core.decoder = (
        pre_tokenizers.Sequence([words, as_bytes]),
        decoders.ByteLevel(),
    )
    trainer = trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=as_bytes.alphabet(), show_progress=False
    )
    core.train_from_iterator([TEXT], trainer)
    core.add_special_tokens(specials)
    return core


def _llama_3():
    names = ["begin_of_text", "start_header_id", "end_header_id", "eot_id", "eom_id"]
    core = _byte_level([f"<|{name}|>" for name in names])
    begin = "<|begin_of_text|>"
    core.post_processor = processors.TemplateProcessing(
        f"{begin} $A", special_tokens=[(begin, core.token_to_id(begin))]
    )
    return core, {"bos_token": begin, "eos_token": "<|eot_id|>", "chat_template": LLAMA_3}


def _qwen(**template):
    core = _byte_level(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    core.normalizer = normalizers.NFC()
    markers = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|fim_prefix|>", "zyzzyva"]
    core.add_tokens([AddedToken(marker, special=False, normalized=False) for marker in markers])
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>"}
    return core, settings | {"chat_template": qwen_template(**template)}


def _llama_2(**settings):
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return _sentencepiece(), names | {"chat_template": LLAMA_2} | settings


KINDS = {
    "llama2": lambda: _llama_2(tokenizer_class="LlamaTokenizer", add_bos_token=True),
    "llama2-as-stored": _llama_2,  # With this class, transformers keeps the normalizer's `▁`.
    "llama3": _llama_3,
    "qwen": _qwen,
    "qwen-tagged": lambda: _qwen(tagged=True),
    "qwen-thinking": lambda: _qwen(prompt="<think>\\n"),
}


@functools.cache
def described(kind):
    core, settings = KINDS[kind]()
    config = tiny_model().config.to_json() | {"vocab_size": 720}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"} | settings
    files = {"config.json": config, "tokenizer_config.json": settings}
    return Description(
        {k: json.dumps(v) for k, v in files.items()} | {"tokenizer.json": core.to_str()}
    )


def changed(kind, **files):
    """With more keys in JSON files, each named without its suffix. `None` removes a key."""
    description = described(kind)
    merged = {name: description.json(f"{name}.json") | keys for name, keys in files.items()}
    kept = {
        f"{n}.json": {k: v for k, v in keys.items() if v is not None} for n, keys in merged.items()
    }
    return Description(description.files | {name: json.dumps(keys) for name, keys in kept.items()})
