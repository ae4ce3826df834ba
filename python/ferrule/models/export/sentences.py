"""Exports `embed` for a sentence-transformers model, and `rerank` for a cross-encoder."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy
import tokenizers
from torch import Tensor, nn
from transformers import PreTrainedModel

from ferrule._capture.export import NotExportable, Variant
from ferrule._run.model import Model
from ferrule.models.export import stages
from ferrule.models.export.forward import parameters_of, without_cache
from ferrule.models.export.probes import Probe, Prober, context_of, mask_for, tokens_for
from ferrule.models.export.text import SAMPLES

_HOME = "sentence_transformers."
_OF_MODEL, _OF_TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
_NO_LIMIT = 1 << 40  # transformers says 1e30


def _task(name: str, output: str, feature: str) -> dict[str, Any]:
    modalities = {"text": {"method": "forward", "method_output_name": output}}
    return {"transformer_task": name, "modality_config": modalities, "module_output_name": feature}


_TASKS = {
    "embed": _task("feature-extraction", "last_hidden_state", "token_embeddings"),
    "rerank": _task("sequence-classification", "logits", "scores"),
}


def _path_of(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"


def is_model(module: nn.Module) -> bool:
    homes = (kind.__module__ for kind in type(module).__mro__)
    return any(home.startswith(_HOME) for home in homes) and (
        hasattr(module, "encode") or hasattr(module, "predict")
    )


def is_classifier(model: nn.Module) -> bool:
    return type(model).__name__.endswith("ForSequenceClassification")


def transformer_of(module: nn.Module) -> nn.Module:
    found = next((part for part in module.modules() if isinstance(part, PreTrainedModel)), None)
    if found is None:
        raise NotExportable("it has no transformers model")
    return found


def save(module: Any, folder: Path) -> None:
    """As its own `save` does, but for the transformer's weights and the tokenizer."""
    listing = []
    parts: list[Any] = [*module] if isinstance(module, nn.Sequential) else []
    for index, part in enumerate(parts):
        if not _path_of(part).startswith(_HOME):
            raise NotExportable(f"Ferrule does not know its module {_path_of(part)}")
        path = f"{index}_{type(part).__name__}" if index else ""
        listing.append({"idx": index, "name": str(index), "path": path, "type": _path_of(part)})
        if index:
            (folder / path).mkdir()
            part.save(str(folder / path))
        else:
            config = part.get_config_dict() | {"max_seq_length": part.max_seq_length}
            (folder / _OF_TRANSFORMER).write_text(json.dumps(config, indent=2))
    if listing:
        (folder / "modules.json").write_text(json.dumps(listing, indent=2))
    config = {
        name: getattr(module, name, None) for name in ("prompts", "default_prompt_name", "truncate_dim")
    }
    if hasattr(module, "predict"):
        config |= {"model_type": "CrossEncoder", "activation_fn": _path_of(module.activation_fn)}
    else:
        config |= {"model_type": "SentenceTransformer", "similarity_fn_name": module.similarity_fn_name}
    (folder / _OF_MODEL).write_text(json.dumps({k: v for k, v in config.items() if v is not None}, indent=2))


def _outputs(model: Any, options: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Any:
    return model(
        **{name: t for name, t in tensors.items() if name != "pooling_mask"}, **options, return_dict=True
    )


def _embed(
    run: Any, pooling: nn.Module, rest: nn.Module, width: int | None, tensors: Mapping[str, Tensor]
) -> Tensor:
    attended = tensors["attention_mask"]
    pooled = pooling(run(tensors).last_hidden_state.float(), attended, tensors.get("pooling_mask", attended))
    return rest(pooled)[:, :width]


def _rerank(run: Any, activation: nn.Module, tensors: Mapping[str, Tensor]) -> Tensor:
    return activation(run(tensors).logits.float())[:, 0]


def _lower_case(folder: Path) -> None:
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    steps = [tokenizers.normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
    tokenizer.normalizer = tokenizers.normalizers.Sequence(steps)
    tokenizer.save(str(folder / "tokenizer.json"))


class _Function:
    def __init__(self, name: str, model: Any, tokenizer: Any, folder: Path) -> None:
        self.name, self.model, self.shape = name, model, list[int]()
        config = stages.read_config(next(folder.glob("sentence_*_config.json"), folder / _OF_TRANSFORMER))
        limit = config.pop("max_seq_length", None) or min(
            tokenizer.model_max_length, context_of(model) or _NO_LIMIT
        )
        if config.pop("do_lower_case", False):
            _lower_case(folder)
        stages.check_rest(config, _TASKS[name], "Transformer")
        has_types = "token_type_ids" in tokenizer.model_input_names and "token_type_ids" in parameters_of(
            model
        )
        padding = getattr(model.config, "pad_token_id", None)
        self.settings = {
            "inputs": ["input_ids", "attention_mask", *(["token_type_ids"] if has_types else [])],
            "max_length": limit if limit < _NO_LIMIT else None,
            "truncation_side": tokenizer.truncation_side,
            "pad_token_id": (tokenizer.pad_token_id or 0) if padding is None else padding,
            # A decoder finds its last token by its padding.
            "batches": name == "embed" or padding is not None,
        }

    def _call(self, prober: Prober, function: Callable[..., Tensor], kind: str, probe: Probe) -> Variant:
        sizes = probe.batch if self.settings["batches"] else 1, probe.length
        tensors = {name: mask_for(kind, *sizes) for name in self.settings["inputs"]}
        tensors["input_ids"] = tokens_for(self.model, *sizes)
        if "token_type_ids" in tensors:
            tensors["token_type_ids"].zero_()
        variant, rows = prober.functions.call(self.name, function, tensors)
        self.shape = [*rows.shape[1:]]
        return variant

    def add(self, prober: Prober, function: Callable[..., Tensor]) -> dict[str, Any]:
        def shapes(probe: Probe) -> tuple[list[Any], int]:
            return [(probe.batch if self.settings["batches"] else 1, probe.length)] * len(
                self.settings["inputs"]
            ), 0

        for kind in ("none", "right"):
            prober.cover(self.model, functools.partial(self._call, prober, function, kind), shapes)
        return self.settings | {"shape": self.shape}


def _activation_of(model: Any, config: Mapping[str, Any]) -> nn.Module:
    own = getattr(model.config, "sentence_transformers", None) or {}
    older = getattr(model.config, "sbert_ce_default_activation_function", None)
    return stages.activation(
        config.get("activation_fn") or own.get("activation_fn") or older or "torch.nn.Sigmoid"
    )


def add(model: Any, tokenizer: Any, prober: Prober, folder: Path, settings: dict[str, Any]) -> None:
    refusals, later, config = (
        settings["refusals"],
        stages.later_stages(folder),
        stages.read_config(folder / _OF_MODEL),
    )
    is_scorer = is_classifier(model) and model.config.num_labels == 1
    refusals["embed"] = "it has no pooling; export it as a sentence-transformers model"
    refusals["rerank"] = "it is not a sequence classifier with one label"
    name = "rerank" if is_scorer else "embed" if later else None
    if name and tokenizer is None:
        refusals[name] = refusals["text"]
    elif name:
        del refusals[name]
        function = _Function(name, model, tokenizer, folder)
        prompts = {key: config.get(key) or None for key in ("prompts", "default_prompt_name")}
        run = functools.partial(_outputs, model if is_scorer else model.base_model, without_cache(model))
        if later and not is_scorer:
            function.settings["inputs"] += [] if later[0].includes_prompt else ["pooling_mask"]
            settings[name] = function.add(
                prober, functools.partial(_embed, run, *later, config.get("truncate_dim"))
            )
            settings[name] |= prompts | {
                "prompts": prompts["prompts"] or {},
                "special_ids": tokenizer.all_special_ids,
            }
        else:
            stages.check_rest({"default_prompt_name": prompts["default_prompt_name"]}, {}, "CrossEncoder")
            settings[name] = function.add(
                prober, functools.partial(_rerank, run, _activation_of(model, config))
            )


def check(module: Any, loaded: Model) -> None:
    """Our stages stand in for the module's own, so they are compared with those."""
    for sample in SAMPLES:
        if hasattr(module, "predict"):
            if module.config.num_labels != 1:
                break
            got, wanted = (
                loaded.rerank(SAMPLES[0], [sample], truncate=True),
                module.predict([(SAMPLES[0], sample)]),
            )
        else:
            got, wanted = (
                loaded.embed([sample], truncate=True),
                module.encode([sample], show_progress_bar=False),
            )
        if (
            got.shape != wanted.shape
            or not numpy.linalg.norm(got - wanted) <= 0.05 * numpy.linalg.norm(wanted) + 0.01
        ):
            raise NotExportable(f"its own code does more than its modules' settings say, as for {sample!r}")
