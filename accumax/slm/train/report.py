"""What a run has to show: its result, and the lines that sum it up."""

import dataclasses
import math
import statistics
from pathlib import Path

import numpy as np
from rich.console import Console

import accumax
from accumax.slm import processes, sampling
from accumax.slm.data.tokenizer import Tokenizer
from accumax.slm.errors import UserError
from accumax.slm.model import Llama
from accumax.slm.train import plots
from accumax.slm.train.job import Job

_NOISE = ("micro_grad_norm", "micro_weight", "grad_norm", "weight")


@dataclasses.dataclass(frozen=True)
class Result:
    folder: Path
    history: plots.History  # The lines of metrics.jsonl.
    state_bytes: int
    step_bytes: int

    @property
    def tokens_per_second(self) -> float:
        return statistics.median(m["tokens_per_second"] for m in self.history)

    @property
    def noise_scale(self) -> float | None:
        """In counted tokens, over the second half of the run."""
        late = self.history[len(self.history) // 2 :]
        late = [m for m in late if m.get("micro_weight", math.inf) < m["weight"]]
        if len(late) < 5:
            return None
        return float(accumax.noise_scale(*(np.array([m[name] for m in late]) for name in _NOISE)))


def report(job: Job, llama: Llama, result: Result, console: Console) -> None:
    steps, losses = plots.validation_points(result.history)
    first = f"{losses[0]:.4f} at step {steps[0]}, " if len(steps) > 1 else ""
    if losses:
        console.print(
            f"Validation loss {first}{losses[-1]:.4f} now; "
            f"{result.tokens_per_second:,.0f} tokens/s.",
            end=" ",
        )
    adapter = f", and its adapter alone in {result.folder / 'adapter'}" if job.settings.lora else ""
    console.print(f"The model is in {result.folder / 'model'}{adapter}.")
    if (noise := result.noise_scale) is not None:
        micro = statistics.mean(m["micro_weight"] for m in result.history if "micro_weight" in m)
        found = (
            f"{noise:,.0f} tokens, so K up to about {max(noise / micro, 1):,.0f} is worth having"
        )
        hidden = "too large to measure at this batch, so a larger one is worth having"
        console.print(f"Gradient noise scale: {found if math.isfinite(noise) else hidden}.")

    if processes.several():  # The model may not fit on the leader's devices.
        return
    try:
        console.print(f"\nSample:\n{_sample(job, llama)}")
    except UserError as error:  # The run is saved, and has not failed for lack of a sample.
        console.print(f"\nThere is no sample: {error}")


def _sample(job: Job, llama: Llama) -> str:
    tokenizer, settings, split = Tokenizer(job.description), job.settings, job.split
    chat = job.corpus.conversations > 0 and settings.context >= 64 and tokenizer.has_template
    opening = split.validation.batch(split.held_out, 1).inputs[0, : min(8, settings.context // 4)]
    opening = opening[len(tokenizer.start) * np.array_equal(opening[:1], tokenizer.start[:1]) :]
    prompt = "Who are you?" if chat else tokenizer.decode(opening)
    count = 60 if settings.source else 300
    text = sampling.complete(llama, tokenizer, prompt, chat=chat, max_tokens=count)
    return prompt + "\n" * chat + text
