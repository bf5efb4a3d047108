"""Several variants are compared with one forward pass of their base model."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
import tiny
import torch

import lmppl
from lmppl.models.neural.engine.model_runner import ModelRunner

TEXTS = [tiny.TEST[:600], *tiny.SENTENCES[:25]]


def create_noisy_model(noise):
    model = tiny.create_model()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * noise)
    return model


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    return [
        tiny.save_checkpoint(tmp_path_factory.mktemp("variant"), create_noisy_model(noise))
        for noise in (0.03, 0.1)
    ]


def test_the_table_equals_one_from_full_logits():
    base, variant, tokenizer = tiny.create_model(), create_noisy_model(0.03), tiny.create_tokenizer()
    ids = [torch.tensor([0, *tokenizer.encode(text)]) for text in TEXTS]
    with torch.no_grad():
        p, q = (
            torch.cat([m(token_ids[None, :-1]).logits[0] for token_ids in ids]).double().log_softmax(-1)
            for m in (base, variant)
        )
    targets = torch.cat([token_ids[1:] for token_ids in ids])[:, None]
    reference_log_probs = p.gather(1, targets)[:, 0].numpy()
    variant_log_probs = q.gather(1, targets)[:, 0].numpy()
    change = np.exp(variant_log_probs) - np.exp(reference_log_probs)

    result = lmppl.evaluate(variant, TEXTS, tokenizer=tokenizer, reference=base)
    assert result.kl_max == pytest.approx((p.exp() * (p - q)).sum(1).max().item(), rel=1e-3)
    assert result.perplexity_ratio == pytest.approx(
        np.exp((reference_log_probs - variant_log_probs).mean()), rel=1e-5
    )
    expected = {
        f"{n:g}": np.percentile(change, n, method="inverted_cdf") for n in (0.1, 1, 10, 50, 90, 99, 99.9)
    }
    expected |= {"mean": change.mean(), "rms": np.sqrt((change**2).mean())}
    assert result.probability_change == pytest.approx(expected, rel=0.01, abs=1e-8)


@pytest.mark.parametrize("settings", [{}, {"window": 16, "batch_tokens": 100}])
def test_the_base_comes_first_and_runs_once(checkpoint, variants, settings):
    texts = [tiny.TEST[:400], *tiny.SENTENCES[:8]]
    targets, compute_hidden_states = Counter(), ModelRunner.compute_hidden_states

    def count_targets(runner, batch):
        targets[runner.model.config.name_or_path] += len(batch.token_indices)
        return compute_hidden_states(runner, batch)

    def compare_and_count(models):
        targets.clear()
        with mock.patch.object(ModelRunner, "compute_hidden_states", count_targets):
            return lmppl.compare(models, texts, reference=checkpoint, **settings), targets[str(checkpoint)]

    (base, *results), base_target_count = compare_and_count([checkpoint, *variants])
    assert base_target_count == compare_and_count(variants[:1])[1] < 2 * base.tokens  # one pass, and probes
    assert (base.model, base.kl_divergence, len(results)) == (str(checkpoint), None, 2)
    for result, variant in zip(results, variants, strict=True):
        single_result = lmppl.evaluate(variant, texts, reference=checkpoint, **settings)
        assert (result.model, result.signature, result.comparison["with"]) == (
            single_result.model,
            single_result.signature,
            base.model,
        )
        assert result.kl_divergence == pytest.approx(single_result.kl_divergence, rel=1e-3)
        assert result.perplexity_ratio == pytest.approx(result.perplexity / base.perplexity, rel=1e-5)


def test_the_base_reruns_without_disk_space_for_its_hidden_states(checkpoint, variants):
    expected = lmppl.compare(variants[:1], TEXTS, reference=checkpoint)[1].kl_divergence
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=0)):
        assert lmppl.compare(variants[:1], TEXTS, reference=checkpoint)[1].kl_divergence == pytest.approx(
            expected, rel=1e-3
        )
