tiered_sources: [convolution.c, winograd.c, depthwise.c, overlap_add.c, resample.c, group_norm.c]
ops:
  - func: >-
      convolution(Tensor x, Tensor weight, int out_channels, int[2] kernel_size, int[2] stride, SymInt[2] padding,
      SymInt[2] end_padding, int[2] dilation, str epilogue, Tensor[] vectors, Tensor[] residuals, Tensor? bias=None,
      int groups=1, str? format=None, Tensor? input_scales=None, ScalarType? dtype=None) -> Tensor
    doc: |
      conv2d of images whose channels lie last, and then a formula. It is `project` of each window, with its
      formats and its rounding. An image of height 1 gives conv1d. A 3 x 3 kernel in float32, over a multiple
      of 16 channels from 32 on, takes Winograd's F(2x2, 3x3), whose error follows the largest values of a window.

      weight: `pack_weight` or `quantize_weight` of `w.movedim(1, -1).flatten(1)`, for each group, end to end.
      padding: the zeros above and to the left. Those below and to the right are end_padding.
      epilogue: makes each output, as in `project`. `x0` is the sum plus its bias, then come the vectors and then
          the residuals.
      dtype: of the result, if that is not x's.
    types:
      T, U, V, R: &floats [float32, bfloat16, float16]
      P: [float32, bfloat16, float16, int8, uint8]
      Y: T if dtype is None else dtype
    tensors:
      x: T[B, H, W, groups * Each]
      weight: P[groups * cdiv(out_channels // groups, 16), _, 16]
      bias: U[out_channels]
      input_scales: float32[K]
      vectors: V[out_channels]
      residuals: R[B, *Out, out_channels]
      return: Y[B, *Out, out_channels]
    let:
      K: prod(kernel_size) * Each
      span: &span (H, W) + padding + end_padding - dilation * (kernel_size - 1) - 1
      Out: span // stride + 1
    require:
      - groups > 0 and out_channels > 0 and out_channels % groups == 0 and Each > 0
      - &image H > 0 and W > 0
      - &kernel 0 < kernel_size <= 1048576
      - &stride 0 < stride <= 1048576
      - &dilation 0 < dilation <= 1048576
      - &padding 0 <= padding <= 1048576
      - &end_padding 0 <= end_padding <= 1048576
      - span >= 0 and K > 0
      - len(vectors) + len(residuals) < 15
      - Y in (float32, bfloat16, float16)
      - P == uint8 or input_scales is None
      - P != uint8 or format is not None
    plan: plan_convolution
    dispatch: {CPU: convolution_cpu}
    reference: reference.py:convolution
    ranges:
      <<: &windows
        B: [0, 3]
        H, W: [1, 12]
        kernel_size: [1, 3]
        stride, dilation: [1, 2]
      padding, end_padding: [0, 2]
      groups: [1, 2]
      epilogue: [x0, relu(x0 * x1 + x2), silu(x0) + x1]
      format: [rotated_int8_v1, affine_int4_g32_v1]
      input_scales: [0.25, 4]
    draw:
      weight: >-
        torch.cat([(quantize_weight if format else pack_weight)(weight, format or P)
        for weight in torch.randn(groups, out_channels // groups, kernel_size[0] * kernel_size[1] * Each) / (4 * Each) ** 0.5])
    tolerance: {float32: 0.0003}
    samples:
      - {B: 1, H: 28, W: 28, Each: 64, groups: 1, out_channels: 64, kernel_size: [3, 3], stride: [1, 1],
         padding: [1, 1], end_padding: [1, 1], dilation: [1, 1]}

  - func: >-
      depthwise_convolution(Tensor x, Tensor weight, int[2] kernel_size, int[2] stride, SymInt[2] padding,
      SymInt[2] end_padding, int[2] dilation, str epilogue, Tensor[] vectors, Tensor? bias=None) -> Tensor
    doc: "`convolution` in which each channel is a group. Its weight is not packed."
    types:
      T, V: *floats
    tensors:
      x: T[B, H, W, C]
      weight: T[C, *kernel_size]
      bias: T[C]
      vectors: V[C]
      return: T[B, *Out, C]
    let:
      span: *span
      Out: span // stride + 1
    require: [*image, *kernel, *stride, *dilation, *padding, *end_padding, span >= 0, len(vectors) < 15]
    plan: plan_depthwise
    dispatch: {CPU: depthwise_convolution_cpu}
    reference: reference.py:depthwise_convolution
    ranges:
      <<: *windows
      padding, end_padding: [0, 2]
      epilogue: [x0, "minimum(maximum(x0 * x1 + x2, 0), 6)", silu(x0) + x1]
    special_values: [zeros]
    samples:
      - {B: 1, H: 28, W: 28, C: 115, kernel_size: [3, 3], stride: [1, 1], padding: [1, 1], end_padding: [1, 1],
         dilation: [1, 1]}

  - func: >-
      overlap_add(Tensor x, SymInt[2] size, int[2] kernel_size, int[2] stride, int[2] padding, int[2] dilation,
      Tensor? bias=None, ScalarType? dtype=None) -> Tensor
    doc: |
      Add each pixel's taps into an image of this size, at `pixel * stride + tap * dilation - padding`.

      After a 1 x 1 `convolution` that gives each group's taps, it makes a transposed convolution. What falls outside
      the image is dropped. The default dtype is float32.
    types:
      U: *floats
      Y: float32 if dtype is None else dtype
    tensors:
      x: float32[B, H, W, G, prod(kernel_size), N]
      bias: U[G * N]
      return: Y[B, *size, G * N]
    require:
      - size >= 0
      - *kernel
      - *stride
      - *dilation
      - *padding
      - Y in (float32, bfloat16, float16)
    dispatch: {CPU: overlap_add_cpu}
    reference: reference.py:overlap_add
    ranges:
      <<: *windows
      size: [0, 14]
      padding: [0, 2]
      G: [1, 3]
    samples:
      - {B: 1, H: 14, W: 14, G: 1, N: 64, size: [28, 28], kernel_size: [4, 4], stride: [2, 2], padding: [1, 1],
         dilation: [1, 1]}

  - func: >-
      pool(Tensor x, str how, int[2] kernel_size, int[2] stride, int[2] padding, int[2] dilation,
      bool ceil_mode=False) -> Tensor
    doc: |
      max_pool2d or avg_pool2d of images whose channels lie last.

      how: `max`; `mean`; or `padded_mean`, which counts the padding. A mean has no dilation.
    types:
      T: *floats
    tensors:
      x: T[B, H, W, C]
      return: T[B, *Out, C]
    let:
      span: (H, W) + 2 * padding - dilation * (kernel_size - 1) - 1
      Out: min(cdiv(span, stride) + 1, cdiv((H, W) + padding, stride)) if ceil_mode else span // stride + 1
    require:
      - how in ("max", "mean", "padded_mean")
      - *image
      - *kernel
      - *stride
      - *dilation
      - 0 <= padding <= kernel_size // 2
      - how == "max" or dilation == 1
      - Out > 0
    dispatch: {CPU: pool_cpu}
    reference: reference.py:pool
    ranges:
      <<: *windows
      padding: [0, 1]
    samples:
      - {B: 1, H: 56, W: 56, C: 64, how: max, kernel_size: [3, 3], stride: [2, 2], padding: [1, 1], dilation: [1, 1]}

  - func: interpolate(Tensor x, SymInt[2] size, str mode, bool align_corners=False) -> Tensor
    doc: |
      PyTorch's interpolate, with no antialiasing, of images whose channels lie last.

      mode: `nearest`, `nearest_exact`, `linear`, `cubic`, or `area`, which is adaptive_avg_pool2d.
    types:
      T: *floats
    tensors:
      x: T[B, H, W, C]
      return: T[B, *size, C]
    require:
      - mode in ("nearest", "nearest_exact", "linear", "cubic", "area")
      - not align_corners or mode in ("linear", "cubic")
      - 0 < (H, W) <= 1073741824
      - 0 < size <= 1073741824
    dispatch: {CPU: interpolate_cpu}
    reference: reference.py:interpolate
    ranges:
      B: [0, 3]
      H, W, size: [1, 12]
    special_values: [zeros]
    samples:
      - {B: 1, H: 28, W: 28, C: 64, size: [56, 56], mode: linear}

  - func: group_norm(Tensor x, int groups, Tensor? weight=None, Tensor? bias=None, float eps=1e-05) -> Tensor
    doc: PyTorch's group_norm of P pixels whose channels lie last. It stays accurate where a mean is far above the spread.
    types:
      T: *floats
      U: [T, float32]
    tensors:
      x, return: T[B, P, groups * Each]
      weight, bias: U[groups * Each]
    require:
      - groups > 0
      - eps >= 0
    dispatch: {CPU: group_norm_cpu}
    backward:
      x, weight, bias: reference
    reference: reference.py:group_norm
    ranges:
      groups: [1, 4]
      eps: [0.001, 1]
    special_values: [nan, zeros]
    samples:
      - {B: 1, P: 784, groups: 32, Each: 4}
