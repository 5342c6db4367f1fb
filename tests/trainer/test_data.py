"""Data as people have it: each form gives the tokens of the clean JSONL, or a clear error."""

import gzip
import json
import re
import subprocess
import sys
import tracemalloc

import pyarrow
import pytest
from data_support import digests, learnt, parquet, table
from slm_support import CHATS, TEXT, chat, read, write

from accumax.slm.data.apart import run_apart
from accumax.slm.data.files import Source
from accumax.slm.errors import UserError

PAIRS = [
    (f'Say "{i}", naïvely 😀 \\ud83d;\n\nnow', f"{i},\tthen\nNA" if i else "007") for i in range(5)
]
SHAPES = {
    "messages": lambda q, a: {"messages": chat(q, a), "id": 1},
    "parts": lambda q, a: {
        "messages": chat(*([{"type": "text", "text": t} for t in (s[:2], s[2:])] for s in (q, a)))
    },
    "sharegpt": lambda q, a: {
        "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]
    },
    "alpaca": lambda q, a: dict(
        zip(("instruction", "input", "output"), (*q.split("\n\n"), a), strict=True)
    ),
    "alpaca-no-input": lambda q, a: {"instruction": q, "input": "", "output": a},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "turns": lambda q, a: {"prompt": chat(q, a)[:1], "completion": chat(q, a)[1:]},
}


CONTAINERS = {
    "a.jsonl": lambda records: records,
    "lines.json": lambda records: records,
    "array.json": lambda records: json.dumps(records, indent=1, ensure_ascii=False),
    "spread.json": lambda records: "\n".join(json.dumps(r, indent=1) for r in records),
    "a.CSV": table,
    "excel.csv": lambda records: "\ufeffsep=;\r\n" + table(records, ";") + ";;\r\n",
    "a.tsv": lambda records: table(records, "\t", name=str.title),
    "a.parquet": lambda records: parquet(records, row_group_size=2),
}


@pytest.mark.parametrize("shape", [*SHAPES, "text"])
def test_every_shape_in_every_container(shape, tmp_path):
    make = SHAPES.get(shape, lambda q, a: {"text": q + a})
    clean = [(make if shape == "text" else SHAPES["messages"])(*pair) for pair in PAIRS]
    wanted = digests(write(tmp_path / "clean.jsonl", clean))
    for name, pack in CONTAINERS.items():
        path = write(tmp_path / name, pack([make(*pair) for pair in PAIRS]))
        assert digests(path) == wanted, name
        assert digests(write(f"{path}.gz", gzip.compress(path.read_bytes()))) == wanted, name


def test_tables_that_pandas_and_people_wrote(tmp_path):
    wanted = digests(write(tmp_path / "a.jsonl", [{"prompt": "a, b", "completion": " c"}]))
    for typed in ('prompt, completion\n"a, b", " c"', 'prompt,completion\n"a, b", c'):
        assert digests(write(tmp_path / "a.csv", typed)) == wanted
    wanted = digests(write(tmp_path / "a.jsonl", CHATS))
    assert digests(write(tmp_path / "a.csv", table(CHATS, cell=repr))) == wanted


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "array.json", "a.CSV"])
def test_how_a_file_was_saved_changes_nothing(name, tmp_path):
    content = CONTAINERS.get(name, lambda _: TEXT)([{"text": "naïve\n" * 20}] * 3)
    clean = write(tmp_path / name, content).read_bytes().replace(b"\r", b"")
    variants = [b"\xef\xbb\xbf" + clean, clean.replace(b"\n", b"\r\n")]
    variants += [b"\n" + clean + b"\n \n", clean.rstrip()] * (name != "a.txt")
    wanted = digests(tmp_path / name)
    for variant in variants:
        assert digests(write(tmp_path / name, variant)) == wanted


def test_weights_and_tool_calls_in_their_spellings(tmp_path):
    call = {"name": "add", "arguments": {"a": 1.5}}
    quoted = {"id": "1", "type": "function", "function": call | {"arguments": '{"a": 1.5}'}}
    openai = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "Add."},
        {"role": "assistant", "content": None, "tool_calls": [quoted]},
        {"role": "tool", "content": "3", "tool_call_id": "1"},
        {"role": "assistant", "content": "Four.", "weight": 0},
        {"role": "assistant", "content": "Three.", "weight": 1},
    ]
    speakers = "human", "function_call", "observation", "gpt", "gpt"
    values = "Add.", json.dumps(call), "3", "Four.", "Three."
    shared = [
        {"from": speaker, "value": value, "weight": float(value != "Four.")}
        for speaker, value in zip(speakers, values, strict=True)
    ]
    tools = [{"default": 0.5, "name": "add"}]  # Older pyarrow writes keys in this order.
    records = [{"messages": openai, "tools": tools}]
    paths = [
        write(tmp_path / "a.jsonl", records),
        write(tmp_path / "a.json", json.dumps(records)),
        write(tmp_path / "a.parquet", parquet(records)),
        write(
            tmp_path / "b.jsonl",
            [{"conversations": shared, "system": "Be brief.", "tools": json.dumps(tools)}],
        ),
    ]
    tokens = set()
    for path in paths:
        assert learnt(path) == [[f"<call>{json.dumps(call)}</call>", "Three."]]
        with read(path, context=400) as corpus:
            tokens.add(corpus.token_digest)
    assert len(tokens) == 1


def test_only_the_completion_counts_but_all_of_alpacas_history_does(tmp_path):
    records = [
        {"prompt": chat("a", "b") + chat("c", "d")[:1], "completion": "d"},
        {"history": [["a", "b"]], "instruction": "c", "output": 42},
        {"messages": [m | {"weight": 0} for m in chat("a", "b")]},
    ]
    path = write(tmp_path / "a.jsonl", records)
    assert learnt(path) == [["d"], ["b", "42"]]
    with read(path, context=400) as corpus:
        assert re.fullmatch("1 conversations were left out.* weight 0.", corpus.describe_cuts())


def test_a_folder_is_its_files_in_order(tmp_path):
    for name in ("sub", ".git", "run/base"):
        (tmp_path / name).mkdir(parents=True)
    contents = {"a.md": TEXT, "b.csv": table(CHATS), "sub/c.txt.gz": gzip.compress(b"More.")}
    paths = [write(tmp_path / name, content) for name, content in contents.items()]
    for name in ("cover.png", ".git/a.txt", "._a.md", "run/run.json"):
        write(tmp_path / name, b"\xff")
    assert digests(tmp_path) == digests(*paths)
    assert re.match(r"1 files .*cover\.png", Source((str(tmp_path),)).describe_unknown())
    assert Source((str(tmp_path),), apart=(str(paths[1]),)).files()[0] == paths[::2]
    with pytest.raises(UserError, match="holds no data"):
        digests(tmp_path / "run/base")


@pytest.mark.parametrize("name", ["a.jsonl", "a.CSV", "a.parquet"])
def test_columns_that_are_unknown_or_ambiguous_are_named(name, tmp_path):
    def saved(record):
        return write(tmp_path / name, CONTAINERS[name]([record]))

    path = saved({"Question": "a", "Answer": "b"})
    with pytest.raises(UserError, match=r'(?i)"question", "answer".*--column'):
        learnt(path)
    assert learnt(path, columns=("prompt=question", "completion=ANSWER")) == [["b"]]
    with pytest.raises(UserError, match='not "contxt"'):
        learnt(path, columns=("instruction=question", "output=answer", "input=contxt"))

    path = saved({"instruction": "a", "output": "b", "text": "Both: a b"})
    with pytest.raises(UserError, match=r"ambiguous.*--column instruction=.* or --column text="):
        learnt(path)
    assert learnt(path, columns=("instruction=instruction",)) == [["b"]]
    wanted = digests(write(tmp_path / "clean.jsonl", [{"text": "b"}]))
    assert digests(path, columns=("text=output",)) == wanted
    with pytest.raises(UserError, match="needs a value for: txet"):
        learnt(path, columns=("txet",))


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"text": "a"', "not JSON"),
        (b'{"text": 3}', '"text" string'),
        (b'["text"]', '"text" string'),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (b'{"text": "a", "Text": "b"}', "two columns"),
        (b'{"prompt": "a", "completion": null}', "needs a value"),
        (b'{"prompt": "a", "completion": {}}', "must be a string"),
        (b'{"messages": "hi"}', "list of objects"),
        (b'{"messages": [{"role": "narrator", "content": "a"}]}', "'narrator'"),
        (b'{"messages": [{"role": "assistant", "content": null}]}', '"content" string'),
        (b'{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}', "weight 0.5"),
        (b'{"messages": [{"role": "assistant", "content": [{"type": "image"}]}]}', "'image'"),
        (b'{"messages": [{"role": "assistant", "tool_calls": [{}]}]}', "tool call"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "assistant"),
    ],
)
def test_a_bad_line_is_reported_with_its_number(line, reason, tmp_path):
    with pytest.raises(UserError, match=rf"a\.jsonl:3: .*{reason}"):
        digests(write(tmp_path / "a.jsonl", b'{"text": "fine"}\n\n' + line))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\n" * 9000 + b"caf\xe9", ":9001: .*UTF-8"),
        ("a.txt", "fine".encode("utf-16-le"), ":1: .*UTF-8"),
        ("a.csv", b"text\ncaf\xe9", ":2: .*UTF-8"),
        ("a.csv", 'text\n"a\nb"\nc, d', ":4: the row has 2 cells"),
        ("a.csv", "prompt,completion\na", ":2: the row has 1 cells"),
        ("a.csv", "text,text\na,b", ":1: .*name twice"),
        ("a.tsv", 'text\n"Stop," he said.', ":2: .*stray quote"),
        ("a.csv", 'text\n"never closed\nb', ":2: .*stray quote"),
        ("a.json", '[{"text": "a"}, {"text": "b"', ", record 2: not JSON"),
        ("a.json", '[{"text": "a"}, {"txt": "b"}]', ', record 2: .*"txt"'),
        ("a.json", json.dumps([{"text": "😀 \\ud83d \ud83d then"}]), ", record 1: .*surrogate"),
        ("a.txt.gz", gzip.compress(TEXT.encode())[:-20], " is damaged"),
        ("a.jsonl.gz", "{}", " .*not gzipped"),
        ("a.parquet", parquet(CHATS)[:-20], " is damaged"),
        ("a.parquet", parquet([{"text": "a"}, {"text": None}]), ", row 2: .*needs a value"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_reported_with_the_place(name, content, message, tmp_path):
    with pytest.raises(UserError, match=re.escape(name) + message):
        digests(write(tmp_path / name, content))


@pytest.mark.parametrize("name", ["a.jsonl", "array.json", "a.CSV", "a.parquet"])
def test_a_record_past_the_limit_is_refused(name, tmp_path):
    content = CONTAINERS[name]([{"text": "a"}, {"text": ("a" * 999 + "\n") * 18_000}])
    with pytest.raises(UserError, match=r"[: ][23]: the record is over 16 million"):
        digests(write(tmp_path / name, content))


def test_truncation_is_reported(tmp_path):
    records = [{"messages": chat(q, a)} for q, a in (("a", "b"), ("a", "b" * 20), ("a" * 30, "b"))]
    with read(write(tmp_path / "a.jsonl", records)) as corpus:
        assert corpus.conversations == 2
        wanted = "1 conversations were truncated, losing 8 .* 1 were dropped"
        assert re.search(wanted, corpus.describe_cuts())
        assert corpus.batch([0, 1], 3).counted.sum(1).tolist() == [2, 13, 0]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "array.json", "a.CSV", "a.parquet"])
@pytest.mark.exhaustive
def test_memory_does_not_grow_with_the_file(name, tmp_path):
    peaks, pool = [], pyarrow.default_memory_pool()
    for count in (100, 1000):
        records = [{"text": f"{i} {TEXT}"} for i in range(count)]
        if name == "a.parquet":
            content = parquet(records, compression="none", write_batch_size=16)
        else:
            content = CONTAINERS.get(name, lambda records: TEXT * len(records))(records)
        path = write(tmp_path / name, content)
        tracemalloc.start()
        arrow = max(pool.bytes_allocated() for _ in Source((str(path),)).read())
        digests(path)
        peaks.append(tracemalloc.get_traced_memory()[1] + arrow)
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + path.stat().st_size / 10


@pytest.mark.exhaustive
def test_heavy_libraries_stay_out_of_the_process(tmp_path):
    path = write(tmp_path / "a.parquet", parquet(CHATS))
    code = f"""
import sys
from accumax.slm.data.corpus import read_corpora
from accumax.slm.data.files import Source
from accumax.slm.train.job import describe
from accumax.slm.train.settings import Settings
with read_corpora([Source(({str(path)!r},))], describe(Settings.of()), 80) as (corpus,):
    print(corpus.token_digest, "transformers" in sys.modules, "pyarrow" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == (f"{digests(path)[0]} False False\n", "")
    with pytest.raises(UserError, match=r"a\.csv:2: the row has 2 cells"):
        list(run_apart(Source((str(write(tmp_path / "a.csv", "text\na,b")),)).read))
