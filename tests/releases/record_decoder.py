"""Wrote the graphs that name the decoder's operators, with 0.2.0, the last to have them: record_decoder.py FOLDER"""

import copy
import sys
from pathlib import Path

import torch

from ferrule import ops


class Decoder(torch.nn.Module):
    """Two heads and one KV head of 4, a width of 8, and caches of 6 rows."""

    def forward(self, x, angles, mask, starts, matrices, vectors, floats, levels, parameters):
        (query, narrow, square), (wide, short), turn = matrices, vectors, (angles.cos(), angles.sin())
        weights, biases = (query, narrow, narrow.flip(1), square), {"q_bias": wide, "k_bias": short}
        options = {"mask": mask, "starts": starts, "window": 3, "scale": 0.4, "eps": 0.1}
        norms = {"q_norm_weight": short, "k_norm_weight": short.flip(0)}
        rounded = ops.attention_block(x, *turn, *levels, 0, 2, wide, *weights, *parameters, **options)
        first = ops.attention_block(
            x, *turn, *floats[:2], 2, 2, wide, *weights, **biases, **norms, **options,
            v_bias=-short, o_bias=-wide, residual=False,
        )  # fmt: skip
        mlp = (8, wide, query, square, query)
        second = ops.mlp_block(x, *mlp, gate_bias=wide, up_bias=-wide, down_bias=2 * wide, residual=False)
        third = ops.mlp_block(x, *mlp, eps=0.1, out=torch.empty_like(x))
        lists = [[each, each.flip(-1 if each.ndim == 1 else 1)] for each in (wide, *weights, *mlp[1:])]
        more = {"q_biases": [wide, -wide], "v_biases": [short, -short], "k_norms": [short, 2 * short]}
        whole = ops.decoder_layers(x, *turn, floats[2:4], floats[4:], 2, 2, 8, *lists, **more, **options)
        return rounded, first, second, third, whole


def main(folder):
    torch.manual_seed(0)
    mask = torch.ones(2, 6, dtype=torch.bool)
    mask[0, 1] = False
    inputs = (
        torch.randn(2, 3, 8),
        torch.randn(1, 3, 4),
        mask,
        torch.tensor([0, 1]),
        [ops.pack_weight(torch.randn(outputs, 8) / 3) for outputs in (8, 4, 8)],
        [torch.randn(8), torch.randn(4)],
        [torch.randn(2, 6, 1, 4) for _ in range(6)],
        [torch.zeros(2, 6, 1, 4, dtype=torch.int8) for _ in range(2)],
        [torch.zeros(2, 2, 6, 1, dtype=torch.int8), torch.zeros(2, 2, 6, 1), torch.zeros(2, 1, 4)],
    )
    program = torch.export.export(Decoder(), copy.deepcopy(inputs))
    for name, form in {"decoder": program, "decoder_functional": program.run_decompositions()}.items():
        for node in form.graph.nodes:
            node.meta.pop("stack_trace", None)
        form.example_inputs = None
        torch.export.save(form, folder / f"{name}.pt2")
    written = copy.deepcopy(inputs)
    torch.save(
        {"inputs": inputs, "results": Decoder()(*written), "written": written[6:]}, folder / "decoder.pt"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
