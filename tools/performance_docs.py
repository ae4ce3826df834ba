"""Writes the tables of docs/performance.md and the README from docs/figures.json.

A table stands between `<!-- figures: NAME -->` and `<!-- end -->`, and NAME is a function here."""

from __future__ import annotations

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import operator_docs

_STORED, _PAGES = operator_docs.ROOT / "docs/figures.json", ("README.md", "docs/performance.md")
_BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_WORK = "decode at 128", "decode at 4096", "prefill 512"
_GRAPH_PEERS = "ONNX Runtime", "OpenVINO"
_ATTENTION = {
    "decode": "Decode",
    "rows": "2 to 16 queries",
    "batch": "Batch of 8",
    "prefill": "Causal prefill",
}

Figures = dict[str, Any]  # each suite's JSON
Rows = Iterator[list[str]]  # the header comes first
_TABLES: dict[str, Callable[[Figures], Rows]] = {}


def table(function: Callable[[Figures], Rows]) -> Callable[[Figures], Rows]:
    _TABLES[function.__name__] = function
    return function


def number(value: float) -> str:
    """With three digits, or all those before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"


def divergence(value: float) -> str:
    return f"{value:#.2g}" if value > 1e-5 else "0"


def _contests(f: Figures) -> Iterator[tuple[Any, list[Any]]]:
    """Ferrule's row, and those of its peers."""
    for ours in f["model"]["speeds"]:
        if ours["name"].startswith("Ferrule"):
            rows = [
                r
                for r in f["model"]["speeds"]
                if (r["model"], r["precision"]) == (ours["model"], ours["precision"])
            ]
            yield ours, [r for r in rows if not r["name"].startswith(("Ferrule", "transformers"))]


def _lead(ours: Any, peers: list[Any], work: str) -> float:
    return ours[work] / max(peer[work] for peer in peers)


def _graph_lead(row: Any, ours: str = "Ferrule") -> float:
    return min(row[peer] for peer in _GRAPH_PEERS) / row[ours]


def _retrieval_peer(row: Any) -> float:
    """At its best batch size."""
    return float(max(row[key] for key in row if key.startswith("peer")))


@table
def machine(f: Figures) -> Rows:
    facts, rows = f["model"]["machine"], f["attention"]["results"]
    slowest, *_, fastest = sorted(row["bytes_a_second"] / 1e9 for row in rows)
    peak = geometric_mean(row["operations_a_second"] for row in rows) / 1e9
    yield ["Processor", "Tier", "Threads", "PyTorch", "Bandwidth", "Float32 FMA peak"]
    yield [*map(str, facts.values()), f"{slowest:.0f} to {fastest:.0f} GB/s", f"{peak:.0f} GFLOP/s"]


@table
def headline(f: Figures) -> Rows:
    yield ["SmolLM2", "Decode", "Decode at a context of 4,096", "Prefill", "KL", "llama.cpp's KL"]
    for ours, peers in _contests(f):
        if ours["precision"] in ("int4", "int8"):
            leads = (times(_lead(ours, peers, work)) for work in _WORK)
            yield [
                f"{ours['model']}, {ours['precision']}",
                *leads,
                *(divergence(r["KL"]) for r in (ours, peers[0])),
            ]


@table
def decoders(f: Figures) -> Rows:
    yield ["Model", "Weights", "MB", "KL", "Decode, context 128", "Decode, 4,096", "Prefill of 512"]
    for r in f["model"]["speeds"]:
        name = f"**{r['name']}**" if r["name"].startswith("Ferrule") else r["name"]
        if not r["precision"].startswith("Q"):
            yield [
                r["model"],
                name,
                number(r["bytes"] / 1e6),
                divergence(r["KL"]),
                *(number(r[w]) for w in _WORK),
            ]


@table
def files(f: Figures) -> Rows:
    yield ["File", "Bytes", "KL", "Decode, context 128", "Decode, 4,096", "Prefill of 512"]
    for ours, peers in _contests(f):
        if ours["precision"].startswith("Q"):
            leads = (times(_lead(ours, peers, key)) for key in ("bytes", "KL", *_WORK))
            yield [f"{ours['model']}, {ours['precision']}", *leads]


@table
def perplexity(f: Figures) -> Rows:
    yield ["SmolLM2-135M", "Perplexity"]
    yield from ([r["model"], f"{r['perplexity']:.3f}"] for r in f["model"]["perplexity"])


@table
def engine(f: Figures) -> Rows:
    yield [
        "Context 128",
        "Exported",
        "Of the bandwidth",
        "`model.generate`",
        "Of the bandwidth",
        "llama.cpp Q4_0",
    ]
    for r in f["model"]["decode"]:
        ours = (
            cell
            for key in ("exported", "generate")
            for cell in (number(r[key]), f"{r[key] / r['limit']:.0%}")
        )
        yield [r["model"], *ours, number(r["llama.cpp"])]


@table
def drafts(f: Figures) -> Rows:
    yield [
        "1.7B, greedy",
        "No drafts, tokens a second",
        "Copied drafts",
        "With the 135M",
        "llama.cpp Q4_0, no drafts",
    ]
    for r in f["model"]["drafts"]:
        gains = (times(r[key] / r["none"]) for key in ("copied", "model"))
        yield [r["kind"].capitalize(), number(r["none"]), *gains, number(r["llama.cpp"])]


@table
def crowded(f: Figures) -> Rows:
    speeds = f["model"]["crowded"]
    yield ["135M, tokens a second", "Beside a busy process", "One thread fewer, alone"]
    yield from (
        [name, number(speeds["beside"][name]), number(alone)] for name, alone in speeds["alone"].items()
    )


@table
def hybrids(f: Figures) -> Rows:
    yield [
        "Model",
        "Decode, context 128",
        "Of the bandwidth",
        "Over llama.cpp",
        "Prefill of 512",
        "Over llama.cpp",
    ]
    for r in f["model"]["hybrids"]:
        decode, prefill = ([number(r[w]), times(r[w] / r[f"{w}, llama.cpp"])] for w in ("decode", "prefill"))
        yield [r["model"], decode[0], f"{r['decode'] / r['limit']:.0%}", decode[1], *prefill]


@table
def graphs(f: Figures) -> Rows:
    names = "Ferrule", "transformers", *_GRAPH_PEERS
    yield ["Float32, milliseconds", *names, "Over the faster peer", "Ferrule in int8"]
    for r in (*f["model"]["encoders"], *f["model"]["images"]):
        in_int8 = number(r["in int8"] * 1e3) if "in int8" in r else ""
        yield [r["work"], *(number(r[name] * 1e3) for name in names), times(_graph_lead(r)), in_int8]


@table
def encoders_in_int8(f: Figures) -> Rows:
    yield ["MiniLM-L6, over ONNX Runtime", "`accelerate`", "Exported", "Our cosine to float32", "Its cosine"]
    for r in f["model"]["encoders-int8"]:
        leads = (
            times(r["seconds"]["ONNX Runtime"] / r["seconds"][key]) for key in ("accelerated", "exported")
        )
        cosines = (f"{r['cosine'][key]:.4f}" for key in ("exported", "ONNX Runtime"))
        yield [" x ".join(map(str, r["shape"])), *leads, *cosines]


@table
def speech(f: Figures) -> Rows:
    seconds = f["model"]["speech"]
    yield ["Seconds", *seconds]
    yield ["Whisper-base in int8: 30 s of sound, 48 tokens", *map(number, seconds.values())]


@table
def start(f: Figures) -> Rows:
    alone, served = f["model"]["exported"], f["serve"]["http"]["start"]
    first, *later = (calls[0] - min(calls) for calls in f["model"]["start"])
    yield ["SmolLM2-135M in int4", "Takes", "Beside"]
    for title, r, ours, other, unit, what in (
        (
            "Exported: from the shell to the first token",
            alone,
            "first token",
            "import torch",
            "s",
            "for `import torch`",
        ),
        ("Its peak memory", alone, "peak", "files", "MB", "in the folder"),
        ("Served: until it is ready", served, "ready", "import torch", "s", "for `import torch`"),
        ("Its memory when idle", served, "resident", "files", "MB", "in the folder"),
        ("Its first request", served, "first", "later", "s", "for a later one"),
    ):
        ours, other = (f"{number(r[key] * (1e-6 if unit == 'MB' else 1))} {unit}" for key in (ours, other))
        yield [title, ours, f"{other} {what}"]
    stored = geometric_mean(later)
    yield [
        "In PyTorch, in float32: tracing",
        f"{number(first)} s",
        f"{number(stored)} s with the trace on disk",
    ]


@table
def batching(f: Figures) -> Rows:
    yield [
        "16 requests at once",
        "Tokens a second",
        "First token, median ms",
        "Between tokens, 95th percentile",
    ]
    for r in f["serve"]["load"]:
        figures = (r[key] for key in ("tokens a second", "first token median", "between tokens 95th"))
        yield [f"{r['model']}, {r['name']}", *map(number, figures)]


@table
def chats(f: Figures) -> Rows:
    yield ["Chats at once", "Tokens a second"]
    yield from ([name, number(speed)] for name, speed in f["serve"]["http"]["decoding"].items())


@table
def retrieval(f: Figures) -> Rows:
    yield [
        "Texts a second",
        "32 a request",
        "1 a request",
        "ONNX Runtime",
        "Our cosine to float32",
        "Its cosine",
    ]
    for task, title in (("embed", "Embedding"), ("rerank", "Reranking")):
        r = f["serve"]["http"][task]
        speeds = r["32 a request"], r["1 a request"], _retrieval_peer(r)
        yield [title, *map(number, speeds), *(f"{r[f'cosine of {key}']:.4f}" for key in ("ours", "peer"))]


@table
def adapters(f: Figures) -> Rows:
    yield ["135M in float32, tokens a second", "Ferrule", "PEFT"]
    yield [
        "8 rows with 8 adapters of rank 16",
        *(number(f["model"]["adapters"][key]) for key in ("Ferrule", "peft")),
    ]


@table
def linear(f: Figures) -> Rows:
    rows = {(tuple(r["shape"]), r["format"]): r for r in f["linear"]["linear"]}
    yield [
        "Rows x inputs x outputs",
        "float32, over PyTorch",
        "bfloat16, over PyTorch",
        "int8, over the FMA peak",
        "int4, over the FMA peak",
    ]
    for shape in dict.fromkeys(shape for shape, _ in rows if shape[0] >= 64):
        floats = (rows[shape, name]["over PyTorch"] for name in ("float32", "bfloat16"))
        integers = (rows[shape, name]["of FMA peak"] for name in ("int8", "int4"))
        yield [" x ".join(map(str, shape)), *map(times, (*floats, *integers))]


@table
def linear_for_few_rows(f: Figures) -> Rows:
    rows, names = (
        {(tuple(r["shape"]), r["format"]): r for r in f["linear"]["linear"]},
        ("float32", "bfloat16", "int8", "int4"),
    )
    yield ["Rows x inputs x outputs", *names]
    for shape in dict.fromkeys(shape for shape, _ in rows if shape[0] < 64):
        yield [" x ".join(map(str, shape)), *(f"{rows[shape, name]['of limit']:.0%}" for name in names)]


@table
def attention(f: Figures) -> Rows:
    yield [
        "Work",
        "Cache",
        "Over the fastest peer",
        "On the worst shape",
        "Of the limit",
        "The same, capped at `avx2`",
    ]

    def share(suite: str, kind: tuple[str, str]) -> str:
        own = [r["of_limit"] for r in f[suite]["results"] if (r["work"], r["precision"]) == kind]
        return f"{geometric_mean(own):.0%}" if own else ""

    every = f["attention"]["results"]
    for kind in dict.fromkeys((r["work"], r["precision"]) for r in every):
        leads = [r["ratio"] for r in every if (r["work"], r["precision"]) == kind]
        shares = (share(suite, kind) for suite in ("attention", "attention-avx2"))
        yield [_ATTENTION[kind[0]], kind[1], times(geometric_mean(leads)), times(min(leads)), *shares]


@table
def long_context(f: Figures) -> Rows:
    yield ["Queries", "Rows in use", "Window", "Milliseconds", "Growth of the peak memory, MiB"]
    for r in f["attention"]["long_context"]:
        sizes = (f"{r[key]:,}" if r[key] else "" for key in ("queries", "end", "window"))
        yield [*sizes, number(r["seconds"] * 1e3), f"{r['extra_bytes'] / 2**20:.1f}"]


@table
def operators(f: Figures) -> Rows:
    rows = f["operators"]["results"]
    yield ["Work", "Shape", "Microseconds", "Of the limit", "Over PyTorch", "On an odd shape"]
    for usual, odd in zip(rows[::2], rows[1::2], strict=True):
        figures = number(usual["seconds"] * 1e6), f"{usual['of_limit']:.0%}"
        yield [usual["row"], usual["shape"], *figures, times(usual["ratio"]), times(odd["ratio"])]


@table
def calls(f: Figures) -> Rows:
    modes = f["overhead"]["seconds"]
    yield ["Microseconds", "`no_grad`", "`inference_mode`", "With its backward"]
    for route in modes["no_grad"]:
        yield [route, *(number(seconds[route] * 1e6) for seconds in modes.values())]


@table
def hosts(f: Figures) -> Rows:
    small, large, names = f["hosts"]["small"], f["hosts"]["large"], ("NumPy", "JAX", "ONNX Runtime")
    yield ["Time, over that in PyTorch", *names]
    yield from ([kernel, *(times(r[name] / r["PyTorch"]) for name in names)] for kernel, r in large.items())
    yield ["A small call, over `np.negative`", times(small["Ferrule"] / small["np.negative"]), "", ""]


@table
def builds(f: Figures) -> Rows:
    yield ["Route", "Seconds"]
    yield from ([route, number(seconds)] for route, seconds in f["build"]["cold"].items())
    yield ["ferrule.load, from the cache", number(f["build"]["warm"])]
    yield ["Generating the code of 1,000 operators", number(f["build"]["generation"]["1000"])]


def _every_lead(f: Figures) -> Iterator[tuple[str, str, float]]:
    for ours, peers in _contests(f):
        for work in _WORK:
            peer = max(peers, key=lambda r: r[work])["name"]
            yield f"{ours['model']} in {ours['precision']}, {work}", peer, _lead(ours, peers, work)
    for r in f["model"].get("hybrids", ()):
        yield from (
            (f"{r['model']}, {w}", "llama.cpp", r[w] / r[f"{w}, llama.cpp"]) for w in ("decode", "prefill")
        )
    for r in (*f["model"]["encoders"], *f["model"]["images"]):
        yield f"{r['work']}, in float32", min(_GRAPH_PEERS, key=r.get), _graph_lead(r)
    for r in f["model"]["encoders-int8"]:
        lead = r["seconds"]["ONNX Runtime"] / r["seconds"]["accelerated"]
        yield f"MiniLM-L6, {' x '.join(map(str, r['shape']))}, in int8", "ONNX Runtime", lead
    for task in ("embed", "rerank"):
        r = f["serve"]["http"][task]
        for size in ("32 a request", "1 a request"):
            yield f"`{task}` over HTTP, {size}", "ONNX Runtime, in process", r[size] / _retrieval_peer(r)
    for r in f["linear"]["linear"]:
        if r["over PyTorch"]:
            yield (
                f"`linear` in {r['format']}, {' x '.join(map(str, r['shape']))}",
                "PyTorch",
                r["over PyTorch"],
            )
    for r in f["attention"]["results"]:
        heads = "/".join(map(str, r["heads"]))
        shape = f"{heads} {r['layout']}, {r['batch']} x {r['queries']} queries, context {r['context']:,}"
        yield f"`attention` in {r['precision']}, {shape}", r["fastest"].partition(",")[0], r["ratio"]
    for r in f["operators"]["results"]:
        yield f"{r['row']}, {r['shape']}", "PyTorch", r["ratio"]


@table
def behind(f: Figures) -> Rows:
    yield ["Work", "Peer", "Ferrule's speed over it"]
    yield from ([work, peer, times(lead)] for work, peer, lead in _every_lead(f) if lead < 0.995)


def markdown(rows: Rows) -> str:
    return operator_docs.table(next(rows), list(rows)) + "\n"


def store(folder: Path) -> None:
    """A line for each suite, with five digits of each figure."""
    lines = []
    for path in sorted(folder.glob("*.json")):
        suite = json.loads(path.read_bytes(), parse_float=lambda text: float(f"{float(text):.5g}"))
        lines.append(f'"{path.stem}": {json.dumps(suite)}')
    _STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a page is stale")
    parser.add_argument(
        "--take", type=Path, metavar="FOLDER", help="first store each SUITE.json of a new run"
    )
    options = parser.parse_args()
    if options.take:
        store(options.take)
    figures = json.loads(_STORED.read_bytes())
    for page in map(operator_docs.ROOT.joinpath, _PAGES):
        old = page.read_text()
        wanted = _BLOCK.sub(lambda block: block[1] + markdown(_TABLES[block[2]](figures)) + block[3], old)
        if not options.check:
            page.write_text(wanted)
        elif old != wanted:
            sys.exit(f"{page} is stale; run `make docs`")


if __name__ == "__main__":
    main()
