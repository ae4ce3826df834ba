"""The forms in which models write tool calls."""

from __future__ import annotations

import ast
import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ferrule.serving.schemas import alternatives

Schemas = Mapping[str, Mapping[str, Any]]  # of each function's arguments
Call = tuple[str, str]  # a name, and arguments in JSON
_Found = Iterator[tuple[Any, Any]]

BARE = ""  # the whole answer is calls
# What opens and closes a block of calls. With no closing, it ends at the next one or with the answer.
BLOCKS = {
    "<tool_call>": "</tool_call>",  # Hermes, Qwen, Granite 4, GLM, SmolLM3
    "<|tool_call|>": "<|/tool_call|>",  # Granite 3, Phi-4
    "functools[": "",  # Phi-3 and -4
    "[TOOL_CALLS]": "",  # Mistral
    "<|python_tag|>": "",  # Llama 3
    "<function=": "</function>",  # Llama 3.1
    "<|tool_call>": "<tool_call|>",  # Gemma 4
    "<start_function_call>": "<end_function_call>",  # FunctionGemma
    "```tool_code": "```",  # Gemma 3
    "```tool_call": "```",
    "<|tool_call_start|>": "<|tool_call_end|>",  # LFM2
    "<function_calls>": "</function_calls>",  # Olmo 3
    "<tool_calls>": "</tool_calls>",  # Jamba
    "<TOOLCALL>": "</TOOLCALL>",  # Nemotron
    BARE: "",  # Llama 3 and 4
}
_QUOTES = '<|"|>', "<escape>"
INNER_MARKERS = "[ARGS]", "[CALL_ID]", "<arg_key></arg_key><arg_value></arg_value>", *_QUOTES
NAME = r"[\w.:/-]+"


def _no_constant(name: str) -> None:
    raise ValueError(f"JSON has no {name}")


_DECODER = json.JSONDecoder(parse_constant=_no_constant, strict=False)
_SEPARATOR = re.compile(r"[\s;,]*")


def _matched(pattern: str, text: str) -> re.Match[str]:
    if not (found := re.fullmatch(pattern, text, re.DOTALL)):
        raise ValueError(pattern)
    return found


def _repeated(pattern: str, text: str) -> Iterator[tuple[str, ...]]:
    """All of the text must be matches."""
    while text := text.lstrip():
        if not (found := re.match(pattern, text, re.DOTALL)):
            raise ValueError(pattern)
        yield found.groups()
        text = text[found.end() :]


def _objects(text: str, schemas: Schemas, is_bare: bool = False) -> _Found:
    """{"name": "f", "arguments": {"a": 1}}, or several of those, or a list of them."""
    while text:
        value, end = _DECODER.raw_decode(text)
        for call in value if isinstance(value, list) else [value]:
            call = call["function"] if isinstance(call.get("function"), dict) else call
            rest = {key: item for key, item in call.items() if key not in ("name", "id", "type")}
            if rest.keys() - {"arguments", "parameters"} or (is_bare and not rest):
                raise ValueError("it has other keys")
            (arguments,) = [*rest.values()] or [{}]
            yield call["name"], _DECODER.decode(arguments) if isinstance(arguments, str) else arguments
        text = _SEPARATOR.sub("", text[end:], count=1)


def _named(text: str, schemas: Schemas) -> _Found:
    """f[ARGS]{"a": 1}"""
    found = _matched(rf"({NAME})(?:\[CALL_ID\]\w+)?(?:\[ARGS\]|>)?\s*(\{{.*)", text)
    yield found[1], _DECODER.decode(found[2])


def _gemma(text: str, schemas: Schemas) -> _Found:
    """call:f{a:<|"|>text<|"|>}"""
    found = _matched(rf"call:({NAME})(\{{.*)", text)
    pieces = re.split("|".join(map(re.escape, _QUOTES)), found[2])
    pieces[1::2] = map(json.dumps, pieces[1::2])
    pieces[::2] = (
        re.sub(r'([{,]\s*)([^\s{}\[\],:"][^{}\[\],:"]*):', r'\1"\2":', piece) for piece in pieces[::2]
    )
    pieces[::2] = (re.sub(r'\bNone\b(?!")', "null", piece) for piece in pieces[::2])
    yield found[1], _DECODER.decode("".join(pieces))


_TYPES: dict[str, list[type]] = {
    "null": [type(None)],
    "boolean": [bool],
    "integer": [int],
    "number": [int, float],
    "string": [str],
    "array": [list],
    "object": [dict],
}


def _typed(text: str, schema: Mapping[str, Any], key: str) -> Any:
    """A form with no quotes leaves it to the schema whether 12 is a number."""
    types = set[type]()
    for outer in alternatives(schema, schema):
        for own in alternatives(
            schema, outer.get("properties", {}).get(key, outer.get("additionalProperties"))
        ):
            values, names = [own["const"]] if "const" in own else own.get("enum", []), own.get("type", [])
            if text in values:
                return text
            types |= {*map(type, values)}
            types |= {
                each
                for name in ([names] if isinstance(names, str) else names)
                for each in _TYPES.get(name, ())
            }
    for read in (_DECODER.decode, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            value = read(text.strip())
            return value if str not in types or type(value) in types - {str} else text
    return text


def _tagged(text: str, schemas: Schemas) -> _Found:
    """<function=f><parameter=a>1</parameter></function>"""
    for name, inside in _repeated(rf"<function=({NAME})>(.*?)</function>", text):
        pairs = _repeated(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", inside)
        yield name, {key: _typed(value, schemas.get(name, {}), key) for key, value in pairs}


def _keyed(text: str, schemas: Schemas) -> _Found:
    """f<arg_key>a</arg_key><arg_value>1</arg_value>"""
    name, inside = _matched(rf"({NAME})(.*)", text).groups()
    pairs = _repeated(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", inside)
    schema = schemas[name]  # or any word would be a call
    yield name, {key: _typed(value, schema, key) for key, value in pairs}


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant({"true": True, "false": False, "null": None}[node.id])


# A string, or a word with the sign that makes it the name of a function or an argument.
_PYTHON_TOKEN = re.compile(
    r"""('''|"{3}|['"])(?:\\.|[^\\])*?(?:\1|\Z)|([^\W\d][\w./-]*)(\s*[(=])?""", re.DOTALL
)


def _python(text: str, schemas: Schemas) -> _Found:
    """[f(a=1)]. It is parsed, and never run."""
    names: dict[str | None, str] = {}

    def renamed(token: re.Match[str]) -> str:
        """Python takes neither `from` nor `get-time` for a name."""
        if not token[3]:
            return token[0]
        names[name := f"_{len(names)}"] = token[2]
        return name + token[3]

    for statement in ast.parse(_PYTHON_TOKEN.sub(renamed, text)).body:
        value = statement.value if isinstance(statement, ast.Expr) else None
        for call in value.elts if isinstance(value, ast.List) else [value]:
            if (
                isinstance(call, ast.Call)
                and names[ast.unparse(call.func)] == "print"
                and len(call.args) == 1
            ):
                call = call.args[0]
            if not isinstance(call, ast.Call) or call.args:
                raise ValueError("it is no call by keywords")
            if (name := names[ast.unparse(call.func)]) not in schemas:
                raise ValueError("it is code")
            yield name, {names[k.arg]: ast.literal_eval(_JsonWords().visit(k.value)) for k in call.keywords}


_Form = Callable[[str, Schemas], _Found]
_FORMS: list[_Form] = [_objects, _gemma, _named, _tagged, _keyed, _python]
_BARE_FORMS: list[_Form] = [functools.partial(_objects, is_bare=True), _python]


def parse(opening: str, text: str, schemas: Schemas) -> list[Call]:
    """The calls in a block, or none if any of it is something else."""
    text = text.strip()
    texts = {"functools[": [f"[{text}"], "<function=": [text, f"{opening}{text}</function>"]}.get(
        opening, [text]
    )
    for form in _FORMS if opening else _BARE_FORMS:
        for each in texts:
            with contextlib.suppress(
                ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError, MemoryError
            ):
                found = [*form(each, schemas)]
                if all(re.fullmatch(NAME, name) and isinstance(arguments, dict) for name, arguments in found):
                    made = [
                        (name, json.dumps(own, ensure_ascii=False, allow_nan=False)) for name, own in found
                    ]
                    return [(name, own.encode(errors="backslashreplace").decode()) for name, own in made]
    return []
