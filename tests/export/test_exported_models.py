"""Decoders, encoders and classifiers, exported and then run with no PyTorch."""

import concurrent.futures
import contextlib
import copy
import itertools
import json
import shutil
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers as hf

import ferrule
from exported import BERT, bert, c_flags, call, sentence_folder, without_torch
from ferrule._capture import verification
from ferrule._run.text import Stream
from ferrule.cli import main
from ferrule.models.caches.preallocated import KEYWORD
from model_support import left_padded, pair, prompt, save_tokenizer, stock_model
from support import ROOT, cli, python, raises, run

TEXTS = ["w5 w9 w3", "w7", "w1 w2 w3 w4 w5 w6 w7 w8 w9", "w4 w4 w8"]


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    torch.manual_seed(0)
    source, stock = tmp_path_factory.mktemp("source"), stock_model("mistral", max_position_embeddings=400)
    stock.save_pretrained(source), save_tokenizer(source)
    ferrule.export(ferrule.from_pretrained(source), folder := tmp_path_factory.mktemp("decoder"))
    shutil.rmtree(source)
    return stock, folder, ferrule.load_model(folder)


def stock_tokens(stock, tokens, count, **options):
    return stock.generate(torch.tensor([tokens]), max_new_tokens=count, pad_token_id=0, **options)[
        0, len(tokens) :
    ].tolist()


def words(tokens):
    return " ".join(f"w{token}" for token in tokens)


def test_a_decoder_with_no_pytorch(decoder):
    (stock, folder, _), (tokens, mask) = decoder, left_padded()
    chat = [{"role": "user", "content": "w3 w4"}]
    logits, new, text, answer = without_torch(
        folder,
        call("__call__", tokens, attention_mask=mask),
        call("generate", [3, 4, 5], max_new_tokens=280),  # past its window, and its cache's first capacity
        call("generate", "w3 w4 w5", 9),
        call("generate", chat, 5),
    )
    wanted = stock(tokens, attention_mask=mask).logits
    torch.testing.assert_close(
        torch.from_numpy(logits["logits"])[mask == 1], wanted[mask == 1], rtol=0, atol=1e-3
    )
    along = stock(torch.tensor([[3, 4, 5, *new]])).logits[0, 2:-1]
    assert len(new) == 280 and (along.amax(1) - along[range(280), new]).max() < 1e-3
    assert text == f" {words(new[:9])}" and answer == words(stock_tokens(stock, [3, 4, 1], 5))
    torch.testing.assert_close(
        ferrule.from_pretrained(folder)(tokens).logits, stock(tokens).logits, rtol=0, atol=1e-3
    )


def test_the_folder_names_no_path_of_the_machine_that_made_it(decoder):
    homes = [str(path).encode() for path in (decoder[1].parent, Path(hf.__file__).parent, ROOT)]
    assert not [file for file in decoder[1].iterdir() if any(home in file.read_bytes() for home in homes)]


def test_generation_settings(decoder, tmp_path):
    stock, folder, model = decoder
    plain = model.generate([3, 4], 20)
    for options in (
        {"repetition_penalty": 1.7},
        {"eos_token_id": [plain[4], 96]},
        {"eos_token_id": plain[2], "min_new_tokens": 6},
        {"suppress_tokens": plain[1:3], "begin_suppress_tokens": plain[:1]},
    ):
        assert model.generate([3, 4], 20, **options) == stock_tokens(stock, [3, 4], 20, **options) != plain
    assert model.generate([3, 4], 0) == [] and len(model.generate([3] * 397, 9)) == 3
    folder = shutil.copytree(folder, tmp_path / "edited")
    settings = {"repetition_penalty": 1.7, "max_new_tokens": 7, "no_repeat_ngram_size": 2, "typical_p": 0.5}
    (folder / "generation_config.json").write_text(json.dumps(settings), "utf-8-sig")
    with raises("cannot honour typical_p=0.5 from generation_config.json", ValueError):
        ferrule.load_model(folder).generate([3, 4])
    got = ferrule.load_model(folder).generate([3, 4], typical_p=None)
    assert got == stock_tokens(stock, [3, 4], 7, repetition_penalty=1.7, no_repeat_ngram_size=2)


def test_sampling_follows_the_models_probabilities(decoder):
    stock, _, model = decoder
    assert model.generate([3], 9, temperature=2, seed=1) == model.generate([3], 9, temperature=2, seed=1)
    assert model.generate([3], 9, temperature=2) != model.generate([3], 9, temperature=2)
    values, likeliest = stock(torch.tensor([[3, 4]])).logits[0, -1].topk(3)
    drawn = [model.generate([3, 4], 1, temperature=0.7, top_k=3, seed=seed)[0] for seed in range(900)]
    shares = torch.tensor([drawn.count(token) / 900 for token in likeliest])
    assert shares.sum() > 0.9999 and (shares - (values / 0.7).softmax(0)).abs().max() < 0.06


@pytest.mark.parametrize(
    ("prompt", "options", "words", "kind"),
    [
        ([], {}, "a prompt of 1 to 399 tokens, got 0", ValueError),
        ([3] * 400, {}, "a prompt of 1 to 399 tokens, got 400", ValueError),
        ([97], {}, "a token must be from 0 to 96, got 97", ValueError),
        ([[3, 4]], {}, "a text, a list of messages or a list of tokens", TypeError),
        (["w3", "w4"], {}, "a text, a list of messages or a list of tokens", TypeError),
        ("w3 \udc80", {}, "valid Unicode", ValueError),
        ([{"role": "user"}], {}, "a role and a content", ValueError),
        ([3], {"max_new_tokens": -1}, "max_new_tokens must be a whole number, got -1", ValueError),
        ([3], {"top_p": 0}, "top_p must be above 0", ValueError),
        ([3], {"num_beams": 2}, "cannot honour num_beams=2", ValueError),
        ([3], {"temprature": 0}, "cannot honour temprature=0", ValueError),
    ],
)
def test_a_bad_request(decoder, prompt, options, words, kind):
    with raises(words, kind):
        decoder[2].generate(prompt, **options)


def test_the_command_imports_neither_pytorch_nor_transformers(decoder):
    stock, folder, model = decoder
    program = """
        import sys
        from ferrule.cli import main
        assert main(["generate", *sys.argv[1:]]) == 0 and not {"torch", "transformers"} & {*sys.modules}
    """
    done = python(program, folder, "--prompt=w3 w4", "--max-new-tokens=6", "--threads=1")
    assert done.stdout == f"w3 w4 {words(stock_tokens(stock, [3, 4], 6))}\n" and "1 threads" in done.stderr
    first, second = python(
        program, folder, "--chat", "--max-new-tokens=3", input="w3\nw4\n"
    ).stdout.splitlines()
    turns = [{"role": "user", "content": text} for text in ("w3", first, "w4")]
    assert first == model.generate(turns[:1], 3) and second == model.generate(turns, 3)
    assert (
        "to `ferrule export`" in cli("generate", folder, "--prompt=w3", "--weights=int4", check=False).stderr
    )


def test_a_c_program_links_only_ferrule_and_the_c_library(decoder, tmp_path):
    stock, folder, _ = decoder
    source, program = ROOT / "examples/run_model/main.c", tmp_path / "run_model"
    run("cc", source, *c_flags(), "-o", program)
    assert [*map(int, run(program, folder, "12", "3", "4", "5").stdout.split())] == stock_tokens(
        stock, [3, 4, 5], 12
    )
    linked = {
        Path(line.split()[0]).name.partition(".")[0] for line in run("ldd", program).stdout.splitlines()
    }
    assert {name for name in linked if "linux" not in name} <= {
        "libferrule",
        "libferrule_ops",
        "libc",
        "libm",
        "libdl",
        "libpthread",
    }


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("llama", torch.bfloat16, {"weights": "int4", "kv_cache": "int8"}),
        ("granitemoe", torch.float32, {"weights": "int8", "kv_cache": "float16"}),
    ],
)
def test_rounded_weights_and_caches_give_the_accelerated_models_tokens(name, dtype, options, tmp_path):
    fast = ferrule.accelerate(stock_model(name).to(dtype), **options)
    ferrule.export(fast, tmp_path)
    model, tokens = ferrule.load_model(tmp_path), prompt(1, 9)
    for _ in range(2):
        assert model.generate(tokens[0].numpy(), 12) == stock_tokens(fast, tokens[0].tolist(), 12)
    logits = torch.from_numpy(model(tokens.numpy())["logits"])
    assert torch.equal(logits.to(dtype), fast(tokens, use_cache=False).logits)
    with raises("this model cannot read text, since it was exported with no tokenizer", ValueError):
        model.generate("w3")
    ferrule.from_pretrained(tmp_path).save_pretrained(tmp_path)
    with raises("is not an exported model", ValueError):
        ferrule.load_model(tmp_path)


def test_each_format_of_a_released_checkpoint(tmp_path):
    fast = ferrule.from_pretrained(ROOT / "tests/releases/checkpoint-1/formats")
    ferrule.export(fast, tmp_path)
    tokens = torch.randint(fast.config.vocab_size, (2, 7))
    assert numpy.array_equal(
        ferrule.load_model(tmp_path)(tokens.numpy())["logits"], fast(tokens, use_cache=False).logits
    )


def test_a_decoder_whose_code_branches_on_its_length(tmp_path):
    class Branching(hf.LlamaForCausalLM):
        def forward(self, input_ids, cache=None, use_cache=None, **options):
            length = input_ids.shape[1] + (cache.get_seq_length() if cache else 0)
            output = super().forward(input_ids, cache=cache, use_cache=use_cache, **options)
            output.logits = -output.logits if length > 30 else output.logits
            return output

    stock = Branching(pair(num_hidden_layers=1)[0].config).eval().requires_grad_(False)
    ferrule.export(stock, tmp_path)
    for tokens in ([5] * 25, [*range(40)]):
        assert ferrule.load_model(tmp_path).generate(tokens, 12) == stock_tokens(stock, tokens, 12)
    assert engine_of(ferrule.load_model(tmp_path)).decoder.native.slots, "it cannot take packed batches"


def test_a_model_whose_code_fixes_its_length_is_refused(tmp_path):
    class Fixed(hf.BertModel):
        def forward(self, input_ids):
            return super().forward(input_ids).last_hidden_state * input_ids.shape[1] ** 0.5

    with raises("needs a size as a plain number, so that input_ids.shape[1] == 5", ValueError):
        ferrule.export(Fixed(hf.BertConfig(**BERT | {"max_position_embeddings": 64})), tmp_path)


def states_of(stock, text):
    return stock(torch.tensor([[int(word[1:]) for word in text.split()]])).last_hidden_state[0]


@pytest.mark.slow
def test_an_embedder_has_its_own_pooling_stages_prompts_and_length(tmp_path):
    stock, dense = bert(), torch.nn.Linear(6 * 32, 10).requires_grad_(False)
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    pooling, prompts = {"pooling_mode": modes, "include_prompt": False}, {"query": "w2 w6 ", "document": ""}
    source = sentence_folder(
        tmp_path / "source", stock, pooling, ["Dense", "Normalize"], prompts=prompts, truncate_dim=8
    )
    (source / "2_Dense").mkdir()
    (source / "2_Dense/config.json").write_text('{"in_features": 192, "out_features": 10}')
    safetensors.torch.save_file(dense.state_dict(prefix="linear."), source / "2_Dense/model.safetensors")
    folder = tmp_path / "model"
    assert "Wrote" in cli("export", source, "-o", folder).stdout

    def wanted(text, skipped=0):
        rows = states_of(stock, text)
        weights, rows = torch.arange(1.0, len(rows) + 1)[skipped:], rows[skipped:]
        pooled = [
            rows[-1],
            rows[0],
            rows.amax(0),
            rows.mean(0),
            rows.sum(0) / len(rows) ** 0.5,
            weights @ rows / weights.sum(),
        ]
        return torch.nn.functional.normalize(dense(torch.cat(pooled)).tanh(), dim=0)[:8].numpy()

    long = words(range(1, 15))
    results = without_torch(
        folder,
        call("embed", TEXTS * 3),
        call("embed", "W5 W9"),
        call("embed", TEXTS, prompt_name="query"),
        call("embed", [long], truncate=True),
        call("embed", []),
    )
    expected = [[*map(wanted, TEXTS * 3)], wanted("w5 w9"), [wanted("w2 w6 " + text, 2) for text in TEXTS]]
    for got, rows in zip(
        results, [*expected, [wanted(words(range(1, 13)))], numpy.zeros((0, 8), "f")], strict=True
    ):
        numpy.testing.assert_allclose(got, numpy.array(rows), atol=1e-5, strict=True)
    model = ferrule.load_model(folder)
    for use, problem in (
        (lambda: model.embed(["w1", long]), "texts[1] makes 14 tokens, but the model reads 12"),
        (lambda: model.embed([""]), "texts[0] makes no token"),
        (lambda: model.embed(TEXTS, prompt_name="title"), "prompt_name must be one of ['query', 'document']"),
        (lambda: model.generate("w1"), "cannot generate, since it has no head"),
        (lambda: model.rerank("w1", TEXTS), "cannot rerank, since it is not a sequence classifier"),
    ):
        with raises(problem, ValueError):
            use()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stages": ["LayerNorm"]}, "does not know its sequence of modules, Transformer, Pooling, LayerNorm"),
        ({"pooling": {"pooling_mode": "median"}}, "cannot honour pooling_mode=['median'] of its Pooling"),
    ],
)
def test_a_stage_that_is_not_understood_is_refused(options, words, tmp_path):
    with raises(words, ValueError):
        ferrule.export(
            ferrule.from_pretrained(sentence_folder(tmp_path / "source", bert(), **options)),
            tmp_path / "model",
        )


def test_a_cross_encoder_reranks_and_classifies(tmp_path):
    stock = bert(hf.BertForSequenceClassification, num_labels=1)
    tokenizer = save_tokenizer(tmp_path / "tokenizer")
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    ferrule.export(copy.deepcopy(stock), folder := tmp_path / "model", tokenizer=tokenizer)
    pairs = [tokenizer("w8 w2", text, return_tensors="pt") for text in TEXTS]
    assert pairs[0].token_type_ids.any()
    scores, outputs = without_torch(folder, call("rerank", "w8 w2", TEXTS), call("__call__", **pairs[0]))
    logits = torch.cat([stock(**inputs).logits for inputs in pairs])
    numpy.testing.assert_allclose(scores, logits.sigmoid()[:, 0], atol=1e-5, strict=True)
    numpy.testing.assert_allclose(outputs["logits"], logits[:1], atol=1e-5, strict=True)
    with raises("cannot embed, since it has no pooling", ValueError):
        ferrule.load_model(folder).embed(TEXTS)


def test_the_frozen_images_open_from_python():
    root = ROOT / "tests/releases/image-1"
    wanted = numpy.fromfile(root / "encoder/expected", "f").reshape(2, -1)
    numpy.testing.assert_allclose(
        ferrule.load_model(root / "encoder").embed(["w5 w9 w2 w7 w1 w8", "w3 w3 w6 w4"]), wanted, atol=1e-5
    )
    logits = numpy.fromfile(root / "decoder/expected", "f").reshape(2, 6, -1)
    assert ferrule.load_model(root / "decoder").generate([5, 9, 2], 1) == [logits[0, 2].argmax()]


@pytest.mark.parametrize("kind", ["ByteLevel", "ByteFallback"])
def test_a_streams_pieces_make_the_whole_text(kind):
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    names = letters if kind == "ByteLevel" else [f"<0x{byte:02X}>" for byte in range(256)]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({name: i for i, name in enumerate([*names, "ab"])}, [])
    )
    tokenizer.decoder, draws = getattr(tokenizers.decoders, kind)(), numpy.random.default_rng(0)
    tokenizer.add_special_tokens(["<s>"])
    for _ in range(300):
        tokens = draws.choice([0x41, 0xC3, 0xA9, 0x7F, 0x66, 0xFF, 256, 257], 8).tolist()
        assert "".join(Stream(tokenizer, tokens[:2], iter(tokens[2:]), False)) == tokenizer.decode(tokens[2:])


def test_a_pipeline_keeps_its_generation_settings(tmp_path):
    stock, tokenizer = stock_model(num_hidden_layers=1), save_tokenizer(tmp_path / "tokenizer")
    stock.generation_config.top_p = 0.9  # with no sampling, which transformers loads and will not save
    options = {"do_sample": False, "repetition_penalty": 5.0, "max_new_tokens": 30}
    pipeline = hf.pipeline("text-generation", stock, tokenizer=tokenizer, **options)
    ferrule.export(pipeline, tmp_path / "model")
    model = ferrule.load_model(tmp_path / "model")
    wanted = " " + pipeline("w3 w4", return_full_text=False)[0]["generated_text"].strip()
    assert model.generate("w3 w4", no_repeat_ngram_size=0) == "".join(model.stream("w3 w4")) == wanted
    assert wanted != model.generate("w3 w4", repetition_penalty=1) and "logits" in model(
        [[3]], return_dict=True
    )


def test_a_reranker_made_from_an_embedder_has_its_own_length(tmp_path):
    stock = hf.BertForSequenceClassification.from_pretrained(
        sentence_folder(tmp_path / "source", bert()), num_labels=1
    )
    ferrule.export(stock, tmp_path / "model")
    wanted = stock(torch.arange(1, 18)[None]).logits.sigmoid()[0].detach()
    numpy.testing.assert_allclose(
        ferrule.load_model(tmp_path / "model").rerank("w1", [words(range(2, 18))]), wanted, atol=1e-5
    )


def engine_of(model):
    return model._engines.holding(1)


def test_drafts_and_other_threads_change_no_token(decoder, tmp_path, steady_drafts):
    _, folder, model = decoder
    ferrule.export(stock_model(num_hidden_layers=1), tmp_path)
    calls = [([3, 4, 5] * n, 40, {"temperature": 0.2 * (n % 2), "seed": n}) for n in (1, 2, 30, 31, 50)]
    plain = ferrule.load_model(folder, draft=False)
    wanted = [plain.generate(tokens, count, **options) for tokens, count, options in calls]
    assert engine_of(plain).counts.drafted == 0 and engine_of(plain).counts.rows < 342 + 200 - 64, (
        "a prefix is shared"
    )
    for draft in (None, model, tmp_path):
        own = ferrule.load_model(folder, draft=draft)
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            assert [*pool.map(lambda c, own=own: own.generate(c[0], c[1], **c[2]), calls)] == wanted
        assert (
            engine_of(own).counts.accepted > (20 if draft is model else -1) and engine_of(own).counts.drafted
        )
    stream = own.stream("w3 w4", max_new_tokens=300)
    next(stream)
    del stream
    assert own.generate([3], 2) == plain.generate([3], 2) and engine_of(own).is_idle
    ferrule.export(stock_model(num_hidden_layers=1, vocab_size=98), tmp_path)
    with raises("must have the model's vocabulary of 97 tokens, got 98", ValueError):
        ferrule.load_model(folder, draft=tmp_path)


def test_a_child_that_was_forked_during_a_step_generates(decoder):
    program = """
        import os, signal, sys, ferrule
        model = ferrule.load_model(sys.argv[1])
        wanted = model.generate([3, 4], 9)
        with model._engines.holding(1)._lock:
            if not os.fork():
                signal.alarm(20)
                os._exit(model.generate([3, 4], 9) != wanted)
        print(os.wait()[1])
    """
    assert python(program, decoder[1]).stdout == "0\n"


def test_ctrl_c_leaves_the_model_usable(decoder):
    program = """
        import os, signal, sys, threading, ferrule
        model = ferrule.load_model(sys.argv[1], draft=False)
        wanted = model.generate([3, 4], 9)
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            while True:
                model.generate([5], 390)
        except KeyboardInterrupt:
            print(model.generate([3, 4], 9) == wanted)
    """
    assert python(program, decoder[1]).stdout == "True\n"


@pytest.mark.filterwarnings("error:export")
@pytest.mark.parametrize("unlucky", [3, 4])
@pytest.mark.slow
def test_tokens_that_make_much_of_a_rounding_are_drawn_again(unlucky, tmp_path, monkeypatch):
    real, turns = verification.verify, itertools.cycle([False] * unlucky + [True])

    def verify(*args):
        if not next(turns):
            raise verification.Imprecise("gave another result")
        return real(*args)

    monkeypatch.setattr(verification, "verify", verify)
    stock = stock_model("llama", num_hidden_layers=1)
    if unlucky == 4:
        with raises("depends too much on rounding", ValueError):
            ferrule.export(stock, tmp_path)
        return
    ferrule.export(stock, tmp_path)
    assert "token_bytes" in json.loads((tmp_path / "ferrule.json").read_text())["generate"]
    assert ferrule.load_model(tmp_path).generate([3, 4, 5], 6) == stock_tokens(stock, [3, 4, 5], 6)


@pytest.mark.parametrize(("draws", "is_exported"), [("+", True), ("-++-+", True), ("-+-+-", False)])
@pytest.mark.slow
def test_most_draws_must_agree_with_generate(draws, is_exported, tmp_path, monkeypatch):
    turns = iter(draws)
    monkeypatch.setattr("ferrule.models.export.decoder.agree", lambda *_: next(turns) == "+")
    with contextlib.nullcontext() if is_exported else raises("prepares each step in a way", ValueError):
        ferrule.export(stock_model("llama", num_hidden_layers=1), tmp_path)
    assert not list(turns)


def test_new_text_keeps_the_space_after_a_text_and_not_after_a_chat():
    names = ["<s>", "▁", "▁sea", "side"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({name: i for i, name in enumerate(names)}, []))
    steps = tokenizers.decoders
    tokenizer.decoder = steps.Sequence([steps.Replace("▁", " "), steps.Fuse(), steps.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["<s>"])
    for old, *new in itertools.product(range(4), repeat=4):
        joined = tokenizer.decode([0, 2, old]) + "".join(Stream(tokenizer, [0, 2, old], iter(new), False))
        assert joined == tokenizer.decode([0, 2, old, *new])
        assert "".join(Stream(tokenizer, [2, old], iter(new), True)) == tokenizer.decode(new)


def test_a_decoder_whose_config_denies_it(tmp_path, capsys):
    sizes = {
        key: BERT[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
    }
    config = hf.GPTNeoXConfig(**sizes, num_hidden_layers=1, initializer_range=0.2, eos_token_id=None)
    stock = hf.GPTNeoXForCausalLM(config).eval()
    assert not config.is_decoder
    ferrule.export(stock, tmp_path / "out")
    assert ferrule.load_model(tmp_path / "out").generate([3, 4, 5], 6) == stock_tokens(stock, [3, 4, 5], 6)
    stock.save_pretrained(tmp_path / "in"), save_tokenizer(tmp_path / "in")
    assert main(["generate", str(tmp_path / "in"), "--prompt", "w3 w4", "--max-new-tokens", "2"]) == 0
    cache = getattr(ferrule.accelerate(stock, kv_cache="float16")(prompt()), KEYWORD)
    assert cache.layers[0].keys.dtype == torch.float16
