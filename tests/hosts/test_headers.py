"""Each host declares the few foreign structs that it needs. Here the compiler holds them against the real ones."""

import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch

from host_support import ORT_HEADERS
from support import ROOT, run

PRELUDE = """
#include <stddef.h>
#define SAME(a, b) _Static_assert((long)(a) == (long)(b), #a " is not " #b);
#define AT(ours, own, theirs, other, shift) SAME(offsetof(ours, own) + shift, offsetof(theirs, other)) \\
    SAME(sizeof ((ours *)0)->own, sizeof ((theirs *)0)->other)
"""


def fields(ours, theirs, names, shift=0):
    """`own=other` where their names differ."""
    pairs = (name.partition("=") for name in names.split())
    return "".join(f"AT({ours}, {own}, {theirs}, {other or own}, {shift})\n" for own, _, other in pairs)


def check(tmp_path, source, *folders):
    (tmp_path / "check.c").write_text(PRELUDE + source)
    includes = [f"-I{folder}" for folder in (ROOT / "include", ROOT / "src/hosts", *folders)]
    run("cc", "-fsyntax-only", *includes, tmp_path / "check.c")


def test_a_difference_is_found(tmp_path):
    with pytest.raises(AssertionError, match="is not"):
        check(
            tmp_path,
            "typedef struct { int a, b; } one; typedef struct { int b, a; } two;" + fields("one", "two", "a"),
        )


def test_dlpack(tmp_path):
    source = """
        #include <ATen/dlpack.h>
        #include "common/dlpack.h"
        #define KIND(ours, theirs, number, lanes) SAME(kDL##theirs, number)
        DL_DTYPES(KIND)
        SAME(DL_MAJOR, DLPACK_MAJOR_VERSION) SAME(DL_CPU, kDLCPU) SAME(DL_CUDA_HOST, kDLCUDAHost)
        SAME(DL_EXTENSION_DEVICE, kDLExtDev) SAME(DL_UNSIGNED, kDLUInt)
        SAME(DL_READ_ONLY, DLPACK_FLAG_BITMASK_READ_ONLY) SAME(DL_IS_COPIED, DLPACK_FLAG_BITMASK_IS_COPIED)
        """
    own = "data device_type=device.device_type device_id=device.device_id ndim code=dtype.code bits=dtype.bits lanes=dtype.lanes"
    source += fields("dl_tensor", "DLTensor", own + " shape strides byte_offset")
    source += fields("dl_managed", "DLManagedTensor", "dl_tensor manager_ctx deleter")
    source += fields(
        "dl_versioned", "DLManagedTensorVersioned", "major=version.major minor=version.minor flags dl_tensor"
    )
    check(tmp_path, source, Path(torch.__file__).parent / "include")


def test_numpy_and_cpython(tmp_path):
    include = Path(sysconfig.get_path("include"))
    if not (include / "Python.h").is_file():
        pytest.skip("needs Python's headers")
    source = """
        #include <Python.h>
        #include <numpy/ndarraytypes.h>
        #undef PyCFunction_NewEx
        #include "dlpack/arrays.h"
        SAME(NUMPY_WRITEABLE, NPY_ARRAY_WRITEABLE) SAME(PYTHON_KEYWORDS, METH_KEYWORDS) SAME(PYTHON_FAST_CALL, METH_FASTCALL)
        SAME(offsetof(PyObject, ob_type) + sizeof(void *), sizeof(PyObject))
        """
    source += fields(
        "numpy_array",
        "PyArrayObject_fields",
        "data nd dimensions strides base descr flags",
        "sizeof(PyObject)",
    )
    source += fields("python_method", "PyMethodDef", "name=ml_name call=ml_meth flags=ml_flags doc=ml_doc")
    table = Path(np.get_include(), "numpy/__multiarray_api.h").read_text()
    for ours, theirs in {
        "TYPE": "Type",
        "NEW_FROM_DESCR": "NewFromDescr",
        "SET_BASE_OBJECT": "SetBaseObject",
    }.items():
        place = (
            table.partition(f"#define PyArray_{theirs} ")[2].partition("PyArray_API[")[2].partition("]")[0]
        )
        source += f"SAME(NUMPY_{ours}, {place})\n"
    check(tmp_path, source, include, np.get_include())


def test_xla(tmp_path):
    source = """
        #include <xla/ffi/api/c_api.h>
        #include "xla/ffi.h"
        #define DTYPE(ours, theirs, number) SAME(XLA_FFI_DataType_##theirs, number)
        XLA_DTYPES(DTYPE)
        SAME(XLA_MAJOR, XLA_FFI_API_MAJOR) SAME(XLA_MINOR <= XLA_FFI_API_MINOR, 1) SAME(XLA_METADATA, XLA_FFI_Extension_Metadata)
        SAME(XLA_INVALID_ARGUMENT, XLA_FFI_Error_Code_INVALID_ARGUMENT) SAME(XLA_STRING, XLA_FFI_AttrType_STRING)
        """
    for ours, theirs, names in (
        ("version", "Api_Version", "struct_size major_version minor_version"),
        ("metadata", "Metadata", "api_version traits"),
        ("extension", "Metadata_Extension", "type=extension_base.type next=extension_base.next metadata"),
        ("buffer", "Buffer", "dtype data rank dims"),
        ("text", "ByteSpan", "ptr len"),
        ("buffers", "Args", "size args"),
        ("buffers", "Rets", "size args=rets"),
        ("attributes", "Attrs", "size types names attrs"),
        ("new_error", "Error_Create_Args", "message errc"),
        ("old_error", "Error_Destroy_Args", "error"),
        ("task", "ThreadPool_Schedule_Args", "ctx task data"),
        ("thread_count", "ThreadPool_NumThreads_Args", "ctx num_threads"),
        ("frame", "CallFrame", "extension_start api ctx args rets attrs"),
        (
            "api",
            "Api",
            " ".join(
                f"{n}=XLA_FFI_{n}"
                for n in ("Error_Create", "Error_Destroy", "ThreadPool_Schedule", "ThreadPool_NumThreads")
            ),
        ),
    ):
        source += fields(f"xla_{ours}", f"struct XLA_FFI_{theirs}", names)
    check(tmp_path, source, pytest.importorskip("jax").ffi.include_dir())


@pytest.mark.skipif(not ORT_HEADERS.is_dir(), reason="needs ONNX Runtime's header; see tools/onnx-header")
def test_onnx_runtime(tmp_path):
    source = """
        #include <onnxruntime_c_api.h>
        #include "onnx/ort.h"
        #define DTYPE(ours, theirs, number) SAME(ONNX_TENSOR_ELEMENT_DATA_TYPE_##theirs, number)
        #define PLACE(place, result, name, parameters) SAME(offsetof(OrtApi, name), place * sizeof(void *))
        ORT_DTYPES(DTYPE)
        ORT_FUNCTIONS(PLACE)
        SAME(ORT_STATUS_FAIL, ORT_FAIL) SAME(ORT_ANY_DTYPE, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED)
        SAME(ORT_VARIADIC, INPUT_OUTPUT_VARIADIC) SAME(ORT_DEFAULT_MEMORY, OrtMemTypeDefault)
        SAME(offsetof(ort_op, op), sizeof(OrtCustomOp))
        """
    declared = (ROOT / "src/hosts/onnx/ort.h").read_text().partition("struct ort_op {")[2]
    names = [part.partition(")")[0] for part in declared.partition("(*later")[0].split("(*")[1:]]
    assert len(names) == 21
    source += fields("ort_op", "OrtCustomOp", " ".join(["version", *names]))
    check(tmp_path, source + fields("ort_base", "OrtApiBase", "GetApi GetVersionString"), ORT_HEADERS)
