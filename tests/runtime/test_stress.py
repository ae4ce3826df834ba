import ctypes
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ferrule


class HeapInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t) for name in ("arena", "a", "b", "c", "mapped", "d", "e", "in_use", "f", "g")
    )


def heap_growth(function, calls):
    """In bytes that malloc has handed out, which unlike the resident size does not hide small leaks."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = HeapInfo
    used = []
    for count in (1000, calls):
        for _ in range(count):
            function()
        gc.collect()
        used.append(mallinfo().in_use + mallinfo().mapped)
    return used[1] - used[0]


@pytest.mark.slow
def test_a_million_calls_leak_nothing(zoo):
    x, strided, out = torch.ones(2, 2), torch.ones(2, 2).T, torch.empty(0)

    def five_calls():
        zoo.echo_tensors(x, [x, None], strided)
        zoo.measure("text", ["a"], [[1]], [1], "more")  # none returns a string: PyTorch itself leaks those
        zoo.views_seen(x, 1, x[0], x[0, 0])
        zoo.mul(x, strided, out=out.resize_(0))
        zoo.twice_traced(x)

    assert heap_growth(five_calls, 200_000) < 100_000


@pytest.mark.slow
def test_a_hundred_thousand_refusals_leak_nothing(zoo):
    x, wrong, count = torch.ones(2, 2).T, torch.ones(2, dtype=torch.int8), 0
    calls = [
        lambda: zoo.mul(x, wrong),
        lambda: zoo.echo(s="\0", os="later", ol=[1]),
        lambda: zoo.forgetful(x),
        lambda: zoo.twice_traced(wrong),
    ]

    def four_refusals():
        nonlocal count
        for call in calls:
            try:
                call()
            except RuntimeError:
                count += 1

    assert heap_growth(four_refusals, 25_000) < 100_000 and count == 104_000


def test_eight_threads_with_hooks_and_reloads(project):
    library = project.load()
    project.edit("kernel.c", "FACTOR 2", "FACTOR 3")
    versions, stop = [ferrule.build(project.folder), library.__file__.rpartition("/")[0]], threading.Event()
    q, k = torch.randn(1, 2, 4, 32), torch.randn(1, 300, 2, 32)
    expected = ferrule.ops.attention(q, k, k, 298)

    def work(number):
        x, factors = torch.full((50,), number + 1.0), set()
        while not stop.is_set():
            (factor,) = (library.scale(x) / x).unique().tolist()
            factors.add(factor)
            torch.testing.assert_close(ferrule.ops.attention(q, k, k, 298), expected)
        return factors

    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(work, number) for number in range(8)]
        try:
            for turn in range(60):
                with (
                    ferrule.add_hook(lambda call: None, lambda call: None),
                    ferrule.profile(),
                    ferrule.detect_nonfinite(),
                ):
                    ferrule.load(versions[turn % 2])
                    stop.wait(0.01)
        finally:
            stop.set()
    assert set().union(*(future.result() for future in futures)) == {2, 3}


def test_a_forked_data_loader_worker(zoo):
    keys = torch.randn(1, 2000, 2, 64)
    queries = list(torch.randn(4, 1, 1, 4, 64))

    def attend(query):
        return zoo.twice(ferrule.ops.attention(query, keys, keys, 1999))

    expected = [attend(query) for query in queries]
    with ferrule.profile(), ferrule.add_hook(lambda call: None):
        loader = torch.utils.data.DataLoader(
            queries,
            batch_size=None,
            collate_fn=attend,
            num_workers=2,
            multiprocessing_context="fork",
            timeout=120,
        )
        torch.testing.assert_close(list(loader), expected)
