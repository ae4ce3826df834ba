"""DTensor's rule, on two ranks."""

import sys

import pytest

from support import run

MANIFEST = """
namespace: sharded
ops:
  - func: soft(Tensor x, Tensor? w=None, int[] copies=[1]) -> Tensor
    tensors: {x: "float32[..., D]", w: "float32[D]", return: "float32[..., D * copies[0]]"}
    reference: ref.py:soft
    backward: {x: "soft_backward(grad, x)"}
    vmap: one_call
  - func: soft_backward(Tensor grad, Tensor x) -> Tensor
    tensors: {"grad, x, return": "float32[..., D]"}
    reference: ref.py:soft_backward
    vmap: one_call
  - func: look(Tensor x, *, Tensor table) -> Tensor
    tensors: {"x, return": "float32[N]", table: "float32[K]"}
    reference: ref.py:look
    out: true
  - func: centre(Tensor x) -> (Tensor y, Tensor mean)
    tensors: {"x, y": "float32[N, D]", mean: "float32[D]"}
    reference: ref.py:centre
  - func: soft_(Tensor(a!) x) -> ()
    tensors: {x: "float32[..., D]"}
    reference: ref.py:soft_
    vmap: one_call
"""
REFERENCE = """
def soft(x, w=None, copies=(1,)): return (x if w is None else x * w).softmax(-1).tile(copies[0])
def soft_backward(grad, x): return (y := soft(x)) * (grad - (grad * y).sum(-1, keepdim=True))
def look(x, *, table): return x + table.sum()
def centre(x): return x - x.mean(0), x.mean(0)
def soft_(x): x.copy_(soft(x))
"""
PROGRAM = """
import sys, pytest, torch, ferrule
rank, folder = int(sys.argv[1]), sys.argv[2]
if rank: import torch.distributed.tensor  # before the library, and on the other rank after it
lib = ferrule.load(folder)
from torch.distributed.tensor import Partial, DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
mesh, same = init_device_mesh("cpu", (2,)), torch.testing.assert_close
torch.manual_seed(0)
writes = torch.__version__ >= "2.11"  # before, DTensor raises for an operator with no result
x, w = torch.randn(5, 4, 6), torch.randn(6)
def on(t, place): return distribute_tensor(t.clone(), mesh, [place])
for place in (Replicate(), Shard(0), Shard(1), Shard(2)):
    for copies in (1, 2):
        y = lib.soft(on(x, place), on(w, Shard(0)), [copies])
        same(y.full_tensor(), lib.soft(x, w, [copies]))
        assert y.shape[2] == 6 * copies and (y.placements == (place,)) == (place != Shard(2)), (place, y.placements)
    own, plain = on(x, place).requires_grad_(), x.clone().requires_grad_()
    lib.soft(own).square().sum().full_tensor().backward(), lib.soft(plain).square().sum().backward()
    same(own.grad.full_tensor(), plain.grad)
    if not writes: continue
    if place == Shard(2):
        with pytest.raises(RuntimeError, match="a DTensor that it writes"): lib.soft_(on(x, place))
    else:
        lib.soft_(own := on(x, place))
        same(own.full_tensor(), lib.soft(x))
same([t.full_tensor() for t in lib.centre(on(x[0], Shard(0)))], list(lib.centre(x[0])))
same(lib.soft(DTensor.from_local(x / 2, mesh, [Partial()])).full_tensor(), lib.soft(x))
whole = lambda t: on(t, Replicate())
same(lib.look(on(w, Shard(0)), table=whole(w)).full_tensor(), w + w.sum())
same(lib.look(whole(w), table=whole(w), out=whole(w * 0)).full_tensor(), w + w.sum())
with pytest.raises(RuntimeError, match="only by keyword"): lib.look(whole(w), table=on(w, Shard(0)))
with pytest.raises(RuntimeError, match="must have the sizes"): lib.look(whole(w), table=whole(w), out=whole(w[:0]))
for mode in (torch.enable_grad, torch.inference_mode) if writes else ():
    loss = (whole(w).requires_grad_() * (own := whole(w))).sum()
    with mode(): lib.soft_(own)
    with pytest.raises(RuntimeError, match="modified by an inplace"): loss.backward()
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_replicas_and_shards(tmp_path):
    for name, text in {"ops.yaml": MANIFEST, "ref.py": REFERENCE, "rank.py": PROGRAM}.items():
        (tmp_path / name).write_text(text)
    both = '"$0" rank.py 1 "$1" & "$0" rank.py 0 "$1" && wait $!'
    run("bash", "-c", both, sys.executable, tmp_path, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")
