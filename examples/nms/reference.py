import torch
from torch import Tensor


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    order = scores.argsort(descending=True, stable=True)
    starts, ends = boxes[order].split(2, 1)
    common = (ends[:, None].minimum(ends) - starts[:, None].maximum(starts)).clamp(min=0).prod(2)
    areas = (ends - starts).prod(1)
    suppresses = (common / (areas[:, None] + areas - common) > iou_threshold).triu(1)
    # Each pass settles at least one more box, and a few usually settle all.
    kept = torch.ones_like(order, dtype=torch.bool)
    while not torch.equal(kept, next_kept := ~(suppresses & kept[:, None]).any(0)):
        kept = next_kept
    return order[kept]
