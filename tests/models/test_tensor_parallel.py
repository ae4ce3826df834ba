import os
import subprocess
import sys

import pytest

from ferrule.models.parallel import _head_spans
from support import ROOT


@pytest.mark.slow
def test_two_ranks_give_the_single_processs_tokens(tmp_path):
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    done = subprocess.run(
        [sys.executable, *launch, ROOT / "tests/helpers/ranks.py", tmp_path],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0 and done.stdout.count("agrees") == 2, done.stderr


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (8, 1), (14, 2), (12, 12), (32, 8)])
def test_every_head_has_one_rank_with_its_kv_head(heads, kv_heads):
    for ranks in range(1, heads + 1):
        spans = _head_spans(heads, kv_heads, ranks)
        assert len(spans) == ranks and [head for own, _ in spans for head in own] == list(range(heads))
        for own, keys in spans:
            assert own and sorted({head * kv_heads // heads for head in own}) == list(keys)
