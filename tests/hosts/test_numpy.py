"""Operators on NumPy's arrays, and on any that speak DLPack."""

import gc
import inspect
import pickle
import sys
import threading
import time

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ferrule
from host_support import CORNERS, DESCRIBED, EXAMPLE, HOSTED, ZOO, close, normal, rms_norm, text_of
from support import python, raises


@pytest.fixture(scope="module")
def norms():
    return ferrule.load(EXAMPLE, framework="numpy")


@pytest.fixture(scope="module")
def hosted():
    return ferrule.load(HOSTED, framework="numpy")


@pytest.fixture(scope="module")
def animals():
    return ferrule.load(ZOO, framework="numpy")


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(np.float64, 1e-12), (np.float32, 1e-5), (np.float16, 2e-3), (ml_dtypes.bfloat16, 1e-2)],
)
def test_results_on_every_tier(norms, hosted, tier, dtype, tolerance):
    x, weight = normal(3, 200, 70, dtype=dtype), normal(70, dtype=dtype)
    y = norms.rms_norm(x, weight, eps=0.5)
    assert type(y) is np.ndarray and y.dtype == dtype and y.flags.writeable and y.flags.c_contiguous
    close(y, rms_norm(x, weight, 0.5), tolerance)
    ours = hosted.addresses(normal(1), normal(1))[4]
    assert ours == ferrule.load(HOSTED).addresses(torch.ones(1), torch.ones(1))[4].item()


def test_it_needs_no_pytorch(norms):
    program = """
        import sys
        sys.modules["torch"] = None
        import ferrule, numpy
        ops, x = ferrule.load("builtin", framework="numpy"), numpy.float32([[3, 4]])
        print(ops.rms_norm(x, x[0], 0).round(2), ferrule.load(sys.argv[1], framework="numpy").rms_norm(x, x[0]).round(2))
        """
    assert python(program, EXAMPLE).stdout == "[[2.55 4.53]] [[2.55 4.53]]\n"


def test_refusals_are_in_pytorchs_words(norms):
    for x, weight, eps in (
        (normal(2, 3), normal(4), 0.0),
        (normal(3), normal(3), -1.0),
        (np.ones(3, int), normal(3), 0.0),
    ):
        with pytest.raises(RuntimeError) as ours:
            norms.rms_norm(x, weight, eps)
        with raises(str(ours.value)):
            ferrule.load(EXAMPLE).rms_norm(torch.from_numpy(x), torch.from_numpy(weight), eps)


@pytest.mark.parametrize(
    ("args", "kwargs", "words"),
    [
        (("x",), {}, "weight is missing"),
        (("x", "x", 1, 2), {}, "takes 3 arguments by position, got 4"),
        (("x", "x"), {"x": "x"}, "x was given twice"),
        (("x", "x"), {"scale": 1}, "has no argument scale"),
        (("x", "x"), {"out": "x"}, "has no argument out"),
        (([1.0], "x"), {}, "x must be an array, got list"),
        (("x", None), {}, "weight must be an array, got None"),
        (("x", "x", 1j), {}, "eps must be a real number, got complex"),
        (("x", "x", "1"), {}, "eps must be a real number, got str"),
        ((np.ones(1, ">f4"), "x"), {}, "x must have a numeric dtype in this machine's byte order, got >f4"),
        ((np.array(["a"]), "x"), {}, "x must have a numeric dtype"),
        ((np.ma.ones(1, np.float32), "x"), {}, "x is a masked array"),
    ],
)
def test_a_bad_call_names_its_argument(norms, args, kwargs, words):
    def real(value):
        return normal(1) if isinstance(value, str) and value == "x" else value

    with raises(f"rms_norm: {words}", TypeError):
        norms.rms_norm(*map(real, args), **{name: real(value) for name, value in kwargs.items()})


def test_values_of_every_type(animals, hosted):
    assert animals.echo() == (3, 0.5, True, 'a"b', np.float32, "cpu", [1, 1], [1.5], [], None, None, None)
    given = (
        np.int8(4),
        np.float32(2),
        np.False_,
        np.str_("é"),
        "int16",
        "cpu",
        np.int64(7),
        np.ones(2),
        (True,),
        np.array(5),
        "",
    )
    wanted = 4, 2.0, False, "é", np.int16, "cpu", [7, 7], [1.0, 1.0], [True], 5, "", [0, 1]
    assert animals.echo(*given, ol=range(2)) == wanted
    assert animals.echo_lists([[1], []], ("a",), [None, 2]) == ([[1], []], ["a"], [None, 2], 0)
    assert text_of(hosted.describe(normal(1), *DESCRIBED[0])) == DESCRIBED[1]
    assert repr(hosted.pick([True, 2, np.float32(0.5), 1j], 3)) == "(1j, [True, 2, 0.5, 1j])"
    for bad, words, kind in (
        ({"i": 1.0}, "i must be an integer, got float", TypeError),
        ({"i": 2**63}, "i must fit in 64 bits", ValueError),
        ({"b": 1}, "b must be a bool, got int", TypeError),
        ({"s": "a\0"}, "s must not contain a NUL", ValueError),
        ({"d": "U1"}, "d must be a dtype that Ferrule knows, got 'U1'", TypeError),
        ({"v": "cuda"}, "v must be \"cpu\", got 'cuda'", TypeError),
        ({"fs": ["1"]}, "an item of fs must be a real number, got str", TypeError),
        ({"pair": (1, 2, 3)}, "", RuntimeError),
    ):
        with raises(f"echo: {words}", kind):
            animals.echo(**bad)


def test_lists_optionals_and_sizes_that_depend_on_data(animals, hosted):
    dealt, rest = hosted.deal(np.arange(5, dtype="f"), 2, True)
    assert [part.tolist() for part in (*dealt, rest)] == [[0, 1], [2, 3], [4]]
    assert hosted.deal(normal(5), 2, False)[1] is None
    hosted.sum_into(dealt, (dealt[1], None))
    assert dealt[0].tolist() == [2, 4] and animals.positives(np.float32([1, -1, 2])).tolist() == [1, 2]
    x = normal(2)
    assert not np.shares_memory(animals.echo_tensors(x, [x])[0], x)


def test_overloads_outs_and_numbers(animals, hosted):
    x, out = normal(3), np.empty(6, "f")[::2]
    assert animals.twice(4) == 8 and np.array_equal(animals.twice(input=x), 2 * x)
    assert hosted.copy(x, out=out) is out and np.array_equal(out, x) and hosted.copy(x, out=None) is not None
    outs = np.empty(1, "f"), np.empty(1, "f")
    assert animals.moments(x, out=outs)[1] is outs[1] and outs[0][0] == pytest.approx(x.mean())
    assert animals.square_(out) is out
    with raises("twice: the arguments match none of its overloads", TypeError):
        animals.twice("x")
    with raises("out must have sizes [3], since it cannot be resized here"):
        hosted.copy(x, out=np.empty(4, "f"))
    with raises("moments.out: out must be a tuple of 2 arrays", TypeError):
        animals.moments(x, out=outs[0])
    fused = ferrule.load("builtin", framework="numpy").fma(x, 2, c=0.5)
    assert fused.dtype == np.float32 and np.array_equal(fused, x * 2 + 0.5)


def test_an_argument_that_fits_is_not_copied(hosted):
    x, y = normal(4, 6)[::2, 1::2], normal(3)
    for pair in (
        (x, y),
        (torch.from_numpy(x), torch.from_numpy(y)),
        (x.view(np.recarray), pickle.loads(pickle.dumps(y))),
    ):
        found = hosted.addresses(*pair).view(np.uint64)[:2].tolist()
        assert found == [np.asarray(array).ctypes.data for array in pair]


def test_read_only_arrays_are_read_but_never_written(norms, animals):
    fixed, y = np.frombuffer(normal(3).tobytes(), "f"), np.zeros(3, "f")
    norms.add_(y, fixed)
    assert np.array_equal(y, fixed) and not animals.tail(fixed).flags.writeable
    for target in (fixed, fixed[::-1], np.broadcast_to(y, 3), _Foreign(fixed), _Foreign(y, is_old=True)):
        with raises("add_: residual is written, so it must be writable; got a read-only array", ValueError):
            norms.add_(target, y)
    with raises("residual must be an array, got float32", TypeError):
        norms.add_(y[0], y[0])
    assert np.array_equal(y, fixed)


class _Foreign:
    def __init__(self, array, is_old=False):
        self.array, self.is_old = array, is_old

    def __dlpack__(self, **options):
        if self.is_old and options:
            raise TypeError
        return self.array.__dlpack__(**options)


def test_dlpack(norms, hosted):
    x = torch.randn(4, 3).bfloat16().T
    assert np.array_equal(hosted.copy(x).astype("f"), x.float().numpy())
    assert np.array_equal(hosted.copy(_Foreign(y := normal(5)[::-2], is_old=True)), y)
    total = torch.zeros(3, 4, dtype=torch.bfloat16)
    norms.add_(total, x, 2)
    assert torch.equal(total, 2 * x)
    for bad, words in (
        (torch.ones(1, requires_grad=True), "cannot be shared through DLPack"),
        (torch.ones(1, dtype=torch.complex64).conj(), "cannot be shared through DLPack"),
        (torch.ones(1, dtype=torch.complex64).conj().imag, "is a negative view"),
    ):
        with raises(f"copy: x {words}", ValueError):
            hosted.copy(bad)
    with raises("copy: out has dtype float4_e2m1fn_x2, which NumPy lacks"):
        hosted.copy(torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2))


@st.composite
def views(draw, shape):
    """A function that gives a view of these sizes into 4,096 bytes: reversed, unaligned or overlapping."""
    unit = draw(st.sampled_from([4, 4, 4, 1]))
    steps = [unit * draw(st.integers(-80 // unit, 80 // unit)) for _ in shape]
    offset = 2048 + unit * draw(st.integers(0, 16))
    return lambda memory: np.ndarray(shape, np.float32, memory, offset, steps)


@settings(max_examples=400)
@given(st.data(), st.lists(st.integers(0, 4), max_size=3))
def test_any_strides_give_numpys_own_result(norms, data, shape):
    to, source = data.draw(views(shape)), data.draw(views(shape))
    ours, theirs = (np.random.default_rng(0).integers(48, 66, 4096, np.uint8) for _ in range(2))
    places = sorted(np.dot(index, to(ours).strides) for index in np.ndindex(*shape))
    if (np.diff(places) < 4).any():
        with raises("residual is written, so its elements must not share memory"):
            norms.add_(to(ours), source(ours))
    else:
        norms.add_(to(ours), source(ours))
        to(theirs)[...] = to(theirs).copy() + source(theirs).copy()
    assert np.array_equal(ours, theirs)


def test_copies_keep_the_rules_on_shared_memory(animals, hosted):
    x = np.arange(4, dtype="f")
    with raises("must not share memory with"):
        animals.mix_(x[::-1], x)
    with raises("flags must be aligned and have no negative stride, since it is never copied"):
        hosted.meet(np.zeros(2, np.int32)[::-1], 0)
    animals.mix_(x[::-2], x[::2])
    assert x.tolist() == [0, 3, 2, 3]


def test_the_gil_is_released(hosted):
    flags = np.zeros(2, np.int32)
    thread = threading.Thread(target=hosted.meet, args=(flags, 20))
    thread.start()
    while not flags[0]:
        time.sleep(0.001)
    assert thread.is_alive()
    flags[1] = 1
    thread.join()


def test_loops_use_threads(hosted):
    program = "import ferrule, numpy, sys; print(len({*ferrule.load(sys.argv[1], framework='numpy').threads_seen(numpy.ones(1, 'f'))[:, 0]}))"
    assert python(program, HOSTED, OMP_NUM_THREADS="2").stdout == "2\n"


def test_generators(norms):
    x = np.ones(4000, "f")
    first, again = (norms.dropout(x, 0.25, generator=np.random.default_rng(1)) for _ in range(2))
    assert np.array_equal(first, again) and 0.72 < (first > 0).mean() < 0.78
    np.random.seed(0)
    one, two = norms.dropout(x), norms.dropout(x)
    np.random.seed(0)
    assert np.array_equal(norms.dropout(x), one) and not np.array_equal(one, two)
    with raises("generator must be a numpy.random.Generator or None, got int", TypeError):
        norms.dropout(x, generator=0)


def test_views_keep_their_memory_and_calls_keep_nothing(animals, hosted):
    tail = animals.tail(torch.arange(100_000.0))
    gc.collect()
    assert tail[-1] == 99_999
    x, items = normal(4), [normal(4)[::-1], None]
    before = [*map(sys.getrefcount, (x, items, items[0], x.dtype))]
    for _ in range(50):
        hosted.sum_into([hosted.copy(x), x], items)
        animals.tail(_Foreign(x))
        with pytest.raises(TypeError):
            hosted.sum_into([x, x], [items[0], "a"])
    gc.collect()
    assert [*map(sys.getrefcount, (x, items, items[0], x.dtype))] == before


def test_functions_show_themselves_and_pickle(norms, hosted):
    assert inspect.isbuiltin(norms.rms_norm) and "requires eps >= 0" in norms.rms_norm.__doc__
    assert str(inspect.signature(norms.dropout)) == "(x, p=0.5, *, generator=None)"
    assert str(inspect.signature(hosted.copy)) == "(x, *, out=None)"
    assert pickle.loads(pickle.dumps(norms.rms_norm)) is norms.rms_norm


def test_hooks_in_c_see_it_and_those_in_python_do_not(norms):
    x, seen = normal(3), []
    with ferrule.add_hook(seen.append, seen.append), ferrule.profile() as profile:
        norms.rms_norm(x, x)
    assert not seen and [row.op for row in profile.rows] == ["norms::rms_norm"]


def test_an_edit_is_loaded_and_old_functions_stay(project):
    old = ferrule.load(project.folder, framework="numpy")
    project.edit("kernel.c", "FACTOR 2", "FACTOR 3")
    x = np.ones(1, "f")
    assert (old.scale(x)[0], ferrule.load(project.folder, framework="numpy").scale(x)[0]) == (2, 3)


def test_what_it_cannot_run_is_refused_by_name(hosted):
    with raises("doubled: has no kernel for this device"):
        hosted.doubled(normal(1))
    with raises("framework must be one of 'torch', 'numpy', 'jax', got 'tensorflow'", ValueError):
        ferrule.load(HOSTED, framework="tensorflow")


def test_a_numpy_scalar_is_a_number_unless_only_an_array_will_do():
    corners, x = ferrule.load(CORNERS, framework="numpy"), np.ones(2, "f")
    assert corners.times(x, np.float64(2)).tolist() == [2, 2] and corners.promoted(
        x, np.float32(2)
    ).tolist() == [1, 1]
    assert ferrule.load("builtin", framework="numpy").fma(torch.ones(2), 2.0, 1).tolist() == [3, 3]
