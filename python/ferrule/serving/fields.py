"""What the bodies of all routes share. A field that no class declares is refused."""

from __future__ import annotations

import codecs
import itertools
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic
import pydantic_core
from pydantic import Field

from ferrule.serving.errors import Refusal

MOST_ANSWERS, MOST_ALTERNATIVES, MOST_ITEMS = 128, 20, 2048
Count = Annotated[int, Field(ge=0, lt=1 << 62)]
Positive = Annotated[int, Field(ge=1, lt=1 << 62)]
Answers = Annotated[int, Field(ge=1, le=MOST_ANSWERS)]
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-1000, le=1000)]
_Stop = Annotated[str, Field(max_length=1024)]


class Fields(pydantic.BaseModel):
    """A null is the same as no field."""

    model_config = pydantic.ConfigDict(strict=True, extra="forbid", defer_build=True)
    # The fields of the specification that cannot be honoured, with the values at which they ask for nothing.
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Those that can change no answer.
    harmless: ClassVar[tuple[str, ...]] = ()

    @pydantic.model_validator(mode="before")
    @classmethod
    def _sift(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, neutral in cls.refused.items():
            if given.get(name) not in (None, *neutral):
                raise Refusal(f"this server cannot honour {name}={given[name]!r:.60}", name)
        return {k: v for k, v in given.items() if not (v is None or k in cls.refused or k in cls.harmless)}


class Body(Fields):
    model: str | None = None


class StreamOptions(Fields):
    refused = {"include_obfuscation": (False,)}
    include_usage: bool = False


class Sampling(Body):
    """Where a field is None, the model's generation config decides."""

    temperature: Annotated[float, Field(ge=0, le=1000)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=1 << 62)] | None = None
    min_p: Share | None = None
    seed: int | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1000)] | None = None
    logit_bias: dict[
        Annotated[str, Field(pattern="^[0-9]{1,10}$")], Annotated[float, Field(gt=-1e30, lt=1e30)]
    ] = {}
    min_tokens: Count | None = None
    ignore_eos: bool = False
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    @property
    def stops(self) -> list[str]:
        return [*filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)]


def _path(place: tuple[Any, ...], given: Any, is_missing: bool) -> str:
    """Without the names of a union's members, which pydantic puts among the keys."""
    path = ""
    for key, following in itertools.pairwise((*place, None)):
        if isinstance(given, dict) and key == given.get("type") and following in given:
            continue
        if isinstance(given, list) and isinstance(key, int):
            path, given = f"{path}[{key}]", given[key]
        elif isinstance(given, dict) and (key in given or (is_missing and key is place[-1])):
            path, given = f"{path}.{key:.60}", given.get(key)
    return path.removeprefix(".")


def _likeliness(path: str, kind: str) -> tuple[bool, int, bool]:
    """Of a union's members, the one that came furthest is the one that was meant."""
    return kind == "too_long", path.count(".") + path.count("["), not kind.endswith("_type")


def _refusal(error: pydantic.ValidationError, given: Any) -> Refusal:
    found = [
        (_path(e["loc"], given, e["type"] == "missing"), e) for e in error.errors(include_url=False)[:64]
    ]
    path, cause = max(
        (each for each in found if each[1]["loc"][:1] == found[0][1]["loc"][:1]),
        key=lambda each: _likeliness(each[0], each[1]["type"]),
    )
    if cause["type"] == "extra_forbidden":
        return Refusal(f"this server does not know the field {path}", path, 422)
    if cause["type"] == "missing":
        return Refusal(f"the request lacks {path}", path)
    return Refusal(f"{path or 'the body'}: {cause['msg']}, got {cause['input']!r:.100}", path or None)


_Body = TypeVar("_Body", bound=Body)


def parse(kind: type[_Body], body: bytes) -> _Body:
    try:
        given = pydantic_core.from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise Refusal(f"the body must be a JSON object in UTF-8: {error}") from None
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as error:
        raise _refusal(error, given) from None
