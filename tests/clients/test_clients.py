"""Others' clients against published models. `make clients` runs these."""

import json
import os
import types

import numpy
import pydantic
import pytest

import ferrule
from manual import blocks
from server_support import serving

os.environ |= {"LANGSMITH_TRACING": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}
SMALL, WITH_TOOLS = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
MODELS = {
    "smol-int4": (SMALL, "int4"),
    "embedder": ("sentence-transformers/all-MiniLM-L6-v2", "int8"),
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", "int8"),
    "float": (SMALL, None),
    "granite": (WITH_TOOLS, "int8"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, (checkpoint, weights) in MODELS.items():
            ferrule.export(ferrule.from_pretrained(checkpoint, weights, dtype="float32"), name)
        with serving(*MODELS, log=folder / "log") as (_, client):
            yield types.SimpleNamespace(url=str(client.base_url), folder=folder)
    assert "Traceback" not in (folder / "log").read_text()


class Person(pydantic.BaseModel):
    """Someone who is named in a text."""

    name: str
    age: int


def weather(city: str) -> str:
    """Get the current weather in a city."""
    return "Hail, and 17 degrees"


def chat_model(server, model):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(
        base_url=server.url, api_key="none", model=model, temperature=0, max_tokens=100, max_retries=0
    )


def test_langchain_chats(server):
    model, question = chat_model(server, "smol-int4"), "What is the capital of France?"
    whole = model.invoke(question)
    assert "Paris" in whole.content and whole.content == "".join(
        chunk.content for chunk in model.stream(question)
    )
    model.use_responses_api = True
    assert model.invoke(question).text == whole.content


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
@pytest.mark.parametrize("model", ["float", "granite"])
def test_langchains_structured_output(server, model, method):
    asked = chat_model(server, model).with_structured_output(Person, method=method)
    person = asked.invoke("Give the name and the age as JSON: Ada is 36 years old.")
    assert person == Person(name="Ada", age=36) or (model == "float" and isinstance(person, Person))


@pytest.mark.parametrize("strict", [False, True])
def test_langchains_tools(server, strict):
    from langchain_core.tools import tool

    model = chat_model(server, "granite").bind_tools([own := tool(weather)], strict=strict)
    messages = [("user", "What is the current weather in Oslo?")]
    asked = model.invoke(messages)
    assert [(call["name"], call["args"]) for call in asked.tool_calls] == [("weather", {"city": "Oslo"})]
    assert "17" in model.invoke([*messages, asked, own.invoke(asked.tool_calls[0])]).content


def test_langchains_embeddings(server):
    from langchain_openai import OpenAIEmbeddings

    texts = ["The ferry leaves at noon.", "Dogs travel free."]
    embedder = OpenAIEmbeddings(
        base_url=server.url, api_key="none", model="embedder", check_embedding_ctx_length=False
    )
    wanted = ferrule.load_model(server.folder / "embedder").embed(texts)
    numpy.testing.assert_allclose(embedder.embed_documents(texts), wanted, atol=1e-6)


def test_the_manuals_rag_example(server, capsys):
    exec(blocks("serving", "python")[1].replace("http://127.0.0.1:8000/v1", server.url), names := {})
    assert names["best"] == "The ferry leaves at noon." and capsys.readouterr().out.strip()


def test_the_evaluation_harness_gets_the_scores_that_it_gets_in_process(server, tmp_path):
    import lm_eval

    facts = {
        "The sky is": "blue",
        "Grass is": "green",
        "Snow is": "white",
        "Blood is": "red",
        "Coal is": "black",
    }
    rows = [{"text": text, "choices": [*facts.values()], "label": n} for n, text in enumerate(facts)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "data.jsonl")}}
    data |= {"test_split": "train", "doc_to_text": "text"}
    tasks = [
        data
        | {
            "task": "choose",
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": "label",
        },
        data | {"task": "write", "output_type": "generate_until", "doc_to_target": "{{choices[label]}}"},
    ]
    tasks[1]["generation_kwargs"] = {"until": [".", "\n"], "max_gen_toks": 16, "do_sample": False}

    def answers(kind, **arguments):
        samples = lm_eval.simple_evaluate(kind, arguments, [*map(dict, tasks)], batch_size=4, device="cpu")[
            "samples"
        ]
        return [[sample["filtered_resps"] for sample in samples[task]] for task in ("choose", "write")]

    scores, texts = answers(
        "local-completions", model="float", base_url=f"{server.url}completions", tokenizer=SMALL
    )
    wanted_scores, wanted_texts = answers("hf", pretrained=SMALL, dtype="float32")
    numpy.testing.assert_allclose(numpy.array(scores, float), numpy.array(wanted_scores, float), atol=1e-3)
    assert texts == wanted_texts and all(text for (text,) in texts)
