"""State behind a handle."""

import copy
import gc
import importlib.util
import pickle
import subprocess
import sys
import threading

import pytest
import torch

import ferrule
from support import compiled, ferrulec, inline, raises

MANIFEST = """
ops:
  - func: push(Tensor(a!) queue, Tensor x) -> ()
    tensors: {queue: handle, x: "float32[]"}
    dispatch: {CPU: push}
  - func: pop(Tensor(a!) queue) -> Tensor
    tensors: {queue: handle, return: "float32[]"}
    dispatch: {CPU: pop}
  - func: alive() -> Tensor
    tensors: {return: "int64[]"}
    dispatch: {CompositeExplicitAutograd: alive}
  - func: other_kind(Tensor(a!) queue) -> ()
    tensors: {queue: handle}
    dispatch: {CPU: other_kind}
  - func: undeclared(Tensor queue) -> ()
    tensors: {queue: "int64[]"}
    dispatch: {CPU: undeclared}
  - func: keep_until(Tensor(a!) queue, Tensor(b!) flag) -> ()
    tensors: {queue: handle, flag: "int32[]"}
    dispatch: {CPU: keep_until}
"""
SOURCE = """
typedef struct { float items[64]; int first, end; } queue;
static _Atomic int count;
static fr_status start(fr_context *ctx, void *memory) { count++; return FR_OK; }
static void finish(void *memory) { count--; }
static const fr_state QUEUE = {sizeof(queue), start, false, finish}, OTHER = {8};

fr_status push(fr_context *ctx, const NS_push_args *a) {
    queue *q = fr_handle_state(ctx, &a->queue, &QUEUE);
    if (!q) return FR_ERROR;
    q->items[q->end++ % 64] = *(float *)a->x.data;
    return FR_OK;
}
fr_status pop(fr_context *ctx, const NS_pop_args *a) {
    queue *q = fr_handle_state(ctx, &a->queue, &QUEUE);
    if (!q || q != fr_handle_state(ctx, &a->queue, &QUEUE)) return FR_ERROR;
    *(float *)a->out.data = q->first == q->end ? -1 : q->items[q->first++ % 64];
    return FR_OK;
}
fr_status alive(fr_context *ctx, const NS_alive_args *a) { *(int64_t *)a->out.data = count; return FR_OK; }
fr_status other_kind(fr_context *ctx, const NS_other_kind_args *a) {
    return fr_handle_state(ctx, &a->queue, &OTHER) ? FR_OK : FR_ERROR;
}
fr_status undeclared(fr_context *ctx, const NS_undeclared_args *a) {
    return fr_handle_state(ctx, &a->queue, &QUEUE) ? FR_OK : FR_ERROR;
}
fr_status keep_until(fr_context *ctx, const NS_keep_until_args *a) {
    if (!fr_handle_state(ctx, &a->queue, &QUEUE)) return FR_ERROR;
    _Atomic int *flag = a->flag.data;
    for (*flag = 1; *flag == 1;) {}
    return FR_OK;
}
"""


@pytest.fixture(scope="module")
def lib():
    return inline(MANIFEST, SOURCE)


def number(value):
    return torch.tensor(float(value))


def test_each_handle_has_its_own_state_for_as_long_as_its_memory(lib):
    gc.collect()
    before, first = lib.alive(), ferrule.new_handle()
    with torch.inference_mode():
        second = ferrule.new_handle()
    lib.push(first, number(1))
    lib.push(second, number(2))
    assert (lib.pop(second), lib.pop(second), lib.alive()) == (2, -1, before + 2)
    view, clone = first.detach(), second.clone()
    del first, second
    assert (lib.pop(view), lib.alive()) == (1, before + 1)
    with raises("queue is not a live handle"):
        lib.pop(clone)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_calls_are_neither_dropped_nor_merged_nor_reordered(lib, backend):
    def work(queue, x):
        slow = x.expand(100).cumsum(0)[-1]
        lib.push(queue, slow)
        for value in (x, x, x + 1, x + 2):
            lib.push(queue, value)
        lib.pop(queue)
        first, second, third = lib.pop(queue), lib.pop(queue), lib.pop(queue)
        lib.push(queue, third * 2)
        return torch.stack([third, second, first])

    queue = ferrule.new_handle()
    assert compiled(work, backend)(queue, number(3)).tolist() == [4, 3, 3]
    assert [lib.pop(queue) for _ in range(3)] == [5, 8, -1]


def test_a_handle_that_a_module_keeps_or_a_compiled_function_makes(lib):
    class Delay(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.queue = ferrule.new_handle()

        def forward(self, x):
            earlier = lib.pop(self.queue)
            lib.push(self.queue, x.sum())
            return x * 0 + earlier

    def fresh(x):
        queue = ferrule.new_handle()
        lib.push(queue, x)
        return lib.pop(queue) + lib.pop(queue)

    models = [compiled(Delay(), "aot_eager")]
    if importlib.util.find_spec("transformers"):  # which Python 3.10 lacks
        models.append(ferrule.accelerate(Delay().eval()))
    for model in models:
        with torch.no_grad():
            assert [model(torch.full((1, 1), float(i))).item() for i in range(4)] == [-1, 0, 1, 2]
    function = compiled(fresh, "aot_eager", fullgraph=False)
    assert [function(number(i)) for i in (5, 7)] == [4, 6]
    for duplicate in (copy.deepcopy, pickle.dumps):
        with raises("give the copy a new_handle()", TypeError):
            duplicate(Delay().queue)


def test_misuse_is_refused(lib):
    queue = ferrule.new_handle()
    lib.pop(queue)
    for words, call in {
        "queue is not a live handle": lambda: lib.pop(torch.tensor(0)),
        "queue holds another kind of state": lambda: lib.other_kind(queue),
        "an argument with the pattern `handle`": lambda: lib.undeclared(queue),
        "int64": lambda: lib.pop(number(1)),
    }.items():
        with raises(words):
            call()


def test_a_handle_serves_one_call_at_a_time(lib):
    queue, flag = ferrule.new_handle(), torch.zeros((), dtype=torch.int32)
    thread = threading.Thread(target=lib.keep_until, args=(queue, flag))
    thread.start()
    while thread.is_alive() and not flag:
        pass
    try:
        with raises("queue is in use by another call"):
            lib.pop(queue)
    finally:
        flag.fill_(2)
        thread.join()
    assert lib.pop(queue) == -1


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("func: f(Tensor h) -> (), tensors: {h: handle}", "`Tensor(a!) h`"),
        ("func: f() -> Tensor, tensors: {return: handle}", "a handle is an argument"),
        ("func: f(Tensor(a!) h) -> (), tensors: {h: handle}, reference: 'r.py:f'", "can have no `reference`"),
    ],
)
def test_a_manifest_that_would_lose_the_state_is_refused(entry, words, tmp_path):
    (tmp_path / "r.py").write_text("def f(h): pass")
    (tmp_path / "ops.yaml").write_text(f"namespace: n\nops: [{{{entry}}}]")
    assert words in ferrulec(tmp_path / "ops.yaml", "--check", check=False).stderr


@pytest.mark.slow
def test_the_checker_and_a_bundle_take_handles(tmp_path):
    (tmp_path / "k.c").write_text('#include "NS.h"\n' + SOURCE[: SOURCE.index("fr_status alive")])
    (tmp_path / "ops.yaml").write_text(
        "namespace: NS\nsources: [k.c]" + MANIFEST[: MANIFEST.index("  - func: alive")]
    )
    use = "import queues as q, torch; h = q.new_handle(); q.push(h, torch.tensor(3.)); assert q.pop(h) == 3"
    for command in (
        ["-m", "ferrule", "check", "ops.yaml"],
        ["-m", "ferrule", "build", "ops.yaml", "--bundle", "-o", "queues"],
        ["-c", use],
    ):
        done = subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
