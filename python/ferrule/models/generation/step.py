"""A model's step over a packed batch, and the trial that tells whether it can take one."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from ferrule.models import attention
from ferrule.models.caches import paging
from ferrule.models.caches.buffer import Storage
from ferrule.models.caches.preallocated import KEYWORD
from ferrule.models.settings import DTYPES

ACTIVE, BASE, FIRST_ADAPTER = range(3)  # a request's number for its adapter
Adapters = tuple[tuple[str, bool], ...]  # each one's name, and whether it is active
SAMPLE_ROWS, _LONG = 12, 1 << 20
_LINKS = "sources", "targets"
_LAYER_TYPES = {
    "full_attention",
    "sliding_attention",
    "linear_attention",
    "conv",
    "hybrid",
    "hybrid_sliding",
    "dummy",
    "mlp",
    "moe",
}


class Unpageable(ValueError):
    pass


class Layout(NamedTuple):
    shapes: list[paging.Shape]  # for each call of attention
    states: list[paging.State]  # for each of a recurrence
    vocabulary: int
    window: int  # 0 unless each layer has one
    is_its_cache: bool  # layer by layer, its own cache holds just what attention reads

    def new_pages(self, count: int, size: int, states: int) -> paging.Pages:
        return paging.Pages(
            paging.new_buffers(self.shapes, count, size), paging.new_pools(self.states, states)
        )

    def taken(self, rows: Mapping[str, Tensor], adapters: Adapters = ()) -> dict[str, Tensor]:
        unused = (() if self.states else _LINKS) + (() if adapters else ("adapters",))
        return {name: row for name, row in rows.items() if name not in unused}


def steady_length(config: Any) -> int | None:
    """Past it, a rotary embedding changes with the longest sequence of the batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    lengths = [
        each.get("original_max_position_embeddings") if each["rope_type"] == "longrope" else None
        for each in (rope, *rope.values())
        if isinstance(each, dict)
        and any(kind in str(each.get("rope_type")) for kind in ("longrope", "dynamic"))
    ]
    return min((length or config.max_position_embeddings for length in lengths), default=None)


def context_length(config: Any) -> int | None:
    limit = steady_length(config) or getattr(config, "max_position_embeddings", None)
    return limit if type(limit) is int and limit > 0 else None


def _call(model: Any, batch: paging.Batch, tokens: Tensor, wanted: Tensor, **options: Any) -> Tensor:
    names = inspect.signature(type(model).forward).parameters
    options |= {"logits_to_keep": wanted} if (keeps := "logits_to_keep" in names) else {}
    if "position_ids" in names:
        options["position_ids"] = batch.places[2][None]
    else:
        options.pop("attention_mask", None)
    with paging.attending(batch):
        logits = model.forward(input_ids=tokens[None], return_dict=True, **options).logits
    return (logits if keeps else logits[:, wanted]).float()


def _uses(numbers: Tensor, number: int, is_active: bool) -> Tensor:
    uses = (numbers == number) | (numbers == ACTIVE) if is_active else numbers == number
    return uses.long() - 1


def logits_of(
    model: Any, rows: Mapping[str, Tensor], pages: paging.Pages | paging.Trial, adapters: Adapters = ()
) -> Tensor:
    """`rows` are those of fr_batch_arguments. Gives [1, wanted, vocabulary]."""
    indices = {name: _uses(rows["adapters"], FIRST_ADAPTER + i, on) for i, (name, on) in enumerate(adapters)}
    places, mask = (
        (rows["tables"], rows["sequences"], rows["positions"]),
        torch.zeros(1, 1, 1, 1, dtype=model.dtype),
    )
    links = tuple(rows[name] for name in _LINKS if name in rows)
    batch = paging.Batch(pages, places, rows["prompt_lengths"], mask, indices or None, links)
    return _call(model, batch, rows["tokens"], rows["wanted"], attention_mask=mask, use_cache=False)


def sample_rows(vocabulary: int) -> dict[str, Tensor]:
    """A batch of ordinary tokens, on two pages of SAMPLE_ROWS and with two states."""
    counts = torch.tensor([SAMPLE_ROWS, 3])
    sequences, positions = torch.arange(2).repeat_interleave(counts), torch.cat([*map(torch.arange, counts)])
    return {
        "tokens": (300 + 37 * torch.arange(len(positions))) % vocabulary,
        "positions": positions,
        "sequences": sequences,
        "wanted": torch.arange(1, len(positions)),
        "tables": torch.tensor([[0, 0], [1, 1]]),
        "prompt_lengths": counts - 1,
        "sources": torch.full_like(counts, -1),
        "targets": torch.where(positions + 1 == counts[sequences], sequences, -1),
        "adapters": sequences + ACTIVE,
    }


class _LongCache(DynamicCache):
    """It claims many tokens, holds none, and notes what it is given."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.given: list[tuple[int, Tensor, Tensor]] = []

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        self.given.append((layer_idx, key_states, value_states))
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return _LONG


def only_recurs(model: Any) -> bool:
    kinds = getattr(model.config.get_text_config(decoder=True), "layer_types", None)
    return bool(kinds and {*kinds} <= {"linear_attention", "conv"})


def _check_kind(model: Any) -> None:
    config = model.config.get_text_config(decoder=True)
    others = set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES
    for reason, holds in {
        "it has an encoder": model.config.is_encoder_decoder,
        f"it has layers of {' and '.join(sorted(others))}": others,
    }.items():
        if holds:
            raise Unpageable(reason)
    if only_recurs(model):
        return
    if not attention.is_installed(model):
        raise Unpageable("its attention is its own")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise Unpageable("it takes no position_ids")


def _rows(tokens: list[int], positions: list[int], wanted: list[int]) -> dict[str, Tensor]:
    """Of a sequence whose prompt has two tokens."""
    given = {"tokens": tokens, "positions": positions, "wanted": wanted}
    given |= {"tables": [0], "sequences": [0] * len(tokens), "prompt_lengths": [2]}
    return {name: torch.tensor(values) for name, values in given.items()}


def _usual_call(model: Any, trial: paging.Trial, cache: Any, rows: Mapping[str, Tensor]) -> Tensor:
    places = rows["tables"], rows["sequences"], rows["positions"]
    batch = paging.Batch(trial, places, rows["prompt_lengths"], None, None)
    return _call(model, batch, rows["tokens"], rows["wanted"], use_cache=True, **{KEYWORD: cache})


def _differ(got: Tensor, wanted: Tensor, tolerance: float) -> bool:
    got, wanted = (logits.nan_to_num(0, 0, 0) for logits in (got, wanted))
    return bool((got - wanted).norm() > tolerance * wanted.norm())


def _try(model: Any) -> tuple[paging.Trial, bool, int]:
    """In a trial, attention and recurrences see only a token's own values. So two tokens must get the same
    logits among others in a packed batch as they do in the model's usual call, at the end of a long cache."""
    packed, usual, cache = paging.Trial(), paging.Trial(), _LongCache(model.config)
    got = logits_of(model, _rows([3, 2, 3, 1], [2, 1, 0, 0], [3, 1, 0]), packed)
    usual.expected = [result[:, rows] for rows in ([3, 1], [0]) for result in packed.results]
    is_coarse = model.dtype != torch.float32 or model.ferrule_settings.weights
    wanted = _usual_call(model, usual, cache, _rows([1, 2], [0, 1], [0, 1]))
    if not (packed.calls or packed.states) or _differ(got[:, :2], wanted, 1e-2 if is_coarse else 1e-4):
        raise Unpageable("its tokens meet outside attention")
    # A recurrent layer has other code for a later token, which rounds in other places.
    if packed.states and _differ(
        got[:, 2:], _usual_call(model, usual, cache, _rows([3], [2], [0])), 0.2 if is_coarse else 1e-4
    ):
        raise Unpageable("it treats a generated token otherwise than one of a prompt")
    is_its_cache = (
        not packed.states
        and len(cache.given) == len(usual.calls) == len(cache.layers)
        and all(
            index == place == call.layer
            and call.key is key
            and call.value is value
            and key.shape == value.shape
            for place, ((index, key, value), call) in enumerate(zip(cache.given, usual.calls, strict=True))
        )
    )
    return packed, is_its_cache, got.shape[2]


@torch.no_grad()
def layout_of(model: Any) -> Layout:
    """Refuses a model in which tokens meet anywhere but in plain causal attention and our recurrences."""
    _check_kind(model)
    try:
        trial, is_its_cache, vocabulary = _try(model)
    except (RuntimeError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise Unpageable(
            str(error) if isinstance(error, Unpageable) else f"a packed batch fails: {error}"
        ) from error
    usual, shapes = Storage(DTYPES.get(model.ferrule_settings.kv_cache or "", model.dtype)), []
    for call in trial.calls:
        storage, size = model.ferrule_cache.get(call.layer, usual), (call.key.shape[1], call.width)
        fits = all(t is None or t.shape == size for t in (*storage.balances, storage.key_offsets))
        shapes.append(paging.Shape(*size, storage if fits else Storage(torch.float16)))
    windows = [call.window or 0 for call in trial.calls]
    return Layout(
        shapes, trial.states, vocabulary, max(windows, default=1) if all(windows) else 0, is_its_cache
    )
