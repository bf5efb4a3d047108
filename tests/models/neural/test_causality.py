"""Rounding with a scale that tokens share is part of a model's own loss. Any other use of later tokens is rejected."""

import pytest
import reference
import tiny
import torch
import transformers
from torch import nn

import lmppl

pytestmark = pytest.mark.usefixtures("tuned")

TEXTS = [tiny.TEST[:300], *tiny.SENTENCES[:6], tiny.SENTENCES[0][:30]]


def round_per_tensor(x):
    scale = x.abs().max() / 7
    return (x / scale).round() * scale


def round_per_sequence(x):
    scale = x.abs().amax((1, 2), keepdim=True) / 127
    return x + (torch.round(x / scale).clamp(-127, 127) * scale - x).detach()


def round_per_token(x):
    scale = x.abs().amax(-1, keepdim=True) / 127
    return (x / scale).round_() * scale


def cast_to_float8(x):
    scale = x.abs().max() / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def fake_quantize(x):
    return torch.fake_quantize_per_tensor_affine(x, float(x.abs().max()) / 127, 0, -128, 127)


class TransformedLinear(nn.Linear):
    def forward(self, x):
        return super().forward(self.transform(x))


def create_model(transform, module_name="model.layers.1.mlp.down_proj", seed=0):
    model = tiny.create_model(seed=seed)
    layer = model.get_submodule(module_name)
    layer.__class__, layer.transform = TransformedLinear, transform
    return model


def assert_matches_reference(scored, model):
    result = lmppl.evaluate(scored, TEXTS, tokenizer=tiny.create_tokenizer(), window=64, per="token")
    expected = reference.score_texts(model, tiny.create_tokenizer(), TEXTS, window=64)
    assert [row["log_likelihood"] for row in result.rows] == pytest.approx(expected, abs=1e-4)
    return result


@pytest.mark.parametrize("transform", [round_per_tensor, round_per_sequence, cast_to_float8, fake_quantize])
def test_a_shared_scale_gives_the_reference_loss(transform):
    model = create_model(transform)
    result = assert_matches_reference(model, model)
    assert result.precision == "shared-scale+float32"
    assert "shares a scale" in result.notes[0]


@pytest.mark.parametrize("seed", range(6))
def test_a_shared_scale_is_found_wherever_the_largest_activation_is(seed):
    model = create_model(round_per_tensor, "lm_head", seed)
    assert_matches_reference(model, model)


def test_a_shared_scale_in_a_hook_or_a_function_gives_the_reference_loss():
    model = tiny.create_model()
    model.model.norm.register_forward_hook(lambda _, __, output: round_per_tensor(output))
    assert_matches_reference(model, model)
    assert_matches_reference(lambda ids: model(ids), model)


def test_a_scale_for_each_token_keeps_batching(model_runners):
    result = lmppl.evaluate(create_model(round_per_token), TEXTS, tokenizer=tiny.create_tokenizer())
    assert (result.precision, model_runners[-1].supports_batching) == ("float32", True)


@pytest.mark.parametrize(
    "transform", [lambda x: x - x.mean(1, keepdim=True), lambda x: round_per_tensor(x + x.roll(-1, 1))]
)
def test_another_use_of_later_tokens_is_rejected_with_its_module(transform):
    with pytest.raises(
        lmppl.InputError, match=r"model.layers.1.mlp.down_proj \(TransformedLinear\).*all tokens"
    ) as error:
        lmppl.load(create_model(transform), tokenizer=tiny.create_tokenizer())
    assert "BERT" not in str(error.value)


def test_paligemmas_bidirectional_prefix_is_named():
    torch.manual_seed(0)
    vision_config = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = transformers.PaliGemmaConfig(
        text_config={"model_type": "gemma", "head_dim": 8, "initializer_range": 0.3, **tiny.SHAPE},
        vision_config=vision_config | {"image_size": 14, "patch_size": 14},
        projection_dim=32,
    )
    with pytest.raises(lmppl.InputError, match=r"self_attn \(GemmaAttention\).*bidirectional.*PaliGemma"):
        lmppl.load(transformers.PaliGemmaForConditionalGeneration(config), tokenizer=tiny.create_tokenizer())
