"""Overlap among many tensors. The long lists would take minutes if each pair were compared."""

import random

import pytest
import torch

from support import Project, raises

MANIFEST = """\
namespace: NS
sources: [kernel.c]
ops:
  - func: assign(Tensor(a!)[] to, Tensor[] sources) -> ()
    tensors:
      to, sources: float32[*_] strided
    dispatch: {CPU: assign_cpu}
"""
KERNEL = """\
#include "NS.h"
fr_status assign_cpu(fr_context *ctx, const NS_assign_args *a) {
    for (int64_t i = 0; i < a->to.size; i++) FR_TRY(fr_copy(ctx, a->to.data + i, a->sources.data + i));
    return FR_OK;
}
"""


@pytest.fixture(scope="module")
def assign(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("lists"), "long_lists")
    project.write("ops.yaml", MANIFEST)
    project.write("kernel.c", KERNEL)
    return project.load().assign


@pytest.mark.parametrize("dim", [0, 1], ids=["rows", "columns"])
def test_a_list_of_100000_written_tensors(assign, dim):
    to, source = torch.zeros(2, 100_000, 2).transpose(1, 1 + dim).contiguous()
    assign(to.unbind(dim), source.normal_().unbind(dim))
    assert torch.equal(to, source)


def test_overlap_is_what_sets_of_addresses_say(assign):
    draw, outcomes = random.Random(0), set()
    for _ in range(300):
        memory, row = torch.arange(6000.0), draw.choice([1, 40, 64, 100])
        before, count = memory.clone(), draw.randint(9, 24)

        def view(memory=memory, row=row):
            return memory.as_strided(
                (3, 2), (row * draw.choice([2, 2, 4]), 1), draw.randrange(draw.choice([row * 2, 4000]))
            )

        to, sources = ([view() for _ in range(count)] for _ in range(2))
        written, read = (torch.stack(views).long().flatten() for views in (to, sources))
        clash = len(written.unique()) < len(written)
        outcomes.add(clash)
        if clash:
            with raises("assign: to["):
                assign(to, sources)
        else:
            assign(to, sources)
            before[written] = read.float()
        assert torch.equal(memory, before)
    assert outcomes == {False, True}
