"""A module or a function from token ids to logits is scored as its own forward pass scores each window."""

import copy
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import reference
import tiny
import torch
from torch import nn
from torch.nn import functional

import lmppl
from lmppl.models.neural.custom.inspection import create_adapter

pytestmark = pytest.mark.usefixtures("tuned")

WINDOW = 48
TEXTS = [tiny.TEST[:400], *tiny.SENTENCES[:8], "Rain."]


class Decoder(nn.Module):
    """A transformer from torch's own layers, with learned positions."""

    def __init__(self, seed=0, batch_first=True):
        super().__init__()
        torch.manual_seed(seed)
        self.positions, self.tokens = nn.Embedding(WINDOW, 16), nn.Embedding(tiny.VOCABULARY, 16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.5, batch_first=batch_first)
        self.head = nn.Linear(16, tiny.VOCABULARY + 4)

    def create_mask(self, length):
        return torch.ones(length, length, dtype=torch.bool).triu(1)

    def encode(self, ids):
        states = self.positions(torch.arange(ids.shape[1])) + self.tokens(ids)
        return self.layer(states, self.create_mask(ids.shape[self.layer.self_attn.batch_first]))

    def forward(self, ids):
        return self.head(self.encode(ids))


class CappedDecoder(Decoder):
    def forward(self, ids):
        return 2 * torch.tanh(super().forward(ids) / 2)


class TiedDecoder(Decoder):
    def forward(self, ids):
        return functional.linear(self.encode(ids), self.tokens.weight), None


class MixtureDecoder(Decoder):
    """Its logits depend on the input beside the LM head's output, so the head can't run separately."""

    def forward(self, ids):
        return {"logits": super().forward(ids) + functional.one_hot(ids, self.head.out_features).cumsum(1)}


class LengthScaledDecoder(Decoder):
    """As under dynamic RoPE scaling, its logits change with the length of a sequence of over 20 tokens."""

    def encode(self, ids):
        return super().encode(ids) * max(1, ids.shape[1] / 20)


class RecurrentModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.head = nn.Embedding(tiny.VOCABULARY, 16), nn.Linear(16, tiny.VOCABULARY)
        self.lstm = nn.LSTM(16, 16, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, ids):
        states, final_state = self.lstm(self.tokens(ids))
        return (9 * self.head(states)).log_softmax(-1), final_state


class MaskingWrapper(nn.Module):
    """Passes a transformers model a mask that no probe would show, since probes have no such token."""

    def __init__(self):
        super().__init__()
        self.inner = tiny.create_model()
        self.hidden_id = tiny.create_tokenizer().encode(".")[0]

    def forward(self, ids):
        return self.inner(ids, attention_mask=(ids != self.hidden_id).long())


def compute_expected_scores(model):
    """Score each window alone, in evaluation mode and float32."""
    model = copy.deepcopy(model).float().eval()

    def call_model(input_ids):
        output = model(input_ids)
        logits = (
            output["logits"]
            if isinstance(output, dict)
            else output[0]
            if isinstance(output, tuple)
            else output
        )
        return SimpleNamespace(logits=logits)

    call_model.device = "cpu"
    return pytest.approx(
        reference.score_texts(call_model, tiny.create_tokenizer(), TEXTS, window=WINDOW), abs=1e-4
    )


def evaluate_model(model, texts=TEXTS, **settings):
    return lmppl.evaluate(model, texts, **{"tokenizer": tiny.create_tokenizer(), "window": WINDOW} | settings)


def get_token_scores(result):
    return [row["log_likelihood"] for row in result.rows]


@pytest.mark.parametrize(
    "model_class",
    [
        Decoder,
        CappedDecoder,
        TiedDecoder,
        MixtureDecoder,
        LengthScaledDecoder,
        RecurrentModel,
        MaskingWrapper,
    ],
)
def test_a_module_in_training_mode_matches_its_forward_pass(model_class, model_runners):
    model = model_class().train()
    state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = evaluate_model(model, per="token")
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), state, rtol=0, atol=0)
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert get_token_scores(result) == compute_expected_scores(model)
    assert (result.model, result.precision, result.notes) == (model_class.__name__, "float32", [])
    assert model_runners[-1].supports_batching
    has_separate_head = type(model_runners[-1].lm_head).__name__ == "ChunkedLMHead"
    assert has_separate_head == (model_class in (Decoder, CappedDecoder, LengthScaledDecoder, MaskingWrapper))


@pytest.mark.parametrize(
    "convert",
    [
        lambda logits: logits.numpy(),
        lambda logits: (logits.sum(), logits),
        lambda logits: [logits.double()],
        lambda logits: SimpleNamespace(logits=logits, hidden_states=logits[..., :3]),
    ],
    ids=["array", "after a loss", "float64", "attribute"],
)
def test_a_function_is_called_with_batches(convert):
    model, shapes = Decoder().eval(), []

    def compute_logits(ids):
        assert (ids.dtype, torch.is_grad_enabled()) == (torch.int64, False)
        shapes.append(ids.shape)
        return convert(model(ids))

    result = evaluate_model(compute_logits, per="token")
    assert get_token_scores(result) == compute_expected_scores(model)
    assert (result.model, result.precision, result.notes) == ("compute_logits", "native", [])
    assert max(batch_size for batch_size, _ in shapes) == 11


def test_wrapped_and_16_bit_modules_match_their_forward_pass():
    model, half = Decoder().eval(), Decoder().bfloat16()
    for wrapped, plain in [
        (torch.compile(model), model),
        (nn.DataParallel(model), model),
        (half, half),
    ]:
        assert get_token_scores(evaluate_model(wrapped, per="token")) == compute_expected_scores(plain)
    assert half.head.weight.dtype == torch.bfloat16


def test_a_function_that_accepts_one_row_is_called_with_one():
    model = Decoder().eval()
    result = evaluate_model(lambda ids: model(ids.view(1, ids.shape[1])), per="token")
    assert get_token_scores(result) == compute_expected_scores(model)
    assert result.notes[0].startswith("windows run one at a time")


@pytest.mark.parametrize("as_function", [False, True])
@torch.no_grad()
def test_accuracy_entropy_and_kl_divergence(as_function):
    model, base, tokenizer = Decoder().eval(), Decoder(seed=1).eval(), tiny.create_tokenizer()
    ids = torch.tensor([[0, *tokenizer.encode(tiny.SENTENCES[0])[:30]]])
    model.head.bias[ids[0, 3]] += 5  # so that some predictions are correct
    log_probs, base_log_probs = (module(ids[:, :-1])[0].double().log_softmax(-1) for module in (model, base))
    scored, compared = (module.forward if as_function else module for module in (model, base))
    settings = {"accuracy": True, "entropy": True, "per": "token", "reference": compared}
    result = evaluate_model(scored, [{"input_ids": ids[0].tolist()}], **settings)
    assert 0 < result.accuracy == pytest.approx((log_probs.argmax(-1) == ids[0, 1:]).double().mean().item())
    entropies = -(log_probs.exp() * log_probs).sum(-1)
    assert [row["entropy"] for row in result.rows] == pytest.approx(entropies.tolist(), abs=1e-4)
    divergences = (base_log_probs.exp() * (base_log_probs - log_probs)).sum(-1)
    assert result.kl_divergence == pytest.approx(divergences.mean().item(), rel=1e-4)


def test_a_function_compares_with_a_checkpoint_and_a_baseline(checkpoint):
    model = tiny.create_model()
    models = {"checkpoint": checkpoint, "function": lambda ids: model(ids), "uniform": "uniform"}
    results = lmppl.compare(models, TEXTS, tokenizer=str(checkpoint), window=WINDOW, reference=checkpoint)
    expected, actual, uniform = ({result.model: result for result in results}[name] for name in models)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, rel=1e-6)
    assert actual.kl_divergence == pytest.approx(0, abs=1e-6)
    assert actual.tokens == uniform.tokens


def test_a_loaded_module_is_validated_again_only_after_a_change():
    scorer = lmppl.load(model := Decoder(), tokenizer=tiny.create_tokenizer(), window=WINDOW)
    with mock.patch("lmppl.models.neural.custom.scorer.create_adapter", wraps=create_adapter) as spy:
        first, second = (lmppl.evaluate(scorer, TEXTS) for _ in range(2))
        assert (spy.call_count, second.log_likelihood) == (0, pytest.approx(first.log_likelihood))
        model.create_mask = lambda length: torch.zeros(length, length, dtype=torch.bool)
        with pytest.raises(lmppl.InputError, match="later token"):
            lmppl.evaluate(scorer, TEXTS)


def test_a_scorer_follows_the_model_and_never_reuses_a_stored_result(tmp_path):
    model = Decoder()
    scorer = lmppl.load(model, tokenizer=tiny.create_tokenizer(), window=4, per="token")
    before = lmppl.evaluate(scorer, TEXTS, output=tmp_path, window=WINDOW)
    model.__class__ = CappedDecoder
    after = lmppl.evaluate(scorer, TEXTS, output=tmp_path, window=WINDOW)
    assert get_token_scores(after) == compute_expected_scores(model)
    assert after.signature != before.signature
    assert (
        lmppl.evaluate(pickle.loads(pickle.dumps(scorer)), TEXTS, window=WINDOW).log_likelihood
        == after.log_likelihood
    )


@pytest.mark.parametrize(
    "create_mask",
    [
        lambda row, column: column + row < 0,
        lambda row, column: column > row + 1,
        lambda row, column: column // 4 > row // 4,
        lambda row, column: (column > row) & (column < row + 16),
    ],
    ids=["no mask", "off by one", "blocks", "only distant tokens"],
)
def test_a_model_that_reads_later_tokens_is_rejected(create_mask):
    model = Decoder()
    model.create_mask = lambda length: create_mask(torch.arange(length)[:, None], torch.arange(length))
    with pytest.raises(
        lmppl.InputError, match=r"not causal.*layer.self_attn \(MultiheadAttention\).*causal mask"
    ):
        evaluate_model(model)
    with pytest.raises(lmppl.InputError, match=r"not causal.*causal mask"):
        evaluate_model(model.eval().forward)


def test_invalid_models_and_settings_are_rejected():
    model = Decoder().eval()
    invalid_calls = {
        "needs the tokenizer": lambda: evaluate_model(model, tokenizer=None),
        "Pass window=": lambda: evaluate_model(model, window=None),
        r"shape \[1, 64\].*IndexError.*window": lambda: evaluate_model(model, window=64),
        "--precision does not apply": lambda: evaluate_model(model.forward, precision="bfloat16"),
        r"returns shape \[1, 1, 704\].*every position": lambda: evaluate_model(
            lambda ids: model(ids)[:, -1:]
        ),
        r"\[1, 4, 16\] and \[1, 4, 704\]": lambda: evaluate_model(
            lambda ids: (model.encode(ids), model(ids))
        ),
        "returns a NoneType": lambda: evaluate_model(lambda ids: None),
        "TypeError.*only argument": lambda: evaluate_model(lambda ids, mask: None),
        "returns probabilities": lambda: evaluate_model(lambda ids: model(ids).softmax(-1)),
        "returns torch.int64": lambda: evaluate_model(lambda ids: model(ids).long()),
        "gives NaN": lambda: evaluate_model(lambda ids: model(ids) * torch.nan),
        "vocab_size is only 300": lambda: evaluate_model(lambda ids: model(ids)[..., :300]),
        r"model.eval\(\)": lambda: evaluate_model(Decoder().train().forward),
        "batch_first=True": lambda: evaluate_model(Decoder(batch_first=False)),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(lmppl.InputError, match=message):
            call()
