"""Lets transformers' `from_pretrained` load what `saving` wrote."""

from __future__ import annotations

import contextvars
from typing import Any

import torch
import transformers
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ferrule.models import private, saving
from ferrule.models.conversion import accelerate

# True while the caller will accelerate the model itself, with options of its own.
is_left_to_caller = contextvars.ContextVar("is_left_to_caller", default=False)


@register_quantization_config(saving.METHOD)
class FerruleConfig(QuantizationConfigMixin):
    def __init__(
        self,
        version: Any = None,
        weights: Any = None,
        activations: Any = None,
        quant_method: Any = saving.METHOD,
        **unknown: Any,
    ) -> None:
        if version != saving.VERSION or unknown:
            found = f"version {version!r}" + "".join(f" and {name}" for name in unknown)
            raise ValueError(
                f"this Ferrule reads checkpoints of version {saving.VERSION}, but this one has {found}; "
                "upgrade Ferrule"
            )
        self.quant_method, self.version, self.weights, self.activations = (
            quant_method,
            version,
            weights,
            activations,
        )


@register_quantizer(saving.METHOD)
class FerruleQuantizer(HfQuantizer):
    """transformers is told to quantise the empty tensors, and gets the mapped weights for them."""

    requires_calibration = True  # so that it refuses a float checkpoint
    is_trainable = False

    def is_serializable(self, *args: Any) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = device_map.values() if isinstance(device_map, dict) else [device_map]
        if others := {str(place) for place in places} - {"None", "auto", "cpu"}:
            raise ValueError(
                f"a model with Ferrule's packed weights runs on the CPU, got device_map={others.pop()}"
            )

    def update_device_map(self, device_map: Any) -> None:
        return None

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **kwargs: Any
    ) -> None:
        with torch.device("cpu"):  # the model is being built on the meta device
            self.pre_quantized, self.weights = False, saving.map_weights(checkpoint_files)
        prefix = f"{model.base_model_prefix}."
        for name, weight in list(self.weights.items()):  # for a class with another head, or none
            self.weights.setdefault(
                name.removeprefix(prefix) if name.startswith(prefix) else prefix + name, weight
            )
        for name, wanted in model.named_parameters():
            if (shape := self.weights.get(name, wanted).shape) != wanted.shape:
                raise ValueError(
                    f"the config makes {name} {list(wanted.shape)}, but the file has {list(shape)}"
                )
        private.ignore_unexpected(model, rf"\.({'|'.join(saving.PARTS)})$")

    def update_weight_conversions(self, *args: Any, **kwargs: Any) -> list[Any]:
        return []

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.weights

    def get_quantize_ops(self) -> FerruleQuantizer:
        return self

    def convert(self, given: dict[str, Any], model: Any, **kwargs: Any) -> dict[str, Any]:
        (name,) = given
        return {name: self.weights[name].to(model.get_parameter(name).dtype)}

    def _process_model_after_weight_loading(self, model: transformers.PreTrainedModel, **kwargs: Any) -> Any:
        self.weights.clear()
        config: Any = self.quantization_config
        return (
            model
            if is_left_to_caller.get()
            else accelerate(model, config.weights, activations=config.activations)
        )
