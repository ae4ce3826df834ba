"""Saves the tokenizer, and checks that its files alone give what transformers' class does."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ferrule._run.text import Text
from ferrule.models.loading import companions
from ferrule.models.loading.checkpoint import Checkpoint

SAMPLES = ["The sea is calm, isn't it?", " Two  spaces,\ta tab\nand a line. ", "Ünï 汉字 🙂 x=1234.5", "a"]
_CHAT = [
    {"role": role, "content": text}
    for role, text in zip(("user", "assistant", "user"), SAMPLES, strict=False)
]


def _difference(tokenizer: Any, text: Text) -> str | None:
    special = [f"{token} a{token}" for token in tokenizer.all_special_tokens[:8]]
    for sample in (*SAMPLES, *special):
        if text.encode(sample) != tokenizer(sample, verbose=False)["input_ids"]:
            return f"{type(tokenizer).__name__} does more than its tokenizer.json says, as for {sample!r}"
    return None


def _chat_refusal(tokenizer: Any, text: Text) -> str | None:
    if not tokenizer.chat_template:
        return "it has no chat template"
    try:
        wanted = tokenizer.apply_chat_template(_CHAT, add_generation_prompt=True, tokenize=False)
        return None if text.render(_CHAT) == wanted else "its chat template needs transformers"
    except Exception as error:  # a template is others' code
        return f"its chat template fails: {error}"


def save(tokenizer: Any, source: Checkpoint | None, folder: Path, settings: dict[str, Any]) -> Any:
    """Gives the tokenizer, or None if the exported model will take only tokens."""
    refusal = "it was exported with no tokenizer; give `export` one"
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    elif source:
        tokenizer = companions.save_tokenizer(source, folder)
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # of a processor
    if tokenizer is not None and not (folder / "tokenizer.json").is_file():
        refusal = f"its {type(tokenizer).__name__} has no tokenizer.json"
    elif tokenizer is not None:
        settings["special_tokens"] = dict(tokenizer.special_tokens_map)
        text = Text.of_folder(folder, settings["special_tokens"])
        if not (refusal := _difference(tokenizer, text) or ""):
            settings["refusals"] |= {"chat": reason} if (reason := _chat_refusal(tokenizer, text)) else {}
            return tokenizer
    settings["refusals"]["text"] = refusal
    return None
