"""What follows the transformer in a sentence-transformers model, built from its files."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ferrule._capture.export import NotExportable

_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.Sigmoid, nn.ReLU, nn.GELU, nn.SiLU)}
# Older files have a flag for each.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_EMBEDDING = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


def read_config(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise NotExportable(f"its {path.name} is damaged: {error}") from None


def check_rest(config: Mapping[str, Any], usual: Mapping[str, Any], owner: str) -> None:
    """A setting that we do not know could change the result."""
    for name, value in config.items():
        if value and value != usual.get(name):
            raise NotExportable(f"Ferrule cannot honour {name}={value!r} of its {owner}")


def activation(path: str) -> nn.Module:
    if not path.startswith("torch.") or path.rpartition(".")[2] not in _ACTIVATIONS:
        raise NotExportable(f"Ferrule does not know its activation, {path}")
    return _ACTIVATIONS[path.rpartition(".")[2]]()


def _pooled(mode: str, states: Tensor, attended: Tensor, mask: Tensor) -> Tensor:
    places = torch.arange(states.shape[1])
    if mode in ("cls", "lasttoken"):
        place = mask.argmax(1) if mode == "cls" else (mask * (places + 1)).argmax(1)
        return states[torch.arange(states.shape[0]), place]
    if mode == "max":
        return states.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)
    weights = mask * (places + 1 - attended.argmax(1, keepdim=True)) if mode == "weightedmean" else mask
    total = weights.sum(1, keepdim=True).float().clamp(min=1e-9)
    return (weights[:, None].float() @ states)[:, 0] / (
        total.sqrt() if mode == "mean_sqrt_len_tokens" else total
    )


class Pooling(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        flagged = [mode for mode, flag in _MODES.items() if config.pop(f"pooling_mode_{flag}", False)]
        modes = config.pop("pooling_mode", None) or flagged or "mean"
        self.modes, self.includes_prompt = (
            [modes] if isinstance(modes, str) else modes,
            config.pop("include_prompt", True),
        )
        rest = {name: value for name, value in config.items() if not name.endswith("embedding_dimension")}
        check_rest(
            rest | {"pooling_mode": [mode for mode in self.modes if mode not in _MODES]}, {}, "Pooling"
        )

    def forward(self, states: Tensor, attended: Tensor, mask: Tensor) -> Tensor:
        return torch.cat([_pooled(mode, states, attended, mask) for mode in self.modes], 1)


class Normalize(nn.Module):
    def forward(self, rows: Tensor) -> Tensor:
        return nn.functional.normalize(rows, dim=1)


def _dense(config: dict[str, Any], folder: Path) -> nn.Module:
    layer = nn.Linear(
        config.pop("in_features"), config.pop("out_features"), config.pop("bias", True), dtype=torch.float32
    )
    function = activation(config.pop("activation_function", "torch.nn.Tanh"))
    check_rest(config, _EMBEDDING, "Dense")
    safe = folder / "model.safetensors"
    state = (
        load_file(safe)
        if safe.is_file()
        else torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
    )
    layer.load_state_dict({name.removeprefix("linear."): tensor for name, tensor in state.items()})
    return nn.Sequential(layer, function)


def later_stages(folder: Path) -> tuple[Pooling, nn.Module] | None:
    """None if the folder has none."""
    listing = (
        json.loads((folder / "modules.json").read_bytes()) if (folder / "modules.json").is_file() else []
    )
    kinds = [module["type"].rpartition(".")[2] for module in listing]
    if kinds in ([], ["Transformer"]):
        return None
    if kinds[:2] != ["Transformer", "Pooling"] or not {"Dense", "Normalize", "Dropout"}.issuperset(kinds[2:]):
        raise NotExportable(f"Ferrule does not know its sequence of modules, {', '.join(kinds)}")
    first, *configs = (read_config(folder / module["path"] / "config.json") for module in listing[1:])
    if not first:
        raise NotExportable(f"its {listing[1]['path']}/config.json is missing")
    rest = nn.Sequential()
    for kind, config, module in zip(kinds[2:], configs, listing[2:], strict=True):
        if kind == "Dense":
            rest.append(_dense(config, folder / module["path"]))
        elif kind == "Normalize":
            check_rest(config, _EMBEDDING, kind)
            rest.append(Normalize())
    return Pooling(first), rest.eval().requires_grad_(False)
