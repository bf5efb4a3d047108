"""Job files, and the plan that they give."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import lmppl
from lmppl.config.job_file import read_job
from lmppl.models.neural.loading.checkpoint import Checkpoint
from lmppl.models.neural.loading.checkpoint_scorer import CheckpointScorer
from lmppl.pipeline.planner import plan_evaluations

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))


@pytest.fixture(scope="module")
def job_directory(tmp_path_factory):
    job_directory = tmp_path_factory.mktemp("job")
    for step in (1000, 500):
        tiny.save_checkpoint(job_directory / f"run/checkpoint-{step}", seed=step)
    (job_directory / "test.txt").write_text(tiny.TEST)
    (job_directory / "train.txt").write_text(tiny.TRAIN)
    (job_directory / "a.jsonl").write_text(
        "\n".join(json.dumps({"q": s, "a": s[::-1]}) for s in tiny.SENTENCES[:4])
    )
    return job_directory


def write_job(job_directory, text, encoding="utf-8"):
    (job_directory / "job.yaml").write_bytes(text.encode(encoding))
    return job_directory / "job.yaml"


def test_a_job_crosses_models_corpora_and_the_sweeps_that_apply(job_directory):
    text = """
models: [run/checkpoint-*, {name: bigram, model: "ngram:2", smoothing: add-k}]
data: [test.txt, {name: answers, data: a.jsonl, column: a}]
train: train.txt
window: 64
stride: [32, 64]
"""
    events, load, release = [], Checkpoint.load, CheckpointScorer.release
    with (
        mock.patch.object(Checkpoint, "load", lambda *arguments: events.append("load") or load(*arguments)),
        mock.patch.object(
            CheckpointScorer, "release", lambda self: events.append("release") or release(self)
        ),
    ):
        results = lmppl.run(write_job(job_directory, text.replace("\n", "\r\n"), "utf-16"))
    assert events == ["load", "release"] * 2
    corpora = ("test.txt", "answers")
    assert [(r.model, r.data, r.resolved.get("stride")) for r in results] == [
        *(
            (f"run/checkpoint-{n}", data, stride)
            for n in (500, 1000)
            for data in corpora
            for stride in (32, 64)
        ),
        *(("bigram", data, None) for data in corpora),
    ]
    expected = lmppl.evaluate(
        job_directory / "run/checkpoint-1000", job_directory / "a.jsonl", column="a", window=64, stride=64
    )
    assert results[7].log_likelihood == expected.log_likelihood
    assert results[7].comparison["with"] == "run/checkpoint-500"
    assert results[7].comparison["difference"] == pytest.approx(results[7].loss - results[3].loss)


def test_overrides_and_a_dry_run(cli, job_directory):
    path = write_job(job_directory, "models: run/checkpoint-500\ndata: test.txt\nstride: 8")
    with mock.patch.object(Checkpoint, "load") as load:
        outcome = cli("run", path, "stride=[16, 32]", "max-tokens=50", "--dry-run")
    load.assert_not_called()
    assert outcome.out.splitlines() == [
        f"new       run/checkpoint-500 on test.txt  stride={stride} max-tokens=50 window=256"
        for stride in (16, 32)
    ]
    assert cli("run", path, "max_tokens=50", "--json").results[0]["tokens"] == 50
    assert lmppl.run({"models": ["uniform"], "data": [{"data": ["ab"]}]}, tokenizer="byte")[0].bytes == 2


def test_a_setting_of_a_python_job_may_be_an_array():
    counts = np.array([[2, 1, 0], [0, 1, 3]])
    (result,) = lmppl.run({"models": ["lda:unigram"], "data": [{"data": counts}], "train": counts})
    assert result.log_likelihood == lmppl.evaluate("lda:unigram", counts, train=counts).log_likelihood


JOB_HEADER = "models: [run/checkpoint-500]\ndata: [test.txt]\n"
ALIAS_EXPANSION_JOB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{new}: &{new} [{', '.join([f'*{old}'] * 30)}]\n" for old, new in zip("abcde", "bcdef", strict=True)
)
INVALID_JOBS = {
    JOB_HEADER + "\nstrides: 4": "job.yaml, line 4: Unknown key 'strides'. Did you mean 'stride'",
    "data: [test.txt]\nmodels:\n- model: uniform\n  windw: 3": "line 4: Unknown key 'windw'. Did you mean 'window'",
    "model: [uniform]\ndata: [test.txt]": "Did you mean 'models'",
    JOB_HEADER + "window: [8, -1]": "line 3: --window can't be -1",
    JOB_HEADER + "window: []": "line 3: window is an empty list",
    JOB_HEADER + "per: [word, token]": "line 3: per takes one value for the whole job",
    JOB_HEADER + "window: yes": "line 3: --window takes a value",
    JOB_HEADER + "window: 8\nstride: [8, 9]": "line 4: --stride 9 exceeds the window",
    JOB_HEADER + "estimator: bound": "line 3: --estimator does not apply",
    JOB_HEADER + "window: 8\nwindow: 9": "line 4: the key 'window' is given twice",
    JOB_HEADER + "trust_remote_code: true": "line 3: A job can't set",
    "data: test.txt\nmodels: [{model: a, trust-remote-code: true}]": "can't set trust_remote_code",
    JOB_HEADER + "window: !!python/object/apply:os.getpid []": "line 3: invalid YAML",
    JOB_HEADER + "window: [": "invalid YAML",
    JOB_HEADER + f"window: {list(range(1, 200))}\nlimit: {list(range(1, 200))}": "over 10,000 evaluations",
    JOB_HEADER + "#" * 300_000: "too long for a job",
    ALIAS_EXPANSION_JOB: "too large for a job",
    "[" * 1000: "invalid YAML",
    "models: [run/step-*]\ndata: [test.txt]": "line 1: No checkpoint matches",
    "models: [run/checkpoint-500]\ndata: [test.txt, tests.txt]": "No file matches",
    "models: [uniform]": "has no data",
    "": "is not a job file",
}


@pytest.mark.parametrize("text", INVALID_JOBS, ids=INVALID_JOBS.values())
def test_an_invalid_job_is_rejected_before_any_weights_load(job_directory, text):
    with (
        mock.patch.object(Checkpoint, "load") as load,
        pytest.raises(lmppl.InputError, match=INVALID_JOBS[text]),
    ):
        lmppl.run(write_job(job_directory, text))
    load.assert_not_called()


words = st.sampled_from(
    ["models", "data", "name", "train", "keep", "stride", "tokenizer", "output", "uniform", "byte"]
)
values = st.recursive(
    words | st.sampled_from([None, True, 3, 1.5, "", "*", "~x", "test.txt"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(words, values, max_size=4), st.text("{}[]:-&*!|\n a1", max_size=6))
def test_any_job_gives_a_plan_or_an_input_error(job_directory, changes, noise):
    content = {"models": ["uniform"], "data": ["test.txt"], "tokenizer": "byte"} | changes
    with (
        mock.patch("lmppl.utils.hub.Repository.find_file", return_value=None),
        mock.patch("lmppl.utils.hub._is_hub_reachable"),
    ):
        for text in (json.dumps(content), JOB_HEADER + noise):
            try:
                assert plan_evaluations(read_job(write_job(job_directory, text), {}))
            except lmppl.InputError as error:
                assert str(error)


EVALUATION_COUNTS = {  # every other job has one evaluation
    "arc": 2,
    "checkpoint-sweep": 2,
    "quickstart": 3,
    "stride-sweep": 4,
    "topic-sweep": 6,
    "wikitext2-published": 2,
    "window-sweep": 3,
}


@pytest.fixture(scope="module")
def load_shared_tokenizer():
    """Return a `Checkpoint.load_tokenizer` that loads the tokenizer of each model name once."""
    load, tokenizers = Checkpoint.load_tokenizer, {}

    def load_once(checkpoint):
        if checkpoint.name not in tokenizers:
            tokenizers[checkpoint.name] = load(checkpoint)
        return tokenizers[checkpoint.name]

    return load_once


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_a_shipped_job_is_valid(job_directory, load_shared_tokenizer, monkeypatch, path):
    monkeypatch.setattr(Checkpoint, "load_tokenizer", load_shared_tokenizer)
    overrides = {"models": str(job_directory / "run/*")} if "checkpoint" in path.name else {}
    record = dict.fromkeys(["text", "question", "ctx", "ctx_a", "ctx_b", "activity_label"], "Rain falls.")
    record |= dict.fromkeys(["sentence_good", "sentence_bad", "UID"], "Rain falls.")
    record |= {"endings": ["a", "b"], "label": "1", "choices": {"text": ["a", "b"]}, "answerKey": "B"}
    overrides |= {"data": "owner/name"} if path.stem == "blimp" else {}  # its URL would be opened
    with mock.patch("lmppl.data.corpus.open_dataset", return_value=[record]):
        evaluations = plan_evaluations(read_job(path, overrides))
    assert len(evaluations) == EVALUATION_COUNTS.get(path.stem, 1)


def test_one_models_failure_keeps_the_other_results(cli, job_directory, tmp_path):
    corrupt_checkpoint = tiny.save_checkpoint(tmp_path / "corrupt")
    (corrupt_checkpoint / "model.safetensors").write_bytes(b"truncated")
    outcome = cli(
        "score",
        job_directory / "test.txt",
        "-m",
        corrupt_checkpoint,
        "-m",
        job_directory / "run/checkpoint-500",
        "-o",
        tmp_path / "out",
        "--json",
    )
    assert (outcome.status, f"{corrupt_checkpoint} failed" in outcome.err) == (1, True)
    for summary in (outcome.out, (tmp_path / "out/results.json").read_text()):
        assert [Path(result["model"]).name for result in json.loads(summary)["results"]] == ["checkpoint-500"]
