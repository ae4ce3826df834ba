"""`ferrule serve` on checkpoints that are not exported, against stock PyTorch."""

import concurrent.futures
import functools
import random
import socket
import types

import openai
import peft
import psutil
import pytest
import torch

from ferrule.cli import main
from model_support import newest_transformers, save_tokenizer, stock_model
from server_support import serving

pytestmark = newest_transformers


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    torch.manual_seed(0)
    folder, stock = tmp_path_factory.mktemp("served"), stock_model(max_position_embeddings=600)
    stock.save_pretrained(folder / "model")
    tokenizer = save_tokenizer(folder / "model")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(stock, lora, "french")
    stock.add_adapter("sql", lora), stock.eval().save_pretrained(folder)
    base = str(folder / "model")

    @functools.cache
    def wanted(text, count=8, model=base):
        ids = torch.tensor([tokenizer(text).input_ids])
        names = ["__base__" if model == base else model]
        return " " + tokenizer.decode(
            stock.generate(ids, attention_mask=ids * 0 + 1, max_new_tokens=count, adapter_names=names)[
                0, ids.shape[1] :
            ]
        )

    options = (
        "--cache-tokens",
        512,
        "--threads",
        1,
        *(f"--adapter={name}={folder / name}" for name in ("french", "sql")),
    )
    with serving(base, *options, log=folder / "log") as (process, client):
        complete = functools.partial(client.completions.create, model=base, max_tokens=8, temperature=0)
        yield types.SimpleNamespace(
            stock=stock, process=process, client=client, base=base, wanted=wanted, complete=complete
        )
    assert process.returncode in (0, 130) and "Traceback" not in (folder / "log").read_text()


def test_it_listens_on_loopback_and_lists_its_adapters(server):
    assert [model.id for model in server.client.models.list()] == [server.base, "french", "sql"]
    listening = [
        c.laddr.ip for c in psutil.Process(server.process.pid).net_connections() if c.status == "LISTEN"
    ]
    assert listening == ["127.0.0.1"]


def test_chat_whole_and_streamed(server):
    ask = functools.partial(
        server.client.chat.completions.create,
        model=server.base,
        messages=[{"role": "user", "content": "w5 w9"}],
        max_tokens=8,
    )
    whole, chunks = ask(), list(ask(stream=True))
    assert (
        whole.choices[0].message.content == server.wanted("w5 w9 w1")[1:]
        and whole.usage.completion_tokens == 8
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == server.wanted("w5 w9 w1")[1:]
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "length"
    assert (
        server.client.responses.create(model="sql", input="w5", max_output_tokens=8).output_text
        == server.wanted("w5 w1", 8, "sql")[1:]
    )


def test_concurrent_requests_each_have_their_own_adapter(server):
    work = [
        (" ".join(["w7"] * length), model) for length in (2, 140) for model in (server.base, "french", "sql")
    ] * 2
    with concurrent.futures.ThreadPoolExecutor(len(work)) as pool:
        got = list(
            pool.map(
                lambda job: server.complete(prompt=job[0], model=job[1], max_tokens=30).choices[0].text, work
            )
        )
    assert got == [server.wanted(text, 30, model) for text, model in work] and len(set(got[:3])) == 3


def test_seeds_biases_and_stop_sequences_are_honoured(server):
    first, again, other = (
        server.complete(prompt="w5", temperature=1.5, seed=seed).choices[0].text for seed in (1, 1, 2)
    )
    assert first == again != other
    assert server.complete(prompt="w5", logit_bias={"7": 100}, max_tokens=2).choices[0].text == " w7 w7"
    whole = server.wanted("w5 w9", 30)
    stop = whole[20:26]
    cut = server.complete(prompt="w5 w9", max_tokens=30, stop=["never", stop]).choices[0]
    chunks = server.complete(prompt="w5 w9", max_tokens=30, stop=stop, stream=True)
    assert (
        cut.text == "".join(chunk.choices[0].text for chunk in chunks) == whole[: whole.index(stop)]
        and cut.finish_reason == "stop"
    )


BAD = [
    ({"prompt": "w1 " * 700}, 400, "at most 600"),
    ({"prompt": "w1 " * 550}, 400, "KV cache holds at most 512"),
    ({"prompt": "w1 " * 505, "max_tokens": 50}, 400, "filled the KV cache"),
    ({"prompt": "w1 " * 400_000}, 413, "at most"),
    ({"prompt": ""}, 400, "one or more tokens"),
    ({"model": "other"}, 404, "model must be one of"),
    ({"max_tokens": -1}, 400, "max_tokens: "),
    ({"max_tokens": "many"}, 400, "max_tokens: "),
    ({"temperature": -1}, 400, "temperature: "),
    ({"top_p": 7, "stream": True}, 400, "top_p: "),
    ({"suffix": "w1"}, 400, "cannot honour a suffix"),
    ({"stop": [5]}, 400, "stop.0.: "),
    ({"logit_bias": {"97": 1}}, 400, "logit_bias must name"),
    ({"extra_body": {"colour": "red"}}, 422, "colour"),
]


def fails(server, options, status, words):
    with pytest.raises(openai.APIStatusError, match=words) as caught:
        server.complete(**{"prompt": "w5"} | options)
    return caught.value.status_code == status


def hang_up(server):
    with server.complete(prompt="w5", max_tokens=500, stream=True) as stream:
        next(stream)


def test_a_bad_request_or_a_client_that_hangs_up_costs_only_itself(server):
    with server.complete(prompt="w5 w9", max_tokens=60, stream=True) as stream:
        text = next(stream).choices[0].text
        assert [bad for bad in BAD if not fails(server, *bad)] == []
        for messages in (
            [],
            [{"content": "w1"}],
            ["w1"],
            [{"role": "user", "content": [{"type": "image_url"}]}],
        ):
            with pytest.raises(openai.BadRequestError):
                server.client.chat.completions.create(model=server.base, messages=messages)
        with socket.create_connection(("127.0.0.1", server.client.base_url.port)) as raw:
            raw.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 4\r\n\r\n{not"
            )
            assert b" 400 " in raw.recv(100)
        hang_up(server)
        text += "".join(chunk.choices[0].text for chunk in stream)
    assert text == server.wanted("w5 w9", 60)


@pytest.mark.slow
def test_2000_requests_of_which_a_tenth_are_bad_leave_memory_flat(server):
    rng, process = random.Random(0), psutil.Process(server.process.pid)
    good = [
        (
            " ".join(f"w{rng.randrange(97)}" for _ in range(rng.choice([1, 9, 150]))),
            rng.randrange(1, 20),
            model,
        )
        for model in (server.base, "french", "sql") * 20
    ]
    answers = {job: server.wanted(*job) for job in good}

    def send(index):
        if index % 10 == 0:
            return fails(server, *BAD[index // 20 % len(BAD)]) if index % 20 else hang_up(server) is None
        text, count, model = job = good[index * 7 % len(good)]
        return server.complete(prompt=text, max_tokens=count, model=model).choices[0].text == answers[job]

    sizes = []
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        for first in range(0, 2000, 500):
            assert all(pool.map(send, range(first, first + 500)))
            sizes.append(process.memory_info().rss)
    print(sizes)
    assert sizes[-1] - sizes[1] < 16 << 20


def test_a_taken_port_and_a_bad_adapter_are_named(server, capsys):
    assert main(["serve", server.base, "--port", str(server.client.base_url.port)]) == 1
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["serve", server.base, "--adapter", "nameless"])
    assert "expected NAME=PATH" in capsys.readouterr().err


def test_a_prompt_is_scored_as_stock_scores_it(server):
    ids = torch.randint(97, (1, 150))
    wanted = (
        server.stock(ids, adapter_names=["sql"])
        .logits[0, :-1]
        .log_softmax(1)
        .gather(1, ids[0, 1:, None])[:, 0]
    )
    scores = (
        server.complete(prompt=ids.tolist(), model="sql", echo=True, logprobs=1, max_tokens=0)
        .choices[0]
        .logprobs
    )
    torch.testing.assert_close(torch.tensor(scores.token_logprobs[1:]), wanted, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_two_ranks_serve_one_model_with_its_own_generation_config(tmp_path):
    stock = stock_model()
    prompt = torch.tensor([[5, 9]])
    first, second = stock.generate(prompt, max_new_tokens=2)[0, 2:].tolist()
    stock.generation_config.bad_words_ids = [[first, second]]
    stock.save_pretrained(tmp_path), save_tokenizer(tmp_path)
    wanted = stock.generate(prompt, max_new_tokens=9)[0, 2:]
    launch = "--nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    program = ["-m", "torch.distributed.run", *launch.split(), "-m", "ferrule"]
    with serving(tmp_path, log=tmp_path / "log", program=program, GLOO_SOCKET_IFNAME="lo") as (_, client):
        complete = functools.partial(client.completions.create, model=str(tmp_path), prompt="w5 w9")
        with complete(max_tokens=100, stream=True, temperature=1) as dropped:
            next(dropped)
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            texts = set(pool.map(lambda _: complete(max_tokens=9).choices[0].text, range(8)))
    assert texts == {"".join(f" w{token}" for token in wanted)} and wanted[1] != second
