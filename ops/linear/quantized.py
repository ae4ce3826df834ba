"""The named formats in plain PyTorch. What decides a rounding has the kernels' order of operations."""

import torch
from torch import Tensor
from torch.nn import functional

# A span's inputs and header words, the multiple that inputs are padded to, and a level's bits.
_FORMATS = {
    "rotated_int8_v1": (256, 1, 64, 8),
    "rotated_int4_v1": (256, 2, 64, 4),
    "affine_int4_g32_v1": (32, 2, 32, 4),
    "affine_int4_g128_v1": (128, 2, 32, 4),
    "gguf_int4_0_v1": (256, 4, 32, 4),
    "gguf_int4_k_v1": (256, 4, 32, 4),
    "gguf_int5_0_v1": (256, 4, 32, 5),
    "gguf_int5_1_v1": (256, 8, 32, 5),
    "gguf_int5_k_v1": (256, 4, 32, 5),
    "gguf_int6_k_v1": (256, 5, 32, 6),
    "gguf_mxfp4_v1": (256, 2, 32, 4),
}
_Q8_0 = "gguf_int8_0_v1"  # whose groups are not whole words
_TINY, _SCALE_MASK = 2.0**-100, -1024


def _rotate(x: Tensor, format: str) -> Tensor:
    x = functional.pad(x, (0, -x.shape[-1] % (32 if format == _Q8_0 else _FORMATS[format][2])))
    if not format.startswith("rotated"):
        return x
    x = x / 8
    for distance in (1, 2, 4, 8, 16, 32):
        a, b = x.unflatten(-1, (x.shape[-1] // (2 * distance), 2, distance)).unbind(-2)
        x = torch.stack([a + b, a - b], -2).flatten(-3)
    return x


def _words(levels: Tensor, bits: int) -> Tensor:
    levels = levels.int()
    if bits < 8:
        quads = levels.unflatten(1, (levels.shape[1] // 32, 8, 4))
        words = [quads[:, :, ::2] & 15 | (quads[:, :, 1::2] & 15) << 4]
        if high := bits - 4:
            shifts = torch.arange(0, 8, high, device=levels.device)[:, None]
            words.append(((quads >> 4).unflatten(2, (high, 8 // high)) << shifts).sum(3))
        levels = torch.cat(words, 2).flatten(1)
    return levels.to(torch.uint8).contiguous().view(torch.int32)


def _fields(packed: Tensor, bits: int, dim: int) -> Tensor:
    """Those of each byte, from the low bits up, in a new dimension."""
    return torch.stack([packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim)


def _bytes(words: Tensor) -> Tensor:
    return torch.stack([words >> shift & 255 for shift in (0, 8, 16, 24)], -1)


def _levels(words: Tensor, bits: int) -> Tensor:
    """As `_words` took them."""
    if bits == 8:
        return _bytes(words).flatten(1)
    groups = _bytes(words).unflatten(1, (words.shape[1] // bits, bits))
    low = _fields(groups[:, :, :4], 4, 3).flatten(1)
    return low if bits == 4 else low | _fields(groups[:, :, 4:], bits - 4, 3).flatten(1) << 4


def _panels(words: list[Tensor], like: Tensor) -> Tensor:
    rows = torch.cat([like.new_empty(len(like), 0, dtype=torch.int32), *words], 1)
    panels, count = len(rows) // 16, rows.shape[1]
    return (
        rows.view(panels, 16, count).mT.reshape(-1).contiguous().view(torch.uint8).view(panels, 4 * count, 16)
    )


def _int4(values: Tensor, largest: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The levels, the scale and the multipliers."""
    scale = ((largest / 128).view(torch.int32) & _SCALE_MASK).view(torch.float32)
    units = (values * (1 / scale)).unflatten(1, (-1, 32))
    choices = torch.tensor([m for m in range(-15, 17) if m], dtype=torch.float32, device=values.device)
    errors = values.new_zeros(*units.shape[:2], len(choices))
    for unit in units.split(1, -1):
        level = unit * (1 / choices)
        errors += (level - level.clamp(-8, 7).round()).square()
    best = choices[(errors * choices.square()).argmin(-1)]
    return (units * (1 / best[..., None])).clamp(-8, 7).round().flatten(1) + 8, scale, best


def _int8(values: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
    scale = largest / torch.full_like(largest, 127)
    return (values * (1 / scale)).clamp(-127, 127).round(), scale


class _Feedback:
    def __init__(self, inputs: Tensor, outputs: int) -> None:
        self.inputs, self.misses = inputs, inputs.new_zeros(len(inputs), outputs, 1)

    def steer(self, values: Tensor, largest: Tensor, format: str) -> Tensor:
        """The next group, as it is before it is rounded."""
        rest, steered = self.inputs.double(), values
        gains = torch.linalg.solve(
            rest @ rest.T + torch.eye(len(rest), device=rest.device), rest[:, :32]
        ).float()
        for miss, gain in zip(self.misses, gains, strict=True):
            steered = steered - miss * gain
        steered = steered.where(steered.isfinite(), values)
        if format == "rotated_int8_v1":
            rounded = torch.mul(*_int8(steered, largest))
        else:
            levels, scale, multiplier = _int4(steered, largest)
            rounded = (levels - 8) * multiplier * scale
        for error, column in zip((rounded - values).split(1, 1), self.inputs.T, strict=False):
            self.misses += error * column[:, None, None]
        self.inputs = self.inputs[:, 32:]
        return steered


def _span(values: Tensor, format: str, feedback: _Feedback | None) -> list[Tensor]:
    finite = values.isfinite().all(1, keepdim=True)
    values = values.where(finite, 0)
    largest = values.abs().amax(1, keepdim=True).clamp(min=_TINY)
    if feedback:
        values = torch.cat([feedback.steer(group, largest, format) for group in values.split(32, 1)], 1)

    def poisoned(scale: Tensor) -> Tensor:
        return scale.view(torch.int32).where(finite, 0x7FC00000)

    if format == "rotated_int8_v1":
        levels, scale = _int8(values, largest)
        return [poisoned(scale), _words(levels + 128, 8)]
    if format == "rotated_int4_v1":
        levels, scale, multipliers = _int4(values, largest)
        codes = functional.pad(multipliers.int() + 15, (0, 12 - multipliers.shape[1])).unflatten(1, (2, 6))
        header = (codes << 5 * torch.arange(6, device=values.device)).sum(2).int()
        return [header[:, :1], header[:, 1:] | poisoned(scale), _words(levels, 4)]
    low, high, steps = (
        values.amin(1, keepdim=True),
        values.amax(1, keepdim=True),
        torch.full_like(largest, 15),
    )
    scale = (high / steps - low / steps).clamp(min=_TINY)
    return [
        poisoned(scale),
        (low + 0).view(torch.int32),
        _words(((values - low) / scale).clamp(0, 15).round(), 4),
    ]


def _quantize(weight: Tensor, format: str, input_scales: Tensor | None, feedback: _Feedback | None) -> Tensor:
    rows = weight.float() if input_scales is None else weight.float() / input_scales.float()
    rows = _rotate(functional.pad(rows, (0, 0, 0, -len(rows) % 16)), format)
    spans = rows.split(_FORMATS[format][0], 1) if rows.shape[1] else ()
    return _panels([words for span in spans for words in _span(span, format, feedback)], rows)


def quantize_weight(weight: Tensor, format: str, input_scales: Tensor | None = None) -> Tensor:
    return _quantize(weight, format, input_scales, None)


def quantize_with_feedback(
    weight: Tensor, format: str, typical: Tensor, input_scales: Tensor | None = None
) -> Tensor:
    inputs = _rotate(
        typical.float() if input_scales is None else typical.float() * input_scales.float(), format
    )
    return _quantize(weight, format, input_scales, _Feedback(inputs, len(weight) + -len(weight) % 16))


def pack_levels(levels: Tensor, scales: Tensor, minimums: Tensor, format: str) -> Tensor:
    more = -len(levels) % 16
    levels = functional.pad(levels, (0, -levels.shape[1] % 32, 0, more))
    headers = functional.pad(torch.stack([scales, minimums]).float(), (0, 0, 0, more)).view(torch.int32)
    spans = levels.split(_FORMATS[format][0], 1) if levels.shape[1] else ()
    return _panels([w for i, span in enumerate(spans) for w in (headers[..., i].T, _words(span, 4))], levels)


def _halves_as_words(halves: Tensor) -> Tensor:
    """Rows of 2-byte numbers, which a panel holds 16 at a time, as the words that `_panels` takes."""
    panels, count = len(halves) // 16, halves.shape[1] // 2
    laid_out = halves.reshape(panels, 16, count, 2).transpose(1, 2).reshape(-1).clone().view(torch.int32)
    return laid_out.view(panels, count // 2, 16).mT.reshape(len(halves), count // 2)


def _halves_of(words: Tensor) -> Tensor:
    """The float16 numbers that `_halves_as_words` laid out."""
    panels, count = len(words) // 16, words.shape[1]
    halves = words.reshape(panels, 16, count).mT.reshape(-1).clone().view(torch.float16)
    return halves.view(panels, 2 * count, 16).mT.reshape(len(words), 2 * count).float()


def _as_words(own: Tensor) -> Tensor:
    return own.reshape(-1).clone().view(torch.int32).view(len(own), own.shape[1] // 4)


def _gguf_span(blocks: Tensor, format: str) -> tuple[list[Tensor], Tensor]:
    """The header's words and the levels."""
    _, words, _, bits = _FORMATS[format]
    first = blocks[:, 0]
    if format == "gguf_int6_k_v1":
        low, high = first[:, :128].unflatten(1, (2, 64)), first[:, 128:192].unflatten(1, (2, 32))
        header = [_as_words(first[:, 192:208]), _halves_as_words(functional.pad(first[:, 208:], (0, 2)))]
        return header, _fields(low, 4, 2).flatten(1) | _fields(high, 2, 2).flatten(1) << 4
    if format.endswith("k_v1"):
        low, high = _fields(first[:, -128:].unflatten(1, (4, 32)), 4, 2), _fields(first[:, 16:48], 1, 1)
        header = [_halves_as_words(first[:, :4]), _as_words(first[:, 4:16])]
    else:
        low, high = _fields(blocks[..., -16:], 4, 2), _fields(blocks[..., -20:-16], 1, 3)
        terms = blocks[..., : words // 2].flatten(1)
        terms = functional.pad(terms, (0, 4 * words - terms.shape[1]))
        header = [_as_words(terms) if format == "gguf_mxfp4_v1" else _halves_as_words(terms)]
    return header, low.flatten(1) | high.flatten(1) << 4 if bits == 5 else low.flatten(1)


def pack_blocks(blocks: Tensor, format: str) -> Tensor:
    blocks = torch.cat([blocks[..., :2], blocks[..., 2:] ^ 128], 2) if format == _Q8_0 else blocks
    blocks, words = functional.pad(blocks, (0, 0, 0, 0, 0, -len(blocks) % 16)), []
    if format == _Q8_0:
        panels, count = blocks.unflatten(0, (len(blocks) // 16, 16)).transpose(1, 2), blocks.shape[1]
        levels = panels[..., 2:].unflatten(3, (4, 8)).permute(0, 1, 4, 2, 3)
        return torch.cat([levels.flatten(2), panels[..., :2].flatten(2)], 2).view(len(panels), 34 * count, 16)
    for own in blocks.split(1 if format.endswith("k_v1") else 8, 1) if blocks.shape[1] else ():
        header, levels = _gguf_span(own, format)
        words += [*header, _words(levels, _FORMATS[format][3])]
    return _panels(words, blocks)


def _gguf_values(header: Tensor, levels: Tensor, format: str) -> Tensor:
    inputs = torch.arange(levels.shape[1], device=levels.device)
    groups = inputs // 32
    if format.endswith("0_v1"):
        return _halves_of(header)[:, groups] * (levels - (1 << _FORMATS[format][3] - 1))
    if format == "gguf_int5_1_v1":
        return _halves_of(header)[:, 2 * groups] * levels + _halves_of(header)[:, 2 * groups + 1]
    if format == "gguf_int6_k_v1":
        codes = (_bytes(header).flatten(1)[:, inputs // 16] ^ 128) - 128
        return _halves_of(header[:, 4:])[:, :1] * codes * (levels - 32)
    if format == "gguf_mxfp4_v1":
        values = torch.tensor([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], device=levels.device)
        return (_bytes(header).flatten(1)[:, groups] - 128.0).exp2() * values[levels]
    own, high = header[:, 1:3, None] >> groups % 4 * 8, header[:, 3:] >> groups % 4 * 8
    codes = (own & 63).where(groups < 4, torch.stack([high, high >> 4], 1) & 15 | own >> 2 & 48)
    scales, minimums = (_halves_of(header[:, :1])[..., None] * codes).unbind(1)
    return scales * levels - minimums


def _q8_0_rows(packed: Tensor) -> Tensor:
    panels, count = len(packed), packed.shape[1] // 34
    groups = packed.reshape(panels, count, 34 * 16)
    scales = groups[..., 512:].reshape(-1).clone().view(torch.float16).view(panels, count, 16, 1)
    levels = groups[..., :512].unflatten(2, (8, 16, 4)).permute(0, 1, 3, 4, 2).flatten(3)
    return ((levels - 128.0) * scales.float()).transpose(1, 2).reshape(16 * panels, 32 * count)


def _stored_rows(packed: Tensor, outputs: int, format: str) -> Tensor:
    """Still rotated, scaled and padded."""
    if format == _Q8_0:
        return _q8_0_rows(packed)[:outputs]
    span, header, _, bits = _FORMATS[format]
    panels, count = len(packed), packed.shape[1] // 4
    words = (
        packed.reshape(-1).clone().view(torch.int32).view(panels, count, 16).mT.reshape(16 * panels, count)
    )
    values = [packed.new_empty(len(words), 0, dtype=torch.float32)]
    for own in words.split(header + span * bits // 32, 1) if count else ():
        levels = _levels(own[:, header:], bits)
        first, last = own[:, :1].view(torch.float32), own[:, header - 1 : header]
        if format == "rotated_int8_v1":
            values.append((levels - 128) * first)
        elif format == "rotated_int4_v1":
            groups = torch.arange(levels.shape[1], device=own.device) // 32
            multipliers = (own[:, groups // 6] >> groups % 6 * 5 & 31) - 15
            values.append((levels - 8) * multipliers * (last & _SCALE_MASK).view(torch.float32))
        elif format.startswith("gguf"):
            values.append(_gguf_values(own[:, :header], levels, format))
        else:
            values.append(first * levels + last.view(torch.float32))
    return torch.cat(values, 1)[:outputs]


def _rounded_to_8_bits(x: Tensor, format: str) -> Tensor:
    rotated, parts = format.startswith("rotated"), []
    for span in x.split(256 if rotated else 32, -1):
        sizes = torch.cat([span, span[..., ::2] + span[..., 1::2]], -1) if rotated else span
        largest = sizes.abs().amax(-1, keepdim=True).clamp(min=_TINY)
        most = torch.full_like(largest, 127)
        parts.append((span * (most / largest)).round() * (largest / most))
    return torch.cat(parts, -1)


def quantized_linear(
    x: Tensor,
    weight: Tensor,
    out_features: int,
    format: str,
    input_scales: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    def prepared(dtype: torch.dtype) -> Tensor:
        return _rotate(x.to(dtype) if input_scales is None else x.to(dtype) * input_scales.to(dtype), format)

    rows = prepared(torch.promote_types(x.dtype, torch.float32))
    if rows.numel() and format != _Q8_0:
        rows = rows + (_rounded_to_8_bits(prepared(torch.float32), format) - rows).detach()
    y = rows @ _stored_rows(weight, out_features, format).to(rows.dtype).T
    return (y if bias is None else y + bias).to(x.dtype)


def quantized_embedding(
    ids: Tensor,
    weight: Tensor,
    num_embeddings: int,
    embedding_dim: int,
    format: str,
    input_scales: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    rows = _rotate(_stored_rows(weight, num_embeddings, format)[ids.long().flatten()], format)[
        :, :embedding_dim
    ]
    rows = rows if input_scales is None else rows * input_scales.float()
    return rows.to(dtype or torch.float32).reshape(*ids.shape, embedding_dim)


def describe_format(format: str, inputs: int) -> tuple[int, int, int]:
    if format in ("int8", _Q8_0):
        return 8, 32, 34 * -(-inputs // 32) + -inputs % 32 * (format == "int8")
    if format not in _FORMATS:
        return {"float32": 32, "bfloat16": 16, "float16": 16}[format], 16, inputs
    span, header_words, multiple, bits = _FORMATS[format]
    padded = inputs + -inputs % multiple
    return bits, span, padded * bits // 8 + 4 * header_words * -(-padded // span)
