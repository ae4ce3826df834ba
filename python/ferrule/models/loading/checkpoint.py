"""Finds a checkpoint's files, on the disk or on the hub."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import huggingface_hub
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor
from transformers.models.auto.tokenization_auto import get_tokenizer_config
from transformers.utils.hub import cached_file

if TYPE_CHECKING:
    from ferrule.models.loading.gguf_model import GgufModel

_HUB_OPTIONS = "cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"
_INDEX = ".index.json"
_MODEL_OPTIONS = "dtype", "torch_dtype", "attn_implementation", "experts_implementation"


def _load_pickle(path: str) -> dict[str, Tensor]:
    return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def quantization_of(config: Any) -> Any:
    """A model that also sees or hears may say it only of its text model."""
    parts = config, config.get_text_config(decoder=True)
    return next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), {})


class Checkpoint:
    def __init__(self, name_or_path: str | os.PathLike[str], options: dict[str, Any]) -> None:
        """It takes its own options out of `options`."""
        self.name = os.path.expanduser(name_or_path)
        self.hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
        self.trusts_code = options.pop("trust_remote_code", False)
        self.gguf: GgufModel | None = None
        path, gguf_file = Path(self.name), options.pop("gguf_file", None)
        is_local = (
            self.name.startswith((".", "/")) or self.name.count("/") > 1 or self.name.endswith(("/", ".gguf"))
        )
        if not self.name or (is_local and not path.exists()):
            raise FileNotFoundError(f"there is no folder or file {self.name!r}")
        if gguf_file or path.is_file():
            from ferrule.models.loading import gguf_model

            def find(name: str) -> Path:
                return Path(self.file(name, True) or "") if gguf_file else path.with_name(name)

            self.gguf = gguf_model.GgufModel(gguf_file or path.name, find)
        elif path.is_dir() and not self.file("config.json"):
            hints = [f"; name a file such as {file.name}" for file in sorted(path.glob("*.gguf"))]
            if (path / "adapter_config.json").exists():
                hints.append("; it is an adapter, so name its base model")
            raise FileNotFoundError(
                f"{self.name} is not a checkpoint, since it has no config.json{''.join(hints[:1])}"
            )

    def file(self, name: str, is_needed: bool = False) -> str | None:
        return cached_file(self.name, name, _raise_exceptions_for_missing_entries=is_needed, **self.hub)

    def folder(self, patterns: Iterable[str]) -> Path:
        """It holds at least the files that match."""
        if Path(self.name).is_dir():
            return Path(self.name)
        return Path(huggingface_hub.snapshot_download(self.name, allow_patterns=list(patterns), **self.hub))

    def config(self, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """And the options that are left for the model."""
        rest = {name: value for name, value in options.items() if name in _MODEL_OPTIONS}
        changes = {name: value for name, value in options.items() if name not in rest}
        if self.gguf:
            config = self.gguf.config
        else:
            config = transformers.AutoConfig.from_pretrained(
                self.name, trust_remote_code=self.trusts_code, **self.hub
            )
        for name, value in changes.items():
            if not hasattr(config, name):
                raise TypeError(
                    f"from_pretrained: {name} is neither an option nor a field of {type(config).__name__}"
                )
            setattr(config, name, value)
        return config, rest

    def generation_config(self, config: Any) -> Any:
        if not self.gguf and self.file("generation_config.json"):
            return transformers.GenerationConfig.from_pretrained(self.name, **self.hub)
        result = transformers.GenerationConfig.from_model_config(config)
        if self.gguf:
            result.update(**self.gguf.generation, _from_model_config=False)
        return result

    def tokenizer(self) -> Any:
        if self.gguf:
            return self.gguf.tokenizer()
        # For some architectures AutoTokenizer would put its own split in place of the one that was saved.
        is_generic = get_tokenizer_config(self.name, **self.hub).get("tokenizer_class") == "TokenizersBackend"
        kind: Any = transformers.PreTrainedTokenizerFast if is_generic else transformers.AutoTokenizer
        tokenizer = kind.from_pretrained(self.name, trust_remote_code=self.trusts_code, **self.hub)
        if (
            len(tokenizer) <= len(tokenizer.all_special_tokens) + 1
        ):  # with no files, some load and know no word
            raise ValueError(f"{self.name} has no tokenizer")
        return tokenizer

    def processor(self) -> Any:
        """For a model that reads only text, its tokenizer."""
        if self.gguf or not any(map(self.file, ("preprocessor_config.json", "processor_config.json"))):
            return self.tokenizer()
        return transformers.AutoProcessor.from_pretrained(
            self.name, trust_remote_code=self.trusts_code, **self.hub
        )

    def is_quantized(self, config: Any) -> bool:
        return self.gguf.is_quantized if self.gguf else bool(quantization_of(config))

    def _weights_files(self, config: Any) -> list[str]:
        named = getattr(config, "transformers_weights", None)
        if named and (Path(named).is_absolute() or ".." in Path(named).parts):
            raise ValueError(f"{self.name}'s transformers_weights must be one of its own files, got {named}")
        usual = [
            f"{name}{end}" for name in ("model.safetensors", "pytorch_model.bin") for end in ("", _INDEX)
        ]
        for name in [named] if named else usual:
            if not (path := self.file(name)):
                continue
            if not name.endswith(_INDEX):
                return [path]
            shards = sorted(set(json.loads(Path(path).read_bytes())["weight_map"].values()))
            return [self.file(shard, True) or "" for shard in shards]
        raise FileNotFoundError(
            f"{self.name} has a config, but no {named or 'model.safetensors or pytorch_model.bin'}"
        )

    def tensors(self, config: Any) -> dict[str, Tensor]:
        """Mapped, not read."""
        tensors: dict[str, Tensor] = {}
        for path in self._weights_files(config):
            for name, tensor in (load_file if path.endswith(".safetensors") else _load_pickle)(path).items():
                if tensors.setdefault(name, tensor) is not tensor and not torch.equal(tensors[name], tensor):
                    raise ValueError(f"{self.name} is damaged: two of its shards hold a different {name}")
        return tensors
