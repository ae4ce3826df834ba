"""What `make sweep` reports. `runs` and `exports` give each architecture's obstacle, if it has one."""

import importlib.metadata
import textwrap

KINDS = {"causal": "Causal", "masked": "Masked", "seq2seq": "Encoder-decoder", "image": "Image"}


def of_kind(rows, kind):
    return {
        name.removeprefix(f"{kind}-"): left for name, left in sorted(rows.items()) if name.startswith(kind)
    }


def summary(runs, exports):
    for rows, verb in ((runs, "run wholly in C"), (exports, "export")):
        yield from (f"{name}: {left}" for name, left in sorted(rows.items()) if left)
        for kind in KINDS:
            if left := of_kind(rows, kind).values():
                yield f"{kind}: of {len(left)}, {sum(not each for each in left)} {verb} and match stock"


def page(runs, exports):
    blocks = [
        "<!-- `make sweep` writes this page. -->",
        "# Architectures",
        f"By `model_type`, in transformers {importlib.metadata.version('transformers')}. Each was built small with random "
        "weights, and gave stock's logits.\nOne that is missing could not be built so, and may still work: "
        "`ferrule.describe` says how a model ran.",
    ]
    for kind, title in KINDS.items():
        rows = of_kind(runs, kind)
        lists = {
            "Wholly in C": [name for name, left in rows.items() if not left],
            "Partly in PyTorch": [name for name, left in rows.items() if left],
            "Their [export](exporting.md) is refused, or cannot generate": [
                name for name, left in of_kind(exports, kind).items() if left
            ],
        }
        blocks.append(f"## {title}")
        for words, names in lists.items():
            if names:
                text = f"**{words} ({len(names)}):** {', '.join(f'`{name}`' for name in names)}."
                blocks.append(textwrap.fill(text, 140, break_on_hyphens=False))
    return "\n\n".join(blocks) + "\n"
