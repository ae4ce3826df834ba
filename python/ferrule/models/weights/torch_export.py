"""An exported graph reads a packed weight's data, so the parameter would only store that a second time."""

from __future__ import annotations

from torch.export import ExportedProgram

from ferrule._runtime.imports import after_import
from ferrule._torch import private
from ferrule.models.weights.packed import PackedParameter


def _drop_packed_parameters(program: ExportedProgram) -> None:
    packed = {name: p for name, p in program.state_dict.items() if isinstance(p, PackedParameter)}
    if not packed:
        return
    for parameter in packed.values():
        parameter.source.is_exported = True
    specs, nodes = program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")
    for spec, node in [*zip(specs, nodes, strict=True)]:
        if spec.target in packed and not node.users:
            program.graph.erase_node(node)
            specs.remove(spec)
    for name in packed.keys() - {spec.target for spec in specs}:
        del program.state_dict[name]
    program.graph_module.recompile()


after_import(private.EXPORTER, lambda: private.after_each_export(_drop_packed_parameters))
