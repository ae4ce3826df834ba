tiered_sources: [lora.c, shrink.c, shrink_many.c, expand.c, transpose.c]
ops:
  - func: bgmv_shrink(Tensor x, Tensor weight, Tensor indices, Tensor(a!) y, float scale) -> ()
    doc: |
      Set y[t] to scale * weight[indices[t]] @ x[t], in float32 arithmetic.

      A negative index means no adapter: that row of y stays as it is.
    types: &types
      X, W, Y: [float32, bfloat16, float16]
      I: [int64, int32]
    tensors:
      x: X[T, K] dense_last
      weight: &down W[N, R, K] | W[N, 1, R, K] dense_last
      indices: I[T]
      y: Y[T, R] dense_last
    require:
      - indices < N
    dispatch: {CPU: bgmv_shrink_cpu}
    reference: reference.py:bgmv_shrink
    samples:
      - {T: 32, K: 4096, R: 16, N: 8}
      - {T: 45, K: 1100, R: 37, N: 2}

  - func: >-
      bgmv_expand(Tensor x, Tensor weight, Tensor indices, Tensor(a!) y, SymInt slice_offset,
      SymInt slice_size) -> ()
    doc: |
      Add weight[indices[t]] @ x[t] to the slice_size columns of y[t] from slice_offset on.

      The sum and the addition are float32, rounded once. A negative index means no adapter.
    types: *types
    tensors:
      x: X[T, R] dense_last
      weight: &up W[N, slice_size, R] | W[N, 1, slice_size, R] dense_last
      indices: I[T]
      y: Y[T, M] dense_last
    require:
      - &slice 0 <= slice_offset <= M - slice_size
      - indices < N
    dispatch: {CPU: bgmv_expand_cpu}
    reference: reference.py:bgmv_expand
    samples:
      - {T: 32, R: 16, N: 8, M: 4096, slice_offset: 0, slice_size: 4096}
      - {T: 150, R: 37, N: 1, M: 1200, slice_offset: 7, slice_size: 1101}

  - func: >-
      sgmv_shrink(Tensor x, Tensor weight, Tensor lora_indices, Tensor seq_len, Tensor(a!) y, float scale) -> ()
    doc: |
      `bgmv_shrink` where each run of seq_len[g] tokens uses the adapter lora_indices[g].

      Tokens after the last run have no adapter, and runs past the last token are cut short.
    types: &segment_types
      <<: *types
      J: [int64, int32]
    tensors:
      x: X[T, K] dense_last
      weight: *down
      lora_indices: I[G]
      seq_len: J[G]
      y: Y[T, R] dense_last
    require:
      - lora_indices < N
      - seq_len >= 0
    dispatch: {CPU: sgmv_shrink_cpu}
    reference: reference.py:sgmv_shrink
    samples:
      - {T: 64, K: 1024, R: 16, N: 4, G: 4}

  - func: >-
      sgmv_expand(Tensor x, Tensor weight, Tensor lora_indices, Tensor seq_len, Tensor(a!) y,
      SymInt slice_offset, SymInt slice_size) -> ()
    doc: "`bgmv_expand` over runs of tokens, as in `sgmv_shrink`."
    types: *segment_types
    tensors:
      x: X[T, R] dense_last
      weight: *up
      lora_indices: I[G]
      seq_len: J[G]
      y: Y[T, M] dense_last
    require:
      - *slice
      - lora_indices < N
      - seq_len >= 0
    dispatch: {CPU: sgmv_expand_cpu}
    reference: reference.py:sgmv_expand
    samples:
      - {T: 64, R: 16, N: 4, G: 4, M: 1024, slice_offset: 0, slice_size: 1024}

  - func: >-
      lora_add_(Tensor x, Tensor lora_a, Tensor lora_b, Tensor indices, Tensor(a!) y, float scale=1.0,
      SymInt slice_offset=0) -> ()
    doc: |
      Shrink and expand in one call: add scale * lora_b[i] @ (lora_a[i] @ x[t]) to y[t], where i = indices[t].

      It goes to the columns from slice_offset on. The inner result stays in float32. Tokens are grouped by
      adapter, in whatever order they come. A negative index means no adapter.
    types: *types
    tensors:
      x: X[T, K] dense_last
      lora_a: *down
      lora_b: W[N, Width, R] | W[N, 1, Width, R] dense_last
      indices: I[T]
      y: Y[T, M] dense_last
    require:
      - 0 <= slice_offset <= M - Width
      - indices < N
    dispatch: {CPU: lora_add_cpu}
    reference: reference.py:lora_add_
    samples:
      - {T: 32, K: 4096, R: 16, N: 8, M: 4096, Width: 4096, slice_offset: 0}
