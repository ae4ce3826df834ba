import torch
from torch import Tensor

import ferrule


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (_wide(x).square().mean(-1, keepdim=True) + eps).rsqrt()


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return (_wide(x) * _inverse_rms(x, eps) * _wide(weight)).to(x.dtype)


def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    scale = _inverse_rms(x, eps)
    unit, direct = x * scale, _wide(grad) * weight
    grad_x = scale * (direct - unit * (direct * unit).mean(-1, keepdim=True))
    return grad_x.to(x.dtype), (grad * unit).reshape(-1, x.shape[-1]).sum(0).to(x.dtype)


def add_(residual: Tensor, x: Tensor, alpha: float = 1) -> None:
    residual.copy_(_wide(residual) + alpha * _wide(x))


def dropout(x: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> Tensor:
    return torch.where(ferrule.uniform(x.shape, generator, x.device) < p, 0, _wide(x) / (1 - p)).to(x.dtype)
