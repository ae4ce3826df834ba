namespace: losses
typed_sources:
  T: [cross_entropy.c]
tiered_sources: [cross_entropy.c] # so it is compiled for each dtype on each tier
ops:
  - func: >-
      cross_entropy(Tensor logits, Tensor target, str reduction="mean", int ignore_index=-100)
      -> (Tensor loss, Tensor log_sums)
    doc: The loss is float32. `log_sums` has each row's logsumexp, which is all that backward needs beside the logits.
    types:
      T: [float32, bfloat16, float16]
    tensors:
      logits: T[N, V]
      target: int64[N]
      loss: float32[*Shape]
      log_sums: float32[N]
    let:
      Shape: (N,) if reduction == "none" else ()
    require:
      - reduction in ("none", "sum", "mean")
      - V > 0
      - target == ignore_index or 0 <= target < V
    dispatch: {CPU: cross_entropy_cpu}
    backward:
      logits: cross_entropy_backward(grad_loss, logits, target, log_sums, reduction, ignore_index)
    reference: reference.py:cross_entropy
    samples:
      - {N: 256, V: 32000, reduction: mean, T: float32}

  - func: >-
      cross_entropy_backward(Tensor grad_loss, Tensor logits, Tensor target, Tensor log_sums, str reduction,
      int ignore_index) -> Tensor grad_logits
    borrows: cross_entropy
    dispatch: {CPU: cross_entropy_backward_cpu}
    reference: reference.py:cross_entropy_backward
