"""The parts of the GPU benchmark that need no GPU: what it counts, and how it judges."""

import numpy as np
import pytest

from benchmarks.gpu import report
from benchmarks.gpu.rows import ROWS, SPARSE_BLOCK, Attention

MACHINE = {"device": "card", "read_gbs": 1000.0}


@pytest.mark.parametrize("options", [{}, {"window": 100}, {"left_padding": 1000}, {"sparse_layouts": 8}], ids=str)
def test_only_visible_scores_are_counted(options):
    shape = Attention(1500, 2000, **options)
    position, key = np.ogrid[500:2000, :2000]
    visible = (key <= position) & (key >= (shape.left_padding or 0)) & (position - key < (shape.window or 2000))
    if shape.sparse_layouts:
        visible = visible & shape.block_mask()[:, position // SPARSE_BLOCK, key // SPARSE_BLOCK]
    assert shape.scores() == visible.sum() / (shape.sparse_layouts or 1)


def test_targets_are_met_missed_or_unmeasured(tmp_path):
    row = next(row for row in ROWS if row.read_share)
    runs = [
        {"ours": {"us": 100.0}, "ort": {"us": 150.0}, "cudnn": {"us": 50.0}},
        {"ours": {"us": 100.0}, "ort": {"us": 90.0}, "cudnn": {"us": 400.0}},
        {"ours": {"failure": "wrong answer"}, "ort": {"us": 90.0}},
    ]
    records = [report.make_record(row, "float16", results) for results in runs]
    assert [record["targets"][0]["met"] for record in records] == [True, False, None]
    assert "MISSED" in report.row_lines(records[1])
    assert "wrong answer" in report.row_lines(records[2])
    mean, share, _ = report.overall_targets(MACHINE, records)
    assert (mean["value"], share["value"]) == pytest.approx((2**0.5, 0.5))

    pytest.importorskip("matplotlib")
    report.draw_chart({"machine": MACHINE, "rows": records}, tmp_path / "chart.svg")
    assert "1.50" in (tmp_path / "chart.svg").read_text()
