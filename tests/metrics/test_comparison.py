"""Test the coverage of confidence intervals, and that only comparable results are ranked."""

import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import tiny
from scipy.signal import lfilter

import lmppl
from lmppl.metrics import confidence_intervals
from lmppl.metrics.comparison import add_comparisons
from lmppl.metrics.confidence_intervals import BootstrapSample
from lmppl.metrics.statistics import SufficientStats

TRUE_MEAN = 3.0
TRIAL_COUNT = 600
TOKEN_BYTES = 4
AUTOCORRELATION = 0.97


def create_sample(nats, lengths):
    def sum_segments(starts):
        counts = np.diff(starts, append=len(nats)).astype(float)
        return SufficientStats(
            nats=np.add.reduceat(nats, starts), tokens=counts, num_bytes=TOKEN_BYTES * counts
        )

    sample = BootstrapSample()
    sample.add_documents(sum_segments(np.cumsum(lengths) - lengths), np.arange(len(lengths)))
    # 64 to 128 spans, each within one block. They are added in two parts, so that the blocks must be merged.
    starts = np.arange(0, len(nats), 1 << int(np.log2(max(1, len(nats) / 64))))
    spans = sum_segments(starts)
    for part in (slice(20), slice(20, None)):
        sample.add_blocks(spans[part], TOKEN_BYTES * starts[part])
    return sample


def generate_losses(rng, lengths, documents_differ):
    """Generate skewed losses with mean TRUE_MEAN, correlated within a document and more so between adjacent tokens."""
    count, starts = lengths.sum(), np.cumsum(lengths) - lengths
    noise = lfilter([0.1], [1, -AUTOCORRELATION], rng.normal(size=count))
    # Restart the AR(1) process from its stationary distribution in each document.
    resets = rng.normal(0, 0.1 / np.sqrt(1 - AUTOCORRELATION**2), len(lengths)) - noise[starts]
    decay = AUTOCORRELATION ** np.arange(lengths.max())
    noise += np.repeat(resets, lengths) * decay[np.arange(count) - np.repeat(starts, lengths)]
    offsets = np.repeat(rng.normal(0, 0.4 * documents_differ, len(lengths)), lengths)
    return rng.exponential(TRUE_MEAN, count) + noise + offsets


def contains_value(interval, value):
    return interval[0] < value < interval[1]


@pytest.mark.parametrize(
    ("documents", "tokens", "unit"),
    [
        (20, 200, "documents"),
        (100, 25, "documents"),
        (600, 10, "documents"),
        (1, 6000, "blocks"),
        (3, 4000, "blocks"),
    ],
)
def test_interval_has_95_percent_coverage(documents, tokens, unit):
    rng = np.random.default_rng(documents)
    covered_count = paired_covered_count = 0
    for _ in range(TRIAL_COUNT):
        lengths = rng.integers(tokens // 2, 2 * tokens, documents) if documents > 1 else np.array([tokens])
        nats = generate_losses(rng, lengths, documents > 3)
        base = create_sample(nats, lengths)
        other = create_sample(nats + 0.1 * generate_losses(rng, lengths, documents > 3), lengths)
        covered_count += contains_value(base.compute_interval("tokens"), TRUE_MEAN)
        paired_covered_count += contains_value(
            other.compute_difference_interval(base, "tokens"), 0.1 * TRUE_MEAN
        )
    assert base.choose_unit() == unit
    assert 0.92 <= covered_count / TRIAL_COUNT <= 0.995
    assert 0.92 <= paired_covered_count / TRIAL_COUNT <= 0.995


def compute_bootstrap_only_interval(sample):
    with mock.patch.object(confidence_intervals, "T_QUANTILE_BY_BATCH_COUNT", {}):
        return sample.compute_interval("tokens")


@pytest.mark.parametrize("articles", [20, 50, 120])
def test_interval_keeps_coverage_with_correlated_documents(articles):
    """Give each article its own mean loss, and treat each of its lines as a document."""
    rng = np.random.default_rng(articles)
    covered_count = bootstrap_covered_count = 0
    for _ in range(TRIAL_COUNT):
        lengths = rng.integers(5, 15, 1200)
        article = np.sort(rng.integers(articles, size=len(lengths)))
        levels = np.repeat(rng.normal(0, 0.4, articles)[article], lengths)
        sample = create_sample(rng.exponential(TRUE_MEAN, lengths.sum()) + levels, lengths)
        covered_count += contains_value(sample.compute_interval("tokens"), TRUE_MEAN)
        bootstrap_covered_count += contains_value(compute_bootstrap_only_interval(sample), TRUE_MEAN)
    assert bootstrap_covered_count / TRIAL_COUNT < 0.9
    assert covered_count / TRIAL_COUNT >= 0.92


@pytest.mark.parametrize("documents", [20, 100, 2000])
def test_batch_means_widen_independent_intervals_by_at_most_a_third(documents):
    rng = np.random.default_rng(documents)
    ratios = []
    for _ in range(200):
        lengths = rng.integers(10, 40, documents)
        sample = create_sample(generate_losses(rng, lengths, True), lengths)
        ratios.append(
            np.ptp(sample.compute_interval("tokens")) / np.ptp(compute_bootstrap_only_interval(sample))
        )
    assert 1 <= np.median(ratios) <= 4 / 3


def test_wikitext_by_line_is_nearly_as_uncertain_as_by_article(corpora):
    train, test = (corpora / "wikitext-2-raw" / name for name in ("wiki.valid.raw", "wiki.test.raw"))
    articles = re.split(r"\n(?= = [^=].* = \n)", test.read_text("utf-8"))
    scorer = lmppl.load("ngram:3", train=train)
    by_line, by_article = lmppl.evaluate(scorer, test, lines=True), lmppl.evaluate(scorer, articles)
    widths = [np.ptp(np.log(result.perplexity_interval)) for result in (by_line, by_article)]
    assert widths[0] >= 0.7 * widths[1]


def test_fewer_than_20_documents_or_blocks_give_no_interval():
    assert lmppl.evaluate(tiny.Spy(), [*tiny.SENTENCES[:19], "", ""]).perplexity_interval is None
    assert lmppl.evaluate(tiny.Spy(), [tiny.TRAIN]).perplexity_interval is None
    for texts in (tiny.SENTENCES[:20], [tiny.TRAIN * 2]):
        result, repeated = (lmppl.evaluate(tiny.Spy(), texts) for _ in range(2))
        assert result.perplexity_interval == repeated.perplexity_interval
        for metric in ("perplexity", "bits_per_byte", "word_perplexity"):
            low, high = getattr(result, f"{metric}_interval")
            assert low < getattr(result, metric) < high


class ShiftedScorer(tiny.Spy):
    def __init__(self, shift):
        super().__init__()
        self.shift, self.name = shift, f"shifted {shift}"

    def log_probs(self, inputs, targets):
        return super().log_probs(inputs, targets) - self.shift(targets)


def test_pairing_resolves_a_difference_far_inside_the_intervals():
    models = [
        tiny.Spy(),
        ShiftedScorer(lambda t: 0.001 + t % 2 / 1000),
        ShiftedScorer(lambda t: -0.001),
        tiny.Spy(),
    ]
    results = lmppl.compare(models, tiny.SENTENCES, base=2)
    assert results[1].perplexity < results[0].perplexity_interval[1]
    assert [r.comparison and r.comparison["verdict"] for r in results] == [
        None,
        "worse",
        "better",
        "unresolved",
    ]
    assert results[2].comparison["difference"] == pytest.approx(-0.001 / np.log(2))
    drifting = replace(results[2], precision_drift=0.0015)
    _, drifting = add_comparisons([results[0], drifting])
    assert (drifting.comparison["verdict"], "drift" in drifting.comparison["reason"]) == ("unresolved", True)


def test_other_tokenizers_compare_in_bits_per_byte_on_the_same_blocks(checkpoint):
    job = {"models": [{"model": "ngram:2", "tokenizer": name} for name in (str(checkpoint), "byte")]}
    job |= {"data": [{"data": [tiny.TRAIN * 3]}], "train": str(tiny.files("lmppl") / "samples/train.txt")}
    first, second = results = lmppl.run(job)
    low, high = second.comparison["interval"]
    assert (second.comparison["unit"], second.comparison["verdict"]) == ("bits_per_byte", "worse")
    assert low < second.comparison["difference"] == pytest.approx(second.bits_per_byte - first.bits_per_byte)
    assert second.comparison["difference"] < high
    assert np.abs(first.sample.blocks.num_bytes - second.sample.blocks.num_bytes).max() < 16
    assert "compare bits per byte" in str(results)


def test_incomparable_results_are_never_ranked():
    base = lmppl.evaluate(tiny.Spy(), tiny.SENTENCES)
    records = [{"q": "Say:", "text": text} for text in tiny.SENTENCES]
    others = {
        "the window differs": lmppl.evaluate(ShiftedScorer(np.sign), tiny.SENTENCES, window=9),
        "different text": lmppl.evaluate(ShiftedScorer(np.sign), tiny.SENTENCES[1:]),
        "conditional likelihood is not": lmppl.evaluate(ShiftedScorer(np.sign), records, context_column="q"),
        "unknown words differ": lmppl.evaluate("ngram:1", tiny.SENTENCES, train=[tiny.TEST]),
    }
    for reason, other in others.items():
        _, other = add_comparisons([base, other])
        assert (other.comparison["verdict"], other.comparison["difference"]) == ("incomparable", None)
        assert reason in other.comparison["reason"]


def test_groups_equal_their_documents_scored_alone():
    records = [
        {"lang": [None, "en", 3][index % 3], "text": text} for index, text in enumerate(tiny.SENTENCES)
    ]
    groups = lmppl.evaluate(tiny.Spy(), records, group_by="lang").groups
    assert [group["group"] for group in groups] == [None, "en", 3]
    for start, group in enumerate(groups):
        expected = lmppl.evaluate(tiny.Spy(), tiny.SENTENCES[start::3])
        assert (group["perplexity"], group["documents"]) == (
            pytest.approx(expected.perplexity),
            expected.documents,
        )


def test_loss_by_context_counts_the_preceding_tokens_in_the_window():
    class ContextLengthScorer(tiny.Spy):
        def log_probs(self, inputs, targets):
            return -np.floor(np.log2(np.arange(len(inputs)) + 1))[-len(targets) :]

    result = lmppl.evaluate(ContextLengthScorer(), [tiny.TEST, "Rain"], window=20)
    assert [(row["min_context"], row["max_context"], row["cross_entropy"]) for row in result.by_context] == [
        (1, 1, 0), (2, 3, 1), (4, 7, 2), (8, 15, 3), (16, 20, 4),
    ]  # fmt: skip
    assert sum(bucket["tokens"] for bucket in result.by_context) == result.tokens


def test_a_difference_within_rounding_is_unresolved():
    result = lmppl.compare([tiny.Spy(), ShiftedScorer(lambda targets: 1e-7)], tiny.SENTENCES)[1]
    assert (result.comparison["verdict"], result.comparison["interval"][0] > 0) == ("unresolved", True)
