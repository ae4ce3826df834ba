"""Stores a model with its weights packed, and maps them again. docs/checkpoints.md has the format."""

from __future__ import annotations

import copy
import functools
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
from safetensors import safe_open
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from ferrule._runtime import exported
from ferrule.models import adapters
from ferrule.models.saving import atomic, checksums
from ferrule.models.settings import Settings
from ferrule.models.weights import formats
from ferrule.models.weights.deferred import Stored, deferred
from ferrule.models.weights.packed import MarkedState, PackedModule, PackedWeight

METHOD, VERSION = "ferrule", 1
PARTS = ("packed", "input_scales", "input_order")
_INDEX = "model.safetensors.index.json"
FILES: tuple[str, ...] = (
    "model.safetensors",
    _INDEX,
    "model-?????-of-?????.safetensors",
    "generation_config.json",
)
# An earlier export's programs are not those of the new weights.
FILES += (
    exported.IMAGE,
    exported.SETTINGS,
    exported.CONSTANTS,
    f"{exported.LIBRARIES}/*-????????????????/*.so*",
)
_ALIGNMENT = 64
_DTYPE_NAMES = {torch.bool: "BOOL", torch.uint8: "U8", torch.bfloat16: "BF16", torch.complex64: "C64"}
_DTYPE_NAMES |= {getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)}
_DTYPE_NAMES |= {getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)}
_DTYPE_NAMES |= {getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (16, 32, 64)}
_DTYPE_NAMES |= {torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"}


def _state(model: Any) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and the facts of each packed weight. Under a weight's own name is an empty tensor, which
    transformers alone refuses."""
    state, facts, first = (
        dict(model.state_dict(destination=MarkedState())),
        dict[str, Any](),
        dict[int, str](),
    )
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name in module.packed_names() if isinstance(module, PackedModule) else ():
            w, key = module.packed_weight(name), f"{prefix}.{name}".lstrip(".")
            home = first.setdefault(id(w.data), key)
            facts[key] = {
                "home": home,
                "format": None if w.format in formats.DTYPES else w.format,
                "shape": [w.outputs, w.inputs],
                "transposed": w.transposed,
            } | ({"kernel": list(w.kernel)} if w.kernel else {})
            parts = {
                part: t
                for part, t in zip(PARTS, (w.data, w.input_scales, w.input_order), strict=True)
                if t is not None
            }
            facts[key]["parts"] = list(parts)
            state |= {f"{home}.{part}": tensor for part, tensor in parts.items()}
    return state, facts


class Place(NamedTuple):
    """Where a tensor was written."""

    name: str
    tensor: Tensor
    file: str
    offset: int
    crc: int


def write_tensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    metadata: dict[str, str] | None = None,
    sums: Mapping[str, int] | None = None,
) -> list[Place]:
    """The library's writer aligns to 8 bytes, so that each load of a mapped weight would touch two cache
    lines."""
    names = sorted(tensors, key=lambda name: (tensors[name].nbytes % _ALIGNMENT > 0, -tensors[name].itemsize))
    header: dict[str, Any] = {"__metadata__": metadata or {"format": "pt"}}
    end = 0
    for name in names:
        tensor, begin, end = tensors[name], end, end + tensors[name].nbytes
        header[name] = {
            "dtype": _DTYPE_NAMES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [begin, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(checksums.bytes_of(tensors[name]))
    sums, start = sums or checksums.of_tensors(tensors), 8 + len(text)
    return [Place(n, tensors[n], path.name, start + header[n]["data_offsets"][0], sums[n]) for n in names]


def write_weights(model: Any, folder: Path, max_shard_size: int | str = "50GB") -> list[Place]:
    state, facts = _state(model)
    split = huggingface_hub.split_state_dict_into_shards_factory(
        state,
        get_storage_size=lambda t: t.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_size,
    )
    sums = checksums.of_tensors(state)
    whole, places = checksums.of_whole(state, sums, facts), []
    for file, names in split.filename_to_tensors.items():
        metadata = {
            "format": "pt",
            METHOD: json.dumps({name: facts[name] for name in names if name in facts}),
            checksums.KEY: json.dumps({"whole": whole, "tensors": {name: sums[name] for name in names}}),
        }
        places += write_tensors(folder / file, {name: state[name] for name in names}, metadata, sums)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / _INDEX).write_text(json.dumps(index, indent=2))
    return places


def write_generation_config(config: Any, folder: Path) -> None:
    """Its own `save_pretrained` refuses what checkpoints have, such as a temperature with no sampling."""
    config = copy.copy(config)
    config.compile_config = None
    config.to_json_file(folder / "generation_config.json")


def write(model: Any, settings: Settings, folder: Path, max_shard_size: int | str = "50GB") -> list[Place]:
    config, places = copy.deepcopy(model.config), write_weights(model, folder, max_shard_size)
    config.quantization_config = {"quant_method": METHOD, "version": VERSION}
    config.quantization_config |= {"weights": settings.weights, "activations": settings.activations}
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    if model.can_generate():
        write_generation_config(model.generation_config, folder)
    config.save_pretrained(folder)
    return places


def save(
    model: Any,
    settings: Settings,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    max_shard_size: int | str = "50GB",
    **options: Any,
) -> None:
    defaults = {"safe_serialization": True, "save_peft_format": True, "save_original_format": True}
    for name, value in options.items():
        if (value or None) != defaults.get(name):
            raise ValueError(f"save_pretrained: a model with packed weights cannot honour {name}={value!r}")
    if adapters.adapter_modules(model):
        raise RuntimeError("save_pretrained: the model holds adapters; save it before they are loaded")
    if is_main_process:
        with atomic.replacing(Path(save_directory), FILES) as folder:
            write(model, settings, folder, max_shard_size)


def _part(whole: PackedWeight, rows: slice, columns: slice) -> Stored | None:
    """Whole panels and spans are a packed weight themselves."""
    data, scales, span = whole.data, whole.input_scales, max(formats.span(whole.format), 32)
    if rows.start % formats.PANEL:
        return None
    if (columns.start, columns.stop) != (0, whole.inputs):
        if (
            columns.start % span
            or columns.stop % span
            or whole.inputs % span
            or whole.input_order is not None
        ):
            return None
        depth = data.shape[-2] // (whole.inputs // span)
        data = data[..., columns.start // span * depth : columns.stop // span * depth, :]
        scales = None if scales is None else scales[..., columns].contiguous()
    data = data[..., rows.start // formats.PANEL : -(-rows.stop // formats.PANEL), :, :]
    return Stored(data.contiguous(), whole.format, scales, whole.input_order)


def _mapped(name: str, facts: dict[str, Any], tensors: Mapping[str, Tensor]) -> Tensor:
    parts = {part: tensors[f"{name}.{part}"] for part in facts["parts"]}
    if others := [part for part in PARTS if part not in parts and f"{name}.{part}" in tensors]:
        raise ValueError(f"its parts leave out its {others[0]}")
    data, scales, order = parts["packed"], parts.get("input_scales"), parts.get("input_order")
    outputs, inputs = facts["shape"]
    format = facts["format"] or formats.of_dtype(data.dtype)
    if (format in formats.DTYPES) != (facts["format"] is None) or (format in formats.DTYPES) == (
        data.dtype == torch.uint8
    ):
        raise ValueError(f"its format, {facts['format']}, does not fit its data of {data.dtype}")
    whole = PackedWeight(data, format, scales, outputs, inputs, torch.float32, False, order)
    first = (
        whole._replace(data=data[0], input_scales=None if scales is None else scales[0])
        if data.ndim == 4
        else whole
    )
    first.rows(torch.zeros(0, dtype=torch.long))  # checks the format and the sizes
    if order is not None and not torch.equal(order.sort().values, torch.arange(inputs)):
        raise ValueError("its input_order is not a permutation")
    if kernel := tuple(facts.get("kernel", ())):
        if order is not None or data.ndim != 3 or min(kernel) < 1 or inputs % math.prod(kernel):
            raise ValueError(f"its kernel, {list(kernel)}, does not fit its weight of {inputs} inputs")
        whole = whole._replace(kernel=kernel)
        return deferred(whole.shape, torch.float32, whole.unpack, lambda *_: Stored(data, format, scales))
    matrices = deferred(whole.shape, torch.float32, whole.unpack, functools.partial(_part, whole))
    return matrices.mT if facts["transposed"] else matrices


def _share_scales(tensors: dict[str, Tensor]) -> None:
    """A program joins the layers that hold the same tensor of scales, and a file has a copy for each."""
    first: dict[tuple[Any, ...], Tensor] = {}
    for name, tensor in tensors.items():
        if name.endswith(".input_scales"):
            key = tensor.dtype, tensor.shape, bytes(checksums.bytes_of(tensor))
            tensors[name] = first.setdefault(key, tensor)


def _object_in(path: str, metadata: Mapping[str, str], key: str) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata.get(key, "{}")))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged, in its metadata's {key}: {error}") from None


def map_weights(files: Sequence[str]) -> dict[str, Tensor]:
    """Each packed weight, by its parameter's name. Nothing is copied."""
    tensors, facts, sums = dict[str, Tensor](), dict[str, Any](), dict[str, Any]()
    for path in files:
        with safe_open(path, "pt") as file:
            tensors |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            facts |= _object_in(path, file.metadata() or {}, METHOD)
            sums[path] = _object_in(path, file.metadata() or {}, checksums.KEY)
    if not facts:
        raise ValueError(
            f"{files[0]} must hold Ferrule's packed weights, as its config says, but it has none"
        )
    _share_scales(tensors)
    weights, mapped = {}, functools.cache(lambda home: _mapped(home, facts[home], tensors))
    for name, own in facts.items():
        try:
            weights[name] = mapped(own["home"])
        except (KeyError, TypeError, ValueError, RuntimeError, IndexError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{files[0]} is damaged or too new, at {name}: {cause}") from None
    checksums.verify(sums, tensors, facts)
    return weights
