sources: [parse.c, assign.c]
tiered_sources: [interpret.c, evaluate.c]
ops:
  - func: evaluate_(Tensor(a!) out, Tensor[] inputs, str formula, SymInt? width=None) -> ()
    doc: |
      Fill out with a formula of the inputs, which broadcast to it. The arithmetic is float32, whatever the dtypes.

      The inputs are `x0`, `x1` and so on. A formula has numbers, `inf`, `nan`, `+ - * /` and parentheses, and may
      first name values in order: `t0 = centre(x0); t0 * rsqrt(mean_square(t0) + 1e-5) * x1 + x2` is LayerNorm.
      It has at most 128 terms.

      Of each element: `abs`, `sqrt`, `rsqrt`, `exp`, `expm1`, `log`, `log1p`, `sin`, `cos`, `tanh`, `erf`, `floor`,
      `sigmoid`, `relu`, `silu`, `gelu` and `gelu_tanh`; `bfloat16` and `float16`, which round; `pow`, `maximum`
      and `minimum` of two values; `gt`, `ge` and `eq`, which give 1 or 0; and `where(test, a, b)`.

      Along the last dimension: `sum`, `mean` and `amax`; `mean_square`, which overflows only if its result does;
      `centre`, which subtracts the mean and stays accurate where that is far larger than the spread; `rotate_half`,
      which turns halves (a, b) into (-b, a); and `rotate_pairs`, which does so to each two neighbours.

      width: the rows have this width, and out keeps the first column of the result, such as a sum.
    types:
      T: [float32, bfloat16, float16, bool]
    tensors:
      out: T[..., N] strided
      inputs: any[*_] as any[..., Width] strided
    let:
      Width: N if width is None else width
    require:
      - len(inputs) <= 16
      - width is None or (N == 1 and width > 0)
    plan: plan_evaluate
    dispatch: {CPU: evaluate_cpu}
    reference: reference.py:evaluate_
    ranges:
      inputs: [0, 3]
      formula: [x0, x0 * sigmoid(x0) + 2, "t0 = tanh(x0); 3 + t0 - mean(t0)", centre(x0) + mean_square(x0)]
    samples:
      - {...: [512], N: 4096, width: null}

  - func: assign_(Tensor(a!) out, Tensor x) -> ()
    doc: Copy x, which broadcasts, into out, bit for bit.
    types:
      T: any
    tensors:
      out: T[...] strided
      x: T[*_] as T[...] strided
    dispatch: {CPU: assign_cpu}
    reference: reference.py:assign_
    tolerance: 0
