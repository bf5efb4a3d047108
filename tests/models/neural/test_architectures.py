"""Every causal architecture matches its unmodified forward pass, token by token."""

import pytest
import reference
import tiny
import torch
from architectures import ARCHITECTURES, ENDINGS, TEXTS

import lmppl
from lmppl.models.neural.lm_head.chunked import ChunkedLMHead
from lmppl.models.neural.optimizations.scored_positions import AtScoredPositions

pytestmark = pytest.mark.usefixtures("tuned")

COMPUTES_EVERY_POSITION = ("opt", "mixtral", "gpt_oss", "mamba", "rwkv")


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_tiny_model_matches_the_reference(kind, model_runners):
    options, packs_rows = ARCHITECTURES[kind]
    model, tokenizer = tiny.create_model(kind, **options), tiny.create_tokenizer()
    scorer = lmppl.load(model, tokenizer=tokenizer)
    actual = tiny.compute_token_scores(scorer, TEXTS, window=48, stride=20)
    assert actual == pytest.approx(
        reference.score_texts(model, tokenizer, TEXTS, window=48, stride=20), abs=2e-4
    )
    assert (type(model_runners[-1].lm_head), scorer._engine.notes) == (ChunkedLMHead, [])
    assert model_runners[-1].packs_rows == packs_rows
    skips = any(isinstance(module, AtScoredPositions) for module in model_runners[-1].modules())
    assert skips == (kind not in COMPUTES_EVERY_POSITION)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_long_sequences_match_the_reference(kind):
    """They use another attention kernel, except in layers whose mask is not purely causal."""
    longer = {"max_position_embeddings": 702, "context_length": 702, "max_seq_len": 702}
    model = tiny.create_model(kind, gain=0.15, **ARCHITECTURES[kind][0] | longer)
    texts, protocol = [tiny.TEST, tiny.TRAIN[:1200]], {"window": 700, "stride": 300}
    actual = tiny.compute_token_scores(
        model, texts, tokenizer=tiny.create_tokenizer(), batch_tokens=1400, **protocol
    )
    assert actual == pytest.approx(
        reference.score_texts(model, tiny.create_tokenizer(), texts, **protocol), abs=2e-4
    )


@pytest.mark.peer
@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("distilbert/distilgpt2", 3e-4), ("EleutherAI/pythia-14m", 3e-2), ("HuggingFaceTB/SmolLM2-135M", 3e-4)],
)
def test_real_checkpoint_matches_the_reference(real, name, tolerance):
    texts = [tiny.TEST[:600], *ENDINGS[:3]]  # two windows of one text, and a shared prefix
    expected = reference.score_texts(*real(name), texts, window=96, stride=64)
    scorer = lmppl.load(name, device="cpu")
    actual = tiny.compute_token_scores(scorer, texts, window=96, stride=64)
    assert scorer._engine.notes == []  # rounding error alone, however large, disables no optimization
    assert actual == pytest.approx(expected, abs=tolerance)
    assert sum(actual) == pytest.approx(sum(expected), rel=3e-5)


def test_a_non_causal_model_is_rejected():
    with pytest.raises(lmppl.InputError, match=r"is not causal.*AutoModelForMaskedLM"):
        lmppl.load(
            tiny.create_model("bert", is_decoder=False, pad_token_id=0), tokenizer=tiny.create_tokenizer()
        )


def measure_peak_bytes(call):
    """Return the peak memory of torch's tensors. The profiler sees only the calling thread."""
    with reference.use_single_thread(), torch.profiler.profile(profile_memory=True) as profile:
        call()
    changes = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return int(
        torch.tensor([e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0).max()
    )


@pytest.mark.parametrize("head", ["ChunkedLMHead", "ModuleLMHead", "ReplayedLMHead"])
def test_logits_stay_small_with_a_huge_vocabulary(head, model_runners):
    model = tiny.create_model(vocab_size=256_000, hidden_size=16)
    if head == "ModuleLMHead":
        model.lm_head.__class__ = type("Wrapped", (torch.nn.Linear,), {})
    if head == "ReplayedLMHead":
        model.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits.relu()))
    scorer = lmppl.load(model, tokenizer=tiny.create_tokenizer())
    peak = measure_peak_bytes(lambda: lmppl.evaluate(scorer, [tiny.TEST], stride=256, batch_tokens=10**6))
    assert type(model_runners[-1].lm_head).__name__ == head
    assert 1e6 < peak < 256e6  # the logits of this text would take 800 MB


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "gemma2", "gpt_oss"])
def test_memory_grows_linearly_with_the_window(kind):
    shape = {
        "max_position_embeddings": 8192,
        "num_hidden_layers": 2,  # one has a sliding window, and the other full attention
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "hidden_size": 16,
    }
    scorer = lmppl.load(
        tiny.create_model(kind, **ARCHITECTURES[kind][0] | shape), tokenizer=tiny.create_tokenizer()
    )
    short, long = (
        measure_peak_bytes(lambda n=n: lmppl.evaluate(scorer, [tiny.TRAIN * 3], window=n, max_tokens=n))
        for n in (2048, 8192)
    )
    assert short < long < 4.4 * short


def test_top_k_attention_with_ties_is_independent_of_the_batch():
    model, tokenizer = tiny.create_model("doge", keep_window_size=40), tiny.create_tokenizer()
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.A.fill_(0.5)
    texts = [tiny.TEST[:size] for size in (150, 200, 250, 300)]
    actual = tiny.compute_token_scores(model, texts, tokenizer=tokenizer, window=200, stride=200)
    expected = reference.score_texts(model, tokenizer, texts, window=200, stride=200)
    assert actual == pytest.approx(expected, abs=2e-4)
