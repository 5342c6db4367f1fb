"""The commands, as users run them. Most use all four of the tests' CPU devices."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from slm_support import CHATS, TEXT, TINY, chat, metrics, saved_model, write

from accumax.slm.errors import UserError
from accumax.slm.train import machine
from accumax.slm.train.engine import Engine, Workload
from accumax.slm.train.job import describe
from accumax.slm.train.planning import plan
from accumax.slm.train.settings import Settings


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


@pytest.mark.exhaustive
def test_compare_runs_every_method_and_the_pairs_agree(cli, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    pairs = [(f"gated-{name}", name) for name in ("adamw", "sgd", "muon")]
    names = [*(name for pair in pairs for name in pair), "sum-of-squares", "lazy"]
    table = cli("compare", *TINY, "--steps", 4, "--method", ",".join(names), "--out", "all")
    assert all(re.search(rf" {name} .* \d\.\d{{4}} .* MB", table) for name in names)
    assert Path("all/curves.png").exists() and "None was clipped" in table
    for gated, exact in pairs:
        np.testing.assert_allclose(metrics(f"all/{gated}"), metrics(f"all/{exact}"), rtol=1e-4)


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


def measured(*arguments, cache):
    """Runs the command with one device, and returns the result and the largest process's peak."""
    code = (
        "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:]); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
    )
    command = [sys.executable, "-c", code, sys.executable, "-m", "accumax", *map(str, arguments)]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}
    del environment["JAX_DISABLE_MOST_OPTIMIZATIONS"]  # The compiler's own memory counts too.
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    return result, 1024 * int(result.stdout.split()[-1])


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has other units")
@pytest.mark.exhaustive
def test_the_budget_that_is_recommended_holds_on_a_cold_cache_with_a_huge_chat(tmp_path):
    data = write(tmp_path / "a.jsonl", [{"messages": chat("a", "word " * 3_000_000)}, *CHATS])
    command = ["train", data, *TINY, "--batch-size", 1, "--steps", 1, "--out", tmp_path / "run"]
    refusal, _ = measured(*command, "--max-memory", "1MB", cache=tmp_path / "one")
    enough = re.search(r"--max-memory (\S+)GB", refusal.stderr)[1]
    result, peak = measured(*command, "--max-memory", f"{enough}GB", cache=tmp_path / "another")
    assert result.returncode == 0, result.stderr
    assert "losing over" in result.stdout
    assert peak <= float(enough) * 1e9 <= 0.7e9


def test_a_budget_picks_the_fewest_passes_and_rematerialises_last(monkeypatch):
    """On an accelerator, where the budget is the step's alone. Here a step is a formula."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    monkeypatch.setattr(Engine, "compiled", {128: SimpleNamespace(memory_analysis=lambda: "known")})
    cost = property(lambda e: e.micro_batch_size * (10 if e.settings.remat else 100))
    monkeypatch.setattr(Engine, "step_bytes", cost)

    def planned(budget):
        settings = Settings.of(batch_size=32, max_memory=budget)  # 8 on each device.
        engine = plan(describe(settings), Workload(describe(settings).config), settings)
        return engine.micro_batch_size, engine.settings.remat

    assert [planned(n) for n in (800, 799, 100, 99)] == [
        (8, False),
        (4, False),
        (1, False),
        (8, True),
    ]
    monkeypatch.setattr(Engine, "compiled", {128: SimpleNamespace(memory_analysis=lambda: None)})
    with pytest.raises(UserError, match="does not tell"):
        planned(800)


@pytest.mark.parametrize(
    ("capability", "precision"),
    [("7.5", "float32"), ("10.0", "bfloat16"), ("gfx906", "float32"), ("gfx942", "bfloat16")],
)
def test_the_precision_on_a_gpu(capability, precision, monkeypatch):
    device = SimpleNamespace(platform="gpu", compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert machine.faster_precision() == precision


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/jobs/7/step", "jobs/7/memory.max"),
        ("0::/", "memory.max"),
        ("4:cpu,memory:/jobs/7\n0::/", "memory/jobs/7/memory.limit_in_bytes"),
        ("4:memory:/outside/the/container", "memory/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_any_control_group_counts(membership, file, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_MEMBERSHIPS", write(tmp_path / "cgroup", membership))
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine.psutil, "swap_memory", lambda: SimpleNamespace(total=0))
    for name, limit in (("jobs/7/step/memory.max", "max\n"), (file, "1000\n")):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write(tmp_path / name, limit)
    assert machine.host_bytes() == 1000


@pytest.mark.exhaustive
def test_epochs_take_every_example_as_often_and_validation_is_the_file(cli):
    Path("data").mkdir()
    write("data/train.jsonl", CHATS[:20])
    write("data/valid.jsonl", CHATS[20:27])
    options = "--validation", "data/valid.jsonl", "--context", 48, "--out", "run"
    assert "(1.00 epochs in 3 steps), 7 to" in cli("train", "data", *TINY, *options, "--epochs", 1)
    tokens = sum(len(record["messages"][1]["content"]) + 1 for record in CHATS[:20])
    assert sum(metrics("run", "weight")) == tokens
    scored = json.loads(cli("eval", "run", "data/valid.jsonl", "--json"))
    assert scored["loss"] == pytest.approx(metrics("run", "val_loss")[-1], rel=1e-5)
    assert "is finished" in cli("train", "--resume", "run", "--epochs", 1)
    assert "new total" in cli("train", "--resume", "run", "--epochs", 0.5, status=1)
    cli("train", "--resume", "run", "--epochs", 2)
    assert sum(metrics("run", "weight")) == 2 * tokens


def test_escape_sequences_do_not_reach_the_terminal(cli):
    saved_model(Path("tiny"))
    evil = "\x1b]0;a\x07\x9b2J\r\u202e"
    outputs = [
        cli("train", write("a.txt", (evil + "b") * 99), *TINY, "--dry-run"),
        cli("train", f"{evil}.txt", status=1),
        cli("train", write("a.jsonl", [{evil: 1}]), status=1),
        cli("sample", "tiny", "--prompt", evil, "--max-tokens", 20),
    ]
    for output in outputs:
        assert r"\x1b]0;a\x07" in output and not set(output) & set("\x1b\x07\x9b\r\u202e")
    assert "not UTF-8" in cli("sample", "tiny", "--prompt", "caf\udce9", status=1)


@pytest.mark.exhaustive
def test_a_run_outlives_the_reader_of_its_output(tmp_path):
    command = [sys.executable, "-m", "accumax", "train", *map(str, TINY), "--steps", "2"]
    command += ["--batch-size", "1"]  # The quickest to compile.
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=tmp_path) as process:
        process.stdout.close()
    assert process.returncode == 0 and (tmp_path / "runs/gated-adamw-1/model").is_dir()
    closed = subprocess.run(["sh", "-c", '"$@" >&-', "sh", *command[:3], "--help"])
    assert closed.returncode == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.txt", "missing.txt does not exist"),
        ("short.txt", "too short"),
        ("--steps 0", "--steps must be"),
        ("--steps 9999999999", "--steps must be at most"),
        ("--epochs 1 --steps 5", "leave out --steps"),
        ("--epochs 1e9", "Lower it"),
        ("--width 1048576", "Lower --width"),
        ("--layers 100000000", "Lower --width or --layers"),
        ("--batch-size 1000000000 --out a/b/c", "--batch-size"),
        ("--batch-size 100000", "more than the data's"),
        ("--context 50000", "Lower --context"),
        ("--validation missing.txt", "missing.txt does not exist"),
        ("--column colour=red short.txt", "FIELD=NAME"),
        ("--from ./missing", "not a folder"),
        ("--steps many", "--steps"),
        ("--method adagrad", "--method must be one of"),
        ("--batch-size 4 --micro-batch-size 8", "larger than"),
        ("--method gated-sgd --clip 1", "cannot --clip"),
        ("--max-memory lots", "such as 2.5GB"),
        ("--learning-rate nan", "--learning-rate"),
        ("--lora 16", "name one with --from"),
        ("--from .", "no config.json"),
        ("--out .", "already exists"),
        ("--resume .", "no readable run.json"),
        ("--resume . --seed 5", "takes --seed from the run"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(cli, arguments, message):
    write("short.txt", "Too short.")
    assert message in cli("train", *arguments.split(), status=2 if "many" in arguments else 1)
    assert [path.name for path in Path().iterdir()] == ["short.txt"]


def test_the_library_needs_no_flax_and_the_command_names_the_extra():
    code = "import sys; sys.modules['flax'] = None; import accumax.__main__ as m; m.main()"
    result = subprocess.run([sys.executable, "-c", code, "train"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "accumax[train]" in result.stderr and "Traceback" not in result.stderr
