"""Chats and completions, on scripted models."""

import collections
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import scripted
from server_support import chat, fetch, refused, said, say


def complete(client, prompt, **options):
    """Asks twice, and checks that the stream agrees."""
    options = {"model": "hermes", "prompt": prompt} | options
    whole, texts, ends = client.completions.create(**options), collections.defaultdict(str), {}
    scores = collections.defaultdict(list)
    for chunk in client.completions.create(**options, stream=True):
        (own,) = chunk.choices
        assert not ends.get(own.index)
        texts[own.index] += own.text
        ends[own.index] = own.finish_reason
        scores[own.index] += zip(*own.logprobs.to_dict().values(), strict=True) if own.logprobs else []
    for own in whole.choices:
        assert (own.text, own.finish_reason) == (texts[own.index], ends[own.index])
        assert not own.logprobs or [*zip(*own.logprobs.to_dict().values(), strict=True)] == scores[own.index]
    return whole


def letters(client, text="odds", count=400, **options):
    options = {"model": "hermes", "max_tokens": count} | options
    return client.completions.create(prompt=f"⟦{text}⟧", **options).choices[0].text


def test_an_answer_ends_by_itself_or_by_its_length(client):
    assert said(client, "Hello, 世界 🙂") == ("Hello, 世界 🙂", None, [], "stop")
    whole = chat(client, "Hello", max_completion_tokens=3)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == ("Hel", "length")
    assert (whole.usage.completion_tokens, chat(client, "Hello").usage.completion_tokens) == (3, 6)
    assert (
        len(letters(client, max_tokens=None)) == 1024
        and len(letters(client, model="sampler", max_tokens=None)) == 1100
    )
    assert complete(client, "x" * 4090, max_tokens=99).usage.total_tokens == scripted.CONTEXT
    assert (
        complete(client, "⟦Hi⟧", max_tokens=9, extra_body={"ignore_eos": True}).usage.completion_tokens == 9
    )
    assert complete(client, "⟦Hi⟧", max_tokens=9, extra_body={"min_tokens": 5}).usage.completion_tokens == 6


@pytest.mark.parametrize(
    ("options", "odds"),
    [
        ({}, [1, 0, 0, 0]),
        ({"temperature": 0, "top_p": 0.9}, [1, 0, 0, 0]),
        ({"seed": 1}, [0.5, 0.25, 0.15, 0.1]),
        ({"top_p": 0.8}, [0.5, 0.25, 0.15, 0]),
        ({"top_p": 0}, [1, 0, 0, 0]),
        ({"temperature": 0.5}, [0.25, 0.0625, 0.0225, 0.01]),
        ({"extra_body": {"top_k": 2}}, [2, 1, 0, 0]),
        ({"extra_body": {"min_p": 0.25}}, [0.5, 0.25, 0.15, 0]),
        ({"temperature": 1, "logit_bias": {"64": -100}}, [0, 0.25, 0.15, 0.1]),
        ({"model": "sampler"}, [2, 1, 0, 0]),
        ({"model": "sampler", "extra_body": {"top_k": -1}}, [0.5, 0.25, 0.15, 0.1]),
    ],
)
def test_tokens_are_drawn_as_the_request_or_the_checkpoint_asks(client, options, odds):
    text = letters(client, count=1500, **options)
    for letter, own in zip("abcd", odds, strict=True):
        share = own / sum(odds)
        assert abs(text.count(letter) - 1500 * share) <= 6 * math.sqrt(1500 * share * (1 - share))


def test_there_is_no_hidden_top_k(client):
    assert len(set(letters(client, "flat", temperature=1, seed=0))) > 80


@pytest.mark.parametrize(("frequency", "presence"), [(0.3, 0), (0, 1), (0.2, 0.6), (-1, 0)])
def test_penalties_count_the_answers_own_tokens(client, frequency, presence):
    wanted = ""
    for _ in range(12):
        logits = {
            k: math.log(p) - frequency * wanted.count(k) - presence * (k in wanted)
            for k, p in scripted.ODDS.items()
        }
        wanted += max(logits, key=logits.get)
    options = {"frequency_penalty": frequency, "presence_penalty": presence, "max_tokens": 12}
    assert complete(client, "a a a a c ⟦odds⟧", **options).choices[0].text == wanted


def test_seeds_and_several_answers(client):
    texts = [
        [c.message.content for c in chat(client, "odds", n=20, seed=s, max_tokens=30).choices]
        for s in (1, 1, 2)
    ]
    assert texts[0] == texts[1] and len({*texts[0], *texts[2]}) == 40
    assert chat(client, "odds", seed=1, max_tokens=30).choices[0].message.content == texts[0][0]
    assert letters(client, temperature=1) != letters(client, temperature=1)
    every = [c.text for c in complete(client, "⟦odds⟧", n=6, seed=3, max_tokens=9).choices]
    best = client.completions.create(model="hermes", prompt="⟦odds⟧", n=2, best_of=6, seed=3, max_tokens=9)
    likeliest = sorted(every, key=lambda text: -math.prod(map(scripted.ODDS.get, text)))[:2]
    assert [c.text for c in best.choices] == likeliest and best.usage.completion_tokens == 54


@pytest.mark.parametrize(
    ("text", "options", "wanted"),
    [
        ("one two", {"stop": " tw"}, ("one", "stop")),
        ("sing it", {"stop": ["it", "ng"]}, ("si", "stop")),
        ("one<|eot|>two", {"stop": "<|eot|>"}, ("one", "stop")),
        ("one<|eot|>two", {}, ("onetwo", "stop")),
        ("one two", {"stop": "t", "max_tokens": 5}, ("one ", "stop")),
        ("one two", {"stop": "two", "max_tokens": 6}, ("one tw", "length")),
        ("x世", {"max_tokens": 3}, ("x\ufffd", "length")),
        (r"x\xe4y\xff", {}, ("x\ufffdy\ufffd", "stop")),
        ("x世界", {"stop": "界"}, ("x世", "stop")),
    ],
)
def test_stops_and_cut_characters(client, text, options, wanted):
    assert said(client, text, **options)[::3] == wanted
    (choice,) = complete(client, f"⟦{text}⟧", **options).choices
    assert (choice.text, choice.finish_reason) == wanted


@given(st.text("ab世\n \u2028", max_size=12), st.lists(st.text("ab世\n", min_size=1, max_size=3), max_size=1))
def test_any_text_is_cut_at_its_stop(client, text, stops):
    assert said(client, text, stop=stops, logprobs=True)[0] == (
        text.partition(stops[0])[0] if stops else text
    )


def test_a_first_space_is_kept_in_a_completion_and_not_in_a_chat(client):
    assert complete(client, "⟦a 世 b⟧", model="pieces").choices[0].text == " a 世 b"
    assert said(client, "a 世 b", model="pieces")[0] == "a 世 b"
    scores = complete(client, "a ⟦b⟧", model="pieces", echo=True, logprobs=0).choices[0].logprobs
    assert scores.tokens[:3] == ["a", " ", r"bytes:\xe2"] and scores.text_offset[:3] == [0, 1, 2]


def test_log_probabilities_are_the_models_own(client):
    options = {"logprobs": True, "top_logprobs": 3, "temperature": 0.7, "seed": 5, "max_tokens": 20}
    choice = chat(client, "odds", **options).choices[0]
    assert "".join(score.token for score in choice.logprobs.content) == choice.message.content
    for score in choice.logprobs.content:
        assert score.logprob == pytest.approx(math.log(scripted.ODDS[score.token]), abs=1e-5)
        assert [other.token for other in score.top_logprobs] == ["a", "b", "c"]
    scores = chat(client, "x世 STOP", logprobs=True, stop="STOP").choices[0].logprobs.content
    assert bytes(byte for score in scores for byte in score.bytes).decode() == "x世 "


def test_prompts_as_lists_and_tokens_with_echo(client):
    tokens = scripted.tokenizer_of("hermes").encode
    prompts = ["⟦one⟧", "⟦two⟧"]
    for form in (prompts, [tokens(prompt).ids for prompt in prompts]):
        whole = complete(client, form, n=2, temperature=0, echo=True)
        assert [c.text for c in whole.choices] == ["⟦one⟧one"] * 2 + ["⟦two⟧two"] * 2
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (18, 16)
    assert complete(client, tokens("⟦one⟧").ids).choices[0].text == "one"
    (choice,) = complete(client, "dcb" * 50, echo=True, logprobs=1, max_tokens=0).choices
    scores = choice.logprobs
    assert "".join(scores.tokens) == choice.text == "dcb" * 50 and scores.text_offset == [*range(150)]
    assert scores.token_logprobs[0] is None is scores.top_logprobs[0]
    assert scores.token_logprobs[1:] == pytest.approx(
        [math.log(scripted.ODDS[t]) for t in choice.text[1:]], abs=1e-5
    )
    assert [*scores.top_logprobs[1]] == ["a", "c"]
    scores = complete(client, "⟦x⟧", logprobs=0).choices[0].logprobs
    assert scores.tokens == ["x", "<|end|>"] and [*scores.top_logprobs[0]] == ["x"]
    assert complete(client, "x", max_tokens=0).choices[0].text == ""


def test_a_suffix_fills_in_the_middle(client):
    text = complete(client, "⟦prompt⟧", suffix="END").choices[0].text
    assert text == "<:fim_prefix|>⟦prompt⟧<:fim_suffix|>END<:fim_middle|>"


def test_cached_tokens_are_counted(client):
    messages = [{"role": "user", "content": "cached " * 20 + "⟦x⟧"}]
    first, again = (client.chat.completions.create(model="hermes", messages=messages).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens == 0
    assert (
        again.prompt_tokens_details.cached_tokens
        == (again.prompt_tokens - 1) // scripted.PAGE * scripted.PAGE
    )


def test_reasoning_is_apart_from_content(client):
    assert said(client, "<think>\nHm, so.\n</think>\n\nYes.") == ("Yes.", "Hm, so.", [], "stop")
    assert said(client, "Hm.</think>Yes.", model="thinker")[:2] == ("Yes.", "Hm.")
    assert said(client, "Hm, so", model="thinker", max_tokens=3) == ("", "Hm,", [], "length")
    assert said(client, "Yes <think>x", model="thinker", reasoning_effort="none")[:2] == (
        "Yes <think>x",
        None,
    )
    assert said(client, " <thin")[0] == " <thin"
    usage = chat(client, "<think>Hm.</think>Yes").usage
    assert usage.completion_tokens_details.reasoning_tokens == 5
    with refused("reasoning_effort"):
        chat(client, "x", reasoning_effort="high")


def test_a_templates_variables_are_honoured_or_refused(client):
    assert "Effort: High" in said(client, "prompt", model="effort", reasoning_effort="high")[0]
    assert "Effort: Max" in said(client, "prompt", model="effort", reasoning_effort="max")[0]
    with refused("reasoning_effort 'low'"):
        chat(client, "x", model="effort", reasoning_effort="low")
    with refused("no variable 'enable_think'"):
        chat(client, "x", model="thinker", extra_body={"chat_template_kwargs": {"enable_think": False}})
    assert said(client, "x", extra_body={"chat_template_kwargs": {"enable_thinking": False}})[0] == "x"


def test_stops_and_log_probabilities_are_for_content_alone(client):
    text = "<think>\nOne.\nTwo.</think>\n\nYes 世.\nNo."
    assert said(client, text, stop="\n") == ("Yes 世.", "One.\nTwo.", [], "stop")
    scores = chat(client, text, stop="\n", logprobs=True).choices[0].logprobs.content
    assert bytes(byte for score in scores for byte in score.bytes).decode() == "Yes 世."
    assert said(client, "x.y.z.", stop=".", extra_body={"min_tokens": 3})[0] == "x.y"
    assert said(client, "xyzXYq", stop="XY", extra_body={"min_tokens": 4})[0] == "xyz"
    assert said(client, "x<|start|>y", stop="")[0] == "xy"


def test_no_message_is_dropped(client):
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Oslo"}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "name": "Ada", "content": [{"type": "text", "text": "When?"}]},
        {"role": "assistant", "content": "Let me see.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "At noon."},
        say("prompt"),
    ]
    for model in ("hermes", "llama", "mistral", "plain"):
        prompt = said(client, model=model, messages=messages)[0]
        for words in (
            "system\nBe brief.",
            "Ada: When?",
            "Let me see.",
            "tide",
            '{"port": "Oslo"}',
            "At noon.",
        ):
            assert prompt.count(words) == 1, (model, prompt)
    assert "user\nBe brief.\n\nAda: When?" in said(client, model="nosystem", messages=messages)[0]
    with refused("drops the text of a message with the role assistant"):
        chat(client, model="forgetful", messages=messages)
    with refused("no chat template"):
        chat(client, "x", model="base")


def test_a_template_runs_in_the_sandbox(client):
    with refused("template failed.*unsafe"):
        chat(client, "x", model="escape")


def test_streams_end_with_done_and_failures_are_told(client):
    port, body = client.base_url.port, {"model": "hermes", "stream": True}
    for path, more in {
        "chat/completions": {"messages": [say("x")]},
        "completions": {"prompt": "⟦x⟧"},
        "responses": {"input": "⟦x⟧"},
    }.items():
        assert fetch(port, f"/v1/{path}", body | more)[1].endswith("\n\ndata: [DONE]\n\n")
    status, text = fetch(port, "/v1/completions", body | {"prompt": "⟦nan⟧"})
    assert status == 200 and "not finite" in json.loads(text.split("data: ")[-2])["error"]["message"]
    assert "response.failed" in fetch(port, "/v1/responses", body | {"input": "⟦nan⟧"})[1]
    with refused("not finite", 500):
        letters(client, "nan")
