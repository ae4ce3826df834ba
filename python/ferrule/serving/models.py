"""The models that are served, by name."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from ferrule._run.decoders import CACHE_TOKENS, MEMORY_SHARE, Decoder
from ferrule._run.engine import Engine
from ferrule._run.folder import Folder
from ferrule._run.options import unknown
from ferrule._runtime import abi
from ferrule.serving.batcher import Batcher
from ferrule.serving.errors import Refusal
from ferrule.serving.generator import Generator
from ferrule.serving.worker import Runner, Worker


@dataclasses.dataclass
class Options:
    """Those of `ferrule serve`. The adapters and the draft are the first model's."""

    models: list[str]
    weights: str | None
    kv_cache: str | None
    adapter: list[tuple[str, str]]
    draft: str | bool | None
    cache_tokens: int | None
    threads: int | None
    trust_libraries: bool
    host: str
    port: int
    allow_host: list[str]
    api_key: str | None

    def __post_init__(self) -> None:
        names = [*self.models, *(name for name, _ in self.adapter)]
        if len({*names}) < len(names):
            raise ValueError("each model and each --adapter needs a name of its own")
        if self.api_key is not None and not (
            self.api_key.isascii() and self.api_key.split() == [self.api_key]
        ):
            raise ValueError("--api-key and FERRULE_API_KEY must be one word in ASCII")

    def of_model(self, name: str) -> Options:
        is_first = name == self.models[0]
        draft = self.draft if is_first or self.draft is False else None
        return dataclasses.replace(self, models=[name], adapter=self.adapter if is_first else [], draft=draft)


@dataclasses.dataclass
class Served:
    name: str
    runners: Mapping[str, Runner]  # for those of generate, embed and rerank that it can do
    adapter: int = 0
    created: int = dataclasses.field(default_factory=lambda: int(time.time()))

    @property
    def generator(self) -> Generator:
        return cast(Generator, self.runners["generate"])

    @property
    def embedder(self) -> Batcher:
        return cast(Batcher, self.runners["embed"])

    @property
    def reranker(self) -> Batcher:
        return cast(Batcher, self.runners["rerank"])

    def card(self) -> dict[str, Any]:
        card = {"id": self.name, "object": "model", "created": self.created, "owned_by": "ferrule"}
        first = next(iter(self.runners.values()))
        length = (
            first.encoder.settings["max_length"]
            if isinstance(first, Batcher)
            else self.generator.native.context
        )
        return card | {"max_model_len": length or None}


def find(models: Mapping[str, Served], name: str | None, ability: str | None = None) -> Served:
    """With no name, the first that can."""
    able = [own.name for own in models.values() if ability is None or ability in own.runners]
    if name is not None and name not in models:
        raise Refusal(f"model must be one of {', '.join(models)}, got {name:.200}", "model", 404)
    if not able or (name is not None and name not in able):
        advice = f"; {', '.join(able)} can" if able else ""
        raise Refusal(f"{name or 'this server'} cannot {ability}{advice}", "model")
    return models[name or able[0]]


def _cache_tokens(name: str, folders: list[Folder]) -> int:
    weights = sum(path.stat().st_size for path in Path(name).expanduser().glob("*.safetensors"))
    token_bytes = sum(folder.settings["generate"].get("token_bytes", 0) for folder in folders)
    return max(int(min(CACHE_TOKENS, MEMORY_SHARE * (abi.limits().bytes - weights) / max(token_bytes, 1))), 1)


def _generator(worker: Worker, folder: Folder, options: Options) -> Generator:
    (name,), folders = options.models, [folder]
    for setting, value in unknown(folder.generation_config).items():
        raise ValueError(f"serve cannot honour {setting}={value!r} in the generation_config.json of {name}")
    if isinstance(options.draft, str):
        folders.append(Folder(options.draft, options.trust_libraries))
        folders[1].need("generate", "draft")
    tokens = options.cache_tokens or _cache_tokens(name, folders)
    engine = Engine(*(Decoder(each.programs, tokens) for each in folders), no_drafts=options.draft is False)
    return Generator(worker, engine, folder.text, folder.generation_config)


def of_folder(worker: Worker, folder: Folder, options: Options) -> Served:
    (name,) = options.models
    folder.need("text", "be served")
    runners: dict[str, Runner] = {
        ability: Batcher(worker, encoder) for ability, encoder in folder.encoders.items()
    }
    if "generate" not in folder.refusals:
        runners = {"generate": _generator(worker, folder, options), **runners}
    elif isinstance(options.draft, str):
        folder.need("generate", "take drafts")
    if not runners:
        reasons = "; ".join(
            f"{each}, since {folder.refusals[each]}" for each in ("generate", "embed", "rerank")
        )
        raise ValueError(f"{name} cannot be served. It cannot {reasons}")
    return Served(name, runners)
