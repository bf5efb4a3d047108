"""Compare jobs with the results that lmppl 0.2.0 recorded, and reuse the directories that it wrote.

`released/0.2.0/record.py` wrote the fixtures. These tests use only the command line and the public API.
"""

import json
import re
import shlex
import shutil
from collections import Counter
from importlib.resources import files
from pathlib import Path

import pandas
import pytest

import lmppl

FIXTURES = Path(__file__).parent / "released/0.2.0"
JOBS = json.loads((FIXTURES / "jobs.json").read_text())
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
# Timings and notes depend on the machine. A mixture's `members` is a hash that includes lmppl's version.
UNSTABLE_KEYS = {"seconds", "tokens_per_second", "notes", "lmppl", "members"}
VERSION_FIELDS = re.compile(r" (lmppl|members)=\S+")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    for name in ("train.txt", "test.txt", "sentences.jsonl"):
        (tmp_path / name).write_bytes(files("lmppl").joinpath("samples", name).read_bytes())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)  # the recorded precision is float32


def assert_matches(actual, expected, path=""):
    """Compare JSON values recursively: floats to 1e-5, and signatures without lmppl's version."""
    if isinstance(expected, dict):
        for key in expected.keys() - UNSTABLE_KEYS:
            assert_matches(actual[key], expected[key], f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_matches(actual_item, expected_item, f"{path}[{index}]")
    elif isinstance(expected, float):
        # Percentiles are read from a histogram, so rounding can move one to the next bin.
        tolerance = 1e-2 if re.search(r"(kl_percentiles|probability_change)\.\d", path) else 1e-5
        if re.search(r"macro_\w+[._]interval", path):  # version 0.2.0 approximated Student's quantile
            assert actual == pytest.approx(expected, abs=2e-3), path
            return
        assert actual == pytest.approx(expected, rel=tolerance, abs=1e-5), path
    elif path.endswith(".signature"):
        assert VERSION_FIELDS.sub("", actual) == VERSION_FIELDS.sub("", expected), path
    else:
        assert actual == expected, path


def read_jsonl_files(directory):
    return {
        path.name: list(map(json.loads, path.read_text().splitlines()))
        for path in Path(directory).glob("*.jsonl")
    }


@pytest.mark.parametrize("name", JOBS)
def test_results_rows_and_signatures_are_unchanged(cli, name):
    arguments = [*shlex.split(JOBS[name]), "--json"]
    if "--per" not in arguments:
        assert_matches(cli(*arguments).results, EXPECTED[name]["results"])
        arguments += ["--per", "document"]
    assert_matches(cli(*arguments).rows, EXPECTED[name]["rows"])


def test_output_directory_returns_every_metric(cli):
    assert_matches(cli("report", "output", "--json").results, EXPECTED["output"]["results"])
    lmppl.write_report("output", "report.html")
    page = Path("report.html").read_text("utf-8")
    assert all(f"{result['perplexity']:,.2f}" in page for result in EXPECTED["output"]["results"])


@pytest.mark.parametrize("name", ["output", "interrupted"])
def test_rerun_into_a_released_directory_gives_the_recorded_result(cli, name):
    assert_matches(cli(*shlex.split(JOBS[name]), "-o", name, "--json").results, EXPECTED[name]["results"])
    assert_matches(cli("report", name, "--json").results, EXPECTED[name]["results"])
    rows = pandas.read_parquet(f"{name}/documents").sort_values(["model", "document"])
    expected = [row["log_likelihood"] for row in EXPECTED[name]["rows"]]
    assert rows.log_likelihood.tolist() == pytest.approx(expected, rel=1e-5)


def test_interrupted_directory_has_shard_files_and_a_journal():
    suffixes = Counter(path.suffix for path in Path("interrupted").glob("**/*"))
    assert (suffixes[".zst"], suffixes[".npz"]) == (2, 1)


def test_filter_gives_the_recorded_records():
    lmppl.filter("words.lmppl", "corpus", "new", lowest=0.5, max_unknown_share=1)  # as in 0.2.0
    assert_matches(read_jsonl_files("new"), read_jsonl_files("filtered"))


def test_filter_directory_is_reused_without_overwrite():
    expected = read_jsonl_files("filtered")
    assert lmppl.filter("words.lmppl", "corpus", "filtered").kept == 12
    assert lmppl.filter("words.lmppl", "corpus", "filtered", lowest=0.5, max_unknown_share=1).kept == 6
    assert_matches(read_jsonl_files("filtered"), expected)
