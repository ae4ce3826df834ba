"""Every type that crosses the bridge, overloads, outs, and operators with no contract."""

import inspect

import pytest
import torch

from support import raises


def test_defaults_are_the_same_by_either_route(zoo):
    defaults = (3, 0.5, True, 'a"b', torch.float32, torch.device("cpu"), [1, 1], [1.5], [], None, None, None)
    for got in (zoo.echo(), torch.ops.zoo.echo()):
        assert got[:4] + got[5:] == defaults[:4] + defaults[5:] and got[4] in (torch.float32, 6)


def test_values_come_back_whole(zoo):
    got = zoo.echo(
        -(2**63), -1e300, False, "é\n🙂", torch.int8, "cpu", (4, 5), [], [True, False], 0, "", ol=[]
    )
    assert got[:4] + got[6:] == (-(2**63), -1e300, False, "é\n🙂", [4, 5], [], [True, False], 0, "", [])
    assert zoo.echo_lists([[1], [], [2, 3]], ["a", ""], [None, 4]) == (
        [[1], [], [2, 3]],
        ["a", ""],
        [None, 4],
        0,
    )


def test_bad_values_are_named(zoo):
    with raises("echo: len(pair) == 2 fails (pair = [1, 2, 3])"):
        zoo.echo(pair=[1, 2, 3])
    with raises("echo: s must not contain a NUL character"):
        zoo.echo(s="a\0b")
    with raises("mul: y must be a tensor, got None"):
        zoo.mul(torch.ones(1), None)
    with raises("twice: self has rank 33; the limit is 32"):
        zoo.twice(torch.ones([1] * 33))
    with pytest.raises(RuntimeError, match="strided|Sparse"):
        zoo.twice(torch.eye(2).to_sparse())
    shrunk = torch.ones(100)
    shrunk.untyped_storage().resize_(8)
    with raises("twice: self reaches past the end of its storage"):
        torch.ops.zoo.twice(shrunk)


def test_a_result_never_aliases_unless_its_schema_says_so(zoo):
    x, empty = torch.arange(3.0), torch.empty(0)
    same, listed, maybe = zoo.echo_tensors(x, [x, None, empty, x])
    assert maybe is None and [t.tolist() for t in listed] == [[0, 1, 2], [], [0, 1, 2]]
    assert len({t.data_ptr() for t in (x, same, listed[0], listed[2])}) == 4
    zoo.tail(x).fill_(9)
    assert x.tolist() == [0, 9, 9] and x._version == 1


def test_lazy_views_arrive_materialised(zoo):
    assert zoo.twice(torch._neg_view(torch.ones(2))).tolist() == [-2, -2]


def test_a_kernel_with_no_contract(zoo):
    assert zoo.twice(torch.arange(6.0).view(2, 3).T).tolist() == [[0, 6], [2, 8], [4, 10]]
    assert zoo.twice_traced(torch.ones(2)).tolist() == [2, 2]
    assert zoo.twice_traced(torch.ones(5, device="meta")).shape == (5,)
    with raises("twice_traced: twice: self must be float32, got int64"):
        zoo.twice_traced(torch.ones(2, dtype=torch.int64))
    with raises("forgetful: the kernel did not set its result out"):
        zoo.forgetful(torch.ones(1))
    with raises("kernelless: has no kernel for this device; add `CPU` under `dispatch`"):
        zoo.kernelless(torch.ones(1))
    with raises("describe its tensors under `tensors:`, or add `fake:"):
        zoo.twice(torch.ones(2, device="meta"))


def test_overloads_share_a_function(zoo):
    out = torch.empty(7)
    assert zoo.twice(4) == 8 and zoo.twice(input=torch.ones(1)).item() == 2
    assert zoo.twice(torch.ones(2), out=out) is out and out.tolist() == [2, 2]
    with raises("match none of its overloads", TypeError):
        zoo.twice("text")


def test_wrappers_are_typed_and_documented(zoo, demo):
    assert str(inspect.signature(zoo.square_)) == "(input: 'torch.Tensor') -> 'torch.Tensor'"
    assert (
        demo.scale_rows.__doc__.startswith("Multiply each row")
        and "requires alpha > 0" in demo.scale_rows.__doc__
    )
    assert torch.Tag.pointwise in torch.ops.zoo.mul.default.tags


@pytest.mark.parametrize(
    "out",
    [torch.empty(0), torch.empty(2, 3), torch.empty(3, 2).T, torch.empty(50), torch.empty(2, 6)[:, ::2]],
    ids=["empty", "exact", "transposed", "larger", "stepped"],
)
def test_out_is_resized_filled_and_returned(zoo, out):
    x, version = torch.arange(6.0).view(2, 3), out._version
    assert zoo.mul(x, x, out=out) is out and torch.equal(out, x * x) and out._version > version


def test_out_may_be_an_input(zoo):
    x = torch.arange(4.0)
    assert zoo.mul(x, x, out=x).tolist() == [0, 1, 4, 9]


def test_a_bad_out_is_left_as_it_was(zoo):
    x, out = torch.arange(4.0), torch.ones(2, dtype=torch.float64)
    with raises("mul.out: out must have dtype float32, got float64"):
        zoo.mul(x, x, out=out)
    with raises("out must have sizes [4], since it shares its storage with x"):
        zoo.mul(x, x, out=x[4:])
    assert out.tolist() == [1, 1] and x.tolist() == [0, 1, 2, 3]


def test_several_outs_are_a_tuple(zoo):
    outs = torch.empty(0), torch.empty(0)
    got = zoo.moments(torch.tensor([[1.0, 3.0]]), out=outs)
    assert got[0] is outs[0] and got[1] is outs[1] and [t.item() for t in outs] == [2, 5]
    with raises("out must be a tuple of 2 tensors, got Tensor", TypeError):
        zoo.moments(torch.ones(1), out=outs[0])
    with raises("must not share memory"):
        zoo.moments(torch.ones(1, 2), out=(outs[0], outs[0]))


def test_users_text_stays_text(project):
    doc = 'naïve """ \\N{x} */ ??/ %s {0} \\'
    project.edit(
        "ops.yaml",
        "    dispatch:",
        f"    doc: |-\n      {doc}\n    require:\n      - s != '*/ %n\\\\ \"??/'\n    dispatch:",
    )
    project.edit("ops.yaml", "Tensor x)", "Tensor x, str s='%n*/\"')")
    scale = project.load().scale
    assert scale.__doc__.startswith(doc) and scale(torch.ones(1)).item() == 2
    with raises("""scale: s != '*/ %n\\\\ "??/' fails (s = "*/ %n\\ "??/")"""):
        scale(torch.ones(1), '*/ %n\\ "??/')
