"""The commands, as users run them. The tests' four CPU devices are all used."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
import pytest
from slm_support import CHATS, TEXT, TINY, metrics, saved_model, write

from accumax.slm.train import machine


def test_training_learns_and_leaves_a_model(cli):
    output = cli("train", *TINY, "--steps", 60, "--batch-size", 16, "--micro-batch-size", 2)
    assert "K = 2 micro-batches of 2 on each of 4 devices" in output
    assert all(word in output for word in ("8.0 bytes", "tokens/s", "noise scale", "Sample:"))
    run = Path("runs/gated-adamw-1")
    assert metrics(run, "step") == list(range(1, 61))
    assert metrics(run, "val_loss")[-1] < metrics(run, "initial_val_loss")[0] - 1.5
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads(cli("eval", run / "model", write("a.txt", TEXT), "--json"))["loss"] < 4
    assert len(cli("sample", run, "--prompt", "The ", "--max-tokens", 50)) > 40


def test_compare_runs_every_method_and_the_pairs_agree(cli):
    pairs = [(f"gated-{name}", name) for name in ("adamw", "sgd", "muon")]
    names = [*(name for pair in pairs for name in pair), "sum-of-squares", "lazy"]
    table = cli("compare", *TINY, "--steps", 4, "--method", ",".join(names), "--out", "all")
    assert all(re.search(rf" {name} .* \d\.\d{{4}} .* MB", table) for name in names)
    assert Path("all/curves.png").exists()
    for gated, exact in pairs:
        np.testing.assert_allclose(metrics(f"all/{gated}"), metrics(f"all/{exact}"), rtol=1e-4)


def test_a_chat_fine_tune_does_not_depend_on_the_split(cli):
    saved_model(Path("tiny"))
    common = ["train", write("a.jsonl", CHATS), "--from", "tiny", "--context", 48, "--steps", 3]
    common += ["--batch-size", 11, "--method", "sgd", "--precision", "float32"]
    for size in (2, 3):
        cli(*common, "--micro-batch-size", size, "--out", size)
    np.testing.assert_allclose(metrics("2"), metrics("3"), rtol=1e-5)
    assert len(set(metrics("2", "weight"))) > 1


def test_eval_is_the_mean_over_every_predicted_token(cli):
    llama, tokens = saved_model(Path("tiny")), np.array([list(TEXT.encode()[:100])])
    windows = [tokens[:, start : start + 65] for start in (0, 64)]
    entropy = optax.softmax_cross_entropy_with_integer_labels
    wanted = sum(entropy(llama(w[:, :-1]), w[:, 1:]).sum() for w in windows) / 99
    found = json.loads(cli("eval", "tiny", write("a.txt", TEXT[:100]), "--context", 64, "--json"))
    assert found["tokens"] == 99
    assert math.isclose(found["loss"], wanted, rel_tol=1e-5)


def test_dry_run_shows_the_mask_and_writes_nothing(cli):
    output = cli("train", write("a.jsonl", CHATS), *TINY, "--dry-run")
    assert re.search(r"assistant\n⟦yes", output)
    assert all(word in output for word in ("Memory", "Expected time", "truncated"))
    assert [path.name for path in Path().iterdir()] == ["a.jsonl"]


def test_max_memory_picks_what_fits_and_says_what_would(cli, monkeypatch):
    monkeypatch.setattr(machine, "resident_bytes", lambda: 0)
    command = ["train", *TINY, "--layers", 8, "--context", 512, "--batch-size", 16, "--dry-run"]
    refusal = cli(*command, "--max-memory", "1MB", status=1)
    enough = re.search(r"--max-memory (\S+GB)", refusal)[1]
    assert "rematerialised" in cli(*command, "--max-memory", enough)
    roomy = cli(*command, "--max-memory", "10GB")
    assert "K = 1 " in roomy and "rematerialised" not in roomy


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.txt", "missing.txt does not exist"),
        ("short.txt", "too short"),
        ("--steps 0", "--steps must be"),
        ("--steps many", "--steps"),
        ("--method adagrad", "--method must be one of"),
        ("--batch-size 4 --micro-batch-size 8", "larger than"),
        ("--method gated-sgd --clip 1", "cannot --clip"),
        ("--max-memory lots", "such as 2.5GB"),
        ("--learning-rate nan", "--learning-rate"),
        ("--from .", "no config.json"),
        ("--out .", "already exists"),
        ("--resume .", "no readable run.json"),
        ("--resume . --seed 5", "takes --seed from the run"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(cli, arguments, message):
    write("short.txt", "Too short.")
    assert message in cli("train", *arguments.split(), status=2 if "many" in arguments else 1)
    assert [path.name for path in Path().rglob("*") if path.name != "runs"] == ["short.txt"]


def test_the_library_needs_no_flax_and_the_command_names_the_extra():
    code = "import sys; sys.modules['flax'] = None; import accumax.__main__ as m; m.main()"
    result = subprocess.run([sys.executable, "-c", code, "train"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "accumax[train]" in result.stderr and "Traceback" not in result.stderr
