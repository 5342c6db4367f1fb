"""The trainer's jobs in PyTorch with transformers and peft. Run by `benchmarks.trainer`."""

import argparse
import json
import time
from pathlib import Path

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def windows(tokenizer, path, context):
    tokens = tokenizer(path.read_text("utf-8"), return_tensors="pt").input_ids
    return [(window, window) for window in tokens.split(context, dim=1)]


def conversations(tokenizer, path):
    """Each alone and unpadded, with labels on its answer."""
    examples = []
    for line in path.read_text("utf-8").splitlines():
        messages = json.loads(line)["messages"]
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt").input_ids
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True).input_ids
        labels = ids.clone()
        labels[:, : len(prompt)] = -100
        examples.append((ids, labels))
    return examples


def micro_batches(batch, size):
    """Examples of like lengths together. Padding comes last, so causal attention needs no mask."""
    batch = sorted(batch, key=lambda example: example[0].numel())
    for start in range(0, len(batch), size):
        inputs, labels = zip(*((x[0], y[0]) for x, y in batch[start : start + size]), strict=True)
        yield pad_sequence(inputs, True).to(DEVICE), pad_sequence(labels, True, -100).to(DEVICE)


def train(model, examples, options):
    if options.lora:
        import peft

        config = peft.LoraConfig(r=options.lora, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    parameters = [p for p in model.to(DEVICE).train().parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)
    forward = torch.compile(model) if options.compile else model
    for step in range(options.steps):
        batch = examples[step * options.batch_size :][: options.batch_size]
        started, tokens = time.perf_counter(), sum(int((y != -100).sum()) for _, y in batch)
        count = torch.tensor(tokens, device=DEVICE)  # A new integer would be compiled anew.
        for inputs, labels in list(micro_batches(batch, options.micro_batch_size or 1)):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=options.precision == "bfloat16"):
                loss = forward(
                    inputs, labels=labels, use_cache=False, num_items_in_batch=count
                ).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        line = {"weight": tokens}
        if DEVICE == "cuda":
            torch.cuda.synchronize()
            line["device_bytes"] = torch.cuda.max_memory_allocated()
        line["tokens_per_second"] = tokens / (time.perf_counter() - started)
        with (options.out / "metrics.jsonl").open("a") as metrics:
            print(json.dumps(line), file=metrics)
        print(json.dumps(line))


def main():
    parser = argparse.ArgumentParser(description="Takes the options that accumax does.")
    parser.add_argument("job", choices=["train", "sample", "eval"])
    parser.add_argument("model")
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--prompt")
    parser.add_argument("--precision")
    parser.add_argument("--compile", action="store_true")
    for name in ("steps", "batch-size", "micro-batch-size", "context", "lora", "max-tokens"):
        parser.add_argument(f"--{name}", type=int)
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if options.job == "sample":
        prompt = tokenizer(options.prompt, return_tensors="pt")
        written = model.generate(**prompt, do_sample=False, max_new_tokens=options.max_tokens)
        print(tokenizer.decode(written[0]))
    elif options.job == "eval":
        with torch.inference_mode():
            for inputs, labels in windows(tokenizer, options.file, 1024):
                model(inputs, labels=labels, use_cache=False)
    elif options.file.suffix == ".jsonl":
        train(model, conversations(tokenizer, options.file), options)
    else:
        train(model, windows(tokenizer, options.file, options.context or 256), options)


if __name__ == "__main__":
    main()
