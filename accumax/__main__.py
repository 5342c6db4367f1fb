"""The `accumax` command."""

import importlib.util
import os
import sys

_TRAIN_EXTRA = (
    "flax orbax huggingface_hub transformers tokenizers safetensors jinja2 pyarrow "
    "matplotlib psutil filelock rich typer tensorboardX"
)


def main() -> None:
    if missing := [name for name in _TRAIN_EXTRA.split() if not importlib.util.find_spec(name)]:
        sys.exit(
            f"error: the command line needs the `train` extra ({missing[0]} is missing). Install "
            "accumax[train]; in a clone, run: pip install '.[train]'"
        )
    # Where PyTorch is installed, transformers would import it for a tokenizer: 2 s and 250 MB.
    # It takes None to mean "not installed".
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    from accumax.slm.commands.cli import run

    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # Closed by whoever started us.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    # A sample can hold any character, and the output's encoding may not.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.exit(run(sys.argv[1:]))


if __name__ == "__main__":
    main()
