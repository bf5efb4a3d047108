"""Test that each group's metrics equal those of its documents alone, and the macro average's coverage."""

from unittest import mock

import numpy as np
import pytest
import tiny
from test_comparison import TRUE_MEAN, ShiftedScorer, create_sample, generate_losses

import lmppl
from lmppl.metrics import confidence_intervals, groups
from lmppl.windowing import chunk_stream

RECORDS = [{"domain": "ab"[n % 2], "text": text} for n, text in enumerate(tiny.SENTENCES[:100])]
RECORDS[50:50] = [
    {"domain": "long", "text": tiny.TRAIN * 4},
    *[{"domain": "few", "text": t} for t in tiny.SENTENCES[:3]],
]


@pytest.mark.parametrize("chunk_bytes", [700, 10**7])
def test_a_group_has_the_interval_and_verdict_of_its_documents_alone(chunk_bytes, tmp_path, cli):
    models = {"first": tiny.Spy(), "second": ShiftedScorer(lambda targets: targets % 5 / 50)}
    with mock.patch.multiple(chunk_stream, FIRST_CHUNK_BYTES=chunk_bytes, MAX_CHUNK_BYTES=chunk_bytes):
        base, result = lmppl.compare(models, RECORDS, group_by="domain", base=2, output=tmp_path)
    for group in result.groups:
        expected = lmppl.compare(models, [r for r in RECORDS if r["domain"] == group["group"]], base=2)[1]
        assert group["perplexity_interval"] == (
            expected.perplexity_interval and pytest.approx(expected.perplexity_interval)
        )
        for key, value in expected.comparison.items():
            assert group["comparison"][key] == (
                value if isinstance(value, str | None) else pytest.approx(value)
            )
    assert [group["comparison"]["verdict"] for group in result.groups] == ["worse"] * 3 + ["unresolved"]
    low, high = result.macro_cross_entropy_interval
    assert (
        low
        < result.macro_cross_entropy
        == pytest.approx(np.mean([g["cross_entropy"] for g in result.groups]))
    )
    assert result.macro_cross_entropy < high
    assert result.macro_comparison["difference"] == pytest.approx(
        result.macro_cross_entropy - base.macro_cross_entropy
    )
    stored = cli("report", tmp_path, "--json").results[1]
    assert (stored["groups"], stored["macro_comparison"]) == (result.groups, result.macro_comparison)


def test_groups_above_the_sampling_limit_have_metrics_without_intervals():
    with mock.patch.object(groups, "MAX_SAMPLED_GROUPS", 3):
        result = lmppl.evaluate(tiny.Spy(), RECORDS, group_by="domain")
    sampled = lmppl.evaluate(tiny.Spy(), RECORDS, group_by="domain")
    assert result.groups == [group | {"perplexity_interval": None} for group in sampled.groups]
    assert (result.macro_cross_entropy, result.macro_cross_entropy_interval) == (
        sampled.macro_cross_entropy,
        None,
    )


@pytest.mark.parametrize("sizes", [[30, 60], [3, 5, 8, 4, 40], [4] * 12])
def test_macro_average_interval_covers_the_true_mean(sizes):
    rng, covered_count = np.random.default_rng(0), 0
    for _ in range(200):
        lengths = [rng.integers(20, 60, size) for size in sizes]
        _, (low, high) = confidence_intervals.compute_macro_average(
            [[(1, create_sample(generate_losses(rng, n, True), n))] for n in lengths], "tokens"
        )
        covered_count += low < TRUE_MEAN < high
    assert 0.92 <= covered_count / 200 < 1
