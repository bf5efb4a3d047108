"""Which models use packed rows, and how many tokens they compute."""

from unittest import mock

import pytest
import reference
import tiny
import torch
from architectures import ARCHITECTURES, EXPERTS, TEXTS

import lmppl
from lmppl.models.neural.session import TorchSession


@pytest.fixture
def batches():
    recorded, launch = [], TorchSession._launch_batch

    def record_batch(session, runners, batch, *args):
        recorded.append(batch)
        return launch(session, runners, batch, *args)

    with mock.patch.object(TorchSession, "_launch_batch", record_batch):
        yield recorded


def assert_matches_reference(model, texts, window=128):
    actual = tiny.compute_token_scores(model, texts, tokenizer=tiny.create_tokenizer(), window=window)
    assert actual == pytest.approx(
        reference.score_texts(model, tiny.create_tokenizer(), texts, window=window), abs=2e-4
    )


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "gpt_oss"])
def test_a_prompt_that_is_longer_than_the_sliding_window_is_computed_once(model_type, batches):
    model = tiny.create_model(model_type, gain=0.15, **ARCHITECTURES[model_type][0])
    tokenizer = tiny.create_tokenizer()
    texts = [f"{tiny.TRAIN[:500]} {sentence[:30]}" for sentence in tiny.SENTENCES[:12]]
    assert_matches_reference(model, texts, window=256)
    prefixes = {tuple(ids[:length]) for ids in tokenizer(texts).input_ids for length in range(len(ids))}
    assert [batch.input_ids.shape for batch in batches] == [(1, len(prefixes))]


def test_texts_of_any_lengths_need_no_padding(batches):
    texts = [tiny.TRAIN[40 * number :][: 20 + 9 * number] for number in range(60)]
    result = lmppl.evaluate(tiny.create_model(), texts, tokenizer=tiny.create_tokenizer(), batch_tokens=1024)
    assert sum(batch.input_ids.size for batch in batches) <= result.tokens


def test_a_model_with_padded_batches_computes_duplicates_and_prefixes_once(batches):
    assert_matches_reference(
        tiny.create_model("bloom"), ["The river is deep", "The river", "The river is deep", "A"]
    )
    assert [len(batch.input_ids) for batch in batches] == [1]  # the start token alone is a prefix too


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama4_text", EXPERTS | {"attention_chunk_size": 40, "intermediate_size_mlp": 48, "head_dim": 8}),
        ("phimoe", EXPERTS | {"sliding_window": 40}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    ],
)
def test_a_limit_that_no_short_probe_reaches_keeps_padded_batches(model_type, options, batches):
    """These chunks and this window exist only in the mask."""
    assert_matches_reference(tiny.create_model(model_type, gain=0.15, **options), TEXTS[:3])
    assert {batch.layout for batch in batches} == {None}


def test_a_window_argument_that_differs_from_the_config_keeps_padded_batches(batches):
    model = tiny.create_model("gemma3_text", head_dim=8, sliding_window=40)
    model.model.layers[1].self_attn.sliding_window = None
    assert_matches_reference(model, TEXTS[:3])
    assert {batch.layout for batch in batches} == {None}


def test_a_window_is_validated_on_rows_that_exceed_it(batches):
    """This mask keeps one key fewer than the window that the attention function receives."""
    from transformers import masking_utils

    overlay = masking_utils.sliding_window_overlay
    with mock.patch.object(masking_utils, "sliding_window_overlay", lambda window: overlay(window - 1)):
        assert_matches_reference(tiny.create_model("mistral", sliding_window=40), TEXTS[:3])
    assert {batch.layout for batch in batches} == {None}


@pytest.mark.parametrize("model_types", [("llama", "bloom"), ("bloom", "llama")])
def test_kl_between_a_packing_model_and_a_padded_one(model_types):
    tokenizer, texts = tiny.create_tokenizer(), TEXTS[1:8]
    model, base = map(tiny.create_model, model_types)
    result = lmppl.evaluate(model, texts, tokenizer=tokenizer, reference=base)
    total = 0.0
    for ids in tokenizer(texts).input_ids:
        q, p = (
            item(torch.tensor([[0, *ids[:-1]]])).logits.double().log_softmax(-1) for item in (model, base)
        )
        total += (p.exp() * (p - q)).sum().item()
    assert result.kl_divergence == pytest.approx(total / result.tokens, rel=1e-5)


def test_the_error_names_the_document_that_gives_nan_and_not_an_adjacent_one():
    model, texts = tiny.create_model(), [*tiny.SENTENCES[:6], "# river", *tiny.SENTENCES[6:9]]
    model.model.embed_tokens.weight.data[tiny.create_tokenizer().encode("#")] = torch.nan
    with pytest.raises(lmppl.LmpplError, match=r"gave NaN in float32, in texts, item 7\."):
        lmppl.evaluate(model, texts, tokenizer=tiny.create_tokenizer())
