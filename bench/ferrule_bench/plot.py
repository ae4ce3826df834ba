from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def attention(results: dict[str, Any], path: Path) -> None:
    """Decode time against context, for 32 query heads over 8 KV heads of 128, each peer in its best form."""
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    axes = figure.subplots(1, 3, sharey=True)
    for panel, precision in zip(axes, ("float32", "16-bit", "int8"), strict=True):
        rows = [
            r
            for r in results["results"]
            if (r["work"], r["precision"], tuple(r["heads"])) == ("decode", precision, (32, 8, 128))
        ]
        contexts = sorted({row["context"] for row in rows})
        for number, name in enumerate(("Ferrule", "PyTorch", "ExecuTorch", "ONNX Runtime", "ggml", "limit")):
            times = [
                [
                    time
                    for row in rows
                    if row["context"] == context
                    for key, time in (
                        row["peers"] | {"Ferrule": row["seconds"], "limit": row["least_seconds"]}
                    ).items()
                    if key.startswith(name)
                ]
                for context in contexts
            ]
            if times and all(times):
                style = (
                    {"linestyle": "--", "color": "grey"}
                    if name == "limit"
                    else {"marker": "o", "color": f"C{number}"}
                )
                panel.loglog(contexts, [min(found) * 1e3 for found in times], label=name, **style)
        panel.set(title=f"{precision}{', peers in 8 or 16 bits' * (precision == 'int8')}", xlabel="context")
        panel.set_xticks(contexts, [str(context) for context in contexts])
        panel.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
    axes[0].set_ylabel("ms for one token, heads 32/8/128")
    axes[0].legend(fontsize="small")
    figure.savefig(path, dpi=90)
