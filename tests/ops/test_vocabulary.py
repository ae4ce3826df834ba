import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ferrule
from numerics import assert_refused, untouched
from support import GraphLog, compiled

mask_ids = ferrule.ops.get_masked_input_and_mask
SHARD = (100, 200, 28, 300, 304)
INTEGERS = [torch.int64, torch.int32]


def check(ids, shard, function=mask_ids):
    start, end, padding, added_start, added_end = shard
    wanted = [
        v - start
        if start <= v < end
        else v - added_start + end - start + padding
        if added_start <= v < added_end
        else None
        for v in ids.flatten().tolist()
    ]
    with untouched(ids):
        rows, mask = function(ids, *shard)
    assert (rows.dtype, mask.dtype, rows.shape, mask.shape) == (ids.dtype, torch.bool, ids.shape, ids.shape)
    assert rows.flatten().tolist() == [row or 0 for row in wanted]
    assert mask.view(torch.uint8).flatten().tolist() == [row is None for row in wanted]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_the_example(tier, dtype):
    rows, mask = mask_ids(torch.tensor([99, 100, 199, 200, 300, 303, 304, -1], dtype=dtype), *SHARD)
    assert rows.tolist() == [0, 0, 99, 0, 128, 131, 0, 0] and mask.tolist() == [1, 0, 0, 1, 0, 0, 1, 1]


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_every_count_and_strides(tier, dtype):
    for count in range(70):
        check(torch.randint(90, 310, (count,), dtype=dtype), SHARD)
    ids = torch.randint(90, 310, (5, 6, 7), dtype=dtype)
    for view in (ids.permute(2, 0, 1), ids[:, ::2, 1:], ids[:1].expand(3, 6, 7), ids[:, :0]):
        check(view, SHARD)


EDGES = st.builds(
    int.__add__, st.sampled_from([3, 2**24, 2**31, 2**32, 2**53, 2**63 - 4]), st.integers(-3, 3)
)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@given(st.lists(EDGES, min_size=4, max_size=4).map(sorted), st.integers(0, 3))
def test_exact_at_the_edges_of_the_ranges_and_the_dtype(dtype, bounds, padding):
    limits, shard = torch.iinfo(dtype), (*bounds[:2], padding, *bounds[2:])
    near = [sign * bound + step for bound in (*bounds, limits.max) for sign in (1, -1) for step in (-1, 0, 1)]
    ids = torch.tensor([v for v in near if limits.min <= v <= limits.max], dtype=dtype)
    if bounds[2] < bounds[3] and bounds[1] - bounds[0] + padding + bounds[3] - bounds[2] - 1 > limits.max:
        with pytest.raises(RuntimeError, match="FirstAddedRow|overflow"):
            mask_ids(ids, *shard)
    else:
        check(ids, shard)


@pytest.mark.parametrize("count", [1, 3])
def test_threads(tier, threads, count):
    threads(count)
    check(torch.randint(90, 310, (50_001,)), SHARD)


@pytest.mark.parametrize(
    ("ids", "shard", "words"),
    [
        (torch.tensor(1), SHARD, "len(Shape) > 0"),
        (torch.ones(2), SHARD, "input must have dtype"),
        (torch.ones(2).short(), SHARD, "input must have dtype"),
        (torch.ones(2).int(), (0, 1, -1, 2, 3), "num_org_vocab_padding >= 0"),
        *(
            (torch.ones(2).int(), shard, "0 <= org_vocab_start_index <=")
            for shard in ((-1, 1, 0, 2, 3), (2, 1, 0, 2, 3), (0, 3, 0, 2, 4), (0, 1, 0, 3, 2))
        ),
    ],
)
def test_refusals(ids, shard, words):
    assert_refused(lambda ids: mask_ids(ids, *shard), {"ids": ids}, words)


def test_compiled_with_one_graph_for_all_shards():
    log = GraphLog()
    for backend in (log, "inductor"):
        function = compiled(lambda *arguments: mask_ids(*arguments), backend)
        for count, shard in ((40, SHARD), (77, (150, 170, 5, 250, 290))):
            check(torch.randint(90, 310, (count,)), shard, function)
    assert len(log.graphs) == 1
