"""Stored results, and resuming after any kind of interruption."""

import errno
import json
import os
import random
import signal
import sys
import time
from unittest import mock

import pandas
import psutil
import pytest
import tiny
from preloaded import CLI_SCRIPT, run_script, start_script

import lmppl
from lmppl.models.neural.loading.checkpoint import Checkpoint
from lmppl.models.neural.session import TorchSession
from lmppl.storage import journal
from lmppl.windowing import chunk_stream

# The CLI, committing after every batch and slowed so that it can be stopped part-way.
SLOW_CLI_SCRIPT = """
import sys, time
from lmppl.cli import main
from lmppl.storage import journal
from lmppl.models.neural.engine.model_runner import ModelRunner
journal.COMMIT_SECONDS, score = 0, ModelRunner.run_lm_head
ModelRunner.run_lm_head = lambda *arguments: time.sleep(0.04) or score(*arguments)
main()
"""
UNINTERRUPTED_RESULTS = {}  # by checkpoint, and the name and content of the data file


@pytest.fixture
def data(tmp_path):
    return write_records(tmp_path / "a.jsonl", repeat_count=3)


def write_records(path, repeat_count):
    """Write 30 sentences, and among them a long document that repeats a text."""
    records = [
        {"id": f"s{index}", "lang": "ab"[index % 2], "text": text}
        for index, text in enumerate(tiny.SENTENCES[:30])
    ]
    records.insert(
        9,
        {"id": None, "lang": "a", "text": "".join(f"{index} {tiny.TRAIN}" for index in range(repeat_count))},
    )
    path.write_text("\n".join(map(json.dumps, records)))
    return path


def read_stored_results(directory):
    return json.loads((directory / "results.json").read_text())["results"]


def assert_matches_uninterrupted_run(directory, checkpoint, data):
    if (key := (checkpoint, data.name, data.read_bytes())) not in UNINTERRUPTED_RESULTS:
        UNINTERRUPTED_RESULTS[key] = lmppl.evaluate(checkpoint, data, per="document")
    expected = UNINTERRUPTED_RESULTS[key]
    (actual,) = read_stored_results(directory)
    assert (actual["tokens"], actual["signature"]) == (expected.tokens, expected.signature)
    assert actual["log_likelihood"] == pytest.approx(expected.log_likelihood, rel=1e-7)
    rows = pandas.read_parquet(directory / "documents")
    assert rows.document.tolist() == list(range(expected.documents))
    assert rows.log_likelihood.tolist() == pytest.approx(
        [row["log_likelihood"] for row in expected.rows], rel=1e-5
    )
    assert not (directory / "work").exists()


class TargetCounter:
    """Counts the targets that reach the model, and raises `error` once `error_after` have been scored."""

    def __init__(self, error_after=None, error=None):
        self.count, score = 0, TorchSession.score

        def score_and_count(scorer, chunk):
            for scores in score(scorer, chunk):
                if error_after is not None and self.count >= error_after:
                    raise error
                self.count += len(scores)
                yield scores

        self._patch = mock.patch.object(TorchSession, "score", score_and_count)

    def __enter__(self):
        self._patch.start()
        return self

    def __exit__(self, *_):
        self._patch.stop()


def test_pandas_and_datasets_read_the_files(cli, checkpoint, data, tmp_path):
    import datasets

    output_directory = tmp_path / "out"
    models = ["-m", checkpoint, "-m", "ngram:2", "--train", data, "--tokenizer", "word"]
    printed = cli(
        "score", data, *models, "--limit", "9", "--store-tokens", "-o", output_directory, "--json"
    ).results
    assert [
        {name: entry[name] for name in printed[0]} for entry in read_stored_results(output_directory)
    ] == printed
    assert pandas.read_json(output_directory / "results.json").format_version.tolist() == [2, 2]
    assert {"lmppl", "torch", "transformers"} <= read_stored_results(output_directory)[0]["versions"].keys()
    rows = datasets.Dataset.from_parquet(
        str(output_directory / "documents/*.parquet"), cache_dir=tmp_path
    ).to_pandas()
    tokens = pandas.read_parquet(output_directory / "tokens")
    for entry in read_stored_results(output_directory):
        assert rows[rows.key == entry["key"]].id.tolist() == [f"s{index}" for index in range(9)]
        for table in (rows, tokens):
            assert table[table.key == entry["key"]].log_likelihood.sum() == pytest.approx(
                entry["log_likelihood"]
            )


def test_a_field_whose_type_changes_is_stored_without_loss(tmp_path):
    ids = [None, 1, "b", 2**70, {"a": 1}]
    records = [{"id": value, "n": index or None, "text": "Rain"} for index, value in enumerate(ids)]
    with mock.patch.multiple(chunk_stream, FIRST_CHUNK_BYTES=1, MAX_CHUNK_BYTES=1):
        lmppl.evaluate(tiny.Spy(), records, keep="n", output=tmp_path)
    rows = pandas.read_parquet(tmp_path / "documents")[1:]
    assert (rows.id.tolist(), rows.n.tolist()) == (["1", "b", str(2**70), '{"a": 1}'], [1, 2, 3, 4])


@pytest.mark.parametrize("per", [None, "document", "word", "token"])
def test_a_finished_job_returns_the_same_without_loading_a_model(checkpoint, data, tmp_path, per):
    def run_job():
        settings = {"limit": 9, "group_by": "lang", "per": per, "keep": "id"}
        return lmppl.compare([checkpoint, "uniform"], data, output=tmp_path / "out", **settings)

    first = run_job()
    with mock.patch.object(Checkpoint, "load") as load_model:
        assert run_job() == first
    load_model.assert_not_called()


def test_only_what_is_new_or_changed_runs_and_nothing_is_lost(checkpoint, data, tmp_path, caplog):
    output_directory, other = tmp_path / "out", tiny.save_checkpoint(tmp_path / "other", seed=1)

    def get_scored_fraction(*models, **settings):
        with TargetCounter() as counter:
            results = lmppl.compare(models, data, limit=5, output=output_directory, **settings)
        assert [entry["log_likelihood"] for entry in read_stored_results(output_directory)] == [
            r.log_likelihood for r in results
        ]
        assert len(pandas.read_parquet(output_directory / "documents")) == 5 * len(models)
        return counter.count / results[0].tokens

    assert get_scored_fraction(checkpoint) == 1
    assert get_scored_fraction(checkpoint, other) == 1
    assert get_scored_fraction(checkpoint, other, batch_tokens=7) == 0
    assert not caplog.text
    before = read_stored_results(output_directory)
    tiny.save_checkpoint(other, seed=2)
    assert get_scored_fraction(checkpoint, other) == 1
    assert "kept in" in caplog.text
    assert [entry["log_likelihood"] for entry in read_stored_results(output_directory / "earlier")] == [
        before[1]["log_likelihood"]
    ]
    assert [get_scored_fraction(checkpoint, window=8), get_scored_fraction(checkpoint)] == [1, 0]
    data.write_text(data.read_text().replace("river", "rivet"))
    assert get_scored_fraction(checkpoint) == 1


def test_data_that_cannot_be_fingerprinted_starts_over(checkpoint, tmp_path):
    first, second = (lmppl.evaluate(checkpoint, iter([text]), output=tmp_path) for text in ("Rain", "Snow"))
    assert first.log_likelihood != second.log_likelihood == read_stored_results(tmp_path)[0]["log_likelihood"]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_an_interruption_inside_a_long_document_repeats_no_token(checkpoint, tmp_path, error):
    data, counts = write_records(tmp_path / "a.jsonl", repeat_count=12), []  # the document spans two chunks
    for error_after in (9000, 40_000):
        with TargetCounter(error_after, error) as counter, pytest.raises(type(error)):
            lmppl.evaluate(checkpoint, data, output=tmp_path / "out", batch_tokens=error_after // 10)
        counts.append(counter.count)
    with TargetCounter() as counter:
        result = lmppl.evaluate(checkpoint, data, output=tmp_path / "out")
    assert sum(counts) + counter.count == result.tokens
    assert_matches_uninterrupted_run(tmp_path / "out", checkpoint, data)


def test_a_journal_with_other_chunk_boundaries_gives_no_wrong_score(tmp_path, monkeypatch):
    scorer, records = tiny.Spy(), [{"prompt": "The river: ", "text": text} for text in tiny.SENTENCES]
    scorer.is_resumable, settings = True, {"per": "token", "context_column": "prompt"}
    expected = lmppl.evaluate(scorer, records, **settings).rows
    monkeypatch.setattr(journal, "COMMIT_SECONDS", 0)
    with (
        mock.patch.multiple(chunk_stream, FIRST_CHUNK_BYTES=300, MAX_CHUNK_BYTES=300),
        mock.patch("lmppl.pipeline.evaluation.Evaluation.build_result", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        lmppl.evaluate(scorer, records, output=tmp_path, **settings)
    assert list(tmp_path.glob("work/*/*.npz"))
    with mock.patch.multiple(chunk_stream, FIRST_CHUNK_BYTES=900, MAX_CHUNK_BYTES=900):
        assert lmppl.evaluate(scorer, records, output=tmp_path, **settings).rows == expected


def test_a_disk_that_fills_at_any_write_loses_nothing(cli, checkpoint, tmp_path):
    data = tmp_path / "a.txt"
    data.write_text(tiny.TEST)
    command = ["score", data, "-m", checkpoint, "--batch-tokens", "600", "-o"]
    with mock.patch.object(journal, "COMMIT_SECONDS", 0):
        with mock.patch("os.fsync") as sync:
            cli(*command, tmp_path / "whole")
        for writes in range(sync.call_count):
            fsync_effects = [None] * writes + [OSError(errno.ENOSPC, "No space left on device")] * 9
            with mock.patch("os.fsync", side_effect=fsync_effects):
                outcome = cli(*command, tmp_path / str(writes))
            assert (outcome.status, "No space left" in outcome.err) == (1, True)
            assert cli(*command, tmp_path / str(writes)).status == 0
            assert_matches_uninterrupted_run(tmp_path / str(writes), checkpoint, data)
    assert sync.call_count > 5


def wait_for_commits(directory, count, process):
    while len(list(directory.glob("work/*/[!.]*.npz"))) < count:
        assert process.is_alive()
        time.sleep(0.01)


def test_a_killed_run_resumes_and_a_second_run_is_locked_out(cli, checkpoint, data, tmp_path):
    output_directory, random_delays = tmp_path / "out", random.Random(0)
    arguments = ["score", data, "-m", checkpoint, "-o", output_directory]
    small_batches = ["--batch-tokens", 512]
    for commits, stop in [(3, signal.SIGKILL), (12, signal.SIGINT), (24, signal.SIGKILL)]:
        with start_script(SLOW_CLI_SCRIPT, *arguments, *small_batches) as process:
            wait_for_commits(output_directory, commits, process)
            os.kill(process.pid, signal.SIGSTOP)
            assert "Another run is writing" in cli(*arguments).err
            os.kill(process.pid, signal.SIGCONT)
            time.sleep(random_delays.random() / 20)
            os.kill(process.pid, stop)
        assert (process.exitcode, process.stderr) == (130 if stop == signal.SIGINT else -stop, "")
    with TargetCounter() as counter:
        (result,) = cli(*arguments, "--json").results
    assert 0 < counter.count < result["tokens"] * 0.8
    assert_matches_uninterrupted_run(output_directory, checkpoint, data)


def test_foreign_results_are_not_overwritten(cli, checkpoint, tmp_path):
    (tmp_path / "results.json").write_text('{"accuracy": 1}')
    assert cli("score", "--text", "a", "-m", checkpoint, "-o", tmp_path).status == 2
    assert (tmp_path / "results.json").read_text() == '{"accuracy": 1}'


def test_work_before_a_bad_record_is_kept(checkpoint, data, tmp_path):
    (tmp_path / "b.jsonl").write_text(data.read_text() + '\n{"text": ""}' * 100 + "\n{broken")
    job = {
        "models": [checkpoint],
        "data": [{"data": data, "limit": 3}, tmp_path / "b.jsonl"],
        "output": tmp_path / "out",
    }
    with pytest.raises(lmppl.InputError, match=r"b\.jsonl, line 132"):
        lmppl.run(job)
    assert [entry["documents"] for entry in read_stored_results(tmp_path / "out")] == [3]


@pytest.fixture
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_any_number_of_workers_gives_the_same_totals(cli, checkpoint, tmp_path, loopback, workers):
    write_records(tmp_path / "a.jsonl", repeat_count=1)
    (tmp_path / "short.txt").write_text("Rain.")
    corrupt_checkpoint = tiny.save_checkpoint(tmp_path / "broken")
    (corrupt_checkpoint / "model.safetensors").unlink()
    models = [
        str(checkpoint),
        "uniform",
        {"model": str(checkpoint), "name": "paired", "reference": str(checkpoint)},
    ]
    content = {
        "models": [str(corrupt_checkpoint)] * (workers == 2) + models,
        "data": ["a.jsonl", "short.txt"],
        "accuracy": True,
    }
    (tmp_path / "job.yaml").write_text(json.dumps(content))
    process = run_script(CLI_SCRIPT, "run", tmp_path / "job.yaml", "--json", worker_count=workers)
    assert process.exitcode == (workers == 2), process.stderr
    expected_results = json.loads(cli("run", tmp_path / "job.yaml", "--json").out)["results"]
    for actual, expected in zip(json.loads(process.stdout)["results"], expected_results, strict=True):
        assert all(
            actual[name] == expected[name] for name in ("tokens", "signature", "accuracy", "kl_divergence")
        )
        assert actual["log_likelihood"] == pytest.approx(expected["log_likelihood"], rel=1e-6)


def test_a_job_that_loses_a_worker_resumes_on_fewer(cli, checkpoint, data, tmp_path, loopback):
    output_directory = tmp_path / "out"
    arguments = ["score", data, "-m", checkpoint, "-o", output_directory]
    with start_script(SLOW_CLI_SCRIPT, *arguments, "--batch-tokens", 512, worker_count=3) as process:
        wait_for_commits(output_directory, 10, process)
        psutil.Process(process.pid).children()[1].kill()
    assert (process.exitcode, (output_directory / "results.json").exists()) == (1, False)
    assert run_script(CLI_SCRIPT, *arguments, worker_count=2).exitcode == 0
    assert_matches_uninterrupted_run(output_directory, checkpoint, data)


@pytest.mark.parametrize("model", ["ngram:2", "lda:2"])
@pytest.mark.parametrize("saved", [False, True])
def test_a_loaded_scorer_keeps_the_identity_of_what_it_read(tmp_path, model, saved):
    def load_model(text):
        (train := tmp_path / "train.txt").write_text(text)
        if not saved:
            return lmppl.load(model, train=train)
        lmppl.train(model, train, tmp_path / "model.lmppl")
        return lmppl.load(tmp_path / "model.lmppl")

    scorers = [load_model("the cat sat\nthe dog sat\n"), load_model("the the cat\ncat cat dog\n")]
    results = [lmppl.evaluate(scorer, ["the cat sat the"], output=tmp_path / "out") for scorer in scorers]
    expected = [lmppl.evaluate(scorer, ["the cat sat the"]).perplexity for scorer in scorers]
    assert [result.perplexity for result in results] == expected
    assert expected[0] != expected[1]
