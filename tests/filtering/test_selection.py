"""Each selection equals a sort of the same records in memory."""

import gzip
import json
import math
import random
import signal
import subprocess
import sys
from collections import defaultdict
from fractions import Fraction
from importlib.resources import files
from unittest import mock

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import lmppl
from lmppl.config.filter_settings import FilterSettings
from lmppl.data import sharding
from lmppl.distributed.factory import count_default_workers
from lmppl.filtering import order_statistics, spool
from lmppl.filtering.ranking import RECORD_DTYPE
from lmppl.filtering.selection import RecordSelector
from lmppl.pipeline.shard_runner import ShardRunner

TRAIN = files("lmppl").joinpath("samples/train.txt").read_text("utf-8")
SENTENCES = [sentence.strip() for sentence in TRAIN.replace("\n", " ").split(".") if sentence.strip()][:25]
UNKNOWN_TEXTS = ["qzx jkv wvv", "猫が好きです"]
SHARD_BYTES, BLOCK_ROWS = 2500, 50
SELECTIONS = [
    {"lowest": 0.29},
    {"highest": 0.3},
    {"quantiles": "0.25,0.7"},
    {"buckets": 3},
    {"lowest": 0.6, "highest": 0.7, "buckets": 7},
    {"lowest": 0.5, "group_by": "language"},
    {"quantiles": "0,0.5", "buckets": 2, "group_by": "file"},
]


def select_by_sorting(
    ranks, groups, is_unknown, lowest=None, highest=None, quantiles=None, buckets=None, **_
):
    """Return the bucket of each kept record, by its index."""
    members, kept = defaultdict(list), {}
    for index, (rank, group) in enumerate(zip(ranks, groups, strict=True)):
        if rank is not None:
            members[group].append(index)
    for scored in members.values():
        ascending = sorted((index for index in scored if not is_unknown[index]), key=ranks.__getitem__)
        descending = sorted(sorted(ascending), key=lambda index: -ranks[index])
        selected = set(ascending)
        for share, ranking in ((lowest, ascending), (highest, descending)):
            selected &= set(ranking[: int(Fraction(str(share or 1)) * len(scored))])
        low, high = (int(Fraction(bound) * len(ascending)) for bound in (quantiles or "0,1").split(","))
        selected &= set(ascending[low:high])
        kept |= {
            index: buckets and n * buckets // len(ascending)
            for n, index in enumerate(ascending)
            if index in selected
        }
    return dict(
        sorted((kept if lowest or highest or quantiles else dict.fromkeys(range(len(ranks))) | kept).items())
    )


ranks = st.sampled_from([None, math.inf, -math.inf, 0.0, 1.0, 1.0 + 2e-16, -3.5]) | st.floats(
    allow_nan=False
).map(lambda x: x + 0.0)
shares = st.none() | st.integers(1, 100).map(lambda percent: percent / 100)
options = st.fixed_dictionaries(
    {
        "lowest": shares,
        "highest": shares,
        "quantiles": st.sampled_from([None, "0,0.5", "0.29,1", "0.4,0.41"]),
        "buckets": st.none() | st.integers(1, 9),
    }
)


@given(
    st.lists(
        st.tuples(ranks, st.integers(0, 2), st.sampled_from([0, 0.5, 0.6, math.nan])), min_size=1, max_size=40
    ),
    options,
    st.sampled_from([3, 100]),
)
def test_selection_is_exact_when_the_records_exceed_memory(tmp_path_factory, records, options, block_rows):
    ranks, groups, unknown_shares = zip(*records, strict=True)
    directory = tmp_path_factory.mktemp("spool")
    rows = spool.create_rows(
        RECORD_DTYPE,
        position=np.arange(len(ranks)),
        rank=np.array(ranks, float),
        group=groups,
        unknown_share=unknown_shares,
    )
    with (
        mock.patch.object(spool, "BLOCK_ROWS", block_rows),
        mock.patch.object(order_statistics, "HISTOGRAM_BITS", 13),
    ):
        selector = RecordSelector(
            spool.Spool.write(directory, RECORD_DTYPE, [rows]), 3, FilterSettings.parse(options), directory
        )
        kept, percentiles = np.concatenate(list(selector.select_records())), selector.compute_percentiles()
    is_unknown = [share > 0.5 for share in unknown_shares]
    expected = select_by_sorting(ranks, groups, is_unknown, **options)
    assert kept["position"].tolist() == list(expected)
    if options["buckets"]:
        np.testing.assert_array_equal(kept["bucket"], np.array(list(expected.values()), float))
    ranked = sorted(
        rank
        for rank, is_dropped in zip(ranks, is_unknown, strict=True)
        if rank is not None and not is_dropped
    )
    assert len(percentiles) == 11 * bool(ranked)
    for percent, value in percentiles.items():
        assert value == ranked[max(0, math.ceil(Fraction(int(percent) * len(ranked), 100)) - 1)]


@pytest.fixture(autouse=True)
def small_shards():
    with (
        mock.patch.object(sharding, "MIN_SHARD_BYTES", SHARD_BYTES),
        mock.patch.object(spool, "BLOCK_ROWS", BLOCK_ROWS),
    ):
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    lmppl.train("ngram:3", [TRAIN], path := tmp_path_factory.mktemp("model") / "model.lmppl")
    return path


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, model):
    """Return a directory with many ties, and its records, each with its file and its perplexity from `evaluate`."""
    rng, directory = random.Random(0), tmp_path_factory.mktemp("corpus")
    texts = [*SENTENCES, *UNKNOWN_TEXTS, ""]
    perplexities = {
        text: row["perplexity"]
        for text, row in zip(texts, lmppl.evaluate(model, texts, per="document").rows, strict=True)
    }
    records = []
    for name in ("a.jsonl", "b.jsonl", "c.jsonl"):
        added = [
            {"id": len(records) + n, "text": rng.choice(texts), "language": rng.choice(["en", "fr", None, 1])}
            for n in range(50)
        ]
        (directory / name).write_text("".join(json.dumps(record) + "\n" for record in added))
        records += [record | {"file": name, "perplexity": perplexities[record["text"]]} for record in added]
    return directory, records


def read_output(directory):
    return [
        json.loads(line)
        for path in sorted(directory.glob("*.jsonl"))
        for line in path.read_text().splitlines()
    ]


def assert_equals_sort(output, records, selection):
    expected = select_by_sorting(
        [record["perplexity"] for record in records],
        [record.get(selection.get("group_by")) for record in records],
        [record["text"] in UNKNOWN_TEXTS for record in records],
        **selection,
    )
    assert expected
    assert [(record["id"], record.get("bucket")) for record in output] == list(expected.items())


# Prints the output of each selection. It runs in a new process, which has one thread and so can fork its workers.
SELECTIONS_SCRIPT = f"""
import json, pathlib, sys, lmppl
from lmppl.data import sharding
from lmppl.filtering import spool
from lmppl.pipeline.shard_runner import ShardRunner
sharding.MIN_SHARD_BYTES, spool.BLOCK_ROWS = {SHARD_BYTES}, {BLOCK_ROWS}
lmppl.filter(*sys.argv[1:], workers=3)
ShardRunner.score_shard = None
for selection in {SELECTIONS}:
    lmppl.filter(*sys.argv[1:], workers=3, **selection)
    paths = sorted(pathlib.Path(sys.argv[3]).glob("*.jsonl"))
    print(json.dumps([json.loads(line) for path in paths for line in path.open()]), flush=True)
"""


def test_each_selection_equals_a_sort_and_reuses_the_scores(model, corpus, tmp_path):
    directory, records = corpus
    lmppl.filter(model, directory, tmp_path)
    for selection in SELECTIONS:
        with mock.patch.object(ShardRunner, "score_shard", side_effect=AssertionError):
            lmppl.filter(model, directory, tmp_path, **selection)
        assert_equals_sort(read_output(tmp_path), records, selection)


def test_each_selection_on_workers_equals_a_sort_and_reuses_the_scores(model, corpus, tmp_path):
    directory, records = corpus
    output = subprocess.check_output([sys.executable, "-c", SELECTIONS_SCRIPT, model, directory, tmp_path])
    for selection, line in zip(SELECTIONS, output.splitlines(), strict=True):
        assert_equals_sort(json.loads(line), records, selection)


# The command on three cores, with a minimum input size for workers. It prints the process of each shard.
DEFAULT_WORKERS_COMMAND = f"""
import os, sys
from lmppl.cli import main
from lmppl.data import sharding
from lmppl.distributed import factory
from lmppl.pipeline.shard_runner import ShardRunner
from lmppl.utils import host
sharding.MIN_SHARD_BYTES, host.THREAD_COUNT, factory.MIN_FORKED_BYTES = {SHARD_BYTES}, 3, int(sys.argv.pop(1))
score_shard, driver_pid = ShardRunner.score_shard, os.getpid()
def report_process(*args):
    os.write(2, b"driver " if os.getpid() == driver_pid else b"worker ")
    return score_shard(*args)
ShardRunner.score_shard = report_process
main()
"""


@pytest.mark.select_if(sys.platform == "linux")
@pytest.mark.parametrize(
    ("missing_bytes", "flags", "expected_process"),
    [(0, [], "worker"), (1, [], "driver"), (0, ["--workers", "1"], "driver")],
)
def test_the_command_forks_by_default_for_a_large_corpus(
    model, corpus, tmp_path, missing_bytes, flags, expected_process
):
    directory, records = corpus
    min_bytes = sum(path.stat().st_size for path in directory.iterdir()) + missing_bytes
    arguments = [str(min_bytes), "filter", directory, "-m", model, "-o", tmp_path, "--lowest", "0.3", *flags]
    command = [sys.executable, "-c", DEFAULT_WORKERS_COMMAND, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert set(process.stderr.split()) == {expected_process}
    assert_equals_sort(read_output(tmp_path), records, {"lowest": 0.3})


def test_the_python_api_does_not_fork_by_default(model, corpus, tmp_path):
    directory, records = corpus
    with (
        mock.patch("lmppl.distributed.factory.MIN_FORKED_BYTES", 0),
        mock.patch("lmppl.utils.host.THREAD_COUNT", 3),
        mock.patch("lmppl.distributed.process_pool.ProcessPoolLauncher", side_effect=AssertionError),
    ):
        lmppl.filter(model, directory, tmp_path, lowest=0.3)
    assert_equals_sort(read_output(tmp_path), records, {"lowest": 0.3})


def test_a_corpus_that_a_neural_model_scores_has_one_worker_by_default():
    scorers = [mock.Mock(is_fork_safe=True), mock.Mock(is_fork_safe=False)]
    assert count_default_workers(scorers, corpus_bytes=1 << 40) == 1


# The command, which kills itself on a process's nth call of a function.
KILLED_COMMAND = f"""
import itertools, os, pkgutil, sys
from lmppl.cli import main
from lmppl.data import sharding
sharding.MIN_SHARD_BYTES = {SHARD_BYTES}
owner_name, name = sys.argv.pop(1).rsplit(".", 1)
owner, calls, driver_pid = pkgutil.resolve_name(owner_name), itertools.count(1), os.getpid()
function, fatal_call = getattr(owner, name), int(sys.argv.pop(1))
setattr(owner, name, lambda *args: os.kill(driver_pid, 9) if next(calls) == fatal_call else function(*args))
main()
"""


@pytest.mark.select_if(sys.platform == "linux")  # the workers inherit the patch by fork
@pytest.mark.parametrize(
    ("function", "fatal_call", "workers"),
    [
        ("lmppl.pipeline.shard_runner.ShardRunner.score_shard", 2, 3),
        ("lmppl.filtering.writer.FileWriter._write_records", 3, 1),
        ("lmppl.filtering.directories.LocalDirectory.move_file", 3, 1),
    ],
)
def test_a_killed_run_resumes_and_leaves_no_partial_file(
    model, corpus, tmp_path, function, fatal_call, workers
):
    directory, records = corpus
    if "move_file" in function:  # so that the kill leaves files of two runs
        lmppl.filter(model, directory, tmp_path, highest=0.1)
    arguments = map(
        str, [function, fatal_call, "filter", directory, "-m", model, "-o", tmp_path, "--workers", workers]
    )
    assert subprocess.run([sys.executable, "-c", KILLED_COMMAND, *arguments]).returncode == -signal.SIGKILL
    assert len(list(tmp_path.rglob("*.jsonl"))) == 3 * ("move_file" in function)
    for selection in SELECTIONS:
        lmppl.filter(model, directory, tmp_path, **selection)
        assert_equals_sort(read_output(tmp_path), records, selection)
    assert not list(tmp_path.rglob("*.tmp"))


def test_the_summary_has_the_counts_and_the_distribution(cli, model, corpus, tmp_path):
    directory, records = corpus
    command = ["filter", directory, "-m", model, "-o", tmp_path, "--lowest", 0.5, "--group-by", "language"]
    summary, output = json.loads(cli(*command, "--json").out), read_output(tmp_path)
    unknown_count = sum(record["text"] in UNKNOWN_TEXTS for record in records)
    assert (summary["unknown_records"], summary["unscored"]) == (
        unknown_count,
        sum(not record["text"] for record in records),
    )
    ranked = [record["perplexity"] for record in records if record["text"] in SENTENCES]
    for percent, value in summary["percentiles"].items():
        assert value == pytest.approx(np.percentile(ranked, int(percent), method="inverted_cdf"))
    assert len(summary["groups"]) == 4
    for group in summary["groups"]:
        kept = [record["perplexity"] for record in output if record["language"] == group["group"]]
        assert (group["kept"], group["kept_range"]) == (len(kept), [min(kept), max(kept)])
    text = cli(*command).out
    assert (
        f"over 50% unknown words: {unknown_count}." in text
        and f"50%  {summary['percentiles']['50']:10.6g}" in text
    )


def test_a_record_is_dropped_only_if_it_is_unknown_to_every_model(model, saved, tmp_path):
    lmppl.train("ngram:2", [UNKNOWN_TEXTS[0]], other := tmp_path / "other.lmppl")
    lmppl.train("ngram:2", [TRAIN], no_unknown_words := tmp_path / "bytes.lmppl", tokenizer="byte")
    texts = [SENTENCES[0], *UNKNOWN_TEXTS, "the qzx"]
    path = saved("a.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in texts))

    def list_kept(models, **options):
        result = lmppl.filter(models, path, tmp_path / "out", **options)
        assert result.dropped == (result.unknown_records if options else 0)
        return [texts.index(record["text"]) for record in read_output(tmp_path / "out")]

    assert list_kept(model, lowest=1) == list_kept(model, max_perplexity=1e9) == [0, 3]
    assert list_kept(model, max_unknown_share=0.4) == [0]
    assert list_kept([model, other], lowest=1) == [0, 1, 3]
    assert list_kept(model) == list_kept(model, lowest=1, max_unknown_share=1) == [0, 1, 2, 3]
    assert (
        list_kept(no_unknown_words, max_unknown_share=0)
        == list_kept([model, no_unknown_words], lowest=1)
        == [0, 1, 2, 3]
    )


def test_ifd_equals_two_plain_passes(checkpoint, saved, tmp_path):
    # Without the context, `text` would be the default column.
    records = [
        {"text": question, "content": answer}
        for question, answer in zip(SENTENCES[:8], SENTENCES[8:16], strict=True)
    ]
    path, scorer = (
        saved("a.jsonl", "".join(json.dumps(record) + "\n" for record in records)),
        lmppl.load(checkpoint),
    )
    context = {"context_column": "text", "separator": "\n"}
    conditional, alone = (
        lmppl.evaluate(scorer, path, per="document", column="content", **each).rows for each in (context, {})
    )
    expected = [a["cross_entropy"] / b["cross_entropy"] for a, b in zip(conditional, alone, strict=True)]
    result = lmppl.filter(scorer, path, tmp_path / "out", rank_by="ifd", highest=0.5, **context)
    kept = sorted(np.argsort(expected)[4:])
    actual = read_output(tmp_path / "out")
    assert [record["content"] for record in actual] == [records[n]["content"] for n in kept]
    assert [(record["ifd"], record["perplexity"]) for record in actual] == [
        pytest.approx((expected[n], conditional[n]["perplexity"]), rel=1e-5) for n in kept
    ]
    assert (result.ranked_by, result.percentiles["100"]) == ("ifd", pytest.approx(max(expected), rel=1e-5))


def test_ifd_rejects_a_conversation_because_it_may_repeat_its_context(saved, tmp_path):
    scorer = tiny.Spy(
        tiny.create_tokenizer(chat_template="{% for m in messages %}{{ m.content }}\n{% endfor %}")
    )
    turns = [{"role": "user", "content": "Say yes."}, {"role": "assistant", "content": "yes"}]
    path = saved("a.jsonl", json.dumps({"prompt": "Say yes.", "chosen": turns}))
    with pytest.raises(lmppl.InputError, match="can't remove the context from a conversation"):
        lmppl.filter(scorer, path, tmp_path / "out", rank_by="ifd", column="chosen", context_column="prompt")


def test_scores_equal_those_of_evaluate_for_long_documents_and_topic_models(model, saved, tmp_path):
    texts = [
        TRAIN * 30,
        SENTENCES[0],
        "",
        f"{UNKNOWN_TEXTS[0]} {TRAIN * 20}",
    ]  # the long ones span several chunks
    path = saved(
        "a.jsonl.gz", gzip.compress("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())
    )
    for scorer in (lmppl.load(model), lmppl.load("lda:2", train=SENTENCES, passes=1)):
        lmppl.filter(scorer, path, tmp_path / "out")
        actual = map(json.loads, gzip.decompress((tmp_path / "out" / path.name).read_bytes()).splitlines())
        expected = lmppl.evaluate(scorer, path, per="document").rows
        assert [(each["perplexity"], each["tokens"]) for each in actual] == [
            pytest.approx((row["perplexity"], row["tokens"])) for row in expected
        ]


def test_a_packed_record_has_one_score_over_its_documents(checkpoint, saved, tmp_path):
    records = [
        {"input_ids": [5, 6, 7, 8, 9], "seq_lengths": [2, 3]},
        {"input_ids": [9, 8], "seq_lengths": [2]},
    ]
    path = saved("a.jsonl", "".join(json.dumps(record) + "\n" for record in records))
    scorer = lmppl.load(checkpoint)
    expected = [lmppl.evaluate(scorer, [record]).log_likelihood for record in records]
    for limit, record_count in ((None, 2), (1, 1)):
        assert lmppl.filter(scorer, path, tmp_path / "out", limit=limit).limit == limit
        actual = [record["log_likelihood"] for record in read_output(tmp_path / "out")]
        assert actual == pytest.approx(expected[:record_count], rel=1e-5)


def test_limit_reads_and_writes_only_the_first_records(model, corpus, tmp_path):
    directory, records = corpus
    result = lmppl.filter(model, directory, tmp_path, limit=70, **SELECTIONS[5])
    assert_equals_sort(read_output(tmp_path), records[:70], SELECTIONS[5])
    assert (result.records, result.files, (tmp_path / "c.jsonl").exists()) == (70, 2, False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--quantiles", "0.9,0.1"], "ascending"),
        (["--quantiles", "0.5"], "two numbers"),
        (["--quantiles", "10,90"], "--quantiles can't be"),
        (["--rank-by", "ifd"], "--context-column"),
        (["--lowest", "0.5", "--group-by", "languag"], "Did you mean 'language'"),
    ],
)
def test_an_invalid_selection_is_rejected_before_scoring(cli, model, corpus, tmp_path, flags, message):
    with mock.patch.object(ShardRunner, "score_shard", side_effect=AssertionError):
        outcome = cli("filter", corpus[0], "-m", model, "-o", tmp_path, *flags)
    assert (outcome.status, message in outcome.err) == (2, True), outcome.err
