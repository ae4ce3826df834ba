"""Convolutional networks against ONNX Runtime and OpenVINO in float32."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

import ferrule
from ferrule_bench.encoders import medians, peers_of
from ferrule_bench.timing import print_table

_MODELS = {"ResNet-50": "resnet", "MobileNetV2": "mobilenet_v2", "ConvNeXt-T": "convnext"}


class _Logits(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).logits


def _random_model(kind: str) -> Any:
    """Its batch norms have seen a batch, so that its values neither grow nor vanish."""
    model = hf.AutoModelForImageClassification.from_config(hf.AutoConfig.for_model(kind, num_labels=1000))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    model.train()(torch.randn(2, 3, 224, 224))
    return model.eval()


@torch.no_grad()
def forward(turns: int, quick: bool) -> list[dict[str, Any]]:
    names, rows, table = ["Ferrule", "in int8", "transformers", "ONNX Runtime", "OpenVINO"], [], []
    for name, kind in [*_MODELS.items()][1:2] if quick else _MODELS.items():
        stock = _Logits(_random_model(kind)).eval()
        ours = [_Logits(ferrule.accelerate(copy.deepcopy(stock.model), own)) for own in (None, "int8")]
        for batch in (1,) if quick else (1, 8):
            x = torch.randn(batch, 3, 224, 224)
            calls: dict[str, Any] = {
                key: functools.partial(model, x) for key, model in zip(names, (*ours, stock), strict=False)
            }
            calls |= peers_of(stock, x)
            for key in calls.keys() - {"in int8"}:
                torch.testing.assert_close(torch.as_tensor(calls[key]()), stock(x), rtol=0, atol=1e-3)
            times, work = medians(calls, turns), f"{name}, {batch} x 224 x 224"
            peer = min((times[key] for key in names[3:] if key in times), default=None)
            rows.append({"work": work} | times)
            cells = [f"{times[key] * 1e3:.1f}" if key in times else "-" for key in names]
            table.append(
                [work, *cells, ", ".join(f"{peer / times[key]:.2f}x" for key in names[:2]) if peer else "-"]
            )
    print_table(
        ["milliseconds", *names, "over the faster peer (target 1.05x; 2x for ResNet-50 in int8)"], table
    )
    return rows
