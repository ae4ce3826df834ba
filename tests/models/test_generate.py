"""`generate` on the engine, against the stock model in transformers' loop."""

import contextlib
import copy
import os
import pickle
import signal
import threading

import pytest
import tokenizers
import torch
import transformers as hf

import ferrule
from architectures import small_model
from ferrule.models import private
from model_support import (
    assert_logits,
    left_padded,
    newest_transformers,
    pair,
    prompt,
    stock_model,
)
from support import raises

pytestmark = [newest_transformers, pytest.mark.usefixtures("steady_drafts")]


@pytest.fixture(scope="module")
def models():
    """With itself as its draft model, so that most steps have drafts."""
    torch.manual_seed(0)
    stock, fast = pair("qwen2", initializer_range=0.3)
    return stock, ferrule.accelerate(fast, draft=copy.deepcopy(stock))


def how(model):
    return next(line for line in ferrule.describe(model).splitlines() if "generated" in line)


def same(models, *args, way="on the engine", make=dict, **options):
    """`make` gives the options of which each model needs its own."""
    found = []
    for model in models:
        torch.manual_seed(1)
        own = make()
        found.append(
            (
                model.generate(*args, **{"max_new_tokens": 20, "pad_token_id": 0} | options | own),
                torch.get_rng_state(),
                own,
            )
        )
    (wanted, state, _), (got, got_state, _) = found
    assert torch.equal(getattr(got, "sequences", got), getattr(wanted, "sequences", wanted)) and torch.equal(
        state, got_state
    )
    assert way in how(models[1])
    return [(result, own) for result, _, own in found]


class Recorder(hf.StoppingCriteria):
    """As a streamer too."""

    def __init__(self, length=None):
        self.seen, self.length = [], length

    def __call__(self, ids, scores):
        self.seen.append(ids.tolist())
        return ids.shape[1] >= self.length + torch.arange(len(ids))

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


def test_it_takes_drafts_and_runs_no_python_between_tokens(models):
    same(models, prompt(), max_new_tokens=600)  # past its cache's first two buffers
    runner = models[1].forward.generation.idle[-1]
    assert runner.engine.counts.accepted > 200 and runner.decoder.python_steps < 10


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
        {"eos_token_id": [*range(0, 97, 5)], "min_new_tokens": 7},
        {
            "suppress_tokens": [*range(50)],
            "begin_suppress_tokens": [*range(50, 90)],
            "sequence_bias": {(60,): 2.0},
        },
        {"bad_words_ids": [[t] for t in range(40)], "forced_eos_token_id": 3},
        {"do_sample": True, "temperature": 0.7, "top_p": 0.9},
        {"do_sample": True, "typical_p": 0.5, "eos_token_id": [*range(9)]},
        {"max_new_tokens": 1},
        {"repetition_penalty": 1e9},
        {"max_new_tokens": None, "max_length": 15},
        {"prefix_allowed_tokens_fn": lambda row, ids: [*range(len(ids), 97)]},
    ],
    ids=lambda options: " ".join(options),
)
def test_options(models, options):
    same(models, prompt(), **options)


@pytest.mark.parametrize("ends", [None, [*range(0, 97, 7)]])
def test_a_padded_batch(models, ends):
    tokens, mask = left_padded()
    same(models, tokens, attention_mask=mask, eos_token_id=ends)
    same(
        models,
        tokens,
        attention_mask=mask,
        eos_token_id=ends,
        max_time=600.0,
        max_new_tokens=270 if ends is None else 20,
    )


def test_a_streamer_and_criteria_see_the_same(models):
    (_, wanted), (_, got) = same(
        models, prompt(), make=lambda: {"streamer": Recorder(), "stopping_criteria": [Recorder(27)]}
    )
    assert got["streamer"].seen == wanted["streamer"].seen
    assert got["stopping_criteria"][0].seen == wanted["stopping_criteria"][0].seen


@pytest.mark.parametrize("role", ["logits_processor", "stopping_criteria"])
@pytest.mark.parametrize("action", ["read", "edit", "probe", "hook", "raise"])
def test_what_a_callback_may_do(role, action):
    stock, fast = pair()
    ferrule.accelerate(fast, draft=copy.deepcopy(stock))
    tokens, found = prompt(), []
    for model in (stock, fast):
        cache, lengths = hf.DynamicCache(config=model.config), []

        def callback(ids, scores, model=model, cache=cache, lengths=lengths):
            lengths.append((cache.get_seq_length(), ids.tolist()))
            if len(lengths) == 5:
                if action == "edit":
                    cache.layers[0].values.neg_()
                if action == "probe":
                    model(tokens[:, :3], cache=cache), cache.crop(-3)
                if action == "hook":
                    model.model.layers[0].register_forward_hook(
                        lambda m, x, y: torch.cat([y[:, :-1], -y[:, -1:]], 1)
                    )
                if action == "raise":
                    raise TimeoutError
            return scores if role == "logits_processor" else torch.zeros(1, dtype=torch.int64)

        with contextlib.suppress(TimeoutError):
            model.generate(tokens, cache=cache, max_new_tokens=16.0, pad_token_id=0, **{role: [callback]})
        found.append((lengths, cache.get_seq_length()))
    assert found[0] == found[1] and "on the engine" in how(fast)


def test_scores_and_stop_strings(models):
    tokens = prompt()
    (wanted, _), (got, _) = same(
        models,
        tokens,
        output_scores=True,
        output_logits=True,
        return_dict_in_generate=True,
        top_k=5,
        do_sample=True,
    )
    assert_logits((got.scores, got.logits), (wanted.scores, wanted.logits))
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(65 + i): i for i in range(97)}, []))
    letters.decoder, stop = (
        tokenizers.decoders.Fuse(),
        chr(65 + models[0].generate(tokens, max_new_tokens=5)[0, -1]),
    )
    (cut, _), _ = same(
        models, tokens, stop_strings=[stop], tokenizer=hf.PreTrainedTokenizerFast(tokenizer_object=letters)
    )
    assert cut.shape[1] <= 16


def test_a_passed_cache_goes_on_in_any_way(models):
    caches, tokens = [hf.DynamicCache(config=models[0].config) for _ in models], prompt()
    for options in ({}, {"stopping_criteria": [Recorder(40)]}, {"do_sample": True}):
        each = iter(caches)
        tokens = torch.cat(
            [
                same(
                    models,
                    tokens,
                    attention_mask=torch.ones_like(tokens),
                    make=lambda e=each: {"cache": next(e)},
                    **options,
                )[0][0],
                prompt(1, 3),
            ],
            1,
        )
        assert caches[1].get_seq_length() == caches[0].get_seq_length() == tokens.shape[1] - 4
        assert_logits(*([layer.keys for layer in cache.layers] for cache in caches))
    assert_logits(
        *(model(tokens[:, -4:], cache=cache).logits for model, cache in zip(models, caches, strict=True))
    )


def test_what_keeps_transformers_loop(models):
    tokens, mask = left_padded()
    for options, reason in (
        ({"num_beams": 2}, "the call is for beam search"),
        ({"stopping_criteria": [Recorder(13)]}, "criteria of the caller's own"),
        ({"use_cache": False}, "no plain DynamicCache"),
        ({"attention_mask": mask, "do_sample": True}, "a batch is sampled"),
        ({"attention_mask": mask, "repetition_penalty": 2.0}, "processors that the engine lacks"),
        ({"attention_mask": mask, "return_dict_in_generate": True}, "the caller sees a cache"),
        ({"attention_mask": mask.flip(1)}, "not padding on the left"),
        ({"position_ids": torch.arange(5, 16)[None].expand(3, -1)}, "position_ids do not count"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states is set"),
    ):
        same(models, tokens, way=reason, max_new_tokens=3, **options)


def test_hooks_and_others_code_keep_transformers_loop():
    models, calls = pair(), []
    for model in models:
        handle = model.model.layers[0].register_forward_hook(lambda module, x, y: calls.append(y.shape[1]))
    same(models, prompt(), way="a LlamaDecoderLayer has a hook", max_new_tokens=3)
    assert calls == [11, 1, 1] * 2
    handle.remove()
    same(models, prompt())

    class Steering(torch.nn.Module):
        def forward(self, x):
            return torch.cat([x[:, :-1], -x[:, -1:]], 1)

    for model in models:
        model.model.norm = torch.nn.Sequential(model.model.norm, Steering()).eval()
    same(models, prompt(), way="a Steering runs code")
    same(
        pair(rope_parameters={"rope_type": "dynamic", "factor": 4.0}, max_position_embeddings=16),
        prompt(),
        way="rotary embedding may change",
    )
    stray = stock_model()
    stray.config.sliding_window = 4  # which Llama's mask ignores
    with raises("has a mask or a position bias of its own", ValueError):
        ferrule.accelerate(stray).generate_batch([[1]])


def test_a_criterion_that_changes_the_model():
    stock, fast = pair()
    ferrule.accelerate(fast, draft=copy.deepcopy(stock))
    each = iter((stock, fast))

    def make():
        model = next(each)

        def criterion(ids, scores):
            model.model.layers[1].self_attn.scaling = 0.25 if ids.shape[1] < 19 else 3.0
            return torch.tensor([False])

        return {"stopping_criteria": [criterion]}

    same((stock, fast), prompt(), make=make)


def test_errors_and_ctrl_c_reach_the_caller(models):
    class Failing(hf.LogitsProcessor):
        def __call__(self, ids, scores):
            raise KeyError("mine")

    fast, tokens = models[1], prompt()
    with raises("mine", KeyError):
        fast.generate(tokens, max_new_tokens=5, logits_processor=[Failing()])
    with pytest.raises(IndexError):
        pair("gpt2")[1].generate(prompt(1, 1020), max_new_tokens=9, pad_token_id=0)
    for options in ({}, {"do_sample": True}):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            fast.generate(tokens, max_new_tokens=10**6, **options)
        same(models, tokens)


def test_the_draft_option(tmp_path):
    stock, fast = pair(options={"draft": False})
    same((stock, fast), prompt(1, 3).repeat(1, 9), way="0 of 0 drafts")
    stock.save_pretrained(tmp_path)
    named = ferrule.from_pretrained(tmp_path, draft=tmp_path)
    assert named.state_dict().keys() == stock.state_dict().keys()
    same((stock, copied := pickle.loads(pickle.dumps(named))), prompt())
    assert " 0 of " not in how(copied)
    with raises("vocabulary of 97 tokens, got 98", ValueError):
        ferrule.accelerate(fast, draft=stock_model(vocab_size=98))
    with raises("draft must be None, False, a model or its name", TypeError):
        ferrule.accelerate(stock, draft=True)


def test_what_is_assumed_of_transformers_private_names():
    model, tokens = stock_model(), prompt()
    model.generation_config.repetition_penalty = 2.0
    given = hf.GenerationConfig(eos_token_id=5, max_length=14)
    config = private.whole_generation_config(model, given, no_repeat_ngram_size=3)
    assert (config.repetition_penalty, config.num_beams, given.no_repeat_ngram_size) == (2, 1, None)
    processors = private.logits_processors(model, config, tokens[0].tolist())
    assert [*map(type, processors)] == [hf.RepetitionPenaltyLogitsProcessor, hf.NoRepeatNGramLogitsProcessor]
    assert private.pad_token(config) == 5 and all(hasattr(model, name) for name in private.LOOP_METHODS)
    criteria = hf.StoppingCriteriaList([hf.MaxLengthCriteria(14), hf.EosTokenCriteria(5)])
    got = private.sample(model, tokens, processors, criteria, config, None, {"use_cache": False})
    assert torch.equal(got, model.generate(tokens, given, no_repeat_ngram_size=3))


def test_an_encoder_decoder_suppresses_stocks_tokens_with_no_search(monkeypatch):
    stock, tokens = small_model("seq2seq-bart"), torch.randint(3, 90, (2, 5))
    fast = ferrule.accelerate(copy.deepcopy(stock))
    options = {
        "suppress_tokens": [-3, *range(3, 110), 500],
        "output_scores": True,
        "return_dict_in_generate": True,
    }
    wanted, searched, isin = stock.generate(tokens, max_new_tokens=4, **options), [], torch.isin
    monkeypatch.setattr(torch, "isin", lambda x, among: searched.append(among.numel()) or isin(x, among))
    got = fast.generate(tokens, max_new_tokens=4, **options)
    torch.testing.assert_close(got.scores, wanted.scores, rtol=0, atol=1e-4)
    assert max(searched, default=0) < 100
