import pytest

from accumax.slm.commands.cli import run


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def cli(*arguments, status=0):
        found = run([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert found == status, output.err
        if status:
            assert len(output.err.splitlines()) == 1, output.err
        return output.err if status else output.out

    return cli
