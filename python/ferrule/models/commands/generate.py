"""`ferrule generate`, for a model that is not exported."""

from __future__ import annotations

import sys
import time
from typing import Any

import torch
import transformers
from torch import distributed

from ferrule._run.terminal import Options, Turns, converse, report
from ferrule.models.caches.preallocated import KEYWORD
from ferrule.models.commands.ranks import ranks
from ferrule.models.configs import is_decoder
from ferrule.models.loading import from_pretrained, model_class
from ferrule.models.loading.checkpoint import Checkpoint
from ferrule.models.settings import use_threads
from ferrule.models.summary import describe


class Clock(transformers.StoppingCriteria):
    """A stopping criterion that never stops, and notes when each token arrives."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        self.times.append(time.perf_counter())
        return torch.zeros(len(input_ids), dtype=torch.bool)


def _check_kind(checkpoint: Checkpoint) -> None:
    config = checkpoint.config({})[0]
    kind = model_class(checkpoint, config)
    if not kind.can_generate() or not (config.is_encoder_decoder or is_decoder(kind, config)):
        raise ValueError(
            f"generate needs a decoder or an encoder-decoder, but {checkpoint.name} is a {kind.__name__}, "
            "which cannot write text"
        )
    if kind.main_input_name != "input_ids":
        raise ValueError(
            f"generate needs a model that reads text, but {kind.__name__} takes {kind.main_input_name}"
        )


class _Speaker:
    def __init__(self, options: Options, tokenizer: Any, model: Any, speaks: bool) -> None:
        self.options, self.tokenizer, self.model, self.speaks = options, tokenizer, model, speaks
        self.cache: Any = None
        self.cached: list[int] = []
        self.is_first = True

    def _reused(self, tokens: list[int]) -> dict[str, Any]:
        """The cache of the last turn, if the template has left that turn as it was."""
        is_prefix = self.cache is not None and tokens[:-1][: len(self.cached)] == self.cached
        return {KEYWORD: self.cache} if is_prefix else {}

    def answer(self, said: str | Turns) -> str:
        model, tokenizer = self.model, self.tokenizer
        inputs = (
            tokenizer(said)
            if isinstance(said, str)
            else tokenizer.apply_chat_template(said, add_generation_prompt=True)
        )
        tokens, count = inputs["input_ids"], len(inputs["input_ids"])
        config, is_seq2seq = model.config.get_text_config(decoder=True), model.config.is_encoder_decoder
        context = getattr(config, "max_position_embeddings", None) or sys.maxsize
        if not 0 < count < context:
            raise ValueError(f"generate needs a prompt of 1 to {context - 1} tokens, got {count}")
        clock, prompt = Clock(), torch.tensor([tokens])
        streamer = transformers.TextStreamer(
            tokenizer, self.options.chat or is_seq2seq, skip_special_tokens=True
        )
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=min(self.options.max_new_tokens, context - (1 if is_seq2seq else count)),
            num_beams=1,
            pad_token_id=tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
            streamer=streamer if self.speaks else None,
            stopping_criteria=[clock],
            return_dict_in_generate=True,
            **self.options.sampling(),
            **self._reused(tokens),
        )
        if self.speaks:
            report(clock.times, count, torch.get_num_threads())
        if self.speaks and self.is_first:
            print("A first answer's speeds include the time to trace the model.", file=sys.stderr)
        self.is_first = False
        if not is_seq2seq:
            self.cache, self.cached = output.get(KEYWORD), output.sequences[0, :-1].tolist()
        return str(
            tokenizer.decode(output.sequences[0, 0 if is_seq2seq else count :], skip_special_tokens=True)
        )


def generate(options: Options) -> None:
    use_threads(options.threads)
    checkpoint = Checkpoint(options.model, {})
    _check_kind(checkpoint)
    tokenizer = checkpoint.tokenizer()
    if options.chat and not tokenizer.chat_template:
        raise ValueError(f"--chat needs a chat template, but {options.model} has none")
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    with ranks() as shared, torch.no_grad():
        if shared and options.prompt is None:
            raise ValueError("under torchrun, generate needs --prompt")
        model = from_pretrained(
            options.model, options.weights, options.kv_cache, tensor_parallel=shared, draft=options.draft
        )
        if not model.can_generate():
            raise ValueError(f"generate needs a model with a head, but {options.model}'s files have none")
        speaker = _Speaker(options, tokenizer, model, not shared or distributed.get_rank() == 0)
        if speaker.speaks:
            print(describe(model), file=sys.stderr)
        torch.manual_seed(torch.seed() if options.seed is None else options.seed)
        converse(options, speaker.answer)
