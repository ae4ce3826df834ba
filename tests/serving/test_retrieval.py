"""An embedder, a reranker and a decoder in one server, against stock PyTorch."""

import concurrent.futures
import json
import random
import types

import numpy
import pytest
import tokenizers
import torch
import transformers as hf

import ferrule
from exported import bert, sentence_folder
from ferrule._run.encoding import Item
from ferrule._run.folder import Folder
from ferrule.serving import batcher, worker
from model_support import newest_transformers, save_tokenizer, stock_model
from server_support import fetch, refused, serving

pytestmark = newest_transformers
WITHOUT_PYTORCH = "import sys; sys.modules.update(torch=None, transformers=None); from ferrule.cli import main; sys.exit(main())"


@pytest.fixture(scope="module")
def rag(tmp_path_factory):
    torch.manual_seed(0)
    folder, encoder, scorer = (
        tmp_path_factory.mktemp("rag"),
        bert(),
        bert(hf.BertForSequenceClassification, num_labels=1),
    )
    source = sentence_folder(folder / "source", encoder, prompts={"query": "w2 w6 "})
    tokenizer = save_tokenizer(source)
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.BertProcessing(("w4", 4), ("w3", 3))
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    decoder, names = stock_model(), [str(folder / name) for name in ("decoder", "embedder", "reranker")]
    ferrule.export(decoder, names[0], tokenizer=save_tokenizer(folder / "words"))
    ferrule.export(ferrule.from_pretrained(source), names[1], tokenizer=tokenizer)
    ferrule.export(scorer, names[2], tokenizer=tokenizer)

    def embedded(text):
        states = encoder(
            **tokenizer(text, truncation=True, max_length=12, return_tensors="pt")
        ).last_hidden_state
        return torch.nn.functional.normalize(states.mean(1))[0].numpy()

    def scored(query, text):
        return scorer(**tokenizer(query, text, return_tensors="pt")).logits.sigmoid().item()

    with serving(*names, log=folder / "log", program=["-c", WITHOUT_PYTORCH]) as (_, client):

        def embed(texts, **options):
            return numpy.array(
                [
                    own.embedding
                    for own in client.embeddings.create(model=names[1], input=texts, **options).data
                ]
            )

        yield types.SimpleNamespace(**locals())
    assert "Traceback" not in (folder / "log").read_text()


def close(got, wanted):
    numpy.testing.assert_allclose(got, wanted, atol=2e-5)


def words(seed):
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(5, 97)}" for _ in range(rng.randrange(1, 11)))


def test_an_exported_decoder_is_served_with_no_pytorch(rag):
    text = rag.client.completions.create(model=rag.names[0], prompt="w5 w9", max_tokens=8).choices[0].text
    wanted = rag.decoder.generate(torch.tensor([[5, 9]]), max_new_tokens=8)[0, 2:]
    assert text == "".join(f" w{token}" for token in wanted)
    assert rag.client.models.retrieve(rag.names[1]).max_model_len == 12


def test_embeddings_have_the_models_own_pooling_and_prompts(rag):
    texts = [*map(words, range(9))]
    wanted = numpy.array([*map(rag.embedded, texts)])
    close(rag.embed(texts), wanted)
    close(rag.embed(texts[0].upper(), encoding_format="float"), wanted[:1])
    close(rag.embed("w9", extra_body={"prompt_name": "query"})[0], rag.embedded("w2 w6 w9"))
    close(
        rag.embed(texts, dimensions=5),
        wanted[:, :5] / numpy.linalg.norm(wanted[:, :5], axis=1, keepdims=True),
    )
    close(rag.embed([[3, 9, 8, 4]])[0], rag.embedded("w9 w8"))
    assert rag.client.embeddings.create(model=rag.names[1], input=["w9", "w9 w8"]).usage.prompt_tokens == 7
    for options, words_ in [
        ({"texts": [[9, 8]]}, "check_embedding_ctx_length"),
        ({"texts": "w9", "dimensions": 33}, "at most the model's 32"),
        ({"texts": "w9", "extra_body": {"prompt_name": "other"}}, "prompt_name"),
        ({"texts": []}, "input"),
        ({"texts": ["w9"] * 2049}, "at most 2048"),
    ]:
        with refused(words_):
            rag.embed(**options)


def test_a_long_text_is_refused_unless_it_may_be_truncated(rag):
    ids = [*range(5, 30)]
    text = " ".join(f"w{token}" for token in ids)
    with refused(r"input\[1\] makes 27 tokens, but the model reads 12"):
        rag.embed(["w9", text])
    for given in (text, [3, *ids, 4]):
        close(rag.embed(given, extra_body={"truncate": True})[0], rag.embedded(text))


def test_concurrent_requests_get_their_own_rows(rag):
    work = [[words(100 * n + i) for i in range(1 + n % 3 * 20)] for n in range(12)] + [["w7 w8"] * 2000]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for texts, rows in zip(work, pool.map(rag.embed, work), strict=True):
            close(rows[-30:], [*map(rag.embedded, texts[-30:])])


def test_requests_share_batches_and_a_small_one_does_not_wait(rag):
    encoder, batches, ended = Folder(rag.names[1], False).encoders["embed"], [], []
    inputs = encoder._inputs
    encoder._inputs = lambda items: batches.append([len(item.ids) for item in items]) or inputs(items)
    own = batcher.Batcher(worker.Worker(), encoder)
    own.worker.post = lambda receive, error: ended.append((receive.args[0].count, error))
    for items in ([Item([5] * 12)] * 900, [Item([6] * 12)], [Item([7] * 2)] * 2, [Item([9999] * 12)] * 3):
        future = types.SimpleNamespace(cancelled=bool, count=len(items))
        own._jobs.append(batcher._Job(items, [*range(len(items))], numpy.zeros((len(items), 32)), future))
    own.advance()
    assert [(count, bool(error)) for count, error in ended] == [(1, False), (2, False), (3, True)]
    assert len(batches[0]) == 47 and all(len({*lengths}) == 1 for lengths in batches)


def test_reranking(rag):
    texts = [*map(words, range(6))]
    body = {"query": "w8 w2", "documents": [*texts[:5], {"text": texts[5]}]}
    answer = json.loads(fetch(rag.client.base_url.port, "/v1/rerank", body | {"top_n": 4})[1])
    wanted = sorted(((rag.scored("w8 w2", text), index) for index, text in enumerate(texts)), reverse=True)[
        :4
    ]
    assert [(own["index"], own["document"]["text"]) for own in answer["results"]] == [
        (n, texts[n]) for _, n in wanted
    ]
    close([own["relevance_score"] for own in answer["results"]], [score for score, _ in wanted])
    long = body | {"documents": ["w9 " * 999]}
    assert "documents[0] makes" in fetch(rag.client.base_url.port, "/v1/rerank", long)[1]
    assert fetch(rag.client.base_url.port, "/v1/rerank", long | {"truncate": True})[0] == 200


@pytest.mark.slow
def test_an_embedder_that_is_not_exported(rag, tmp_path):
    with serving(rag.source, log=tmp_path / "log") as (_, client):
        got = client.embeddings.create(model=str(rag.source), input="w9 w8").data[0].embedding
    close(
        got, torch.nn.functional.normalize(rag.encoder(torch.tensor([[9, 8]])).last_hidden_state.mean(1))[0]
    )
