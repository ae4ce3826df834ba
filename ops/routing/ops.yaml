sources: [top_k.c, indexing.c]
ops:
  - func: top_k(Tensor x, int k) -> (Tensor values, Tensor indices)
    doc: |
      The k largest elements along the last dimension, the largest first, as a router chooses its experts.

      NaN is the largest of all, and of equal elements the first comes first.
    types:
      T: [float32, bfloat16, float16]
    tensors:
      x: T[..., N] dense_last
      values: T[..., k]
      indices: int64[..., k]
    require:
      - 0 <= k <= min(N, 256)
    dispatch: {CPU: top_k_cpu}
    vmap: one_call
    reference: reference.py:top_k
    tolerance: 0
    samples:
      - {...: [512], N: 128, k: 8}

  - func: take_rows(Tensor table, Tensor ids) -> Tensor
    doc: table[ids], as an embedding that is not packed.
    types:
      T: any
      I: &indices [int64, int32]
    tensors:
      table: T[N, D] dense_last
      ids: I[...]
      return: T[..., D]
    require:
      - 0 <= ids < N
    dispatch: {CPU: take_rows_cpu}
    vmap: one_call
    reference: reference.py:take_rows
    tolerance: 0

  - func: take_along_rows(Tensor x, Tensor indices) -> Tensor
    doc: torch.gather along the last dimension.
    types:
      T: any
      I: *indices
    tensors:
      x: T[..., N] dense_last
      indices: I[..., K]
      return: T[..., K]
    require:
      - 0 <= indices < N
    dispatch: {CPU: take_along_rows_cpu}
    vmap: one_call
    reference: reference.py:take_along_rows
    tolerance: 0

  - func: put_along_rows(Tensor x, Tensor indices, Tensor values) -> Tensor
    doc: torch.scatter along the last dimension. Of repeated indices, the last wins.
    types:
      T: any
      I: *indices
    tensors:
      x: T[..., N] dense_last
      indices: I[..., K]
      values: T[..., K]
      return: T[..., N]
    require:
      - 0 <= indices < N
    dispatch: {CPU: put_along_rows_cpu}
    vmap: one_call
    reference: reference.py:put_along_rows
    tolerance: 0
