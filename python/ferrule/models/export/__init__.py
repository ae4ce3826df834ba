"""`export`: a model becomes a folder that runs with no PyTorch. docs/exporting.md has its contents."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ferrule._capture.export import NotExportable
from ferrule._run.model import load_model
from ferrule._runtime import exported
from ferrule._torch import private
from ferrule.models import adapters, saving
from ferrule.models import private as private_names
from ferrule.models.conversion import accelerate
from ferrule.models.export import decoder, folder, sentences, text
from ferrule.models.export.forward import Forward
from ferrule.models.export.probes import Prober
from ferrule.models.loading import companions
from ferrule.models.saving import atomic
from ferrule.models.summary import module_of
from ferrule.models.weights.calibration import inferring


def _accelerated(module: nn.Module) -> nn.Module:
    if adapters.adapter_modules(module):
        raise NotExportable("it holds adapters; merge them first")
    settings: list[Any] = [
        part.ferrule_settings for part in module.modules() if hasattr(part, "ferrule_settings")
    ]
    if any(each.tensor_parallel for each in settings):
        raise NotExportable("each rank has only a part of it")
    if not settings:
        return accelerate(copy.deepcopy(module))
    return copy.deepcopy(module).eval() if any(part.training for part in module.modules()) else module


def _keep_pipelines_settings(pipeline: Any, staging: Path) -> None:
    if (config := private_names.generation_config_of(pipeline)) is None:
        return
    if unknown := private_names.preprocessing_of(pipeline):
        raise NotExportable(f"Ferrule cannot honour {', '.join(unknown)} of its pipeline")
    saving.write_generation_config(config, staging)


def _write(
    given: Any, module: nn.Module, model: nn.Module, staging: Path, examples: Any, tokenizer: Any
) -> None:
    """`model` is the accelerated part of the module, or a copy of it."""
    is_sentence_model = sentences.is_model(module)
    prober, settings = Prober(), dict[str, Any](version=exported.VERSION, refusals={})
    forward = Forward(model, prober)
    if isinstance(model, PreTrainedModel):
        forward.add_usual(is_needed=examples is None)
    elif examples is None:
        raise ValueError(
            f"export: a {type(model).__name__} needs examples, which are batches of its arguments"
        )
    if examples is not None:
        forward.add_examples([examples] if isinstance(examples, Mapping | Tensor | tuple) else examples)
    settings |= forward.settings()
    decoder.add(model, prober, settings)
    source = companions.source_of(model)
    if is_sentence_model:
        sentences.save(module, staging)
    elif source and not (sentences.is_classifier(model) and companions.stages_of(source)):  # an embedder's
        companions.copy_stages(source, staging)
    tokenizer = text.save(tokenizer or getattr(given, "tokenizer", None), source, staging, settings)
    sentences.add(model, tokenizer, prober, staging, settings)
    folder.write(model, prober.functions, staging)
    if given is not module and "generate" in settings:
        _keep_pipelines_settings(given, staging)
    (staging / exported.SETTINGS).write_text(json.dumps(settings, indent=2))
    loaded = load_model(staging, trust_libraries=True)
    forward.check(loaded)
    if is_sentence_model:
        sentences.check(module, loaded)


def export(model: Any, path: str | os.PathLike[str], examples: Any = None, *, tokenizer: Any = None) -> None:
    """Write a folder that `ferrule.load_model` and C programs run with no PyTorch.

    model: a module, a pipeline or a sentence-transformers model. It keeps the weights and the cache that
        `accelerate` gave it. One that was not accelerated is copied first, and does not change.
    path: a new or empty folder, or an earlier result, which is replaced whole or not at all.
    examples: a tensor, a tuple of arguments or a dict of keywords, or a list of those. Each way through
        `forward` needs one. A transformers model that reads text needs none.
    tokenizer: by default, that of the model's checkpoint.
    """
    module, target = module_of(model, "export"), Path(os.path.expanduser(path))
    companions.check_output(target)
    if private.is_anything_watching():
        raise RuntimeError("export cannot run under autocast, a mode or a transform")
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            fast = _accelerated(sentences.transformer_of(module) if sentences.is_model(module) else module)
            # A copy's closures still read the original's mode.
            with inferring(module), atomic.replacing(target, companions.outdated(target)) as staging:
                _write(model, module, fast, staging, examples, tokenizer)
    except NotExportable as reason:
        raise ValueError(f"export: {type(module).__name__} cannot be exported, since {reason}") from None
