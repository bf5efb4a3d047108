"""Test that the files in `released/0.1.0/`, which lmppl 0.1.0 wrote, are still readable."""

import json
import shutil
from pathlib import Path

import pandas
import pytest
import tiny

import lmppl

RELEASED = Path(__file__).parent / "released/0.1.0"
STORED = json.loads((RELEASED / "output/results.json").read_text())["results"]


def test_output_directory_returns_every_metric(cli):
    results = cli("report", RELEASED / "output", "--json").results
    for actual, expected in zip(results, STORED, strict=True):
        # A comparison is recomputed from the stored statistics, so its interval uses the current method.
        assert all(
            actual[name] == expected[name] for name in expected.keys() & actual.keys() - {"comparison"}
        )
    assert results[1]["comparison"]["difference"] == STORED[1]["comparison"]["difference"]
    assert set(STORED[0]) - set(results[0]) == {"key", "revision", "versions", "files"}
    low, high = results[1]["comparison"]["interval"]
    assert low < results[1]["comparison"]["difference"] < high


def test_output_directory_renders_a_report(tmp_path):
    lmppl.write_report(RELEASED / "output", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(f"{entry['perplexity']:,.2f}" in page for entry in STORED)


def test_a_new_run_archives_the_previous_results(cli, tmp_path):
    directory = shutil.copytree(RELEASED / "output", tmp_path / "output")
    lmppl.evaluate("uniform", ["Rain."], tokenizer="byte", output=directory)
    archived = cli("report", directory / "earlier", "--json").results
    assert {entry["signature"] for entry in archived} == {entry["signature"] for entry in STORED}
    assert len(pandas.read_parquet(directory / "earlier/documents")) == sum(
        entry["documents"] for entry in STORED
    )


@pytest.mark.parametrize("name", ["words.lmppl", "subwords.lmppl", "topics.lmppl"])
def test_a_saved_model_gives_the_recorded_log_likelihood(name):
    expected = json.loads((RELEASED / "log_likelihoods.json").read_text())[name]
    assert lmppl.evaluate(RELEASED / name, tiny.SENTENCES[:20]).log_likelihood == pytest.approx(
        expected, rel=1e-7
    )
