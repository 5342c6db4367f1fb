"""The `accumax` command."""

import importlib.util
import sys

_TRAIN_EXTRA = (
    "flax orbax huggingface_hub tokenizers safetensors jinja2 matplotlib psutil filelock rich typer"
)


def main() -> None:
    if missing := [name for name in _TRAIN_EXTRA.split() if not importlib.util.find_spec(name)]:
        sys.exit(
            f"error: the command line needs the `train` extra ({missing[0]} is missing). Install "
            "accumax[train]; in a clone, run: pip install '.[train]'"
        )
    from accumax.slm.commands.cli import run

    # A sample can hold any character, and the output's encoding may not.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.exit(run(sys.argv[1:]))


if __name__ == "__main__":
    main()
