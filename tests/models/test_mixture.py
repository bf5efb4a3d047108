"""A mixture equals the weighted sum of its members, and its weights the best of a grid."""

from unittest import mock

import numpy as np
import pytest
import tiny

import lmppl
from lmppl.data import sharding
from lmppl.pipeline.shard_runner import ShardRunner
from lmppl.windowing import chunk_stream

TRAIN, DEV, TEST = tiny.SENTENCES[:60], tiny.SENTENCES[60:80], [*tiny.SENTENCES[80:], tiny.TEST, ""]


def get_token_probs(results):
    return np.exp(
        [
            [np.nan if row["log_likelihood"] is None else row["log_likelihood"] for row in result.rows]
            for result in results
        ]
    )


def assert_mixture_is_weighted_sum(models, **settings):
    weights = [0.5, 0.3, 0.2]
    with mock.patch.multiple(chunk_stream, FIRST_CHUNK_BYTES=300, MAX_CHUNK_BYTES=300):
        *members, mixture = lmppl.compare(
            models, TEST, train=TRAIN, mix_weights=weights, per="token", **settings
        )
    expected = np.array(weights) @ get_token_probs(members)
    assert get_token_probs([mixture])[0] == pytest.approx(expected, nan_ok=True)
    assert mixture.log_likelihood == pytest.approx(np.nansum(np.log(expected)))
    assert (mixture.model, mixture.comparison["unit"]) == ("mixture", "cross_entropy")
    assert mixture.mix_weights[1] == {"model": members[1].model, "weight": 0.3}


@pytest.mark.parametrize(
    "settings", [{}, {"eos": True, "window": 8}, {"protocol": "llama.cpp", "window": 16}]
)
def test_explicit_weights_give_the_weighted_sum(checkpoint, settings):
    assert_mixture_is_weighted_sum(["ngram:2", checkpoint, "uniform"], **settings)


def test_members_may_be_scored_in_shards_and_partitions_on_workers():
    class ResumableScorer(lmppl.Scorer):  # a local class is pickled by value, so no worker imports torch
        tokenizer, is_resumable, is_fork_safe = "byte", True, True

        def log_probs(self, inputs, targets):
            return -1 - (inputs[-len(targets) :] + targets) % 7

    with mock.patch.object(sharding, "MIN_SHARD_RECORDS", len(TEST) // 2):
        assert_mixture_is_weighted_sum(["ngram:2", ResumableScorer(), "uniform"], tokenizer="byte", workers=2)


def test_each_corpus_has_weights_fitted_on_its_own_held_out_text(saved):
    paths = [saved("a.txt", "\n".join(DEV)), saved("b.txt", "\n".join(DEV)[::-1])]
    settings = {"train": saved("train.txt", "\n".join(TRAIN)), "tokenizer": "byte"}
    data = [{"data": TEST, "name": path.stem, "mix": path} for path in paths]
    mixtures = lmppl.run({"models": ["ngram:1,3"], "data": data}, **settings)[-2:]
    expected = [lmppl.compare(["ngram:1,3"], TEST, mix=path, **settings)[-1].mix_weights for path in paths]
    assert [mixture.mix_weights for mixture in mixtures] == expected
    assert expected[0] != expected[1]


def test_fitted_weights_are_the_best_of_a_grid_and_each_model_runs_once(checkpoint, tmp_path):
    def run_comparison(**settings):
        with mock.patch.object(
            ShardRunner, "score_shard", autospec=True, side_effect=ShardRunner.score_shard
        ) as score_shard:
            results = lmppl.compare([checkpoint, "ngram:2"], TEST, train=TRAIN, output=tmp_path, **settings)
        return results[-1], [call.args[0].evaluation.name for call in score_shard.call_args_list]

    mixture, scored_models = run_comparison(mix=DEV)
    assert scored_models == [str(checkpoint)] * 2 + ["ngram:2"] * 2 + ["mixture"]
    first, second = get_token_probs(lmppl.compare([checkpoint, "ngram:2"], DEV, train=TRAIN, per="token"))
    grid = np.linspace(0, 1, 2001)
    best = grid[np.log(grid[:, None] * first + (1 - grid[:, None]) * second).sum(1).argmax()]
    assert mixture.mix_weights[0]["weight"] == pytest.approx(best, abs=1e-3)
    assert mixture.perplexity_interval and run_comparison(mix=DEV) == (mixture, [])
    other, scored_models = run_comparison(mix_weights="0.5,0.5")
    assert (scored_models, other.signature != mixture.signature) == (["mixture"], True)


def test_word_models_of_two_texts_take_the_union_of_their_words(saved):
    texts = [TRAIN[:30], TRAIN[30:]]
    job = {
        "models": [
            {"model": "ngram:2", "name": str(index), "train": saved(f"{index}.txt", "\n".join(text))}
            for index, text in enumerate(texts)
        ]
    }
    job |= {"data": [{"data": TEST}], "per": "token"}
    assert lmppl.run(job)[1].comparison["verdict"] == "incomparable"
    *mixed, mixture = lmppl.run(job, mix_weights=[0.4, 0.6])
    words = saved("words.txt", "\n".join(["<s>", *sorted(set(" ".join(TRAIN).split()))]))
    explicit = lmppl.run(job, vocabulary=str(words))
    assert get_token_probs(mixed) == pytest.approx(get_token_probs(explicit))
    assert explicit[1].comparison["unit"] == "cross_entropy"
    assert get_token_probs([mixture])[0] == pytest.approx(np.array([0.4, 0.6]) @ get_token_probs(explicit))


def test_a_model_with_a_given_vocabulary_sums_to_one(tmp_path):
    words = ["the", "cat", "never"]
    for model in (
        lmppl.train("ngram:2", ["the cat sat", "the dog"], tmp_path / "a.arpa", vocabulary=words),
        tmp_path / "a.arpa",
    ):
        rows = lmppl.evaluate(model, [f"the {word}" for word in [*words, "other", ""]], per="token").rows
        second = [
            [row for row in rows if row["document"] == index][1]["log_likelihood"] for index in range(5)
        ]
        assert np.exp(second).sum() == pytest.approx(1, abs=1e-6)


def test_invalid_mixtures_are_rejected(checkpoint, saved):
    lines = saved("a.txt", "\n".join(DEV))
    lmppl.train("ngram:2", DEV, arpa := lines.with_suffix(".arpa"))
    invalid_cases = {
        "also the scored text": (["ngram:1,2"], {"mix": TEST}),
        "also the training text": (["ngram:1,2"], {"mix": TRAIN}),
        "scored text, which": (["ngram:1,2"], {"mix": [{"text": text} for text in TEST]}),
        "sum to 1": (["ngram:1,2"], {"mix_weights": [0.5, 0.6]}),
        "at least two": (["ngram:2"], {"mix": DEV}),
        "different tokens": ([checkpoint, "ngram:2"], {"mix": DEV, "tokenizer": "byte"}),
        "same --vocabulary": (["ngram:2", arpa], {"mix": lines}),
        "lda:2 does not give": (["ngram:2", "lda:2"], {"mix": DEV}),
    }
    for message, (models, settings) in invalid_cases.items():
        with pytest.raises(lmppl.InputError, match=message):
            lmppl.compare(models, TEST[:-1] if "vocab" in message else TEST, train=TRAIN, **settings)


def test_models_with_different_weights_are_rejected(saved):
    models = [{"model": f"ngram:{order}", "mix_weights": [order / 4, 1 - order / 4]} for order in (1, 2)]
    with pytest.raises(lmppl.InputError, match="different `mix` or `mix_weights`"):
        lmppl.run({"models": models, "data": [{"data": TEST}]}, train=saved("a.txt", tiny.TRAIN))
