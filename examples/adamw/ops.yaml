namespace: optim
typed_sources:
  T: [adamw.c]
tiered_sources: [adamw.c]
ops:
  - func: >-
      adamw_(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs, Scalar step, *,
      Scalar lr=0.001, float beta1=0.9, float beta2=0.999, float eps=1e-08, float weight_decay=0.01) -> ()
    doc: One step of AdamW for all the parameters, whose shapes may differ. The first step is 1.
    types:
      T: [float32, bfloat16]
    tensors:
      params, grads: each T[*Shape]
      exp_avgs, exp_avg_sqs: each float32[*Shape]
    require:
      - step >= 1 and lr >= 0 and eps > 0
      - 0 <= beta1 < 1 and 0 <= beta2 < 1
    dispatch: {CPU: adamw_cpu}
    reference: reference.py:adamw_
    ranges: {exp_avg_sqs: [0.01, 1]}
    samples:
      - {params: 40, Shape: [256, 256], T: float32, step: 10, lr: 0.001, beta1: 0.9, beta2: 0.999, eps: 1e-8}
