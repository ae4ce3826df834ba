sources: [elements.c, rows.c]
ops:
  - func: arange(SymInt count, SymInt start=0, SymInt step=1) -> Tensor
    doc: start + i * step, for each i below count. With a step of 0, it makes a tensor of a size.
    tensors:
      return: int64[count]
    require:
      - count >= 0
    dispatch: {CompositeExplicitAutograd: arange_cpu}
    reference: reference.py:arange
    tolerance: 0

  - func: combine_integers(Tensor a, Tensor b, str function, ScalarType dtype) -> Tensor
    doc: |
      A function of each two elements, in 64 bits. A result wraps to fit dtype, and a bool is whether it is not 0.

      function: `add`, `sub`, `mul`, `minimum` or `maximum`; `bitwise_and`, `bitwise_or` or `bitwise_xor`; `gt`, `ge`,
          `eq` or `ne`; `floor_divide` or `remainder`, which round down as Python does; `trunc_divide` or `fmod`, which
          round towards 0; or `index`, for which a is an index among b items, and a negative one counts from the end.
          A division by 0 fails, and so does an index that is out of range.
    types:
      A, B: &integers [int64, int32, int16, int8, uint8, bool]
    tensors:
      a: A[*Shape] strided
      b: B[*Shape] strided
      return: dtype[*Shape]
    require:
      - >-
        function in ("add", "sub", "mul", "minimum", "maximum", "bitwise_and", "bitwise_or", "bitwise_xor", "gt", "ge",
        "eq", "ne", "floor_divide", "remainder", "trunc_divide", "fmod", "index")
      - &integral dtype in (int64, int32, int16, int8, uint8, bool)
    dispatch: {CPU: combine_integers_cpu}
    reference: reference.py:combine_integers
    ranges:
      function: [add, sub, mul, minimum, bitwise_xor, ge, ne, floor_divide, remainder, trunc_divide, fmod]
    draw:
      b: (2 * torch.randint(-5, 5, Shape) + 1).to(B)
    special_values: false
    tolerance: 0

  - func: reduce_integers(Tensor x, str function, ScalarType dtype) -> Tensor
    doc: |
      One value for each row along the last dimension, in 64 bits, which then wraps to fit dtype.

      function: `sum`, `any`, `all`, `amax` or `amin`; or `argmax` or `argmin`, which give the first of equal elements.
    types:
      T: *integers
    tensors:
      x: T[..., N] strided
      return: dtype[..., 1]
    require:
      - function in ("sum", "any", "all", "amax", "amin", "argmax", "argmin")
      - N > 0 or function in ("sum", "any", "all")
      - *integral
    dispatch: {CPU: reduce_integers_cpu}
    vmap: one_call
    reference: reference.py:reduce_integers
    tolerance: 0

  - func: cumulative_sum(Tensor x) -> Tensor
    doc: Along the last dimension. The sums are int64 or float64, and each is rounded once.
    types:
      T: [int64, float32, bfloat16, float16]
    tensors:
      x: T[..., N] strided
      return: T[..., N]
    dispatch: {CPU: cumulative_sum_cpu}
    backward:
      x: reference
    vmap: one_call
    reference: reference.py:cumulative_sum

  - func: choose(Tensor test, Tensor a, Tensor b) -> Tensor
    doc: torch.where, bit for bit.
    types:
      T: *integers
    tensors:
      test: bool[...] strided
      a, b: T[...] strided
      return: T[...]
    dispatch: {CPU: choose_cpu}
    reference: reference.py:choose
    tolerance: 0

  - func: convert(Tensor x, ScalarType dtype) -> Tensor
    doc: x.to(dtype), for an integer dtype or bool. A float rounds towards 0, and must fit.
    types:
      T: [int64, int32, int16, int8, uint8, bool, float32, bfloat16, float16, float64]
    tensors:
      x: T[...] strided
      return: dtype[...]
    require:
      - *integral
    dispatch: {CPU: convert_cpu}
    reference: reference.py:convert
    ranges:
      x: [0, 100]
    special_values: [zeros, ties]
    tolerance: 0
