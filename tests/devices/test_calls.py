"""What holds on any device. The host faults if it reads the memory of each that this runs on."""

import gc
import weakref

import pytest
import torch

import ferrule
from support import raises

KINDS = {"cuda": 1, "toy": 2}
TOO_MUCH = 1 << 42


@pytest.fixture
def put(device):
    return lambda values, dtype=None: torch.tensor(values, dtype=dtype).to(device)


def values(tensor):
    return tensor.detach().cpu().tolist()


def test_the_devices_kernel_runs(library, device, put):
    x, y = put([0.0, 1, 2]), put([2.0, 2, 2])
    result = library.scale(x, y)
    assert result.device == device and values(result) == [0, 20, 40]
    assert values(library.scale(x.cpu(), y.cpu())) == [0, 2, 4]
    assert library.scale(y, y, out=result) is result and values(result) == [40, 40, 40]
    (grad,) = torch.autograd.grad(library.scale(x.requires_grad_(), y), x, y)
    assert values(grad) == [40, 40, 40]


def test_a_vendors_kernel_serves_the_modules_function(project, device, put):
    scale = project.load().scale
    torch.library.register_kernel(f"{project.namespace}::scale", device.type, lambda x: put([7.0]))
    assert values(scale(put([1.0]))) == [7] and values(scale(torch.ones(1))) == [2]


def test_an_out_is_resized(library, put):
    out = put([0.0])
    assert library.scale(put([1.0, 2]), put([1.0, 1]), out=out) is out and values(out) == [10, 20]


def test_strided_tensors_are_copied_on_the_device(library, put):
    assert values(library.scale(put([0.0, 1, 2, 3, 4, 5])[::2], put([1.0, 1, 1]))) == [0, 20, 40]
    whole = put([0.0, 0, 0, 0])
    library.fill_(whole[::2], torch.tensor(7.0))
    assert values(whole) == [7, 0, 7, 0] and whole._version > 0


def test_a_mix_is_refused(library, put):
    with raises(", the device of x, but is on cpu"):
        library.scale(put([1.0]), torch.ones(1))


def test_the_device_that_chose_the_kernel_is_the_calls(library, device, put):
    here, there = torch.tensor([1.0, 2]), put([0.0, 0])
    assert (
        library.where(here, there)[:2] == library.where(there, here)[:2] == (KINDS[device.type], device.index)
    )
    assert library.where(here, there, "cpu")[0] == 0
    result = library.mixed(here, there)
    assert result.device == device and values(result) == [1, 2]
    assert values(library.mixed(here, there, out=torch.empty(2))) == [1, 2]
    with ferrule._torch.private.fake_tensor_mode() as mode:
        assert library.mixed(mode.from_tensor(here), torch.empty(2, device=device)).device == device


def test_a_reference_serves_a_device_with_no_kernel(library, device, put):
    x = put([0.0, 1, 2])
    copy = library.copy(x)
    assert copy.data_ptr() != x.data_ptr() and values(copy) == [0, 1, 2]
    with raises("copy: x must have rank 1"):
        library.copy(put([[1.0]]))


def test_a_factorys_reference_serves_it_too(library, device):
    assert values(library.sevens(2, "cpu")) == [7, 7]
    result = library.sevens(2, device)
    assert result.device == device and values(result) == [8, 8]
    with raises("sevens: out would have a negative size"):
        library.sevens(-1, device)


def test_prepare_reads_host_copies(library, device, put):
    kept = library.positive(put([1.0, -2, 3, 0]))
    assert kept.device == device and values(kept) == [1, 3]
    assert values(library.positive(put([]))) == []


def test_a_devices_own_prepare_gets_its_tensors(library, put):
    assert values(library.first_two(put([4.0, 5, 6]))) == [4, 5]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_elements_are_checked_before_anything_is_written(library, put, dtype):
    x = put([0.0, 0, 0])
    with raises("mark_: 0 <= indices < N fails (indices = 3, N = 3, element = 1)"):
        library.mark_(x, put([0, 3], dtype))
    with raises("mark_: indices <= ends fails (indices = 2, ends = 1, element = 0)"):
        library.mark_(x, put([2], dtype), put([1], dtype))
    assert values(x) == [0, 0, 0]
    library.mark_(x, put([2, 0], dtype), put([2, 1], dtype))
    library.mark_(x, put([], dtype))
    assert values(x) == [1, 1, 1]


def test_an_entry_can_leave_elements_to_its_devices_kernel(library, put):
    library.trusting(put([-1]))
    with raises("trusting: indices >= 0 fails"):
        library.trusting(torch.tensor([-1]))


def test_a_reference_has_its_elements_checked_all_the_same(library, put):
    x = put([1.0, 2])
    assert values(library.by_reference(x, put([1]))) == [1, 2]
    with raises("by_reference: 0 <= indices < N fails (indices = 2, N = 2, element = 0)"):
        library.by_reference(x, put([2]))
    with raises("update_cache_with_indices: 0 <= indices < L fails (indices = -1"):
        ferrule.ops.update_cache_with_indices(put([[[[1.0]]]]), put([[[[0.0]]]]), put([[-1]]))


def test_what_waits_for_the_device_is_kept_out_of_inductors_graphs(library):
    ops = torch.ops.on_device
    unsafe = [
        torch.Tag.cudagraph_unsafe in op.default.tags
        for op in (ops.mark_, ops.positive, ops.trusting, ops.scale)
    ]
    assert unsafe == [True, True, False, False]


def test_autocast(library, device, put):
    with torch.autocast(device.type, torch.bfloat16):
        assert library.lower(torch.ones(1)) == 4
        assert library.lower(put([1.0], torch.float64)) == 8
        assert library.lower(put([1.0])) == 2
        assert library.scale(put([1.0], torch.float16), put([2.0])).dtype == torch.float32
    with torch.autocast("cpu"):
        assert library.lower(put([1.0])) == 4


def test_state_is_kept_for_each_device(library, device, put):
    with raises("count_calls: no handle today"):
        library.count_calls(put([0.0]), fail=True)
    places = [device, "cpu", device, device, "cpu"]
    assert [library.count_calls(torch.zeros(1).to(place)) for place in places] == [
        (1, 1),
        (2, 1),
        (1, 2),
        (1, 3),
        (2, 2),
    ]
    if device.index:
        assert library.count_calls(torch.zeros(1).to("cuda:0")) == (3, 1)


@pytest.mark.parametrize("way", ["wrapper", "packet", "overload", "out", "scratch"])
def test_a_full_device_raises_pytorchs_own_error(library, device, put, way):
    x = put([1.0])
    with pytest.raises(torch.OutOfMemoryError) as own:
        torch.empty(TOO_MUCH, dtype=torch.uint8, device=device)
    with pytest.raises(torch.OutOfMemoryError) as caught, torch.inference_mode(way == "overload"):
        {
            "wrapper": lambda: library.large(x, TOO_MUCH),
            "packet": lambda: torch.ops.on_device.large(x, TOO_MUCH),
            "overload": lambda: torch.ops.on_device.large.default(x, TOO_MUCH),
            "out": lambda: library.large(x, TOO_MUCH, out=put([0], torch.uint8)),
            "scratch": lambda: library.through_scratch(x, TOO_MUCH // 4 - 1),
        }[way]()
    assert str(caught.value).split(". GPU")[0] == str(own.value).split(". GPU")[0]
    with raises("large: out would have a negative size") as later:
        library.large(x, -1)
    assert type(later.value) is RuntimeError


def test_a_full_device_is_not_kept_full_by_the_error(library, put):
    x = put([1.0])
    alive = weakref.ref(x)
    gc.disable()
    try:
        try:
            library.large(x, TOO_MUCH)
        except torch.OutOfMemoryError:
            del x
        assert alive() is None
    finally:
        gc.enable()


def test_torchscript_still_knows_an_operator_that_relays(library, put):
    def twice(x):
        return torch.ops.on_device.scale(x, x)

    assert values(torch.jit._script.script(twice)(put([2.0]))) == [40]  # PyTorch 2.16 hides the public name


def test_hooks_see_a_devices_tensors(library, put):
    x, y = put([1.0, 1]), put([0, torch.nan])
    with ferrule.detect_nonfinite(), raises("scale: argument y holds NaN at [1]"):
        library.scale(x, y)
