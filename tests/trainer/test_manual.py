"""Every command in the README and the docs runs."""

import re
import shlex
from pathlib import Path

import examples
import jax
import pytest
from slm_support import TEXT, TINY, saved_model, write

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.exhaustive
def test_commands(cli, monkeypatch):
    """With tiny models in place of the Hub's, and two steps of one example on one device."""
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    saved_model(Path("tiny"))
    write("book.txt", TEXT)
    (records,) = examples.blocks(ROOT / "docs/command-line.md", "json")
    write("chats.jsonl", records * 20)
    write("held.jsonl", records)
    write("quiz.csv", "Question,Answer\n" + "".join(f"{i}?,{i}\n" for i in range(20)))
    lines = [
        line
        for page in PAGES
        for block in examples.blocks(page, "sh")
        for line in block.splitlines()
    ]
    commands = dict.fromkeys(line for line in lines if line.startswith("accumax "))
    assert len(commands) > 5
    for command in commands:
        words = shlex.split(re.sub(r"HuggingFaceTB/\S+", "tiny", command), comments=True)[1:]
        if "--epochs" in words:
            words += ["--epochs", 0.02]
        elif words[0] in ("train", "compare") and ("--resume" not in words or "--steps" in words):
            words += ["--steps", 3 if "--resume" in words else 2]
        if words[0] in ("train", "compare") and "--resume" not in words:
            words += [*(() if "--from" in words else TINY), "--batch-size", 1]
        if "--max-memory" in words:
            words += ["--max-memory", "1TB"]  # The budget is the whole process's, tests and all.
        assert cli(*words)
