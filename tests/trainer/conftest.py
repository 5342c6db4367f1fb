import jax
import pytest

from accumax.slm import ops
from accumax.slm.commands.cli import run


@pytest.fixture(scope="module", autouse=True)
def _cache_every_compilation():
    """The tests run the same few tiny steps again and again, also in child processes."""
    name = "jax_persistent_cache_min_compile_time_secs"
    before = getattr(jax.config, name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(name.upper(), "0.05")
        jax.config.update(name, 0.05)
        yield
        jax.config.update(name, before)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    # Each step is compiled apart. test_packing.py checks the true number of them.
    monkeypatch.setattr(ops, "_ROW_STEPS", 2)

    def cli(*arguments, status=0):
        found = run([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert found == status, output.err
        if status:
            assert len(output.err.splitlines()) == 1, output.err
        return output.err if status else output.out

    return cli
