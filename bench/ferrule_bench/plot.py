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


def model(results: dict[str, Any], path: Path) -> None:
    """A row of panels for each model: the quantised contenders' speeds, and their sizes and divergences."""
    rows = [row for row in results["speeds"] if row["precision"] in ("int4", "int8")]
    if not rows:
        print("No plot was drawn, since it needs the int4 or int8 rows.")
        return
    shapes = list(dict.fromkeys(row["model"] for row in rows))[::-1]
    works = [
        key for key in sorted(rows[0], key=len) if key.startswith(("decode", "prefill")) and "," not in key
    ]
    figure = Figure(figsize=(11, 0.6 + 0.36 * len(rows)), layout="constrained")
    groups = [[row for row in rows if row["model"] == shape] for shape in shapes]
    grid = figure.subplots(
        len(shapes), len(works), sharey="row", squeeze=False, height_ratios=[len(group) for group in groups]
    )
    for panels, group in zip(grid, groups, strict=True):
        labels = [
            f"{row['name']}, {row['bytes'] / 1e6:.0f} MB" + (f", KL {row['KL']:.2g}" if row["KL"] else "")
            for row in group
        ]
        colours = ["C0" if row["name"].startswith("Ferrule") else "0.7" for row in group]
        for panel, work in zip(panels, sorted(works, key=lambda name: name[0]), strict=True):
            panel.bar_label(panel.barh(labels, [row[work] for row in group], color=colours), fmt="%.0f")
            panel.set(title=f"{group[0]['model']}, {work}", xticks=[])
            panel.title.set_fontsize("medium")
            panel.margins(x=0.2)
        panels[0].invert_yaxis()
    figure.supxlabel("tokens a second", fontsize="medium")
    figure.savefig(path, dpi=90)
