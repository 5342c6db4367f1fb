"""The command line, ended after some updates: `python -m benchmarks.first_updates N train ...`.

It prints their metrics last, with the GPU's peak. A whole run would spend most of its time on
writing the checkpoint and the model.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

import jax

from accumax.__main__ import main


def _watch(metrics, count):
    while not metrics.exists() or metrics.read_text().count("\n") < count:
        time.sleep(0.1)
    lines = [json.loads(line) for line in metrics.read_text().splitlines()[:count]]
    lines[-1]["device_bytes"] = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    print(*map(json.dumps, lines), sep="\n", flush=True)
    os._exit(0)


if __name__ == "__main__":
    count = int(sys.argv.pop(1))
    metrics = Path(sys.argv[sys.argv.index("--out") + 1], "metrics.jsonl")
    threading.Thread(target=_watch, args=(metrics, count), daemon=True).start()
    main()
