"""Every example in the README and the docs runs. The recipes assert their own results."""

import re
import shlex
from pathlib import Path

import examples
import jax
import pytest
from slm_support import TEXT, TINY, saved_model, write

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples.blocks(p, "python")], ids=lambda p: p.name
)
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        examples.run(page)


def test_commands(cli):
    """With tiny models in place of the Hub's, and two steps."""
    saved_model(Path("tiny"))
    write("book.txt", TEXT)
    (records,) = examples.blocks(ROOT / "docs/command-line.md", "json")
    write("chats.jsonl", records * 20)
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
        if words[0] in ("train", "compare") and "--resume" not in words:
            words += ["--steps", 2, *(["--batch-size", 4] if "--from" in words else TINY)]
        if "--max-memory" in words:
            words += ["--max-memory", "1TB"]  # The budget is the whole process's, tests and all.
        assert cli(*words)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target
