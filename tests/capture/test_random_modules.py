"""Random code with views, writes, aliases and branches, called again with other sizes, strides and values."""

import copy
import random

import torch
from torch import nn

from programs import Function, both, ran_in_c, seeds

# `a` and `b` are earlier tensors, and `n` is from 0 to 2.
VIEWS = """a.transpose(0, -1); a[n % 2 :]; a[:n + 1]; a[..., ::2]; a[..., -1:]; a[-1][None]; a.unsqueeze(n % 2); a.detach()
a.flatten(); a.reshape(-1, a.shape[-1]); a.reshape(a.shape[0], -1); a.contiguous(); a.float(); a.data; a.squeeze(0)[None]
a.chunk(2)[-1]; a.unbind(-1)[0][None]; a.expand(2, *a.shape); a.movedim(0, -1); a.ravel(); a.view_as(a); a.split(2)[0]
a[None, None].contiguous(memory_format=torch.channels_last) if a.ndim == 2 else a; a.to(memory_format=torch.contiguous_format)"""
VALUES = """a * 2; a + b.mean(); a.clone(); a.sin(); a - a.amax(-1, keepdim=True); torch.cat([a, -a], n % a.ndim)
a.softmax(-1); a.cumsum(0); torch.zeros(2, 3); torch.ones_like(a); a.new_ones(a.shape[0], 2); a.repeat(*[1] * a.ndim)
a.sum(0, keepdim=True); torch.stack([a, a], n % 2); a @ a.transpose(0, -1).contiguous() / 9 if a.ndim == 2 else +a
self.layer(a) if a.shape[-1] == 4 else a / 2; a.sort(-1).values; torch.where(a > 0, a, a / 3); self.weight; self.weight.clone()
a * (2 if a.shape[0] > 2 else 3); a * a.shape[-1]; a + 1 if a.is_contiguous() else a - 1; a.clone(memory_format=torch.contiguous_format)"""
WRITES = """a.mul_(2); a.add_(b.mean()); a.relu_(); a.zero_(); a.__setitem__(0, 7); a.__setitem__(slice(None, None, 2), n)
a.copy_(a.flip(0)); a.__setitem__((..., slice(n, None)), b.mean()); a.reshape(-1).__setitem__(0, 5); a.clamp_(-0.5, 0.5)
a.unsqueeze_(0) if n == 2 and a is not self.weight else a.neg_()"""
VIEWS, VALUES, WRITES = (text.replace("\n", "; ").split("; ") for text in (VIEWS, VALUES, WRITES))


def random_source(draw):
    names, lines = ["x", "y"], []
    for index in range(draw.randint(2, 8)):
        kind = draw.choices([VIEWS, VALUES, WRITES], [4, 3, 2 * (index > 0)])[0] if index else VALUES
        a = draw.choice(names[2:] if index and draw.random() < (0.95 if kind is WRITES else 0.8) else names)
        lines.append(
            f"a, b, n = {a}, {draw.choice(names)}, {draw.randrange(3)}; t{index} = {draw.choice(kind)}"
        )
        names += [f"t{index}"] * (kind is not WRITES)
    returned = [*draw.choices(names, k=draw.randint(0, 2)), names[-1]]
    return "\n    ".join(["def forward(self, x, y):", *lines, f"return {', '.join(returned)},"])


def random_arguments(seed):
    """The same for one seed."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def tensor():
        rows, columns = draw.choice([1, 2, 3, 5]), draw.choice([1, 2, 4, 4])
        whole = torch.randn(2 * rows, 2 * columns, generator=generator)
        return draw.choice(
            [whole[:rows, :columns].contiguous()] * 4
            + [whole[:rows, :columns].t().contiguous().t(), whole[:rows, :columns], whole[::2, ::2]]
        )

    x = tensor()
    return x, draw.choices([tensor(), x, x[:1], x.t()], [7, 1, 1, 1])[0]


def outcome(model, seed, earlier):
    """Every value, and which tensors share memory and where."""
    arguments = random_arguments(seed)
    try:
        results = model(*arguments)
    except (RuntimeError, IndexError):
        return None
    tensors = [*arguments, model.weight, *earlier, *results]
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    firsts = [tensors[storages.index(storage)] for storage in storages]
    form = [
        (
            storages.index(storage),
            tensor.storage_offset() - first.storage_offset(),
            [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1],
        )
        for tensor, first, storage in zip(tensors, firsts, storages, strict=True)
        if tensor.numel()
    ]
    earlier[:] = results
    return [tensor.clone() for tensor in tensors], form


def test_values_writes_strides_and_shared_memory_are_stocks():
    calls = replayed = 0
    for seed in seeds(250):
        draw, space = random.Random(seed), {"torch": torch}
        torch.manual_seed(seed)
        exec(source := random_source(draw), space)
        stock, fast = both(Function(space["forward"], layer=nn.Linear(4, 4), weight=torch.randn(3, 4)))
        earlier, served = ([], []), []
        for call in (draw.randrange(1 << 30) for _ in range(8)):
            before = copy.deepcopy(stock.weight)
            wanted = outcome(stock, call, earlier[0])
            if wanted is None:
                stock.weight.data = before
                continue
            got, place = outcome(fast, call, earlier[1]), f"seed {seed}, call {call}:\n{source}\n"
            assert got and got[1] == wanted[1], place
            torch.testing.assert_close(got[0], wanted[0], rtol=1e-4, atol=1e-4, msg=place.__add__)
            latest = fast.forward.captured.latest
            calls, replayed = calls + 1, replayed + (ran_in_c(fast) and latest in served)
            served.append(latest)
    assert replayed > 0.2 * calls, (replayed, calls)
