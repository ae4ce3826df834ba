"""The contenders for attention. Each takes a case and a dtype, and raises Unsuited if it has no such form."""

from __future__ import annotations

import ctypes as c
import functools
import importlib
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

import ferrule
from ferrule_bench.attention_case import DTYPES, Case, Contender, Unsuited


def ours(case: Case, dtype: str) -> Contender:
    if dtype != "int8":
        query = case.query.to(DTYPES[dtype])
        return Contender(
            [
                functools.partial(ferrule.ops.attention, query, k, v, case.start, None, True)
                for k, v in case.caches(dtype)
            ]
        )
    query, zeros, scales = ferrule.ops.quantize_per_token(case.query)
    attend = functools.partial(ferrule.ops.quantized_attention, query, q_zero_points=zeros, q_scales=scales)
    return Contender(
        [
            functools.partial(
                attend,
                k,
                v,
                case.start,
                None,
                True,
                k_zero_points=kz,
                k_scales=ks,
                v_zero_points=vz,
                v_scales=vs,
            )
            for k, kz, ks, v, vz, vs in case.caches(dtype)
        ]
    )


def _heads_first(case: Case, dtype: str) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    if dtype == "int8":
        raise Unsuited
    return case.query.to(DTYPES[dtype]).transpose(1, 2).contiguous(), [
        (k.transpose(1, 2), v.transpose(1, 2)) for k, v in case.caches(dtype)
    ]


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros(mask.shape, dtype=dtype).masked_fill(~mask, -torch.inf)


def pytorch_grouped(case: Case, dtype: str) -> Contender:
    query, caches = _heads_first(case, dtype)
    mask = _additive(case.mask(), query.dtype) if case.start and case.queries > 1 else None
    calls: list[Callable[[], Any]] = [
        functools.partial(sdpa, query, k, v, mask, is_causal=not case.start, enable_gqa=True)
        for k, v in caches
    ]
    return Contender(calls, lambda out: out.transpose(1, 2))


def _folded(attend: Callable[..., Tensor]) -> Callable[[Case, str], Contender]:
    """With a KV head's group of queries folded into the length, so that no key is read twice."""

    def contender(case: Case, dtype: str) -> Contender:
        query, caches = _heads_first(case, dtype)
        if not case.start:
            raise Unsuited
        group = case.heads[0] // case.heads[1]
        mask = _additive(case.mask().repeat(group, 1), query.dtype) if case.queries > 1 else None
        folded = query.view(case.batch, case.heads[1], group * case.queries, case.heads[2])
        return Contender(
            [functools.partial(attend, folded, k, v, mask) for k, v in caches],
            lambda out: out.reshape(query.shape).transpose(1, 2),
        )

    return contender


def _by_matmul(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    return (scores if mask is None else scores.add_(mask)).softmax(-1) @ value


def executorch(case: Case, dtype: str) -> Contender:
    importlib.import_module("executorch.extension.llm.custom_ops.custom_ops")
    if dtype != "int8":
        if case.layout != "BSHD":
            raise Unsuited
        query = case.query.to(DTYPES[dtype])
        attend = functools.partial(torch.ops.llama.custom_sdpa.out, out=torch.empty_like(query))
        return Contender(
            [
                functools.partial(attend, query, k, v, case.start, None, 0.0, True)
                for k, v in case.caches(dtype)
            ]
        )
    heads_first = case.layout == "BHSD"

    def arranged(*tensors: Tensor) -> list[Tensor]:
        return [t.transpose(1, 2).contiguous() if heads_first else t for t in tensors]

    query, *parameters = arranged(*ferrule.ops.quantize_per_token(case.query))
    calls: list[Callable[[], Any]] = [
        functools.partial(
            torch.ops.llama.custom_quantized_sdpa,
            query,
            k,
            v,
            case.start,
            None,
            0.0,
            True,
            None,
            *parameters,
            kz,
            ks,
            vz,
            vs,
            heads_first,
        )
        for k, kz, ks, v, vz, vs in (arranged(*cache) for cache in case.caches(dtype))
    ]
    return Contender(calls, lambda out: out.transpose(1, 2) if heads_first else out)


@functools.cache
def _onnx_session(heads: tuple[int, int, int], dtype: str) -> Any:
    import onnx
    import onnxruntime

    quantized = dtype == "int8"
    kinds = {
        "float32": onnx.TensorProto.FLOAT,
        "float16": onnx.TensorProto.FLOAT16,
        "int8": onnx.TensorProto.INT8,
    }
    real, cached, index = kinds["float32" if quantized else dtype], kinds[dtype], onnx.TensorProto.INT32
    inputs = {
        "q": real,
        "k": real,
        "v": real,
        "past_k": cached,
        "past_v": cached,
        "last": index,
        "total": index,
    }
    outputs = {"out": real, "present_k": cached, "present_v": cached}
    options = (
        {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
        if quantized
        else {}
    )
    names = [*inputs, *([""] * 5 + ["scale", "scale"]) * quantized]
    node = onnx.helper.make_node(
        "GroupQueryAttention",
        names,
        list(outputs),
        domain="com.microsoft",
        num_heads=heads[0],
        kv_num_heads=heads[1],
        **options,
    )
    described = [
        [onnx.helper.make_tensor_value_info(name, kind, None) for name, kind in side.items()]
        for side in (inputs, outputs)
    ]
    scale = [onnx.helper.make_tensor("scale", real, [1], [_ONNX_STEP])] * quantized
    sets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], "attention", described[0], described[1], scale),
        opset_imports=sets,
        ir_version=10,
    )
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 4
    return onnxruntime.InferenceSession(
        model.SerializeToString(), settings, providers=["CPUExecutionProvider"]
    )


_ONNX_STEP = 5 / 127


def onnx_runtime(case: Case, dtype: str) -> Contender:
    """GroupQueryAttention, writing into the cache that it reads."""
    if case.layout != "BHSD" or dtype == "bfloat16":
        raise Unsuited
    session = _onnx_session(case.heads, dtype)
    real = DTYPES["float32" if dtype == "int8" else dtype]
    new = [
        t.to(real).flatten(2).contiguous()
        for t in (case.query, case.key[:, case.start :], case.value[:, case.start :])
    ]
    lengths = [
        torch.full((case.batch,), case.context - 1, dtype=torch.int32),
        torch.tensor(case.context, dtype=torch.int32),
    ]
    out = torch.empty_like(new[0])
    integers = ((t / _ONNX_STEP).round().clamp(-128, 127).to(torch.int8) for t in (case.key, case.value))
    # Its own copies, since it writes to them.
    caches = case.rotated(
        dtype, *(integers if dtype == "int8" else (t.to(real, copy=True) for t in (case.key, case.value)))
    )

    def call(binding: Any, alive: object) -> Tensor:
        session.run_with_iobinding(binding)
        return out

    calls: list[Callable[[], Any]] = []
    for cache in caches:
        binding, past = session.io_binding(), [t.transpose(1, 2) for t in cache]
        for bind, described, given in (
            (binding.bind_input, session.get_inputs(), [*new, *past, *lengths]),
            (binding.bind_output, session.get_outputs(), [out, *past]),
        ):
            for slot, tensor in zip(described, given, strict=True):
                bind(slot.name, "cpu", 0, tensor.numpy().dtype.type, list(tensor.shape), tensor.data_ptr())
        calls.append(functools.partial(call, binding, (new, lengths, cache)))
    return Contender(calls, lambda result: result.view(case.query.shape))


class _GgmlSettings(c.Structure):
    _fields_ = (("size", c.c_size_t), ("buffer", c.c_void_p), ("no_alloc", c.c_bool))


@functools.cache
def _ggml() -> Any:
    spec = importlib.util.find_spec("llama_cpp")
    if not spec or not spec.origin:
        raise ModuleNotFoundError("No module named 'llama_cpp'")
    library = c.CDLL(str(Path(spec.origin).parent / "lib/libggml-cpu.so"))
    pointer, size = c.c_void_p, c.c_int64
    prototypes: dict[str, list[Any]] = {
        "ggml_init": [pointer, _GgmlSettings],
        "ggml_new_tensor_4d": [pointer, pointer, c.c_int, size, size, size, size],
        "ggml_permute": [pointer, pointer, pointer, *[c.c_int] * 4],
        "ggml_get_data": [pointer, pointer],
        "ggml_flash_attn_ext": [pointer, *[pointer] * 5, *[c.c_float] * 3],
        "ggml_new_graph_custom": [pointer, pointer, size, c.c_bool],
        "ggml_build_forward_expand": [None, pointer, pointer],
        "ggml_graph_plan": [_GgmlPlan, pointer, c.c_int, pointer],
        "ggml_graph_compute": [c.c_int, pointer, pointer],
        "ggml_quantize_chunk": [size, c.c_int, pointer, pointer, size, size, size, pointer],
    }
    for name, (result, *parameters) in prototypes.items():
        getattr(library, name).restype, getattr(library, name).argtypes = result, parameters
    library.ggml_cpu_init()
    return library


class _GgmlPlan(c.Structure):
    _fields_ = (("work_size", c.c_size_t), ("work", c.c_void_p), ("rest", c.c_byte * 240))


def ggml(case: Case, dtype: str) -> Contender:
    """Its flash attention, over Q8_0 for 8 bits. The graphs and their memory are made ahead."""
    library, kinds = _ggml(), {"float32": 0, "float16": 1, "int8": 8, "bfloat16": 30}
    copies = len(case.caches(dtype))
    fixed = (2 * case.query.numel() * 4 + 2 * case.queries * case.context + (16 << 10)) * copies
    memory = torch.empty(int(1.1 * copies * case.cache_bytes(dtype)) + fixed + (1 << 20), dtype=torch.uint8)
    ctx = library.ggml_init(_GgmlSettings(memory.numel(), memory.data_ptr(), False))

    def tensor(source: Tensor, kind: str, heads_first: bool) -> Any:
        dense = (source.transpose(1, 2) if heads_first else source).contiguous()
        made = library.ggml_new_tensor_4d(ctx, kinds[kind], *reversed(dense.shape))
        library.ggml_quantize_chunk(
            kinds[kind],
            dense.data_ptr(),
            library.ggml_get_data(made),
            0,
            dense.numel() // dense.shape[-1],
            dense.shape[-1],
            None,
        )
        return made if heads_first else library.ggml_permute(ctx, made, 0, 2, 1, 3)

    query = tensor(case.query, "float32", False)
    mask = (
        tensor(_additive(case.mask(), torch.float32)[None, :, None], "float16", True)
        if case.queries > 1
        else None
    )
    work = torch.empty(0, dtype=torch.uint8)

    def call(graph: Any, plan: _GgmlPlan, out: Any, alive: object) -> Any:
        library.ggml_graph_compute(graph, c.byref(plan))
        return out

    calls: list[Callable[[], Any]] = []
    for _ in range(copies):
        key, value = (tensor(t, dtype, case.layout == "BHSD") for t in (case.key, case.value))
        out = library.ggml_flash_attn_ext(ctx, query, key, value, mask, case.heads[2] ** -0.5, 0, 0)
        graph = library.ggml_new_graph_custom(ctx, 16, False)
        library.ggml_build_forward_expand(graph, out)
        plan = library.ggml_graph_plan(graph, torch.get_num_threads(), None)
        plan.work = work.resize_(plan.work_size).data_ptr()
        calls.append(functools.partial(call, graph, plan, out, (memory, work)))

    def result(out: Any) -> Tensor:
        offset = library.ggml_get_data(out) - memory.data_ptr()
        return memory[offset : offset + 4 * case.query.numel()].view(torch.float32).view(case.query.shape)

    return Contender(calls, result)


PEERS: dict[str, Callable[[Case, str], Contender]] = {
    "PyTorch": pytorch_grouped,
    "PyTorch folded": _folded(sdpa),
    "PyTorch matmul": _folded(_by_matmul),
    "ExecuTorch": executorch,
    "ONNX Runtime": onnx_runtime,
    "ggml": ggml,
}
