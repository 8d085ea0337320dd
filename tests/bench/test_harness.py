"""The benchmarks' harness: what it counts, how it judges, and what it writes."""

import json
import re
import shutil

import numpy as np
import pytest

import ort_attention
from benchmarks import pages, report
from benchmarks.__main__ import MEANS, ROWS, main
from benchmarks.models import generators
from benchmarks.rows import Generation, Row, Settings
from ort_attention.bench.shapes import SPARSE_BLOCK, Shape
from tests.rewrite.seq2seq import write_folder

MACHINE = {"description": "A card", "read_gbs": 1000.0}


@pytest.mark.parametrize("options", [{}, {"window": 100}, {"left_padding": 1000}, {"sparse": True}], ids=str)
def test_only_visible_scores_are_counted(options):
    shape = Shape(1500, 2000, **options)
    position, key = np.ogrid[500:2000, :2000]
    visible = (key <= position) & (key >= (shape.left_padding or 0)) & (position - key < (shape.window or 2000))
    if shape.sparse:
        visible = visible & shape.block_mask()[:, position // SPARSE_BLOCK, key // SPARSE_BLOCK]
    assert shape.flops() == pytest.approx(4 * 32 * 128 * 1500 * 2000 * visible.mean())


def test_traffic_is_the_inputs_the_output_and_the_visible_cache():
    assert Shape(1, 1000, cache="int8", window=100).traffic("float16") == 2 * 128 * (32 * 2 + 8 * 100)
    assert Shape(10, 10, rotary=True, query_and_key=True).traffic("float32") == 4 * 10 * 32 * 128 * 4


def test_targets_are_met_missed_or_unmeasured(tmp_path):
    row = next(row for row in ROWS["cuda"] if row.read_share)
    runs = [
        {"ours": {"us": 100.0}, "ort": {"us": 150.0}, "cudnn": {"us": 50.0}},
        {"ours": {"us": 100.0}, "ort": {"us": 90.0}, "cudnn": {"us": 400.0}},
        {"ours": {"failure": "wrong answer"}, "ort": {"us": 90.0}},
    ]
    records = [report.make_record(row, "float16", results) for results in runs]
    assert [record["targets"][0]["met"] for record in records] == [True, False, None]
    assert "MISSED" in report.row_lines(records[1])
    assert "wrong answer" in report.row_lines(records[2])
    run = {"device": "cuda", "machine": MACHINE, "rows": records}
    mean, share, _ = report.overall_targets(run, MEANS["cuda"])
    assert (mean["value"], share["value"]) == pytest.approx((2**0.5, 0.5))

    blocks = ["table cuda decode", "chart cuda chart.svg decode", "table cpu decode", "table cuda prefill decode"]
    page = tmp_path / "page.md"
    page.write_text("".join(f"<!-- {block} -->\nold\n<!-- end -->\n" for block in blocks))
    pages.publish(run, [page])
    assert f"| {row.name} | 100 | **0.90** (1) | 4.00 |" in page.read_text()
    assert page.read_text().count("old") == 2
    assert "1.50" in (tmp_path / "chart.svg").read_text()


def test_the_docs_ask_only_for_groups_that_exist():
    text = "".join(page.read_text() for page in pages.PAGES)
    for device, words in re.findall(r"<!-- (?:table|chart) (\w+) (?:\S+\.png )?(.*) -->", text):
        assert set(words.split()) <= {row.group for row in ROWS[device]}


@pytest.mark.parametrize(
    ("call", "peers"),
    [(Generation("tiny", 9, "decode"), ("builder", "rebuilt")), (Generation(".", 9, answer=4), ("original",))],
)
def test_a_generator_is_timed_beside_its_peers(tmp_path, call, peers):
    settings = Settings("float32", peers, models=write_folder(tmp_path, is_merged=True))
    results = generators.measure_row(Row("group", call.model, call, ()), settings)
    assert {name for name, result in results.items() if "us" in result} == {"ours", *peers}


def test_another_build_is_a_contender(tmp_path, capsys):
    other = shutil.copy(ort_attention.get_library_path(), tmp_path / "other.so")
    (tmp_path / "broken.so").write_text("no library")
    libraries = ["--library", f"other={other}", "--library", f"broken={tmp_path}/broken.so"]
    assert main(["cpu", "--rows", "s16 h9/3", "--seconds", "0", *libraries, "--json", str(tmp_path / "run.json")]) == 0
    (record,) = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert {name for name, result in record["results"].items() if "us" in result} == {"ours", "ort", "other"}
    assert "geometric mean of 1 rows over other" in capsys.readouterr().out
