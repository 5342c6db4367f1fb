"""Imports point one way, and the trainer uses only the library's public names."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1] / "accumax"
# A file may import from its own layer and from those before it.
LIBRARY = ["_trees", "_xla", "_window", "_methods", "_step", "_diagnostics"]
# The model and the data stand side by side, below these.
TRAINER = ["", "train", "commands"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_every_file_is_in_a_layer():
    found = {path.stem for path in ROOT.iterdir() if not path.name.startswith("__")}
    assert found - {"py", "slm"} == set(LIBRARY)


@pytest.mark.parametrize("layer", LIBRARY)
def test_a_layer_of_the_library_imports_only_those_below_it(layer):
    allowed = LIBRARY[: LIBRARY.index(layer) + 1]
    for path in [*ROOT.glob(f"{layer}/*.py"), *ROOT.glob(f"{layer}.py")]:
        for name in imports(path):
            assert name[0] not in ("flax", "equinox", "chex", "orbax"), path
            assert name[0] != "accumax" or name[1] in allowed, f"{path} imports {name}"


def test_the_trainers_imports():
    def layer(parts):
        return TRAINER.index(parts[0]) if parts and parts[0] in TRAINER else 0

    for path in ROOT.glob("slm/**/*.py"):
        for name in (name[1:] for name in imports(path) if name[0] == "accumax"):
            assert not name or not name[0].startswith("_"), f"{path} imports {name}"
            assert layer(name[1:]) <= layer(path.relative_to(ROOT / "slm").parts), (
                f"{path} imports {name}"
            )
