namespace: planned
sources: [kernels.c]
ops:
  - func: ramp(Tensor x, SymInt start) -> (Tensor sums, Tensor plans)
    doc: x + start + i for each column i. `plans` counts those made so far, and is -1 if one saw data.
    tensors:
      x, sums: float32[..., N]
      plans: int64[]
    plan: plan_ramp
    dispatch: {CPU: ramp_cpu}

  - func: every_type(Tensor x, float[] reals, bool[] flags, int[] sizes, str text, ScalarType? dtype, Tensor?[] more) -> Tensor
    doc: x plus the sum of all the other arguments, with the length of the text.
    tensors:
      x, return: float32[N]
      more: float32[]
    dispatch: {CPU: every_type_cpu}
