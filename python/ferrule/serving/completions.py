"""/v1/completions"""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import AsyncGenerator
from typing import Any

from pydantic import Field

from ferrule._run.text import Text
from ferrule._runtime.engine_abi import MODEL_SCORES
from ferrule.serving.answers import Delta, Prompt, Run, Score
from ferrule.serving.errors import Refusal
from ferrule.serving.fields import MOST_ITEMS, Alternatives, Answers, Count, Sampling
from ferrule.serving.models import Served
from ferrule.serving.parts import joined
from ferrule.serving.replies import Reply, header
from ferrule.serving.vocabulary import Detokenizer, shown

# The tokens before the prefix, the suffix and the middle, of a model that fills in the middle.
_FILLING = [tuple(f"<{bar}fim_{part}{bar}>" for part in ("prefix", "suffix", "middle")) for bar in ("|", "")]


class Body(Sampling):
    harmless = ("user",)
    prompt: str | list[str] | list[Count] | list[list[Count]] | None = Field(None, union_mode="left_to_right")
    max_tokens: Count | None = None
    n: Answers = 1
    best_of: Answers | None = None
    echo: bool = False
    logprobs: Alternatives | None = None
    suffix: str = ""


def _filling(text: Text, prefix: list[int], suffix: str) -> list[int]:
    for names in _FILLING:
        first, second, third = map(text.token_of, names)
        if first is not None and second is not None and third is not None:
            return [first, *prefix, second, *text.encode(suffix, False), third]
    raise Refusal(
        "the model cannot honour a suffix, since it has no tokens for filling in the middle", "suffix"
    )


def _listed(prompt: Any) -> list[str | list[int]]:
    is_one = not isinstance(prompt, list) or not prompt or isinstance(prompt[0], int)
    return ["" if prompt is None else prompt] if is_one else prompt


def _top(score: Score) -> dict[str, float] | None:
    """With the token's own, which wins if two tokens look alike."""
    if score.log_probability is None:
        return None
    others = {shown(piece): value for piece, value in reversed(score.alternatives)}
    return dict(
        sorted((others | {shown(score.piece): score.log_probability}).items(), key=lambda pair: -pair[1])
    )


class Completion(Reply):
    def __init__(self, served: Served, body: Body) -> None:
        self.served, self.body, self.streams, self.count = served, body, body.stream, body.best_of or body.n
        if self.count < body.n or (self.count > body.n and body.stream):
            raise Refusal(f"best_of must be n or more, and n in a stream, got {body.best_of}", "best_of")
        if body.suffix and body.echo:
            raise Refusal("echo cannot be honoured with a suffix", "echo")
        prompts = _listed(body.prompt)
        if len(prompts) * self.count > MOST_ITEMS:
            raise Refusal(
                f"a request may ask for {MOST_ITEMS} answers, got {len(prompts) * self.count}", "prompt"
            )
        self.run = Run(served.name, served.generator, [*map(self._prompt, prompts)], self.count, body.stops)

    def _prompt(self, given: str | list[int]) -> Prompt:
        body, generator = self.body, self.served.generator
        tokens = generator.text.encode(given, not body.suffix) if isinstance(given, str) else given
        asked = _filling(generator.text, tokens, body.suffix) if body.suffix else tokens
        if not asked and given == "":  # the start of a new document
            start = generator.text.token_of(str(generator.text.special_tokens.get("bos_token", "")))
            asked = [] if start is None else [start]
        request = generator.request(asked, body, body.max_tokens, self.count, self.served.adapter)
        if body.logprobs is not None or self.count > body.n:
            request.scores, request.alternatives = MODEL_SCORES, body.logprobs or 0
            request.scores_prompt = body.echo and body.logprobs is not None
        if not isinstance(given, str):
            detokenizer = Detokenizer(generator.vocabulary, generator.vocabulary.specials, continues=False)
            is_needed = body.echo or body.logprobs is not None
            given = "".join(map(detokenizer.add, tokens)) + detokenizer.flush() if is_needed else ""
        continues = any(token not in generator.vocabulary.specials for token in tokens)
        return Prompt(request, continues=continues, echo=given if body.echo else None, offset=len(given))

    def _choice(self, delta: Delta, index: int) -> dict[str, Any]:
        scores = None
        if self.body.logprobs is not None:
            scores = {
                "tokens": [shown(score.piece) for score in delta.scores],
                "token_logprobs": [score.log_probability for score in delta.scores],
                "top_logprobs": [*map(_top, delta.scores)],
                "text_offset": [score.offset for score in delta.scores],
            }
        text = joined(delta.parts, "content")
        return {"index": index, "text": text, "logprobs": scores, "finish_reason": delta.finish}

    def _best(self, answers: list[Delta]) -> list[Delta]:
        """By their log-probability for each token."""
        request = self.run.prompts[answers[0].index // self.count].request
        first = len(request.prompt) if request.scores_prompt else 0

        def loss(answer: Delta) -> float:
            return -statistics.fmean([score.log_probability or 0 for score in answer.scores[first:]] or [0])

        return sorted(answers, key=loss)[: self.body.n] if self.count > self.body.n else answers

    async def whole(self) -> dict[str, Any]:
        answers = await self.run.whole()
        kept = [
            a
            for first in range(0, len(answers), self.count)
            for a in self._best(answers[first : first + self.count])
        ]
        choices = [self._choice(answer, index) for index, answer in enumerate(kept)]
        return header("cmpl", "text_completion", self.run.name) | {
            "choices": choices,
            "usage": self.run.usage.body(),
        }

    async def events(self) -> AsyncGenerator[dict[str, Any], None]:
        chunk = header("cmpl", "text_completion", self.run.name)
        async with contextlib.aclosing(self.run.deltas(streams=True)) as deltas:
            async for delta in deltas:
                yield chunk | {"choices": [self._choice(delta, delta.index)]}
        if self.body.stream_options.include_usage:
            yield chunk | {"choices": [], "usage": self.run.usage.body()}
