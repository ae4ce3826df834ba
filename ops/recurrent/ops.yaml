tiered_sources: [causal_conv.c, delta_rule.c, scan.c, cells.c]
ops:
  - func: >-
      causal_conv1d(Tensor x, Tensor weight, Tensor? bias=None, Tensor? state=None, bool silu=False)
      -> (Tensor y, Tensor final_state)
    doc: |
      The short convolution of Mamba and other hybrids: each channel of a token becomes a weighted sum of that
      channel in the last W tokens. The arithmetic is float32, rounded once.

      state: the W tokens before the first, or else zeros. final_state has the last W, so a sequence may come in pieces.
      silu: apply SiLU to the sums.
    types: &types
      T: [float32, bfloat16, float16]
    tensors:
      x: T[B, L, C] dense_last
      weight: T[C, W] contiguous
      bias: T[C] contiguous
      state: T[B, C, W] contiguous
      y: T[B, L, C]
      final_state: T[B, C, W]
    require:
      - 1 <= W <= 16
    dispatch: {CPU: causal_conv1d_cpu}
    backward:
      x, weight, bias, state: reference
    reference: reference.py:causal_conv1d
    special_values: [nan, zeros]
    samples:
      - {B: 1, L: 128, C: 6144, W: 4}
      - {B: 2, L: 2, C: 70, W: 3}

  - func: >-
      gated_delta_rule(Tensor query, Tensor key, Tensor value, Tensor gate, Tensor beta, Tensor? state=None,
      bool normalize=False) -> (Tensor y, Tensor final_state)
    doc: |
      The recurrence of Gated DeltaNet and Kimi Delta Attention. For each token and head, in float32:
      `S *= exp(gate)`, then `S += outer(key, beta * (value - key @ S))`, and `y = query @ S / sqrt(K)`.

      A sequence gives the same bits whole, in pieces, and in any batch. Neighbouring heads may share a query and a key.

      gate: one for the head, or one for each row of S.
      state: S before the first token, or else zeros.
      normalize: first divide query and key each by `sqrt(sum(x * x) + 1e-6)`.
    types: *types
    tensors:
      query, key: T[B, L, Hk, K] dense_last
      value: T[B, L, H, V] dense_last
      gate: float32[B, L, H, G] dense_last
      beta: float32[B, L, H]
      state: float32[B, H, K, V] dense_last
      y: T[B, L, H, V]
      final_state: float32[B, H, K, V]
    require:
      - 1 <= K <= 1024
      - Hk > 0 and H % Hk == 0
      - G in (1, K)
    dispatch: {CPU: gated_delta_rule_cpu}
    backward:
      query, key, value, gate, beta, state: reference
    reference: reference.py:gated_delta_rule
    ranges: {L: [0, 9], key: [-0.2, 0.2], gate: [-2, 0], beta: [0, 1]}
    special_values: [zeros]
    samples:
      - {B: 1, L: 16, Hk: 8, H: 16, K: 128, V: 128, G: 1}
      - {B: 2, L: 3, Hk: 2, H: 2, K: 21, V: 70, G: 21}

  - func: >-
      selective_scan(Tensor x, Tensor step, Tensor rate, Tensor to_state, Tensor from_state, Tensor? state=None)
      -> (Tensor y, Tensor final_state)
    doc: |
      The recurrence of Mamba and Mamba 2, whose papers call the middle four arguments delta, A, B and C. For each token
      and channel, in float32: `S = exp(step * rate) * S + step * x * to_state`, and `y = S @ from_state`.

      A sequence gives the same bits whole, in pieces, and in any batch. Neighbouring channels make one of H heads, and
      neighbouring heads one of G groups. In Mamba each channel is a head.

      rate: one for the head, as in Mamba 2, or one for each element of S.
      state: S before the first token, or else zeros.
    types: *types
    tensors:
      x: T[B, L, C] dense_last
      step: float32[B, L, H] dense_last
      rate: float32[H, R] contiguous
      to_state, from_state: T[B, L, G, N] dense_last
      state: float32[B, C, N] contiguous
      y: float32[B, L, C]
      final_state: float32[B, C, N]
    require:
      - 1 <= N <= 1024
      - G > 0 and H > 0 and H % G == 0 and C % H == 0
      - R in (1, N)
    dispatch: {CPU: selective_scan_cpu}
    backward:
      x, step, rate, to_state, from_state, state: reference
    reference: reference.py:selective_scan
    ranges: {L: [0, 9], step: [0, 1], rate: [-2, 0]}
    special_values: [zeros]
    samples:
      - {B: 1, L: 16, C: 3072, H: 48, G: 1, N: 128, R: 1}
      - {B: 2, L: 3, C: 140, H: 140, G: 2, N: 19, R: 19}

  - func: >-
      packed_causal_conv1d(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) states, Tensor sequences, Tensor sources,
      Tensor targets, bool silu=False) -> Tensor y
    doc: |
      `causal_conv1d`, to the same bits, for the tokens of several sequences, whose states lie in a pool. The tokens take
      effect in their order.

      sequences: each token's. Those of a sequence lie together.
      sources: for each sequence, its state before its first token here, or -1 for zeros.
      targets: for each token, where the state after it is written, or -1.
    types: *types
    tensors:
      x: T[1, L, C] dense_last
      weight: T[C, W] contiguous
      bias: T[C] contiguous
      states: T[P, C, W] contiguous nocopy
      sequences, targets: int64[L]
      sources: int64[B]
      y: T[1, L, C]
    require:
      - 1 <= W <= 16
      - &sequences 0 <= sequences < B
      - &sources -1 <= sources < P
      - &targets -1 <= targets < P
    dispatch: {CPU: packed_causal_conv1d_cpu}
    reference: reference.py:packed_causal_conv1d
    ranges: {L: [0, 9]}
    special_values: [nan, zeros]
    samples:
      - {B: 3, L: 40, C: 600, W: 4, P: 5}

  - func: >-
      packed_gated_delta_rule(Tensor query, Tensor key, Tensor value, Tensor gate, Tensor beta, Tensor(a!) states,
      Tensor sequences, Tensor sources, Tensor targets, bool normalize=False) -> Tensor y
    doc: The same as `packed_causal_conv1d`, for `gated_delta_rule`.
    types: *types
    tensors:
      query, key: T[1, L, Hk, K] dense_last
      value: T[1, L, H, V] dense_last
      gate: float32[1, L, H, G] dense_last
      beta: float32[1, L, H]
      states: float32[P, H, K, V] dense_last nocopy
      sequences, targets: int64[L]
      sources: int64[B]
      y: T[1, L, H, V]
    require:
      - 1 <= K <= 1024
      - Hk > 0 and H % Hk == 0
      - G in (1, K)
      - *sequences
      - *sources
      - *targets
    dispatch: {CPU: packed_gated_delta_rule_cpu}
    reference: reference.py:packed_gated_delta_rule
    ranges: {L: [0, 9], key: [-0.2, 0.2], gate: [-2, 0], beta: [0, 1]}
    special_values: [zeros]
    samples:
      - {B: 3, L: 9, Hk: 2, H: 4, K: 21, V: 70, G: 1, P: 5}

  - func: >-
      packed_selective_scan(Tensor x, Tensor step, Tensor rate, Tensor to_state, Tensor from_state, Tensor(a!) states,
      Tensor sequences, Tensor sources, Tensor targets) -> Tensor y
    doc: The same as `packed_causal_conv1d`, for `selective_scan`.
    types: *types
    tensors:
      x: T[1, L, C] dense_last
      step: float32[1, L, H] dense_last
      rate: float32[H, R] contiguous
      to_state, from_state: T[1, L, G, N] dense_last
      states: float32[P, C, N] contiguous nocopy
      sequences, targets: int64[L]
      sources: int64[B]
      y: float32[1, L, C]
    require:
      - 1 <= N <= 1024
      - G > 0 and H > 0 and H % G == 0 and C % H == 0
      - R in (1, N)
      - *sequences
      - *sources
      - *targets
    dispatch: {CPU: packed_selective_scan_cpu}
    reference: reference.py:packed_selective_scan
    ranges: {L: [0, 9], step: [0, 1], rate: [-2, 0]}
    special_values: [zeros]
    samples:
      - {B: 3, L: 9, C: 140, H: 4, G: 2, N: 19, R: 1, P: 5}

  - func: >-
      lstm(Tensor products, Tensor weight, Tensor hidden, Tensor cell, Tensor? bias=None, bool reverse=False)
      -> (Tensor y, Tensor final_cell)
    doc: |
      One layer and direction of nn.LSTM. y is the hidden state after each token. Between tokens, the states stay in float32.

      products: `linear(x, weight_ih, bias_ih)`.
      weight: `pack_weight(weight_hh)`. The bias is bias_hh.
      reverse: the last token comes first.
    types: *types
    tensors:
      hidden, cell, final_cell: T[B, H]
      products: float32[L, B, 4 * H]
      weight: T[cdiv(4 * H, 16), H, 16]
      bias: T[4 * H]
      y: T[L, B, H]
    dispatch: {CPU: lstm_cpu}
    backward:
      products, hidden, cell, bias: reference
    reference: reference.py:lstm
    ranges: &cells {L: [0, 9], H: [0, 40], weight: [-0.3, 0.3]}
    special_values: [zeros]
    samples:
      - {L: 16, B: 2, H: 70}

  - func: gru(Tensor products, Tensor weight, Tensor hidden, Tensor? bias=None, bool reverse=False) -> Tensor
    doc: The same as `lstm`, for nn.GRU.
    types: *types
    tensors:
      hidden: T[B, H]
      products: float32[L, B, 3 * H]
      weight: T[cdiv(3 * H, 16), H, 16]
      bias: T[3 * H]
      return: T[L, B, H]
    dispatch: {CPU: gru_cpu}
    backward:
      products, hidden, bias: reference
    reference: reference.py:gru
    ranges: *cells
    special_values: [zeros]
    samples:
      - {L: 16, B: 2, H: 70}
