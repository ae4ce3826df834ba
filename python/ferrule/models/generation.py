"""`ferrule generate`."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import distributed

from ferrule._runtime.tiers import cpu_tier
from ferrule.models.conversion import accelerate
from ferrule.models.summary import describe


class Clock(transformers.StoppingCriteria):
    """A stopping criterion that never stops, and notes when each token arrives."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        self.times.append(time.perf_counter())
        return torch.zeros(len(input_ids), dtype=torch.bool)

    def speeds(self, prompt_tokens: int) -> str:
        start, first, *later = self.times
        text = f"prefill {prompt_tokens} tokens at {prompt_tokens / (first - start):.0f} a second"
        return text + (
            f", decode {len(later)} at {len(later) / (later[-1] - first):.1f} a second" if later else ""
        )


@contextlib.contextmanager
def _ranks() -> Iterator[bool]:
    """Under torchrun, joins the other processes. Gives whether there are any."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield False
        return
    distributed.init_process_group("gloo")
    try:
        yield True
    finally:
        distributed.destroy_process_group()


def generate(
    name: str,
    prompt: str,
    weights: str | None,
    kv_cache: str | None,
    new_tokens: int,
    temperature: float,
    chat: bool,
) -> None:
    transformers.logging.disable_progress_bar()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    if chat:
        turns = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    count = inputs["input_ids"].shape[1]
    if count == 0 or new_tokens == 0 or not temperature >= 0:
        raise ValueError(
            "generate needs a prompt, --max-new-tokens above 0 and a --temperature of 0 or more; "
            f"got {count} tokens, {new_tokens} and {temperature}"
        )
    with _ranks() as shared, torch.no_grad():
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(name)
        accelerate(model, weights, kv_cache, tensor_parallel=shared)
        speaks = not shared or distributed.get_rank() == 0
        if speaks:
            print(describe(model), file=sys.stderr)
        clock = Clock()
        model.generate(
            inputs["input_ids"],
            attention_mask=inputs["attention_mask"],
            max_new_tokens=new_tokens,
            do_sample=temperature > 0,
            **({"temperature": temperature} if temperature else {}),
            pad_token_id=tokenizer.pad_token_id or tokenizer.eos_token_id,
            streamer=transformers.TextStreamer(tokenizer, chat, skip_special_tokens=True) if speaks else None,
            stopping_criteria=[clock],
        )
        if speaks:
            print(
                f"{clock.speeds(count)}; {cpu_tier()}, {torch.get_num_threads()} threads",
                file=sys.stderr,
            )
