"""Results do not depend on sharding or on the launcher, and no shard is scored twice."""

import datetime
import decimal
import json
import os
import pickle
import random
import signal
import subprocess
import sys
import time
import uuid
from unittest import mock

import pandas
import psutil
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from preloaded import CLI_SCRIPT, run_script, start_script

import lmppl
from lmppl.config.settings import DataSettings
from lmppl.data import sharding
from lmppl.data.corpus import Corpus
from lmppl.data.reader import CorpusReader
from lmppl.metrics.shard_metadata import ShardResult
from lmppl.pipeline.shard_runner import ShardRunner
from lmppl.storage import shard_file
from lmppl.tokenization.huggingface import HuggingFaceTokenizer

RECORDS = [
    {"id": index, "lang": "abc"[index % 3], "text": f"{index} {text}"}
    for index, text in enumerate(tiny.SENTENCES * 3)
]
RECORDS[40]["text"] = tiny.TRAIN
EXACT_FIELDS = ("signature", "tokens", "documents", "bytes", "interval_unit", "skipped_records", "read")
APPROXIMATE_FIELDS = ("log_likelihood", "perplexity_interval", "bits_per_byte_interval")
# The CLI, with small shards that take long enough to be stopped part-way.
SLOW_CLI_SCRIPT = """
import time
from lmppl.cli import main
from lmppl.data import sharding
from lmppl.models.ngram.scorer import NgramScorer
sharding.MIN_SHARD_BYTES, score = 2000, NgramScorer.score
NgramScorer.score = lambda *arguments: time.sleep(0.1) or score(*arguments)
main()
"""


@pytest.fixture(autouse=True)
def small_shards():
    with mock.patch.multiple(sharding, MIN_SHARD_BYTES=2000, MIN_SHARD_RECORDS=50):
        yield


@pytest.fixture
def data(saved):
    return saved("data/a.jsonl", "".join(json.dumps(record) + "\n" for record in RECORDS))


@pytest.fixture(scope="module")
def trigram(tmp_path_factory):
    lmppl.train(
        "ngram:3", [tiny.TRAIN], path := tmp_path_factory.mktemp("model") / "3.lmppl", tokenizer="byte"
    )
    return path


def assert_same(actual, expected, rel=1e-12):
    assert [getattr(actual, name) for name in EXACT_FIELDS] == [
        getattr(expected, name) for name in EXACT_FIELDS
    ]
    for name in (*APPROXIMATE_FIELDS, "rows", "groups"):
        assert getattr(actual, name) == build_approx(getattr(expected, name), rel)


def build_approx(value, rel):
    if isinstance(value, dict):
        return {name: build_approx(item, 100 * rel) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(build_approx(item, rel) for item in value)
    return pytest.approx(value, rel=rel) if isinstance(value, float) else value


def record_scored_shards():
    """Return a patch that records the shards that are scored in this process."""
    return mock.patch.object(ShardRunner, "score_shard", autospec=True, side_effect=ShardRunner.score_shard)


@given(st.lists(st.text("ab \ufeffé\n\r", max_size=12), max_size=12), st.integers(1, 9))
def test_the_shards_of_a_text_contain_each_line_once(tmp_path_factory, parts, size):
    (path := tmp_path_factory.getbasetemp() / "lines.txt").write_bytes("".join(parts).encode())
    corpus = Corpus(path, DataSettings(lines=True))
    with mock.patch.object(sharding, "MIN_SHARD_BYTES", size):
        actual, lines = [], 0
        for shard in sharding.split_into_shards(corpus, by_line=True):
            reader = CorpusReader(corpus, shard)
            actual += [(document.text, lines + document.number) for document in reader.iter_documents()]
            lines += reader.read_stats.line_count
    assert actual == [(document.text, document.number) for document in CorpusReader(corpus).iter_documents()]


def convert_records(file_format, data):
    frame = pandas.DataFrame(RECORDS)
    if file_format == "parquet":
        frame.to_parquet(path := data.with_suffix(".parquet"), row_group_size=77)
    elif file_format in ("csv", "jsonl.gz"):
        path = data.with_suffix(f".{file_format}")
        frame.to_csv(path) if file_format == "csv" else frame.to_json(path, orient="records", lines=True)
    elif file_format == "files":
        for index, record in enumerate(RECORDS):
            (data.parent / f"{index:03}.jsonl").write_text(json.dumps(record))
        return data.parent
    else:
        return RECORDS if file_format == "list" else data
    return path


@pytest.mark.parametrize("file_format", ["jsonl", "jsonl.gz", "csv", "parquet", "files", "list"])
@pytest.mark.parametrize("per", ["document", "word"])
def test_any_number_of_workers_gives_the_same_result(trigram, data, tmp_path, file_format, per):
    source, settings = convert_records(file_format, data), {"per": per, "keep": "id", "group_by": "lang"}
    expected = lmppl.evaluate(trigram, source, **settings)
    for workers, output in [(1, tmp_path / "1"), (2, None), (3, tmp_path / "3")]:
        assert_same(lmppl.evaluate(trigram, source, workers=workers, output=output, **settings), expected)
    assert pandas.read_parquet(tmp_path / "3/documents").equals(pandas.read_parquet(tmp_path / "1/documents"))
    assert (len(list(tmp_path.glob("3/shards/*/*"))) > 1) == (file_format not in ("jsonl.gz", "csv"))


@pytest.mark.parametrize("settings", [{"limit": 70}, {"max_tokens": 3000}, {"join": " "}])
def test_settings_of_the_whole_corpus_keep_their_meaning(trigram, data, tmp_path, settings):
    actual = lmppl.evaluate(trigram, data, workers=2, output=tmp_path / "out", **settings)
    assert_same(actual, lmppl.evaluate(trigram, data, **settings))


def test_a_neural_model_runs_on_the_workers_alone(checkpoint, data):
    with record_scored_shards() as score_shard:
        actual = lmppl.evaluate(checkpoint, data, workers=2, per="document")
    score_shard.assert_not_called()
    assert_same(actual, lmppl.evaluate(checkpoint, data, per="document"), rel=1e-6)


def test_workers_partition_the_windows_of_joined_documents(cli, checkpoint, data):
    arguments = ["score", data, "-m", checkpoint, "--join", "\n", "--limit", 60, "--json"]
    (actual,) = json.loads(run_script(CLI_SCRIPT, *arguments, worker_count=2).stdout)["results"]
    (expected,) = cli(*arguments).results
    for name in (*EXACT_FIELDS, *APPROXIMATE_FIELDS):
        assert actual[name] == build_approx(expected[name], rel=1e-6)


def test_a_topic_model_and_a_custom_scorer_run_on_workers(checkpoint, data):
    class CustomScorer(lmppl.Scorer):
        """Unlike `tiny.Spy`, it is pickled by value, so the workers do not import torch."""

        def __init__(self):
            self.tokenizer = HuggingFaceTokenizer.load(str(checkpoint))

        def identity(self):
            return {}

        def log_probs(self, inputs, targets):
            return -1 - (inputs[-len(targets) :] * 31 + targets) % 17 / 4

    for model, settings in (("lda:2", {"train": tiny.SENTENCES}), (CustomScorer(), {})):
        actual, expected = (lmppl.evaluate(model, data, workers=workers, **settings) for workers in (2, 1))
        assert_same(actual, expected, rel=1e-6)


def test_only_a_changed_file_or_a_corrupt_shard_is_scored_again(trigram, data, saved, tmp_path):
    other, output_directory = (
        saved("data/b.jsonl", data.read_text()[:5000].rpartition("\n")[0]),
        tmp_path / "out",
    )
    time.sleep(0.1)  # a file that has only just been written may be written again within its time stamp
    lmppl.evaluate(trigram, data.parent, output=output_directory)
    count = len(list(output_directory.glob("shards/*/*")))
    other.write_text(other.read_text().replace("river", "rivet"))
    time.sleep(0.1)  # otherwise it is also hashed to verify that it did not change during the run
    with (
        record_scored_shards() as score_shard,
        mock.patch("lmppl.data.corpus.hash_files", wraps=lmppl.utils.hashing.hash_files) as hash_files,
    ):
        actual = lmppl.evaluate(trigram, data.parent, output=output_directory)
    assert {call.args[1].shard.files[0].name for call in score_shard.call_args_list} == {str(other)}
    assert [call.args[0] for call in hash_files.call_args_list] == [[other]]
    assert len(list(output_directory.glob("shards/*/*"))) == count
    assert_same(actual, lmppl.evaluate(trigram, data.parent))

    (corrupt_path := next(output_directory.glob("shards/*/*"))).write_bytes(corrupt_path.read_bytes()[:-9])
    next(output_directory.glob("details/*")).unlink()
    with record_scored_shards() as score_shard:
        assert_same(lmppl.evaluate(trigram, data.parent, output=output_directory), actual)
    assert score_shard.call_count == 1


@pytest.mark.parametrize("has_unsupported_value", [False, True])
def test_kept_fields_of_mixed_types_are_returned_unchanged(trigram, tmp_path, has_unsupported_value):
    values = [
        None,
        1,
        1.0,
        True,
        "1",
        2**70,
        (1,),
        {2: [b"a"]},
        datetime.date(2020, 1, 2),
        decimal.Decimal("1.10"),
    ]
    values = values * 15 + [uuid.UUID(int=1)] * has_unsupported_value
    records = [{"text": "Rain", "label": value} for value in values]
    with record_scored_shards() as score_shard:
        rows = lmppl.evaluate(trigram, records, per="document", keep="label", workers=2).rows
    assert repr([row["label"] for row in rows]) == repr(values)
    assert score_shard.call_count == has_unsupported_value  # the driver scores the shard that has no file


def test_workers_rescore_shard_files_of_an_older_format(trigram, data, tmp_path):
    expected = lmppl.evaluate(trigram, data, output=tmp_path / "out")
    for path in (paths := list(tmp_path.glob("out/shards/*/*"))):
        path.write_bytes(shard_file.zstd.compress(pickle.dumps({})))
    next(tmp_path.glob("out/details/*")).unlink()
    with record_scored_shards() as score_shard:
        assert_same(lmppl.evaluate(trigram, data, output=tmp_path / "out", workers=2), expected)
    score_shard.assert_not_called()
    assert all(map(shard_file.is_complete, paths))


def test_reading_a_shard_file_executes_no_code(trigram, data, tmp_path):
    class SideEffectPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    first = lmppl.evaluate(trigram, data, output=tmp_path / "out")
    next(tmp_path.glob("out/shards/*/*")).write_bytes(
        shard_file.zstd.compress(pickle.dumps(SideEffectPayload()))
    )
    next(tmp_path.glob("out/details/*")).unlink()
    assert_same(lmppl.evaluate(trigram, data, output=tmp_path / "out"), first)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_bad_record_is_reported_and_then_skipped(cli, trigram, data, tmp_path, workers):
    clean = lmppl.evaluate(trigram, data)
    lines = data.read_bytes().splitlines(keepends=True)
    for index, line in ((200, b"{broken\n"), (250, b'{"text": {}}\n'), (260, b'{"id": 1}\n')):
        lines.insert(index, line)
    data.write_bytes(b"".join(lines))
    command = ["score", data, "-m", trigram, "-o", tmp_path / "out", "--workers", workers, "--json"]
    for _ in range(2):  # the second time, the shards are there from a run with the flag
        outcome = cli(*command)
        assert (outcome.status, f"{data}, line 201: " in outcome.err, "--skip-bad" in outcome.err) == (
            2,
            True,
            True,
        )
        with record_scored_shards() as score_shard:
            (result,) = cli(*command, "--skip-bad").results
        assert all(call.args[1].shard.progress[0] > 0.4 for call in score_shard.call_args_list)
    assert (result["skipped_records"], result["log_likelihood"]) == (3, pytest.approx(clean.log_likelihood))
    listed = list(map(json.loads, next(tmp_path.glob("out/skipped/*")).read_text().splitlines()))
    assert [entry["place"] for entry in listed] == [f"{data}, line {line}" for line in (201, 251, 261)]
    assert listed == result["read"]["first_skipped"]


def wait_for_shards(directory, process):
    while len(list(directory.glob("shards/*/[!.]*"))) < 3:
        assert psutil.Process(process.pid).status() != psutil.STATUS_ZOMBIE
        time.sleep(0.01)


@pytest.mark.parametrize("killed_process", ["worker", "driver"])
def test_a_killed_process_does_not_change_the_result(cli, trigram, data, tmp_path, killed_process):
    arguments = ["score", data, "-m", trigram, "-o", tmp_path / "out", "--json"]
    with subprocess.Popen(
        [sys.executable, "-c", SLOW_CLI_SCRIPT, *arguments, "--workers", "2"], stdout=subprocess.PIPE
    ) as process:
        wait_for_shards(tmp_path / "out", process)
        workers = [
            p for p in psutil.Process(process.pid).children() if "resource_tracker" not in str(p.cmdline())
        ]
        os.kill(workers[0].pid if killed_process == "worker" else process.pid, signal.SIGKILL)
        process.communicate()
    assert process.returncode == (0 if killed_process == "worker" else -signal.SIGKILL)
    (actual,), (expected,) = cli(*arguments).results, cli(*arguments[:4], "--json").results
    assert (actual["signature"], actual["perplexity_interval"]) == (
        expected["signature"],
        pytest.approx(expected["perplexity_interval"]),
    )


def test_torchrun_scores_all_of_stdin_with_each_model(trigram, data):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = ["score", "-", "--format", "json", "-m", trigram, "-m", trigram, "--json"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "lmppl", *arguments]
    process = subprocess.run(command, input=data.read_bytes(), capture_output=True)
    assert [result["documents"] for result in json.loads(process.stdout)["results"]] == [len(RECORDS)] * 2


def test_torchrun_restarts_and_resumes(trigram, data, tmp_path, monkeypatch):
    arguments = ["score", data, "-m", trigram, "-o", tmp_path / "out", "--json"]
    monkeypatch.setenv("PET_MAX_RESTARTS", "1")  # torchrun's --max-restarts
    with start_script(SLOW_CLI_SCRIPT, *arguments, worker_count=2) as process:
        wait_for_shards(tmp_path / "out", process)
        psutil.Process(process.pid).children()[1].kill()
    (actual,) = json.loads(process.stdout)["results"]
    assert (process.exitcode, actual["log_likelihood"]) == (
        0,
        pytest.approx(lmppl.evaluate(trigram, data).log_likelihood),
    )


def write_chunks(path, chunks, metadata):
    def iter_chunks():
        yield from chunks
        return metadata

    return list(shard_file.write_shard(path, ShardResult(iter_chunks())))


def test_a_shard_with_one_changed_bit_is_incomplete(trigram, data, tmp_path):
    lmppl.evaluate(trigram, data, output=tmp_path / "out")
    metadata = ShardResult(shard_file.read_shard(next(tmp_path.glob("out/shards/*/*")))).get_metadata()
    noise = random.Random(0).randbytes(200_000)  # incompressible, so only a checksum detects a change
    write_chunks(path := tmp_path / "shard", [noise], metadata)
    assert shard_file.is_complete(path)
    changed = bytearray(path.read_bytes())
    changed[100_000] ^= 1
    path.write_bytes(changed)
    assert not shard_file.is_complete(path)
