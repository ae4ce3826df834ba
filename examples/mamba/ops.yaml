# The two operators of a Mamba block (Gu and Dao, 2023), each with a backward kernel.
namespace: mamba
typed_sources:
  T: [conv.c, scan.c]
tiered_sources: [conv.c, scan.c]
types:
  T: [float32, float64, bfloat16, float16]
  Acc: float64 if T == float64 else float32
ops:
  - func: causal_conv1d(Tensor x, Tensor weight, Tensor? bias=None, bool silu=False) -> Tensor
    doc: Convolve each channel with its own filter, which sees only the present and the past.
    tensors:
      x: T[B, D, L] strided
      weight: T[D, W]
      bias: T[D]
      return: T[B, D, L]
    require: [W > 0]
    dispatch: {CPU: causal_conv1d_cpu}
    backward:
      x, weight, bias: causal_conv1d_backward(grad, x, weight, bias, silu)
    autocast: lower
    reference: reference.py:causal_conv1d
    samples:
      - {B: 2, D: 1536, L: 256, W: 4, bias: true, silu: true, T: float32}

  - func: >-
      causal_conv1d_backward(Tensor grad, Tensor x, Tensor weight, Tensor? bias, bool silu)
      -> (Tensor grad_x, Tensor grad_weight, Tensor? grad_bias)
    borrows: causal_conv1d
    dispatch: {CPU: causal_conv1d_backward_cpu}
    reference: reference.py:causal_conv1d_backward

  - func: >-
      selective_scan(Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor? D=None)
      -> (Tensor y, Tensor states)
    doc: |
      h = exp(delta * A) * h + delta * B * u at each step, and y = C . h + D * u.

      `states` has h after each 16 steps. Backward starts again from those, and the last is the final state.
    tensors:
      u, delta: T[Batch, Channels, L]
      A: Acc[Channels, N]
      B, C: T[Batch, L, N]
      D: Acc[Channels]
      y: T[Batch, Channels, L]
      states: Acc[Batch, Channels, cdiv(L, 16), N]
    dispatch: {CPU: selective_scan_cpu}
    backward:
      u, delta, A, B, C, D: selective_scan_backward(grad_y, u, delta, A, B, C, D, states)
    autocast:
      u, delta, B, C: lower
      A, D: float32
    reference: reference.py:selective_scan
    ranges: {A: [-4, -0.1], delta: [0.01, 1], L: [0, 600]}
    samples:
      - {Batch: 1, Channels: 256, L: 48, N: 16, D: true, T: float32}

  - func: >-
      selective_scan_backward(Tensor grad_y, Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor? D,
      Tensor states) -> (Tensor grad_u, Tensor grad_delta, Tensor grad_A, Tensor grad_B, Tensor grad_C, Tensor? grad_D)
    borrows: selective_scan
    tensors:
      grad_A: Acc[Channels, N] zeroed
      grad_D: Acc[Channels] zeroed if D is not None
    dispatch: {CPU: selective_scan_backward_cpu}
    reference: reference.py:selective_scan_backward
