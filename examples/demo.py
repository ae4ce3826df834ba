"""Builds an operator from YAML and C, then runs a language model stock and on Ferrule."""

from __future__ import annotations

import colorsys
import copy
import importlib
import inspect
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import ferrule
from ferrule.models.commands.generate import Clock

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
CONTEXT, NEW_TOKENS = 1000, 48


def show_operator() -> None:
    start = time.perf_counter()
    demo = ferrule.load(Path(__file__).with_name("scale_rows"))
    print(f"Loaded examples/scale_rows in {time.perf_counter() - start:.2f} s")
    print(
        "scale_rows(ones(2, 3), [0, 1, 2], alpha=2) =",
        demo.scale_rows(torch.ones(2, 3), torch.arange(3.0), 2.0).tolist(),
    )
    try:
        demo.append(torch.zeros(9, 3), torch.ones(8, 3), 5)
    except RuntimeError as error:
        print("A bad call is refused:", error)


def load_model() -> tuple[str, Any, Any]:
    for name in MODELS:
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            return name, model, transformers.AutoTokenizer.from_pretrained(name)
        except Exception as error:
            print(f"Could not download {name} ({type(error).__name__})")
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    return "SmolLM2-135M's shape with RANDOM WEIGHTS", transformers.LlamaForCausalLM(config).eval(), None


def generate(label: str, model: Any, prompt: torch.Tensor, count: int = NEW_TOKENS) -> torch.Tensor:
    options = {"do_sample": False, "pad_token_id": 0}
    model.generate(prompt[:, :8], attention_mask=torch.ones(1, 8), max_new_tokens=2, **options)  # warms it up
    clock = Clock()
    tokens = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=count,
        max_new_tokens=count,
        stopping_criteria=[clock],
        **options,
    )
    start, first, *later = clock.times
    prefill, decode = prompt.shape[1] / (first - start), len(later) / (later[-1] - first)
    print(f"{label:24} prefill {prefill:6.0f} tokens a second, decode {decode:5.1f}")
    return tokens[0, prompt.shape[1] :]


def show_drafts(model: Any, tokenizer: Any) -> None:
    """An answer that repeats much of its prompt."""
    code = inspect.getsource(colorsys.rgb_to_hsv)
    request = [
        {
            "role": "user",
            "content": f"```python\n{code}```\nRename maxc to largest, and give the whole function.",
        }
    ]
    prompt = tokenizer.apply_chat_template(request, add_generation_prompt=True, return_tensors="pt").input_ids
    print("\nEditing a function, with drafts that are copied from the prompt")
    drafted = generate("Ferrule, int4, drafts", model, prompt, 3 * NEW_TOKENS)
    print(next(line for line in ferrule.describe(model).splitlines() if "generated" in line))
    plain = generate(
        "Ferrule, int4, no drafts", ferrule.accelerate(model, draft=False), prompt, 3 * NEW_TOKENS
    )
    print(f"The tokens are {'the same' if torch.equal(drafted, plain) else 'NOT THE SAME'}.")


def main() -> int:
    show_operator()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name, stock, tokenizer = load_model()
    text = importlib.import_module("pydoc_data.topics").topics["compound"]
    tokens = tokenizer(text).input_ids if tokenizer else list(text.encode())
    prompt = torch.tensor([tokens[: min(CONTEXT, stock.config.max_position_embeddings - NEW_TOKENS)]])
    print(f"\n{name}, continuing {prompt.shape[1]} tokens of the Python language reference")
    print(f"CPU tier {ferrule.cpu_tier()}, {torch.get_num_threads()} threads")

    expected = generate("transformers, float32", stock, prompt)
    got = generate("Ferrule, float32", ferrule.accelerate(copy.deepcopy(stock), draft=False), prompt)
    for weights in ("int8", "int4"):
        small = ferrule.accelerate(copy.deepcopy(stock), weights, kv_cache="float16", draft=False)
        generate(f"Ferrule, {weights} weights", small, prompt)
    print(f"\n{ferrule.describe(small)}")
    print(
        f"\n...{tokenizer.decode(prompt[0, -40:])}>>>{tokenizer.decode(got)}<<<"
        if tokenizer
        else f"\nToken ids: {got.tolist()}"
    )
    if tokenizer and tokenizer.chat_template:  # a gain on random weights would mean nothing
        show_drafts(ferrule.accelerate(stock, "int4"), tokenizer)
    agree = torch.equal(got, expected)
    verdict = "agree" if agree else "DO NOT AGREE"
    print(f"\nIn float32, the {NEW_TOKENS} greedy tokens {verdict} with the stock model's.")
    return 0 if agree else 1


if __name__ == "__main__":
    raise SystemExit(main())
