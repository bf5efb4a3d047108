"""Precision selection for `fast`, and recovery from injected overflows and out-of-memory errors."""

import copy
from unittest import mock

import numpy as np
import pytest
import reference
import tiny
import torch

import lmppl
from lmppl.models.neural.engine import devices, engine, thread_pool
from lmppl.models.neural.engine.model_runner import ModelRunner
from lmppl.models.neural.engine.precision import FLOAT32, MIXED_BFLOAT16, MIXED_FLOAT16, TF32
from lmppl.models.neural.engine.precision_selection import select_fast_policy

pytestmark = pytest.mark.usefixtures("tuned")

TEXTS = [tiny.TEST, *tiny.SENTENCES[:40]]
NOISE = np.random.default_rng(0).normal(size=2048)
CANDIDATE_POLICIES = [MIXED_FLOAT16, MIXED_BFLOAT16, TF32]


@pytest.fixture
def one_batch_at_a_time(monkeypatch):
    """Make the count of failed batches independent of the machine's cores."""
    monkeypatch.setattr(thread_pool, "CPU_COUNT", 1)


def load_scorer(model=None, **settings):
    return lmppl.load(model or tiny.create_model(), tokenizer=tiny.create_tokenizer(), **settings)


@pytest.mark.parametrize(
    ("errors", "expected_policy", "notes"),
    [
        ([0.003 * NOISE, 0, 0], MIXED_FLOAT16, []),
        ([NOISE * np.inf, 0.01 * NOISE, 0], MIXED_BFLOAT16, ["overflows"]),
        (
            [0.003, 0.1 * (NOISE - NOISE.mean()), 0],
            TF32,
            ["too inaccurate"] * 2,
        ),  # a bias; noise with no drift
        ([None, 0.01, 0.01], FLOAT32, ["fails", "too inaccurate", "too inaccurate"]),
    ],
)
def test_fast_selects_the_first_accurate_policy(errors, expected_policy, notes):
    def score_sample(policy, sample_index):
        return np.full(2048, -3.0) + (0 if policy is FLOAT32 else errors[CANDIDATE_POLICIES.index(policy)])

    choice = select_fast_policy(CANDIDATE_POLICIES, score_sample)
    assert choice.policy is expected_policy
    assert abs(choice.drift) < 0.002
    assert all(part in note for part, note in zip(notes, choice.notes, strict=True))


@pytest.mark.parametrize(("bias", "accepted_count"), [(0.0004, 199), (0.003, 0)])
def test_sampling_noise_rarely_changes_the_selection(bias, accepted_count):
    """With 0.03 nats of noise per token, a single sample would reject a third of the accurate models."""
    generator = np.random.default_rng(0)

    def score_sample(policy, sample_index):
        return np.zeros(2048) if policy is FLOAT32 else generator.normal(-bias, 0.03, 2048)

    assert sum(select_fast_policy([TF32], score_sample).policy is TF32 for _ in range(200)) == accepted_count


@pytest.mark.parametrize("policy", [MIXED_FLOAT16, MIXED_BFLOAT16])
def test_fast_reports_its_policy_which_is_independent_of_the_data(policy):
    model = tiny.create_model(gain=0.1)
    with mock.patch.object(engine, "get_fast_policies", return_value=[policy]):
        results = [
            lmppl.evaluate(load_scorer(model, precision="fast"), texts) for texts in (TEXTS, ["Rain."])
        ]
    exact = lmppl.evaluate(load_scorer(model), TEXTS)
    assert {(r.precision, r.precision_drift) for r in results} == {(policy.name, results[0].precision_drift)}
    assert results[0].perplexity == pytest.approx(exact.perplexity, rel=0.002)
    assert results[0].perplexity != exact.perplexity
    assert f"precision={policy.name}" in results[0].signature
    assert (exact.precision, exact.precision_drift) == ("float32", None)


def test_fast_stays_accurate_on_a_model_that_is_inaccurate_in_bfloat16():
    name, text = "EleutherAI/pythia-14m", [tiny.TEST]
    exact, fast, half = (
        lmppl.evaluate(name, text, precision=p).perplexity for p in ("exact", "fast", "bfloat16")
    )
    assert fast == pytest.approx(exact, rel=0.005)  # on 500 tokens, sampling noise adds to the drift
    assert half > 1.05 * exact


def test_a_batch_that_overflows_is_rerun_in_float32():
    model, tokenizer = tiny.create_model(), tiny.create_tokenizer()
    model.model.embed_tokens.weight.data[tokenizer.encode("Z")] = 1e6  # overflows float16
    texts = ["A Z river", *tiny.SENTENCES[:3]]
    result = lmppl.evaluate(load_scorer(model, precision="float16"), texts, per="document", batch_tokens=1)
    expected = sum(reference.score_texts(model, tokenizer, texts[:1]))
    assert result.rows[0]["log_likelihood"] == pytest.approx(expected, rel=1e-5)
    assert result.notes == ["1 of the batches overflowed and ran again in float32"]


def test_running_out_of_memory_shrinks_the_batch(one_batch_at_a_time):
    scorer, score, rejected_sizes = load_scorer(window=64), ModelRunner.run_lm_head, []
    expected = tiny.compute_token_scores(scorer, TEXTS)

    def run_with_memory_limit(runner, batch, *args):
        if batch.input_ids.size > max_tokens:
            rejected_sizes.append(batch.input_ids.size)
            raise torch.OutOfMemoryError("CUDA out of memory")
        return score(runner, batch, *args)

    with mock.patch.object(ModelRunner, "run_lm_head", run_with_memory_limit):
        max_tokens = 200
        assert tiny.compute_token_scores(scorer, TEXTS, batch_tokens=1000) == pytest.approx(
            expected, abs=1e-4
        )
        assert rejected_sizes == [941, 315]  # each failure limits the later batches to half of its size
        max_tokens = 10
        with pytest.raises(lmppl.LmpplError, match="too little memory for one window"):
            lmppl.evaluate(scorer, TEXTS)


def test_a_gpus_batch_follows_its_free_memory():
    def choose_for_memory(gigabytes, hidden_size):
        with mock.patch.object(devices, "get_free_bytes", return_value=gigabytes << 30):
            return devices.choose_batch_tokens(torch.device("cuda"), hidden_size)

    assert [
        choose_for_memory(70, 768),
        choose_for_memory(4, 768),
        choose_for_memory(60, 4096),
        choose_for_memory(1, 4096),
    ] == [65536, 16384, 16384, 1024]


def test_a_checkpoint_too_large_for_float32_stays_as_stored_and_is_still_exact(tmp_path):
    directory = tiny.save_checkpoint(tmp_path, tiny.create_model().to(torch.bfloat16))
    expected = lmppl.evaluate(directory, TEXTS).log_likelihood
    with mock.patch("lmppl.models.neural.loading.model_loader.get_free_bytes", return_value=1000):
        scorer = lmppl.load(directory)
    assert scorer._engine.probe_factory.model.dtype == torch.bfloat16
    assert lmppl.evaluate(scorer, TEXTS).log_likelihood == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_a_16_bit_dtype_has_its_native_error_on_any_cpu(model_type, precision):
    model = tiny.create_model(model_type, gain=0.1)
    half = copy.deepcopy(model).to(getattr(torch, precision))
    reference_half, exact = (
        np.array(reference.score_texts(m, tiny.create_tokenizer(), TEXTS[:5], window=256))
        for m in (half, model)
    )
    actual = np.array(tiny.compute_token_scores(load_scorer(model, precision=precision), TEXTS[:5]))
    assert 0.3 < np.std(actual - exact) / np.std(reference_half - exact) < 1.5


def test_fast_switches_to_bfloat16_after_repeated_overflows(one_batch_at_a_time):
    model, tokenizer = tiny.create_model(gain=0.05), tiny.create_tokenizer()
    (rare,), mlp = tokenizer.encode("~"), model.model.layers[1].mlp
    model.model.embed_tokens.weight.data[:, 0] = 0
    model.model.embed_tokens.weight.data[rare, 0] = 10
    # The product of the two projections overflows float16 for the rare token.
    mlp.gate_proj.weight.data[0, 0] = mlp.up_proj.weight.data[0, 0] = 70
    mlp.down_proj.weight.data[:, 0] = 0
    texts = [f"~ {sentence}" for sentence in tiny.SENTENCES[:30]]
    with mock.patch.object(engine, "get_fast_policies", return_value=CANDIDATE_POLICIES[:2]):
        result = lmppl.evaluate(load_scorer(model, precision="fast"), texts, batch_tokens=1)
    assert result.perplexity == pytest.approx(lmppl.evaluate(load_scorer(model), texts).perplexity, rel=0.002)
    assert result.notes == [
        "3 of the batches overflowed and ran again in mixed-bfloat16",
        "later batches ran in mixed-bfloat16",
    ]
