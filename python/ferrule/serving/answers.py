"""Turns the engine's tokens into the pieces of an answer. A whole answer is its stream, joined."""

from __future__ import annotations

import asyncio
import collections
import dataclasses
import functools
import hashlib
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, NamedTuple

from ferrule._run.engine import Output, Request
from ferrule._runtime import engine_abi
from ferrule.serving import metrics
from ferrule.serving.errors import Refusal
from ferrule.serving.generator import Generator
from ferrule.serving.parts import Part, Reader, held_back
from ferrule.serving.vocabulary import Detokenizer

MOST_SCORES = 1 << 19
_AT_ONCE = 16  # of one request's answers, so that others find room in the batch
_TURN = 0.002  # seconds for which one request may hold the server's thread
_NEVER = -9999.0  # OpenAI's log-probability of what cannot happen


class Score(NamedTuple):
    piece: bytes
    log_probability: float | None  # a prompt's first token has none
    alternatives: list[tuple[bytes, float]]
    offset: int  # in the text


@dataclasses.dataclass
class Delta:
    """What is new of one answer."""

    index: int
    parts: list[Part] = dataclasses.field(default_factory=list)
    scores: list[Score] = dataclasses.field(default_factory=list)
    finish: str | None = None


@dataclasses.dataclass
class Usage:
    prompt: int = 0
    cached: int = 0
    completion: int = 0
    reasoning: int = 0

    def body(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": {"cached_tokens": self.cached},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning},
        }


@dataclasses.dataclass
class Prompt:
    request: Request
    new_reader: Callable[[], Reader] = Reader
    continues: bool = False  # the answer is more of the prompt's text
    has_schema: bool = False  # for its content
    echo: str | None = None
    offset: int = 0  # of the answer, in the text that a score's offset counts


def _score(row: list[tuple[int, float, float]], detokenizer: Detokenizer, offset: int) -> Score:
    own, *others = [
        (detokenizer.bytes_of(token), max(score, _NEVER)) for token, score, _ in row if token >= 0
    ]
    return Score(*own, others, offset)


class _Echo:
    """Scores a prompt's tokens, and finds each in the text that was sent."""

    def __init__(self, generator: Generator, text: str) -> None:
        self._detokenizer = Detokenizer(generator.vocabulary, generator.vocabulary.specials, continues=False)
        self._text, self._offset = text, 0

    def add(self, token: int, row: Any = None) -> Score:
        own = self._detokenizer
        score = _score(row, own, self._offset) if row else Score(own.bytes_of(token), None, [], 0)
        piece = own.add(token)
        # A tokenizer may add a token or a space, or change the text.
        found = (
            form for form in (piece, piece.removeprefix(" ")) if self._text.startswith(form, self._offset)
        )
        length = 0 if token in own.vocabulary.specials else len(piece)
        self._offset = min(self._offset + next(map(len, found), length), len(self._text))
        return score


class _Answer:
    def __init__(self, index: int, prompt: Prompt, run: Run) -> None:
        generator, request = run.generator, prompt.request
        self.prompt, self.delta, self.reader = prompt, Delta(index), prompt.new_reader()
        self._stops, self._usage = run.stops, run.usage
        texts = [*run.stops, *self.reader.markers]
        visible = (
            {n for n, name in generator.vocabulary.specials.items() if name in "\0".join(texts)}
            if texts
            else ()
        )
        self._detokenizer = Detokenizer(generator.vocabulary, visible, prompt.continues)
        self._tokens, self._length, self._has_calls = 0, prompt.offset, False
        self._unread = collections.deque[tuple[Score, int]]()  # with the end of each one's text
        # Content that may begin a stop sequence, and the place of each score in it.
        self._held, self._held_scores = "", list[tuple[int, Score]]()
        self._echoed = len(request.prompt) - 1 if request.scores_prompt else 0
        if prompt.echo is not None:
            self.delta.parts.append(Part("content", prompt.echo))
            self._echo = _Echo(generator, prompt.echo)
            self.delta.scores += [self._echo.add(request.prompt[0])] if request.scores_prompt else []

    def _hold(self, text: str) -> None:
        end = self._length - self.reader.held
        start = end - len(text)
        while self._unread and self._unread[0][0].offset < end:
            score, own_end = self._unread.popleft()
            if score.offset >= start or own_end > start:
                self._held_scores.append((len(self._held) + max(score.offset - start, 0), score))
        self._held += text

    def _give(self, count: int) -> None:
        if count:
            scores = [score for place, score in self._held_scores if place < count]
            self.delta.parts.append(Part("content", self._held[:count], scores))
            self._held = self._held[count:]
            self._held_scores = [(place - count, score) for place, score in self._held_scores[len(scores) :]]

    def _add_content(self, text: str) -> bool:
        """Whether it has come to a stop sequence. Those end nothing but content."""
        self._hold(text)
        stops = self._stops if self._tokens > self.prompt.request.min_new_tokens else ()
        found = [place for stop in stops if (place := self._held.find(stop)) >= 0]
        if found and self.prompt.has_schema:
            raise Refusal("a stop sequence has cut the answer, so it cannot obey its schema", "stop")
        self._give(min(found, default=len(self._held) - held_back(self._held, self._stops)))
        return bool(found)

    def _add_text(self, text: str, finish: str | None = None) -> None:
        self._length += len(text)
        for part in self.reader.read(text, finish is not None):
            if part.kind != "content":
                self._give(len(self._held))
                self.delta.parts.append(part)
                self._has_calls |= part.kind == "call"
            elif self._add_content(part.text):
                self._held, finish = "", "stop"
                break
        if finish := "stop" if self.reader.is_done else finish:
            self._give(len(self._held))
            self.delta.finish = "tool_calls" if finish == "stop" and self._has_calls else finish

    def add(self, row: list[tuple[int, float, float]], is_stop: bool) -> None:
        token = row[0][0]
        if self._echoed:
            self._echoed -= 1
            return self.delta.scores.append(self._echo.add(token, row))
        self._usage.completion += 1
        self._tokens += 1
        was_reasoning, scores = self.reader.is_reasoning, self.prompt.request.scores
        self.delta.scores += [_score(row, self._detokenizer, self._length)] if scores else []
        if not is_stop:
            text = self._detokenizer.add(token)
            self._unread += [(self.delta.scores[-1], self._length + len(text))] if scores else []
            self._add_text(text)
        self._usage.reasoning += was_reasoning or self.reader.is_reasoning
        return None

    def end(self, finish: str) -> None:
        self._add_text(self._detokenizer.flush(), finish)

    def take(self) -> Delta:
        delta, self.delta = self.delta, Delta(self.delta.index)
        return delta


def _seed(seed: int, answer: int) -> int:
    return (
        int.from_bytes(hashlib.sha256(f"{seed} {answer}".encode()).digest()[:8], "little") if answer else seed
    )


def _blamed(error: BaseException) -> BaseException:
    """The engine's message says if it was the request that filled the cache or forbade every token."""
    return Refusal(str(error)) if "the request " in str(error) else error


class Run:
    """`count` answers to each of the prompts."""

    def __init__(
        self,
        name: str,
        generator: Generator,
        prompts: Sequence[Prompt],
        count: int,
        stops: Sequence[str],
        grammar: str | None = None,
    ) -> None:
        self.name, self.generator, self.prompts, self.count, self.stops = (
            name,
            generator,
            prompts,
            count,
            stops,
        )
        requests = [prompt.request for prompt in prompts]
        scores = count * sum(
            (r.max_new_tokens + r.scores_prompt * len(r.prompt)) * (1 + r.alternatives)
            for r in requests
            if r.scores
        )
        if scores > MOST_SCORES:
            raise Refusal(
                f"a request may ask for {MOST_SCORES} log-probabilities, got up to {scores}", "logprobs"
            )
        self._grammar, self._matcher = grammar, grammar and generator.grammars.compile(grammar)
        self.usage = Usage(sum(len(request.prompt) for request in requests))
        longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
        self._at_once = max(int(min(_AT_ONCE, generator.cache_tokens / 2 / longest)), 1)
        self._running: dict[int, tuple[int, _Answer]] = {}
        self._news = asyncio.Queue[tuple[int, Output]]()
        self._began: float | None = time.monotonic()  # until the first token

    def _receive(self, index: int, output: Output) -> None:
        self._news.put_nowait((index, output))

    def _start(self, index: int, streams: bool) -> None:
        prompt = self.prompts[index // self.count]
        answer = _Answer(index, prompt, self)
        request = dataclasses.replace(
            prompt.request,
            seed=_seed(prompt.request.seed, index % self.count),
            streams=streams or bool(self.stops) or answer.reader.may_end_early,
        )
        key = self.generator.start(
            request, self._grammar, self._matcher, functools.partial(self._receive, index)
        )
        self._running[index] = key, answer

    async def _read(self, answer: _Answer, output: Output) -> None:
        rows, start = output.scored.tolist(), time.monotonic()
        for place, row in enumerate(rows, 1):
            answer.add(row, output.finish == engine_abi.STOPPED and place == len(rows))
            if answer.delta.finish:
                return
            if time.monotonic() - start > _TURN:
                await asyncio.sleep(0)
                start = time.monotonic()
        if output.finish and not output.error:
            answer.end("stop" if output.finish == engine_abi.STOPPED else "length")

    async def _take(self, index: int, output: Output) -> None:
        key, answer = self._running[index]
        if self._began is not None and len(output.scored):
            metrics.FIRST_TOKEN.labels(self.name).observe(output.scored["time"][0, 0] - self._began)
            self._began = None
        await self._read(answer, output)
        if answer.delta.finish:
            self.usage.cached += 0 if index % self.count else output.shared
            del self._running[index]
            if not output.finish:
                self.generator.cancel(key)

    async def deltas(self, streams: bool) -> AsyncGenerator[Delta, None]:
        """Closing it cancels the answers."""
        waiting = collections.deque(range(len(self.prompts) * self.count))
        try:
            while waiting or self._running:
                while waiting and len(self._running) < self._at_once:
                    self._start(waiting.popleft(), streams)
                news, changed = [await self._news.get()], dict[int, _Answer]()
                news += [self._news.get_nowait() for _ in range(self._news.qsize())]
                for index, output in news:
                    if index in self._running:
                        changed[index] = self._running[index][1]
                        await self._take(index, output)
                for delta in map(_Answer.take, changed.values()):
                    if delta.parts or delta.scores or delta.finish:
                        yield delta
                for index, output in news:
                    if output.error and index in self._running:
                        raise _blamed(output.error)
        finally:
            for key, _ in self._running.values():
                self.generator.cancel(key)
            metrics.count_tokens(self.name, self.usage.prompt, self.usage.cached, self.usage.completion)

    async def whole(self) -> list[Delta]:
        answers = [Delta(index) for index in range(len(self.prompts) * self.count)]
        async for delta in self.deltas(streams=False):
            own = answers[delta.index]
            own.parts += delta.parts
            own.scores += delta.scores
            own.finish = delta.finish
        return answers
