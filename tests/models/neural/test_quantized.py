"""Models quantized by the real libraries match the loss from their own forward pass."""

import copy
from unittest import mock

import pytest
import reference
import tiny
import torch
import transformers

import lmppl

pytestmark = [pytest.mark.usefixtures("tuned"), pytest.mark.filterwarnings("ignore")]

TEXTS = [tiny.TEST[:400], *tiny.SENTENCES[:6], tiny.SENTENCES[0][:30]]
WIDE = {"hidden_size": 64, "intermediate_size": 128, "gain": 0.15}
BITSANDBYTES = {
    "int8": {"load_in_8bit": True, "llm_int8_threshold": 2.0},
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
}


def create_quantized_model(method, directory, dtype=torch.float32, model_type="llama", **options):
    plain = tiny.create_model(model_type, **WIDE | options).to(dtype)
    if method in BITSANDBYTES:
        pytest.importorskip("bitsandbytes")
        config = transformers.BitsAndBytesConfig(**BITSANDBYTES[method])
        return transformers.AutoModelForCausalLM.from_pretrained(
            tiny.save_checkpoint(directory, plain), quantization_config=config, device_map="cpu"
        )
    ao = pytest.importorskip("torchao.quantization")
    configs = {
        "w8": ao.Int8WeightOnlyConfig(),
        "w8a8": ao.Int8DynamicActivationInt8WeightConfig(),
        "w8a8 by tensor": ao.Int8DynamicActivationInt8WeightConfig(granularity=ao.PerTensor()),
    }
    ao.quantize_(plain, configs[method])
    return plain


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("method", "label", "batched"),
    [
        ("int8", "bitsandbytes-int8", False),
        ("nf4", "bitsandbytes-nf4", True),
        ("w8", "torchao-int8", True),
        ("w8a8", "torchao-int8", True),
        ("w8a8 by tensor", "torchao-int8", False),
    ],
)
def test_a_quantized_model_matches_the_reference_loss(tmp_path, model_runners, method, label, batched, dtype):
    model = create_quantized_model(method, tmp_path, dtype)
    result = lmppl.evaluate(model, TEXTS, tokenizer=tiny.create_tokenizer(), window=64)
    expected = sum(reference.score_texts(model, tiny.create_tokenizer(), TEXTS, window=64))
    plain = sum(reference.score_texts(tiny.create_model(**WIDE), tiny.create_tokenizer(), TEXTS, window=64))
    # With int8 activations, one float32 rounding error can move a value by a full quantization step.
    tolerance = 2e-4 if dtype != torch.float32 else 1e-4 if method == "w8a8" else 2e-5
    assert result.log_likelihood == pytest.approx(expected, rel=tolerance)
    assert expected != plain
    assert result.precision == f"{label}+{str(dtype).removeprefix('torch.')}"
    assert model_runners[-1].supports_batching == batched == (not result.notes)


@pytest.mark.parametrize("method", ["int8", "w8a8 by tensor"])
def test_a_non_causal_quantized_model_is_rejected(tmp_path, method):
    model = create_quantized_model(method, tmp_path, model_type="bert", is_decoder=False, pad_token_id=0)
    with pytest.raises(lmppl.InputError, match=r"is not causal.*AutoModelForMaskedLM"):
        lmppl.load(model, tokenizer=tiny.create_tokenizer())


def test_a_4_bit_model_can_still_be_trained_afterwards(tmp_path):
    model = create_quantized_model("nf4", tmp_path).train()
    before = copy.deepcopy(model.state_dict())
    lmppl.evaluate(model, TEXTS, tokenizer=tiny.create_tokenizer())
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())
    model(torch.tensor([[1, 2]]), labels=torch.tensor([[1, 2]])).loss.backward()


def test_a_quantized_checkpoint_loads_by_name(tmp_path):
    model = create_quantized_model("nf4", tmp_path / "plain")
    directory = tiny.save_checkpoint(tmp_path / "nf4", model)
    result = lmppl.evaluate(directory, TEXTS, window=64, device="cpu")
    expected = sum(reference.score_texts(model, tiny.create_tokenizer(), TEXTS, window=64))
    assert (result.log_likelihood, result.precision) == (
        pytest.approx(expected, rel=2e-5),
        "bitsandbytes-nf4+float32",
    )


def test_a_quantized_checkpoint_stays_on_the_cpu_if_the_machine_has_a_gpu(tmp_path):
    from transformers.quantizers import quantizer_bnb_4bit

    directory = tiny.save_checkpoint(tmp_path / "nf4", create_quantized_model("nf4", tmp_path / "plain"))
    quantizer_class = quantizer_bnb_4bit.Bnb4BitHfQuantizer
    # Given no device map, the quantizer selects a GPU if there is one.
    with mock.patch.object(quantizer_class, "update_device_map", side_effect=dict) as update_device_map:
        lmppl.load(directory, device="cpu")
    update_device_map.assert_called_once_with({"": torch.device("cpu")})
