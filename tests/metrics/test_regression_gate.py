"""Test the exit status of `--fail-if-worse`."""

import json
import os

import pytest
import tiny

import lmppl

BASELINE = ["--train", "train.txt", "--tokenizer", "byte"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.txt").write_text(tiny.TRAIN, "utf-8")
    records = [{"text": text, "reversed": text[::-1]} for text in tiny.SENTENCES[:40]]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))


@pytest.mark.parametrize(("orders", "status"), [("1,3", 0), ("3,1", 3), ("2,3,1", 3), ("3", 2)])
def test_score_run_and_report_agree(cli, saved, orders, status):
    models = [f"ngram:{order}" for order in orders.split(",")]
    command = [
        "score",
        "a.jsonl",
        *(item for model in models for item in ("-m", model)),
        *BASELINE,
        "-o",
        "out",
    ]
    job = saved(
        "job.yaml",
        json.dumps({"models": models, "data": "a.jsonl", "train": "train.txt", "tokenizer": "byte"}),
    )
    outcome = cli(*command, "--fail-if-worse", "--json")
    assert outcome.status == status
    if status == 3:
        assert len(json.loads(outcome.out)["results"]) == len(models)
        assert f"ngram:1 is worse than {models[0]} on a.jsonl" in outcome.err
    assert cli(*command).status == 0
    assert cli("run", job, "--fail-if-worse").status == cli("run", job, "fail_if_worse=true").status == status
    assert cli("report", "out", "--fail-if-worse").status == status
    assert cli("report", "out", "-o", "report.md", "--fail-if-worse").status == status
    assert "ngram:3" in (job.parent / "report.md").read_text()


def store_result(output, order, data="a.jsonl", **settings):
    """Score a saved model, always under one name, and delete it."""
    lmppl.train(f"ngram:{order}", "train.txt", "model.lmppl", tokenizer="byte")
    lmppl.evaluate("model.lmppl", data, output=output, **settings)
    os.remove("model.lmppl")


@pytest.mark.parametrize(
    ("order", "settings", "status", "message"),
    [
        (3, {}, 0, ""),
        (2, {}, 0, ""),
        (1, {}, 3, "is worse than"),
        (1, {"data": "./a.jsonl"}, 3, "is worse than model.lmppl on a.jsonl"),
        (3, {"limit": 30}, 2, "they scored different text"),
        (3, {"data": "train.txt"}, 2, "no baseline"),
    ],
)
def test_a_new_model_is_gated_against_stored_results(cli, order, settings, status, message):
    store_result("old", 2)
    store_result("new", order, **settings)
    outcome = cli("report", "old", "new", "--fail-if-worse")
    assert (outcome.status, message in outcome.err) == (status, True)


def test_an_incomparable_model_exits_with_2(cli):
    outcome = cli(
        "score", "a.jsonl", "-m", "ngram:1", "-m", "lda:2", "--train", "train.txt", "--fail-if-worse"
    )
    assert (outcome.status, "can't be compared with ngram:1" in outcome.err, "lda:2" in outcome.out) == (
        2,
        True,
        True,
    )


def test_too_little_text_does_not_pass(cli):
    outcome = cli("score", "--text", "Rain", "-m", "ngram:3", "-m", "ngram:1", *BASELINE, "--fail-if-worse")
    assert (outcome.status, "can't detect a regression" in outcome.err) == (2, True)


def test_one_multiple_choice_record_does_not_pass():
    settings = {"train": "train.txt", "tokenizer": "byte", "choices": ["a", "b"], "fail_if_worse": True}
    with pytest.raises(
        lmppl.InputError, match=r"can't detect a regression of ngram:1 .* without an interval"
    ):
        lmppl.compare(["ngram:3", "ngram:1"], [{"a": "the they", "b": "eht eht"}], **settings)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_two_infinite_losses_do_not_pass():
    settings = {"train": ["Rain"], "tokenizer": "byte", "smoothing": "mle", "fail_if_worse": True}
    with pytest.raises(lmppl.InputError, match="both losses are infinite"):
        lmppl.compare(["ngram:2", "ngram:1"], "a.jsonl", **settings)


def test_python_raises_an_error_that_has_the_results():
    with pytest.raises(lmppl.RegressionError) as caught:
        lmppl.compare(["ngram:3", "ngram:1"], "a.jsonl", train="train.txt", output="out", fail_if_worse=True)
    assert caught.value.results[1].comparison["verdict"] == "worse"
    with pytest.raises(lmppl.RegressionError):
        lmppl.write_report("out", "report.md", fail_if_worse=True)


def test_with_choices_the_accuracy_decides():
    settings = {"train": "train.txt", "tokenizer": "byte", "fail_if_worse": True}
    results = lmppl.compare(["ngram:4", "ngram:3"], "a.jsonl", choices=["text", "reversed"], **settings)
    assert (results[1].comparison["verdict"], results[1].choice_accuracy) == ("worse", 1)
    with pytest.raises(lmppl.RegressionError, match="choice_accuracy differs"):
        lmppl.compare(
            ["ngram:1", "ngram:3"], [{"a": "eht eht", "b": "the they"}] * 30, choices=["a", "b"], **settings
        )


def test_a_shorter_window_of_one_model_is_not_a_regression():
    class ContextScorer(tiny.Spy):
        def log_probs(self, inputs, targets):
            return super().log_probs(inputs, targets) - 1 / len(inputs)

    models = [{"model": ContextScorer(), "name": name} for name in ("old", "new")]
    results = lmppl.run({"models": models, "data": "a.jsonl", "window": [64, 4]}, fail_if_worse=True)
    assert [result.comparison["verdict"] for result in results[1:]] == ["worse", "unresolved", "unresolved"]
