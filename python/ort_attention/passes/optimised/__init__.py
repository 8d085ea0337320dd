"""Takes apart what ONNX Runtime's optimizer has fused, so that the later passes treat such a file like any other."""

from __future__ import annotations

import onnx_ir as ir

from ort_attention.analysis.symbolic import Shapes, Unknown
from ort_attention.graph.builder import Builder
from ort_attention.graph.reading import MICROSOFT, node_name, tidy
from ort_attention.passes import cleanup
from ort_attention.passes.optimised import packed, padded
from ort_attention.passes.options import Options
from ort_attention.passes.report import Layer, Refusal

_RULES = {
    "Attention": padded.attention,
    "QAttention": padded.quantised_attention,
    "MultiHeadAttention": padded.multi_head_attention,
    "EmbedLayerNormalization": padded.embeddings,
    "QEmbedLayerNormalization": padded.embeddings,
    "PackedAttention": packed.attention,
    "PackedMultiHeadAttention": packed.multi_head_attention,
    "RemovePadding": packed.remove_padding,
    "RestorePadding": packed.restore_padding,
}
# These become our nodes at once: their tokens are packed already, which the attention pass would not follow.
_FUSED_HERE = ("PackedAttention", "PackedMultiHeadAttention")
# The attention nodes that only this pass reports on.
OWN_NODES = ("Attention", "QAttention", *_FUSED_HERE)


def respell_optimised(model: ir.Model, options: Options) -> list[Layer]:
    nodes = [node for node in model.graph.all_nodes() if node.domain == MICROSOFT and node.op_type in _RULES]
    if not any(node.op_type.endswith("Attention") for node in nodes):
        return []
    outer, layers = Builder.of(model), []
    shapes = Shapes(model.graph, outer.opset)
    plans = []
    for graph in list(model.graphs()):
        build = outer.within(graph)
        replacements: dict[ir.Value, ir.Value] = {}
        for node in (node for node in nodes if node.graph is graph):
            try:
                results = _RULES[node.op_type](build, shapes, node)
            except (Refusal, Unknown) as error:
                refusal = (
                    error if isinstance(error, Refusal) else Refusal(f"its shapes could not be worked out: {error}")
                )
                layers += [refusal.about(node_name(node))] * (node.op_type in OWN_NODES)
                continue
            replacements.update(zip(node.outputs, results, strict=False))
            if node.op_type in _FUSED_HERE:
                layers.append(Layer(node_name(node), operator="VarlenAttention", absorbed=("packed tokens",)))
        plans.append((build, replacements))
    for build, replacements in plans:
        cleanup.replace(build, replacements)
    tidy(model)
    return layers
