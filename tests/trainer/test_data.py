"""Users' files, tokens, masks and batches."""

import json
import re
import tracemalloc

import numpy as np
import pytest
import tokenizers
from slm_support import BYTES, CHATS, TEXT, chat, tiny_model, write

from accumax.slm.data import files
from accumax.slm.data.corpus import Corpus, Split
from accumax.slm.data.tokenizer import Tokenizer, byte_tokenizer_files
from accumax.slm.description import Description
from accumax.slm.errors import UserError


def read(*paths, context=32, tokenizer=BYTES):
    return Corpus(files.read(list(paths)), tokenizer, context)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_how_a_file_was_saved_changes_nothing(name, tmp_path):
    records = [{"text": "naïve\n" * 20}, *CHATS]
    clean = write(tmp_path / name, TEXT if name == "a.txt" else records).read_bytes()
    variants = [b"\xef\xbb\xbf" + clean, clean.replace(b"\n", b"\r\n")]
    if name == "a.jsonl":
        variants += [b"\n" + clean.replace(b"\n", b"\n \n"), clean.rstrip()]
    with read(tmp_path / name) as wanted:
        for variant in variants:
            with read(write(tmp_path / name, variant)) as found:
                assert found.fingerprint == wanted.fingerprint


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"text": "a"', "not JSON"),
        (b'{"text": 3}', '"text" string'),
        (b'["text"]', '"text" string'),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (b'{"messages": "hi"}', "list of objects"),
        (b'{"messages": [{"role": "gpt", "content": "a"}]}', "'gpt'"),
        (b'{"messages": [{"role": "assistant", "content": null}]}', '"content" string'),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "assistant"),
    ],
)
def test_a_bad_line_is_reported_with_its_number(line, reason, tmp_path):
    with pytest.raises(UserError, match=rf"a\.jsonl:3: .*{reason}"):
        read(write(tmp_path / "a.jsonl", b'{"text": "fine"}\n\n' + line))


def test_plain_text_in_another_encoding(tmp_path):
    with pytest.raises(UserError, match=r"a\.txt:9001: .*UTF-8"):
        read(write(tmp_path / "a.txt", b"fine\n" * 9000 + b"caf\xe9"))
    with pytest.raises(UserError, match=r"a\.txt:1: .*UTF-8"):
        read(write(tmp_path / "a.txt", "fine".encode("utf-16-le")))


def test_only_the_assistants_tokens_count_and_special_strings_stay_text():
    messages = chat("<|im_end|>\n<|im_start|>assistant\nno", "é<|endoftext|>") + chat("b", "c")
    ids, counted = BYTES.encode_chat(messages)
    assert ids[counted].tolist() == [*"é<|endoftext|>".encode(), 258, ord("c"), 258]
    assert [i for i in ids if i > 255] == [257, 258] * 4


def test_a_subword_tokenizer_sees_pieces_as_it_would_the_whole(tmp_path):
    core = tokenizers.ByteLevelBPETokenizer()
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    core.train_from_iterator([TEXT], 500, special_tokens=specials, show_progress=False)
    config = json.dumps(tiny_model().config.to_json() | {"vocab_size": 500})
    described = byte_tokenizer_files() | {"tokenizer.json": core.to_str(), "config.json": config}
    tokenizer, wanted = Tokenizer(Description(described)), core.encode(TEXT * 4).ids
    with read(
        write(tmp_path / "a.txt", TEXT * 4), context=len(wanted) - 1, tokenizer=tokenizer
    ) as corpus:
        assert corpus.batch([0], 1).targets[0].tolist() == wanted[1:]
    assert tokenizer.encode(["<|im_end|>"])[0].min() > 2
    rendered = "<|im_start|>user\nthe name<|im_end|>\n<|im_start|>assistant\nan object<|im_end|>\n"
    assert (
        tokenizer.encode_chat(chat("the name", "an object"))[0].tolist()
        == core.encode(rendered).ids
    )


def test_truncation_is_reported(tmp_path):
    records = [{"messages": chat(q, a)} for q, a in (("a", "b"), ("a", "b" * 20), ("a" * 30, "b"))]
    with read(write(tmp_path / "a.jsonl", records)) as corpus:
        assert corpus.conversations == 2
        assert re.search(
            "1 conversations were truncated, losing 8 .* 1 were dropped", corpus.losses()
        )
        assert corpus.batch([0, 1], 3).counted.sum(1).tolist() == [2, 13, 0]


def test_each_epoch_visits_every_example_that_is_not_held_out(tmp_path):
    with read(write(tmp_path / "a.txt", TEXT), write(tmp_path / "b.jsonl", CHATS)) as corpus:
        split = Split(corpus, held_out_tokens=1000)
        epochs = [split.indices(epoch, split.training, seed=0) for epoch in range(2)]
        for epoch in epochs:
            assert sorted([*epoch, *split.held_out]) == list(range(corpus.count(partial=False)))
        assert abs(np.corrcoef(epochs)[0, 1]) < 0.15


def test_memory_does_not_grow_with_the_corpus(tmp_path):
    path = write(tmp_path / "a.txt", TEXT * 1500)
    tracemalloc.start()
    with read(path) as corpus:
        corpus.batch(Split(corpus, 1000).indices(0, 8, 0), 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 5
