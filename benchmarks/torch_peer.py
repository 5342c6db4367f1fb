"""The trainer's jobs in PyTorch with transformers. Optional; run by `benchmarks.trainer`."""

import json
import sys
import time
from pathlib import Path

import torch
import transformers

job, name, *rest = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

if job == "sample":
    prompt, count = tokenizer(rest[0], return_tensors="pt"), int(rest[1])
    print(tokenizer.decode(model.generate(**prompt, do_sample=False, max_new_tokens=count)[0]))
    sys.exit()

tokens = tokenizer(Path(rest[0]).read_text("utf-8"), return_tensors="pt").input_ids
if job == "eval":
    with torch.inference_mode():
        for start in range(0, tokens.shape[1] - 1, 1024):
            window = tokens[:, start : start + 1025]
            model(window, labels=window, use_cache=False)
    sys.exit()

model.train()
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
micro_batches = iter(tokens.split(256, dim=1))
for _ in range(int(rest[2])):
    started = time.perf_counter()
    for _ in range(4):
        micro = next(micro_batches)
        with torch.autocast("cpu", torch.bfloat16, enabled=rest[1] == "bfloat16"):
            loss = model(micro, labels=micro, use_cache=False).loss / 4
        loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    with open(rest[3], "a") as metrics:
        print(
            json.dumps({"tokens_per_second": 1024 / (time.perf_counter() - started)}), file=metrics
        )
