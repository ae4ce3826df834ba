"""Calls and JSON, on scripted models. jsonschema judges them."""

import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferrule.serving import calls, parts
from server_support import chat, refused, said, say

PLACE = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "maxLength": 6},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["port", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": f} for f in ({"name": "tide", "parameters": PLACE}, {"name": "now"})
]
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
ARGUMENTS = '{"port": "12", "days": 2}'
CALL, WANTED = f'{{"name": "tide", "arguments": {ARGUMENTS}}}', ("tide", {"port": "12", "days": 2})
FORMS = [
    f"<tool_call>\n{CALL}\n</tool_call>",
    f"<tool_call>{CALL}",
    f'<tool_call>{{"arguments": {json.dumps(ARGUMENTS)}, "name": "tide"}}</tool_call>',
    CALL.replace("arguments", "parameters"),
    f"<|python_tag|>{CALL}",
    f"<function=tide>{ARGUMENTS}</function>",
    f"[TOOL_CALLS] [{CALL}]",
    f"[TOOL_CALLS]tide[ARGS]{ARGUMENTS}",
    f"<|tool_call|>[{CALL}]<|/tool_call|>",
    f"functools[{CALL}]",
    '<|tool_call>call:tide{port:<|"|>12<|"|>,days:2}<tool_call|>',
    "<start_function_call>call:tide{port:<escape>12<escape>,days:2}<end_function_call>",
    "```tool_code\nprint(tide(port='12', days=2))\n```",
    '[tide(port="12", days=2)]',
    "<tool_call>\n<function=tide>\n<parameter=port>\n12\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>tide\n<arg_key>port</arg_key><arg_value>12</arg_value><arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}


@pytest.mark.parametrize("text", FORMS)
def test_each_form_of_call_is_read(client, text):
    assert said(client, text, tools=TOOLS) == ("", None, [WANTED], "tool_calls")


def test_text_and_several_calls(client):
    text = f'Let me see.\n{FORMS[0]}\n<tool_call>{{"name": "now"}}</tool_call>'
    assert said(client, text, tools=TOOLS) == ("Let me see.", None, [WANTED, ("now", {})], "tool_calls")
    assert said(client, text, tools=TOOLS, parallel_tool_calls=False)[2:] == ([WANTED], "tool_calls")
    assert said(client, text, tools=TOOLS, max_tokens=30)[2:] == ([], "length")
    assert said(client, text, tools=TOOLS, tool_choice="none") == (text, None, [], "stop")
    assert said(client, FORMS[7] * 2, tools=TOOLS, model="mistral")[2] == [WANTED] * 2
    assert said(client, f"Hm.</think>{FORMS[0]}", tools=TOOLS, model="thinker")[:3] == ("", "Hm.", [WANTED])
    inner = '<tool_call>{"name": "tide", "arguments": {"port": "</tool_call>"}}</tool_call>'
    assert said(client, inner, tools=TOOLS)[2] == [("tide", {"port": "</tool_call>"})]


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ada"}',
        '{"name": "now", "id": 1, "type": "word"}',
        "[1, 2] \n",
        "Use <tool_call> tags.",
        "x <tool_call>{oops}</tool_call> y",
        "[open(file='x')]",
    ],
)
def test_what_is_no_call_stays_content(client, text):
    assert said(client, text, tools=TOOLS, model="llama") == (text, None, [], "stop")


@given(
    st.lists(st.sampled_from([*FORMS, " ", "\n", "Hi", "<think>", "</think>", "<", "[", "```"]), max_size=4),
    st.integers(1, 9),
)
def test_the_cuts_between_tokens_change_nothing(pieces, size):
    def read(chunks):
        reader = parts.Thoughts(
            parts.ChosenCalls({"tide": PLACE}, calls.BLOCKS, False, False), parts.THOUGHTS, None
        )
        found = [part for n, chunk in enumerate(chunks, 1) for part in reader.read(chunk, n == len(chunks))]
        return [parts.joined(found, kind) for kind in ("content", "reasoning", "call", "arguments")]

    text = "".join(pieces)
    assert read([text]) == read([text[start : start + size] for start in range(0, len(text) + 1, size)])


def test_tools_that_the_model_cannot_choose_among_are_refused(client):
    with refused("has no tools"):
        chat(client, "x", tools=TOOLS, model="plain")
    with refused("does not know how the model writes"):
        chat(client, "x", tools=TOOLS, model="odd")
    with refused("not among the tools"):
        chat(client, "x", tools=TOOLS, tool_choice={"type": "function", "function": {"name": "other"}})
    with refused("no tools"):
        chat(client, "x", tool_choice="required")


@pytest.mark.parametrize("model", ["hermes", "plain", "odd", "pieces"])
def test_a_forced_call_obeys_its_schema_on_any_model(client, model):
    options = {"tools": TOOLS, "model": model, "n": 4, "seed": 1}
    named = {"type": "function", "function": {"name": "tide"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    for choice in (named, allowed, "required"):
        for answer in chat(client, "noise", tool_choice=choice, **options).choices:
            assert answer.finish_reason == "tool_calls" and answer.message.content is None
            assert len(answer.message.tool_calls) == 1 or choice != named
            for call in answer.message.tool_calls:
                schema = {"tide": PLACE} | ({"now": {"const": {}}} if choice == "required" else {})
                jsonschema.validate(json.loads(call.function.arguments), schema[call.function.name])


def test_a_forced_call_that_is_cut_or_comes_after_reasoning(client):
    options = {"tools": TOOLS, "tool_choice": "required"}
    _, _, ((name, arguments),), finish = said(client, CALL, max_tokens=34, **options)
    assert (name, finish) == ("tide", "length") and arguments and ARGUMENTS.startswith(arguments)
    assert said(client, f"Hm {{.</think>\n{CALL}", model="thinker", **options)[1:3] == ("Hm {.", [WANTED])
    text = (
        '[{"name": "tide", "arguments": {"port": "\\"}\\\\", "days": 1}}, {"name": "now", "arguments": {}}]'
    )
    assert said(client, text, **options)[2] == [("tide", {"port": '"}\\', "days": 1}), ("now", {})]
    assert len(said(client, text, parallel_tool_calls=False, **options)[2]) == 1


@pytest.mark.parametrize(
    ("model", "start", "end"),
    [
        ("hermes", "So: <tool_call>\n", "\n</tool_call>"),
        ("mistral", "[TOOL_CALLS]", ""),
        ("phi", "functools[", "]"),
        ("hermes", "<|tool_call|>[", "]"),
        ("mistral", "<tool_call>[", "]"),
        ("llama", "", ""),
    ],
)
def test_a_strict_tool_obeys_its_schema_when_the_model_chooses_it(client, model, start, end):
    options = {"tools": STRICT, "model": model}
    assert said(client, "Hello.", **options) == ("Hello.", None, [], "stop")
    assert said(client, start + CALL + end, **options)[2:] == ([WANTED], "tool_calls")
    ((_, arguments),) = said(client, start + CALL.replace("2}", "0}") + end, **options)[2]
    jsonschema.validate(arguments, PLACE)


def test_tools_beside_a_response_format(client):
    options = {"tools": TOOLS, "response_format": schema_format(PLACE)}
    assert said(client, ARGUMENTS, **options) == (ARGUMENTS, None, [], "stop")
    assert said(client, FORMS[0], **options) == ("", None, [WANTED], "tool_calls")
    text = '{"text": "<tool_call>now()</tool_call>"}'
    assert said(client, text, tools=TOOLS, response_format={"type": "json_object"}) == (
        text,
        None,
        [],
        "stop",
    )


SCHEMAS = [
    PLACE,
    {"enum": ["<|end|>", "é🙂", 'a"\n', None]},
    {
        "type": "array",
        "items": {"$ref": "#/$defs/a"},
        "minItems": 2,
        "maxItems": 3,
        "$defs": {"a": {"type": "boolean"}},
    },
    {"type": "string", "pattern": "^[a-c]{3}-[0-9]$"},
    {"type": "integer", "minimum": 5, "maximum": 500},
    {
        "type": "object",
        "properties": {'}\nstart: "x"': {"const": 1}},
        "required": ['}\nstart: "x"'],
        "additionalProperties": False,
    },
]


@pytest.mark.parametrize("model", ["hermes", "pieces"])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_noise_obeys_a_schema(client, schema, model):
    for answer in chat(
        client, "noise", response_format=schema_format(schema), model=model, n=6, seed=2
    ).choices:
        assert answer.finish_reason == "stop" and answer.message.content == answer.message.content.lstrip()
        jsonschema.validate(json.loads(answer.message.content), schema)


def test_a_json_object(client):
    options = {"response_format": {"type": "json_object"}}
    assert said(client, '{"a": [1, {}]} and more', **options)[::3] == ('{"a": [1, {}]}', "stop")
    assert said(client, "Hello", max_tokens=3, **options)[0].startswith("{")
    assert said(client, 'Hm.</think>\n\n{"a": 1}', model="thinker", **options)[:2] == ('{"a": 1}', "Hm.")


def test_an_escaped_key_does_not_escape_its_schema(client):
    options = {"response_format": schema_format({"properties": {"é": {"type": "integer"}}}), "max_tokens": 30}
    assert "\\u" not in said(client, '{"\\u00e9": "x"}', **options)[0]


def test_a_value_keeps_its_escapes(client):
    text, schema = '{"é": "\\u00e9\\ud83d\\ude42"}', {"properties": {"é": {"type": "string"}}}
    assert said(client, text, response_format=schema_format(schema))[0] == text


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "colour"}, "colour"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"$ref": "#/$defs/none"}, "cannot honour the schema"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot honour the schema"),
        (nested(70), "nested 64 deep"),
        ({"enum": [*map(str, range(40000))]}, "may have 262144 bytes"),
    ],
)
def test_a_schema_that_cannot_be_obeyed_is_refused(client, schema, words):
    with refused(words):
        chat(client, "x", response_format=schema_format(schema))


def test_a_schema_opens_no_file_or_url(client, tmp_path):
    (tmp_path / "schema.json").write_text('{"const": 1}')
    for target in ((tmp_path / "schema.json").as_uri(), f"{client.base_url}models"):
        with refused("cannot honour the schema"):
            chat(client, "x", response_format=schema_format({"$ref": target}))


def respond(client, **options):
    """Asks twice, and checks that the stream agrees."""

    def items(response):
        type(response).model_validate(response.to_dict())
        return [item.model_dump(exclude={"id", "call_id"}) for item in response.output], response.status

    whole = client.responses.create(**{"model": "hermes"} | options)
    events = [*client.responses.create(**{"model": "hermes"} | options, stream=True)]
    assert [type(event).model_validate(event.to_dict()).sequence_number for event in events] == [
        *range(len(events))
    ]
    assert items(whole) == items(events[-1].response) and events[-1].type == f"response.{whole.status}"
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == whole.output_text
    return whole


def test_responses(client):
    tools = [tool["function"] | {"type": "function"} for tool in TOOLS]
    first = respond(client, input=[say(f"<think>Hm.</think>So.{FORMS[0]}")], tools=tools)
    thought, message, call = first.output
    assert (thought.content[0].text, message.content[0].text, call.arguments) == ("Hm.", "So.", ARGUMENTS)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "At noon."}
    history = [{"role": "system", "content": "Be kind."}, *first.output, result, say("prompt")]
    prompt = respond(client, input=history, instructions="Be brief.").output_text
    assert all(prompt.count(words) == 1 for words in ("Be brief.", "Be kind.", "So.<tool_call>", "At noon."))
    cut = respond(client, input="⟦Hello⟧", max_output_tokens=2, top_logprobs=1)
    assert (cut.output_text, cut.status, cut.incomplete_details.reason) == (
        "He",
        "incomplete",
        "max_output_tokens",
    )
    assert [score.token for score in cut.output[0].content[0].logprobs] == ["H", "e"]
    scored = respond(client, input=[say(f"So.\n{FORMS[0]}\nSo!")], tools=tools, top_logprobs=1).output[::2]
    assert ["".join(score.token for score in item.content[0].logprobs) for item in scored] == ["So.", "So!"]
    text = {"format": {"type": "json_schema", "name": "it", "schema": PLACE}}
    jsonschema.validate(json.loads(respond(client, input="⟦noise⟧", text=text).output_text), PLACE)
    forced = respond(client, input="⟦noise⟧", tools=tools, tool_choice={"type": "function", "name": "tide"})
    jsonschema.validate(json.loads(forced.output[0].arguments), PLACE)
    with client.responses.stream(model="hermes", input="⟦Hello⟧") as stream:
        assert stream.get_final_response().output_text == "Hello"
    for name, value in {
        "conversation": "c",
        "reasoning": {"effort": "high"},
        "previous_response_id": "r",
    }.items():
        with refused(name):
            respond(client, input="x", **{name: value})


def test_a_model_may_open_its_reasoning_under_a_grammar(client):
    thought = "<think>A <tool_call> {.</think>\n\n"
    for options, text, wanted in [
        ({"response_format": schema_format(PLACE)}, ARGUMENTS, (ARGUMENTS, [])),
        ({"tools": TOOLS, "tool_choice": "required"}, CALL, ("", [WANTED])),
        ({"tools": STRICT}, FORMS[0], ("", [WANTED])),
        ({"tools": STRICT}, "<b>No.", ("<b>No.", [])),
    ]:
        assert said(client, text, model="musing", **options)[:3:2] == wanted
        assert said(client, thought + text, model="musing", **options)[:3] == (
            wanted[0],
            "A <tool_call> {.",
            wanted[1],
        )
    options = {"response_format": schema_format(PLACE), "reasoning_effort": "none", "max_tokens": 3}
    assert said(client, thought, model="musing", **options)[1] is None


def test_a_stop_sequence_cuts_neither_a_call_nor_json(client):
    assert said(client, FORMS[0], tools=TOOLS, stop="\n")[2:] == ([WANTED], "tool_calls")
    assert said(client, CALL, tools=TOOLS, tool_choice="required", stop=",")[2:] == ([WANTED], "tool_calls")
    assert said(client, f"So. {FORMS[0]}", tools=TOOLS, stop=".") == ("So", None, [], "stop")
    with refused("stop sequence has cut"):
        chat(client, ARGUMENTS, response_format=schema_format(PLACE), stop=",")


@pytest.mark.parametrize(
    ("schema", "text", "wanted"),
    [
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"anyOf": [{"$ref": "#/$defs/code"}, {"type": "null"}]}, "None", None),
        ({"const": "1.10"}, "1.10", "1.10"),
        ({"type": ["string", "array"]}, '["a"]', ["a"]),
        ({"type": ["string", "array"]}, "12", "12"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "boolean"}, "True", True),
        (True, "12", 12),
    ],
)
def test_a_value_with_no_quotes_has_its_schemas_type(schema, text, wanted):
    schemas = {"f": {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}}
    found = calls.parse("<tool_call>", f"<function=f><parameter=a>{text}</parameter></function>", schemas)
    assert found == [("f", json.dumps({"a": wanted}))]


@pytest.mark.parametrize(
    "text",
    [
        """[get-time(from="a(b=\\"'", to=None)]""",
        """get-time(from = '''a(b="\\'''', to=null)""",
        """call:get-time{from:<|"|>a(b="'<|"|>,to:None}""",
    ],
)
def test_names_and_values_that_are_not_pythons_or_jsons(text):
    found = calls.parse("<|tool_call>", text, {"get-time": {}})
    assert found == [("get-time", json.dumps({"from": "a(b=\"'", "to": None}))]


def test_blocks_that_are_no_calls_take_a_bounded_number_of_tries(monkeypatch):
    tries, text = [], "<tool_call>x y</tool_call>" * 500
    monkeypatch.setattr(calls, "parse", lambda *arguments: tries.append(arguments))
    found = parts.ChosenCalls({}, calls.BLOCKS, False, False).read(text, True)
    assert parts.joined(found, "content") == text and len(tries) < 300


def test_the_model_is_shown_the_schema(client):
    schema = {"type": "string", "description": "A picture of the sea.", "format": "binary"}
    plain, shown = (
        chat(client, "x", max_tokens=1, response_format=own).usage.prompt_tokens
        for own in ({"type": "json_object"}, schema_format(schema))
    )
    assert shown - plain > len(json.dumps(schema))


def test_a_picky_template_loses_no_part_of_a_tools_history(client):
    node = {"type": "object", "properties": {"depth": {"type": "integer"}, "next": {"$ref": "#/$defs/node"}}}
    parameters = {"properties": {"first": {"$ref": "#/$defs/node"}}, "$defs": {"node": node}}
    tools = [{"type": "function", "function": {"name": "walk", "parameters": parameters}}]
    call = {"id": "call_1", "type": "function", "function": {"name": "walk", "arguments": '{"first": '}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "⟦prompt⟧", "id": "lc_1"}]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": ""},
    ]
    prompt = said(client, model="picky", messages=messages)[0]
    assert "[INST]Be brief." in prompt and prompt.endswith('"{\\"first\\": "}[tool]""')
    for own in (messages[1], say("prompt", "system")):
        prompt = said(client, model="picky", messages=[own], tools=tools)[0]
        assert '"depth": {"type": "integer"}, "next": {"type": "object"}' in prompt
    with refused(r"field messages\[0\].content\[0\].colour", 422):
        chat(client, messages=[{"role": "user", "content": [{"type": "text", "text": "x", "colour": 1}]}])
