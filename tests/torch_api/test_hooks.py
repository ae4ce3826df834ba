import ctypes
import gc

import pytest
import torch

import ferrule
from ferrule._runtime.abi import lib
from support import python, raises, run


@pytest.fixture(autouse=True)
def _none_left_behind():
    yield
    assert not lib.fr_has_hooks()


def test_hooks_see_everything_by_name_in_order(zoo):
    seen = []

    def note(label):
        def hook(call):
            shown = {
                name: value.tolist() if isinstance(value, torch.Tensor) else value
                for name, value in (call.arguments | (call.results or {})).items()
            }
            seen.append((label, call.name, shown))

        return hook

    with ferrule.add_hook(note("a<"), note("a>")), ferrule.add_hook(after=note("b>")):
        zoo.moments(torch.tensor([1.0, 3.0]))
    zoo.moments(torch.ones(1))
    before = {"x": [1, 3], "dim": -1}
    after = before | {"mean": [2], "square": [5]}
    assert seen == [
        ("a<", "zoo::moments", before),
        ("b>", "zoo::moments", after),
        ("a>", "zoo::moments", after),
    ]


def test_hooks_see_every_type_nested_calls_and_references(zoo):
    calls = []
    with ferrule.add_hook(after=calls.append):
        zoo.echo(ol=[4])
        zoo.echo_lists([[1], []], ["a"], [None])
        zoo.twice_traced(torch.ones(1))
        zoo.stack([torch.ones(2)])
    assert [call.name for call in calls] == [
        "zoo::echo",
        "zoo::echo_lists",
        "zoo::twice",
        "zoo::twice_traced",
        "zoo::stack",
    ]
    assert list(calls[0].arguments.values()) == [
        3,
        0.5,
        True,
        'a"b',
        torch.float32,
        torch.device("cpu"),
        [1, 1],
        [1.5],
        [],
        None,
        None,
        [4],
    ]
    assert calls[1].results["out0"] == [[1], []] and calls[1].arguments["holes"] == [None]
    assert calls[4].results["out"].tolist() == [[1, 1]] and calls[4].arguments["bias"] is None


@pytest.mark.parametrize("name", ["moments", "padded"])
def test_hooks_are_told_of_failure(zoo, name):
    calls = []
    with ferrule.add_hook(after=calls.append), raises(f"{name}: x must have") as caught:
        getattr(zoo, name)(torch.ones(1, dtype=torch.int8))
    assert calls[0].results is None and calls[0].error == str(caught.value)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("route", ["wrapper", "packet", "overload", "reference"])
def test_a_hooks_exception_reaches_the_caller_before_any_write(zoo, mode, route):
    mine = KeyError("mine")

    def veto(call):
        raise mine

    x, y = torch.ones(1, 1, 2), torch.zeros(1, 1, 2)
    function = {
        "wrapper": zoo.mul_,
        "packet": torch.ops.zoo.mul_,
        "overload": torch.ops.zoo.mul_.default,
        "reference": lambda a, b: zoo.sliced_(a, b, b, part=(0, 2)),
    }[route]
    with ferrule.add_hook(veto), mode(), pytest.raises(KeyError) as caught:
        function(x, y)
    assert caught.value is mine and x.sum() == 2


def test_a_hook_may_call_operators_and_remove_itself(zoo):
    seen = []

    def once(call):
        seen.append(zoo.mul(call.arguments["x"], call.arguments["x"]).item())
        hook.remove()

    hook = ferrule.add_hook(once)
    for _ in range(2):
        zoo.mul(torch.tensor(3.0), torch.tensor(1.0))
    assert seen == [9]


def test_a_c_hook_in_a_python_process(zoo, tmp_path):
    (tmp_path / "hook.c").write_text(
        """#include <ferrule/hooks.h>
        static fr_status refuse(fr_context *ctx, const fr_event *e, void *data) { return fr_fail(ctx, "C saw %s", e->op->arguments[0].name); }
        int64_t add(void) { return fr_add_hook(&(fr_hook){.before = refuse}); }
        """
    )
    run("cc", "-shared", "-fPIC", f"-I{ferrule.include_path()}", "hook.c", "-o", "hook.so", cwd=tmp_path)
    with ferrule.Hook(ctypes.CDLL(tmp_path / "hook.so").add()), raises("twice: C saw self"):
        zoo.twice(torch.ones(1))


def test_detect_nonfinite_names_the_first(zoo):
    big = torch.tensor([[1.0, 1.0], [1e30, 1.0]])
    with ferrule.detect_nonfinite():
        with raises("mul: result out holds inf at [1, 0]"):
            zoo.twice(zoo.mul(zoo.twice(big), big))
        with raises("mul_: written argument x holds -inf at [0, 1]"):
            zoo.mul_(big.T.clone(), -big.T)
        with raises("stack: argument parts[1] holds NaN at [0]"):
            zoo.stack([torch.ones(1), torch.tensor([torch.nan])])
    q = torch.ones(1, 1, 1, 2)
    with ferrule.detect_nonfinite(inputs=False):
        assert ferrule.ops.attention(q, q, q, 0, torch.tensor([[-torch.inf]])).sum() == 0


def test_profile(zoo):
    with ferrule.profile() as profile:
        for size in (2, 2, 3):
            zoo.mul(torch.ones(size), torch.ones(size))
    zoo.mul(torch.ones(2), torch.ones(2))
    assert sorted(row[:3] for row in profile.rows) == [
        ("zoo::mul", "float32[2], float32[2]", 2),
        ("zoo::mul", "float32[3], float32[3]", 1),
    ]
    assert all(row.seconds > 0 for row in profile.rows) and len(str(profile).splitlines()) == 3


def test_marked_storage_is_refused_by_every_operator(zoo):
    base, fine = torch.ones(8), torch.ones(2)
    view = base[3:5]
    ferrule.mark_unsafe(base[:1])
    assert not ferrule.is_safe(view) and ferrule.is_safe(fine)
    for words, call in {
        "mul: y": lambda: zoo.mul(fine, view),
        "mul.out: out": lambda: zoo.mul(fine, fine, out=view),
        "stack: parts": lambda: zoo.stack([fine, view]),
        "twice: self": lambda: torch.ops.zoo.twice(base[8:]),
        "alias: x": lambda: ferrule.ops.alias(view.view(torch.int32), fine),
    }.items():
        with raises(f"{words} must be safe to use, but its storage is marked unsafe"):
            call()
    base.resize_(100000)
    with raises("marked unsafe"):
        zoo.twice(base)
    assert zoo.twice(fine).tolist() == [2, 2]
    ferrule.mark_safe(view)
    assert zoo.twice(view).tolist() == [2, 2]


def test_a_mark_ends_with_its_storage(zoo):
    view = torch.ones(8)[2:]
    ferrule.mark_unsafe(view._base)
    gc.collect()
    assert not ferrule.is_safe(view)
    del view
    assert not lib.fr_has_hooks() and zoo.twice(torch.ones(8)).sum() == 16


def test_a_hook_can_be_added_before_torch_is_imported():
    python("import ferrule; ferrule.add_hook(before=print).remove()")


def test_a_hook_leaves_an_operators_hash_alone(zoo):
    """Inductor keeps its lowerings, and Ferrule its declarations, in tables whose keys are operators."""
    table = {torch.ops.zoo.mul.default: 1, torch.ops.zoo.mul: 2}
    with ferrule.add_hook(before=print):
        assert table[torch.ops.zoo.mul.default] + table[torch.ops.zoo.mul] == 3
