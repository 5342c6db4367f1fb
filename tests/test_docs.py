"""Every example in the README and the docs runs. The recipes assert their own results."""

import re
from pathlib import Path

import examples
import jax
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples.blocks(p, "python")], ids=lambda p: p.name
)
@pytest.mark.slow
def test_python_examples(page, tmp_path, monkeypatch):
    if page.name == "recipes.md":
        pytest.importorskip("flax")
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"):
        examples.run(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target
