"""The parts of the GPU benchmark that need no GPU: what it counts, and how it judges."""

import numpy as np
import pytest

from benchmarks.gpu import report
from benchmarks.gpu.rows import ROWS, Call
from ort_attention.bench.shapes import SPARSE_BLOCK

MACHINE = {"device": "card", "read_gbs": 1000.0}


@pytest.mark.parametrize("options", [{}, {"window": 100}, {"left_padding": 1000}, {"sparse": True}], ids=str)
def test_only_visible_scores_are_counted(options):
    shape = Call(1500, 2000, **options)
    position, key = np.ogrid[500:2000, :2000]
    visible = (key <= position) & (key >= (shape.left_padding or 0)) & (position - key < (shape.window or 2000))
    if shape.sparse:
        visible = visible & shape.block_mask()[:, position // SPARSE_BLOCK, key // SPARSE_BLOCK]
    assert shape.flops() == pytest.approx(4 * 32 * 128 * 1500 * 2000 * visible.mean())


def test_traffic_is_the_inputs_the_output_and_the_visible_cache():
    assert Call(1, 1000, cache="int8", window=100).traffic("float16") == 2 * 128 * (32 * 2 + 8 * 100)
    assert Call(10, 10, rotary=True, query_and_key=True).traffic("float32") == 4 * 10 * 32 * 128 * 4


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
