import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ferrule import ops
from support import raises


class Packed:
    """Sequences with their rows scattered over pages, whose other rows are NaN."""

    def __init__(self, lengths, size, heads=(6, 2, 32), dtype=torch.float32):
        query_heads, kv_heads, width = heads
        self.queries = [torch.randn(n, query_heads, width) for n in lengths]
        self.rows = [torch.randn(2, n, kv_heads, width).to(dtype) for n in lengths]
        most = -(-max(lengths) // size)
        self.tables = torch.randperm(len(lengths) * most).view(-1, most)
        self.pages = torch.full(
            (2, self.tables.numel(), kv_heads, size, width), torch.nan, dtype=dtype
        ).transpose(2, 3)
        for half in range(2):
            rows = torch.cat([rows[half] for rows in self.rows])
            ops.update_pages(rows, self.pages[half], self.tables, *self.places([range(n) for n in lengths]))

    def places(self, spans):
        return torch.tensor([(b, i) for b, span in enumerate(spans) for i in span]).T

    def query(self, spans):
        return torch.cat(
            [query[span.start : span.stop] for query, span in zip(self.queries, spans, strict=True)]
        )

    def attend(self, spans, **options):
        return ops.paged_attention(
            self.query(spans), *self.pages, self.tables, *self.places(spans), **options
        )

    def exact(self, spans, window=None):
        parts = []
        for query, rows, span in zip(self.queries, self.rows, spans, strict=True):
            ages = torch.tensor(span)[:, None] - torch.arange(len(query))
            q, k, v = (t.double().transpose(0, 1) for t in (query[span.start : span.stop], *rows))
            mask = (ages >= 0) & (ages < (window or len(query)))
            parts.append(
                torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(
                    0, 1
                )
            )
        return torch.cat(parts)


@given(
    sequences=st.lists(
        st.tuples(st.integers(0, 400), st.sampled_from([1, 1, 2, 5, 40, 140])), min_size=1, max_size=4
    ),
    size=st.sampled_from([1, 5, 16, 128]),
    heads=st.sampled_from([(6, 2, 32), (4, 4, 64), (5, 1, 20)]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    window=st.none() | st.integers(1, 200),
)
def test_packed_queries_of_any_lengths_match_float64(sequences, size, heads, dtype, window):
    spans = [range(past, past + count) for past, count in sequences]
    packed = Packed([span.stop for span in spans], size, heads, dtype)
    torch.testing.assert_close(
        packed.attend(spans, window=window).double(), packed.exact(spans, window), rtol=0, atol=1e-5
    )


@pytest.mark.parametrize("size", [7, 64])
@pytest.mark.parametrize("count", [1, 3, 50])
def test_int8_pages_give_the_contiguous_kernels_bits(tier, size, count):
    packed, span = Packed([333], size), range(333 - count, 333)
    paged = [ops.quantize_per_token(t) for t in (packed.query([span]), *packed.pages)]
    paged[1:] = [[part.transpose(1, 2).contiguous().transpose(1, 2) for part in parts] for parts in paged[1:]]
    whole = [[part[None] for part in paged[0]]]
    whole += [
        [part[packed.tables].flatten(1, 2).transpose(1, 2).contiguous().transpose(1, 2) for part in parts]
        for parts in paged[1:]
    ]

    def call(op, operands, *args):
        named = {
            f"{name}_{kind}": parts[i]
            for name, parts in zip("qkv", operands, strict=True)
            for i, kind in ((1, "zero_points"), (2, "scales"))
        }
        return op(*(parts[0] for parts in operands), *args, **named)

    got = call(ops.quantized_paged_attention, paged, packed.tables, *packed.places([span]))
    assert torch.equal(got, call(ops.quantized_attention, whole, span.start, None, True)[0])
    assert (got - packed.exact([span])).abs().max() < 0.02


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("prompt", [2, 9, 300])
def test_no_bit_depends_on_the_batch_or_on_where_a_prompt_is_cut(tier, threads, window, prompt):
    threads(4)
    packed, end = Packed([prompt + 6, 50], 16, dtype=torch.float16), prompt + 6
    query, (key, value) = (
        packed.queries[0][None],
        packed.rows[0][:, None].transpose(2, 3).contiguous().transpose(2, 3),
    )
    alone = [
        ops.attention(query[:, a:b], key, value, a, None, True, window=window)[0]
        for a, b in [(0, prompt), *((i, i + 1) for i in range(prompt, end))]
    ]
    for cut in sorted({1, prompt // 2, prompt - 1, prompt, end - 2}):
        parts = [
            packed.attend([span, range(40, 50)], window=window, prompt_lengths=torch.tensor([prompt, 45]))[
                : len(span)
            ]
            for span in (range(cut), range(cut, end))
        ]
        assert torch.equal(torch.cat(parts), torch.cat(alone)), cut


def test_places_outside_the_pages_are_refused_before_anything_is_written():
    pages, one = torch.zeros(3, 4, 1, 8), torch.ones(2, 1, 8)
    for table, sequence, position, words in [
        (3, 0, 1, "block_tables < P"),
        (0, 1, 1, "sequences < B"),
        (0, 0, 8, "positions < M"),
    ]:
        places = torch.tensor([[0, table]]), torch.tensor([0, sequence]), torch.tensor([0, position])
        with raises(words):
            ops.update_pages(one, pages, *places)
        with raises(words):
            ops.paged_attention(one, pages, pages, *places)
    assert not pages.any()
