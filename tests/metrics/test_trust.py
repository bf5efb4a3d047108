"""Test that a misleading metric is null, rejected or annotated."""

import math
import shutil

import numpy as np
import pytest
import tiny

import lmppl

ARPA = """\\data\\
ngram 1=6
ngram 2=2

\\1-grams:
-2\t<unk>\t0
-99\t<s>\t-0.3
-0.7\t</s>\t0
-0.5\tred\t-0.2
-1.5\t\v\t-0.1
-0.6\tboat\t-0.1

\\2-grams:
-0.2\t<s> red
-0.4\t\v boat

\\end\\
"""


def compute_log10_likelihoods(model, texts, **settings):
    rows = lmppl.evaluate(model, texts, per="document", **settings).rows
    return [row["log_likelihood"] and row["log_likelihood"] / math.log(10) for row in rows]


def test_an_empty_hypothesis_scores_its_eos_token(saved):
    actual = compute_log10_likelihoods(saved("a.arpa", ARPA), ["red", "", " ", "red\n", "red boat"], eos=True)
    assert actual == pytest.approx([-1.1, -1.0, -1.0, -1.1, -1.8])


def test_a_document_with_unpredicted_words_has_no_likelihood(saved):
    closed_vocabulary_model = saved("a.arpa", ARPA.replace("-2\t<unk>\t0\n", "").replace("1=6", "1=5"))
    assert compute_log10_likelihoods(closed_vocabulary_model, ["red boat", "zzxq zzxq", "red zzxq"]) == [
        pytest.approx(-1.8),
        None,
        None,
    ]
    (row,) = lmppl.evaluate(closed_vocabulary_model, ["red zzxq"], per="document").rows
    assert (row["perplexity"], row["bits"], row["known_perplexity"] > 1) == (None, None, True)


def test_undecoded_whitespace_gives_no_bits_per_byte():
    texts = ["The boat waits.", "The      boat\n\n\n\nwaits."]
    for settings in ({"tokenizer": "t5-small"}, {"train": texts}):
        rows = lmppl.evaluate("uniform", texts, per="document", **settings).rows
        assert [row["bits_per_byte"] is None for row in rows] == [False, True]
    assert lmppl.evaluate("uniform", texts, tokenizer="byte").bits_per_byte == pytest.approx(8)


@pytest.mark.parametrize(("value", "cause"), [(0.5, "probability above 1"), (np.nan, "gave NaN")])
def test_an_invalid_log_probability_error_names_the_document(value, cause):
    class InvalidScorer(tiny.Spy):
        def log_probs(self, inputs, targets):
            return np.full(len(targets), value if len(targets) > 9 else -1)

    with pytest.raises(lmppl.LmpplError, match=cause) as caught:
        lmppl.evaluate(InvalidScorer(), ["Rain", "Snow", tiny.TEST])
    assert "item 3" in str(caught.value) and "exact" not in str(caught.value)


def test_a_window_that_another_model_shortens_is_shown(cli, checkpoint, tmp_path):
    short = tiny.save_checkpoint(tmp_path / "short", max_position_embeddings=32)
    command = ["score", "--text", tiny.TEST, "-m", checkpoint, "-m", short, "-o", tmp_path / "out"]
    outcome = cli(*command)
    assert "window" in outcome.out.splitlines()[1] and f"the limit of {short}" in outcome.err
    assert [r["window_set_by"] for r in cli("report", tmp_path / "out", "--json").results] == [
        str(short),
        None,
    ]
    assert "the limit of" not in cli(*command, "--window", 32).err


def test_a_reference_glob_must_match_one_checkpoint(checkpoint, tmp_path):
    for step in (1, 2):
        shutil.copytree(checkpoint, tmp_path / f"checkpoint-{step}")
    with pytest.raises(lmppl.InputError, match=r"--reference .* matches 2 checkpoints"):
        lmppl.evaluate(checkpoint, ["Rain"], reference=str(tmp_path / "checkpoint-*"))


def test_two_corpora_of_one_name_get_two_tables(cli, tmp_path):
    for directory, texts, model in (
        ("a", ["Rain"], "uniform"),
        ("b", ["Snow"], "uniform"),
        ("c", ["Rain"], "ngram:1"),
    ):
        train = {"train": ["Rain"]} if model != "uniform" else {}
        lmppl.evaluate(model, texts, tokenizer="byte", output=tmp_path / directory, **train)
    results = cli("report", *(tmp_path / directory for directory in "abc"), "--json").results
    assert [result["data"] for result in results] == ["texts", "texts (2)", "texts"]
    job = {"models": ["uniform"], "tokenizer": "byte", "data": [{"data": ["Rain"]}, {"data": ["Snow"]}]}
    assert [result.data for result in lmppl.run(job)] == ["texts", "texts (2)"]
