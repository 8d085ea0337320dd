"""Proves which results depend on the rows that a model computes for padding tokens.

`grid` finds the batch and token axes of a tensor, `mapping` says how a node carries axes from its inputs to its
outputs, `pooling` finds nodes that read some rows only, and `demand` follows all that back from the outputs.
"""

from ort_attention.analysis.token_rows.blind import blind_row_reader, leading_pick
from ort_attention.analysis.token_rows.demand import Demand, masked_attention
from ort_attention.analysis.token_rows.grid import Axes, Grid

__all__ = ["Axes", "Demand", "Grid", "blind_row_reader", "leading_pick", "masked_attention"]
