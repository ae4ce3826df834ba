tiered_sources: [hadamard.c]
ops:
  - func: >-
      hadamard_transform(Tensor x, *, int? block_size=None, bool inverse=False, float? scale=None) -> Tensor
    doc: |
      Multiply each row of x by an orthonormal Hadamard matrix, of order 2^k times 1, 12, 20 or 28.

      The matrix is the Kronecker product of a Williamson matrix of order 12, 20 or 28, if one is needed,
      and Sylvester's of order 2^k. 16-bit inputs are summed in float32. A 0-dim x is a row of one.

      block_size: transform each block of this length on its own, as other row lengths need.
      inverse: use the transposed matrix, which differs only where the length is no power of two.
      scale: multiplies the matrix of ones and minus ones; the default is 1 / sqrt(length).
    types:
      T: [float32, bfloat16, float16, float64]
    tensors:
      x: T[*Shape] dense_last
      return: T[*Shape]
    let:
      N: 1 if len(Shape) == 0 else Shape[-1]
      Length: N if block_size is None else block_size
    require:
      - clause: block_size is None or (block_size > 0 and N % block_size == 0)
        message: block_size must be positive, and divide the last size of x
      - clause: >-
          prod(Shape) == 0 or is_pow2(Length) or (Length % 12 == 0 and is_pow2(Length // 12))
          or (Length % 20 == 0 and is_pow2(Length // 20)) or (Length % 28 == 0 and is_pow2(Length // 28))
        message: >-
          the last size of x, or block_size if it is given, must be a power of two times 1, 12, 20 or 28
    out: true
    dispatch: {CPU: hadamard_transform_cpu}
    backward:
      x: hadamard_transform(grad, block_size=block_size, inverse=not inverse, scale=scale)
    vmap: reference.py:batched_transform
    reference: reference.py:hadamard_transform
    samples:
      - {Shape: [64, 4096]}
      - {Shape: [8, 14336]}
      - {Shape: [3, 5, 96]}
      - {Shape: [7, 120], block_size: 40}
