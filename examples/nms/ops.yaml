namespace: vision
sources: [nms.c]
ops:
  - func: nms(Tensor boxes, Tensor scores, float iou_threshold) -> Tensor
    doc: The boxes that no better box overlaps by more than the threshold, best first. Of equal scores, the first wins.
    tensors:
      boxes: float32[N, 4]
      scores: float32[N]
      return: int64[Kept]
    require:
      - 0 <= iou_threshold <= 1
      - clause: boxes[:, :2] <= boxes[:, 2:]
        message: each box must be x1, y1, x2, y2, with x1 <= x2 and y1 <= y2
      - Kept <= N
    prepare: choose_boxes
    dispatch: {CPU: nms_cpu}
    reference: reference.py:nms
    ranges: {boxes: [0, 100], N: [0, 2048]}
    samples:
      - {N: 1000, iou_threshold: 0.5}
