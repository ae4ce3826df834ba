"""Calls a function at enough sizes that each of its branches on sizes has a program."""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ferrule._capture.export import Disagreement, Functions, NotExportable, Variant
from ferrule.models.weights.calibration import vocabulary_size

_USUAL_LENGTHS, _UNUSUAL = (5, 1, 2, 3), (4, 23, 11)
_LONGEST, _MOST_PROBES, _MOST_DRAWS = 8192, 32, 4
_Result = TypeVar("_Result")


class Probe(NamedTuple):
    batch: int
    length: int  # in tokens
    other: int  # the tokens before them in a cache, or those of an encoder-decoder's decoder


def context_of(model: Any) -> int | None:
    limit = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    return limit if type(limit) is int and limit > 0 else None


def tokens_for(model: Any, batch: int, count: int) -> Tensor:
    """None is special, since code may branch on those."""
    configs = model.config, model.config.get_text_config(decoder=True)
    special = [
        v for c in configs for name, v in vars(c).items() if name.endswith(("token_id", "token_index"))
    ]
    size = min(vocabulary_size(model), 1000)
    plain = sorted({*range(size)} - {n for v in special for n in (v if isinstance(v, list) else [v])})
    return torch.tensor(plain)[torch.randint(len(plain) // 8, len(plain), (batch, count))]


def mask_for(side: str, batch: int, count: int) -> Tensor:
    """With every other sequence padded on the left or the right, or else with none."""
    padding = (side != "none") * (1 - torch.arange(batch) % 2) * max(count // 2, 1)
    mask = (torch.arange(count) >= padding[:, None]).long()
    return mask.flip(1) if side == "right" else mask


def agree(model: Any, got: Tensor, wanted: Tensor) -> bool:
    """For results that were computed in two ways. Rounded inputs amplify any difference."""
    if got.shape != wanted.shape:
        return False
    is_coarse = model.dtype != torch.float32 or model.ferrule_settings[:2] != (None, None)
    got, wanted = (x.float().nan_to_num(0, 0, 0) for x in (got, wanted))
    size = (wanted - wanted.mean()).norm() if wanted.numel() > 100 else wanted.norm()
    return bool((got - wanted).norm() <= (0.2 if is_coarse else 1e-3) * size)


def redrawn(probe: Callable[..., _Result], *args: Any) -> _Result:
    """Calls a function that draws its own inputs. On some random tokens, a trained model turns one rounding
    into another answer."""
    for _ in range(_MOST_DRAWS - 1):
        with contextlib.suppress(Disagreement):
            return probe(*args)
    return probe(*args)


def usually(holds: Callable[[], bool]) -> bool:
    """For a check that draws its own inputs. If the first draw fails, most of five must pass."""
    return holds() or sum(holds() for _ in range(4)) >= 3


class Prober:
    def __init__(self) -> None:
        self.functions = Functions()

    def cover(
        self,
        model: Any,
        call: Callable[[Probe], Variant],
        shapes: Callable[[Probe], tuple[Sequence[Sequence[int]], int]],
        others: Sequence[int] = (0,),
    ) -> None:
        """`shapes` gives a probe's arguments' sizes and its session's length, without making it."""
        call = functools.partial(redrawn, call)
        variants = [call(Probe(2, _USUAL_LENGTHS[0], others[0]))]
        longest, tried = min(context_of(model) or _LONGEST, _LONGEST), set[Probe]()

        def is_new(probe: Probe) -> bool:
            return probe not in tried and not any(variant.takes(*shapes(probe)) for variant in variants)

        def candidates() -> list[Probe]:
            near = sorted(
                {n + 1 for v in variants for n in v.thresholds() if _USUAL_LENGTHS[0] < n + 1 < longest}
            )
            lengths = [*_USUAL_LENGTHS, *near], [*others, *(near if others[1:] else ())]
            every = itertools.starmap(Probe, itertools.product((2, 1, 3), *lengths))
            return [probe for probe in every if probe.length + probe.other <= longest]

        while len(tried) < _MOST_PROBES and (probe := next(filter(is_new, candidates()), None)):
            tried.add(probe)
            if (variant := _tried(call, probe)) and variant not in variants:
                variants.append(variant)
        unusual = Probe(*_UNUSUAL[:2], _UNUSUAL[2] if others[1:] else others[0])
        if unusual.length + unusual.other < longest and is_new(unusual) and _tried(call, unusual):
            raise NotExportable(
                f"its code needs a size as a plain number, so that {variants[0].fixed_sizes()}"
            )


def _tried(call: Callable[[Probe], Variant], probe: Probe) -> Variant | None:
    """A call that gets no program raises once it is exported."""
    try:
        return call(probe)
    except NotExportable as reason:
        warnings.warn(
            f"export: {probe.batch} x {probe.length} tokens are left out, since {reason}", stacklevel=1
        )
    except (RuntimeError, ValueError, IndexError):  # the model's own refusal, such as of too many tokens
        pass
    return None
