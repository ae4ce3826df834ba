import torch
from torch import Tensor
from torch.nn import functional


def cross_entropy(
    logits: Tensor, target: Tensor, reduction: str = "mean", ignore_index: int = -100
) -> tuple[Tensor, Tensor]:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return functional.cross_entropy(
        wide, target, reduction=reduction, ignore_index=ignore_index
    ), wide.logsumexp(1)


def cross_entropy_backward(
    grad_loss: Tensor, logits: Tensor, target: Tensor, log_sums: Tensor, reduction: str, ignore_index: int
) -> Tensor:
    counts = target != ignore_index
    scales = (grad_loss / (counts.sum().clamp(min=1) if reduction == "mean" else 1)).expand(len(target))
    is_target = torch.arange(logits.shape[1]) == target[:, None]
    grads = ((logits - log_sums[:, None]).exp() - is_target.to(log_sums.dtype)) * scales[:, None]
    return grads.where(counts[:, None], 0).to(logits.dtype)
