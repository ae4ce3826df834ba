"""A model's `draft` option."""

from __future__ import annotations

import importlib
import os
from typing import Any

from transformers import PreTrainedModel

from ferrule.models.generation import step

_KEY = "ferrule_draft"


def check_draft(draft: Any) -> None:
    if not (draft is None or draft is False or isinstance(draft, PreTrainedModel | str | os.PathLike)):
        raise TypeError(f"accelerate: draft must be None, False, a model or its name, got {draft!r:.60}")


def set_draft(model: Any, draft: Any) -> None:
    """A name, or a model that was not accelerated, gets the model's own weights and cache."""
    if draft is not False:
        ferrule, (weights, kv_cache, *_) = importlib.import_module("ferrule"), model.ferrule_settings
        if not isinstance(draft, PreTrainedModel):
            draft = ferrule.from_pretrained(draft, weights, kv_cache)
        elif not hasattr(draft, "ferrule_settings"):
            ferrule.accelerate(draft, weights, kv_cache)
        sizes = []
        for each in (model, draft):
            try:
                if not (isinstance(each, PreTrainedModel) and each.can_generate()):
                    raise step.Unpageable("it does not generate")
                sizes.append(step.layout_of(each).vocabulary)
            except step.Unpageable as reason:
                raise ValueError(
                    f"accelerate: drafts cannot use {type(each).__name__}, since {reason}"
                ) from None
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"accelerate: a draft model must have the model's vocabulary of {sizes[0]} tokens, "
                f"got {sizes[1]}"
            )
    vars(model)[_KEY] = draft  # not as a child, which would be saved with it


def draft_of(model: Any) -> Any:
    return vars(model).get(_KEY)
