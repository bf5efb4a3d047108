"""Every tensor of a checkpoint or an adapter is used, is known not to affect scores, or is an error."""

import json
import shutil

import pytest
import tiny
import torch
import transformers
from expected_scores import TEXTS, compute_expected_score
from safetensors.torch import load_file, save_file

import lmppl

FP8_CONFIGS = {
    "modelopt": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "static": {"quant_method": "fp8", "activation_scheme": "static"},
    "hf_quant_config.json": None,
}


def score_texts(directory, **settings):
    return lmppl.evaluate(directory, TEXTS, device="cpu", **settings).log_likelihood


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def add_tensors(path, tensors):
    save_file(
        {key: value.clone() for key, value in load_file(path).items()} | tensors, path, {"format": "pt"}
    )


@pytest.fixture
def directory(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.2.mlp.up_proj.weight",
    ],
)
def test_an_unused_tensor_is_rejected_by_name(directory, name):
    add_tensors(directory / "model.safetensors", {name: torch.ones(32)})
    with pytest.raises(lmppl.InputError, match=f"does not use.*{name}"):
        score_texts(directory)


def test_other_modalities_heads_and_old_buffers_are_ignored(directory):
    names = [
        "model.vision_tower.encoder.layers.0.mlp.fc1.weight",
        "model.mm_projector.0.weight",
        "mtp.layers.0.mlp.up_proj.weight",
        "model.layers.2.eh_proj.weight",
        "v_head.summary.weight",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.attention.masked_bias",
    ]
    add_tensors(directory / "model.safetensors", {name: torch.ones(2) for name in names})
    update_json(directory / "config.json", num_nextn_predict_layers=1)
    assert score_texts(directory) == compute_expected_score(tiny.create_model())


def test_a_stored_head_is_used_even_if_the_config_ties_it(directory, tmp_path):
    update_json(directory / "config.json", tie_word_embeddings=True)
    assert score_texts(directory) == compute_expected_score(tiny.create_model())
    tied = tiny.create_model(tie_word_embeddings=True)
    assert score_texts(tiny.save_checkpoint(tmp_path / "tied", tied)) == compute_expected_score(tied)


def quantize_to_fp8(directory, layout, per_channel=False):
    """Rewrite the projections in `directory` as FP8, and return the model with their dequantized values."""
    tensors, dequantized = {}, {}
    for key, weight in load_file(directory / "model.safetensors").items():
        tensors[key] = dequantized[key] = weight.clone()
        if key.endswith("_proj.weight"):
            scale = (weight.abs().amax(1, keepdim=True) if per_channel else weight.abs().max()) / 448
            tensors[key] = (weight / scale).to(torch.float8_e4m3fn)
            tensors |= {f"{key}_scale": scale, key.replace("weight", "input_scale"): torch.tensor(0.1)}
            dequantized[key] = tensors[key].float() * scale
    save_file(dequantized, directory / "model.safetensors", {"format": "pt"})
    model = transformers.AutoModelForCausalLM.from_pretrained(
        shutil.copytree(directory, directory / "float32")
    )
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    if FP8_CONFIGS[layout]:
        update_json(directory / "config.json", quantization_config=FP8_CONFIGS[layout])
    else:
        (directory / layout).write_text('{"quantization": {"quant_algo": "FP8"}}')
    return model


@pytest.mark.parametrize("layout", FP8_CONFIGS)
def test_fp8_scales_are_applied(directory, layout):
    model = quantize_to_fp8(directory, layout)
    result = lmppl.evaluate(directory, TEXTS, device="cpu")
    assert result.log_likelihood == compute_expected_score(model)
    assert "activations are not quantized" in result.notes[0]


def test_fp8_scales_by_channel_are_applied_to_experts(tmp_path):
    options = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    model = quantize_to_fp8(
        tiny.save_checkpoint(tmp_path, model_type="qwen3_moe", **options), "modelopt", True
    )
    assert score_texts(tmp_path) == compute_expected_score(model)


def test_scales_by_block_of_a_packed_weight_are_rejected(directory):
    key = "model.layers.0.mlp.up_proj.weight"
    tensors = {key: torch.ones(48, 16, dtype=torch.uint8), f"{key}_scale": torch.ones(48, 2)}
    add_tensors(directory / "model.safetensors", tensors)
    update_json(directory / "config.json", quantization_config={"quant_method": "modelopt"})
    with pytest.raises(lmppl.InputError, match=f"can't apply: {key}_scale"):
        score_texts(directory)


def test_an_unknown_quantization_method_is_rejected(directory):
    update_json(directory / "config.json", quantization_config={"quant_method": "exl9"})
    with pytest.raises(lmppl.InputError, match="quant_method 'exl9'"):
        score_texts(directory)
    assert score_texts(directory, model_kwargs={"quantization_config": None}) == compute_expected_score(
        tiny.create_model()
    )


def save_lora(base, directory, target_modules=("q_proj", "up_proj")):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=list(target_modules), init_lora_weights=False
    )
    tuned = peft.get_peft_model(base, config).eval()
    tuned.save_pretrained(directory)
    return tuned


@pytest.mark.parametrize("auto_class", ["AutoModelForCausalLM", "AutoModelForImageTextToText"])
def test_an_adapter_of_a_multimodal_model_loads_with_its_training_class(tmp_path, auto_class):
    text_config = tiny.SHAPE | {
        "head_dim": 16,
        "layer_types": ["full_attention"] * 2,
        "initializer_range": 0.3,
        "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [1, 1, 2]},
    }
    vision_config = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": 32,
    }
    config = transformers.AutoConfig.for_model(
        "qwen3_5", text_config=text_config, vision_config=vision_config
    )
    base = tiny.save_checkpoint(
        tmp_path / "base", transformers.AutoModelForImageTextToText.from_config(config)
    )
    tuned = save_lora(getattr(transformers, auto_class).from_pretrained(base), tmp_path / "adapter")
    assert score_texts(tmp_path / "adapter") == compute_expected_score(tuned) != score_texts(base)


def test_unmatched_adapter_tensors_are_rejected(checkpoint, tmp_path):
    save_lora(transformers.AutoModelForCausalLM.from_pretrained(checkpoint), tmp_path)
    update_json(tmp_path / "adapter_config.json", target_modules=["q_proj"])
    with pytest.raises(lmppl.InputError, match=r"unexpected \S*up_proj.lora_A"):
        score_texts(tmp_path)
    update_json(tmp_path / "adapter_config.json", target_modules=["q_proj", "up_proj", "k_proj"])
    with pytest.raises(lmppl.InputError, match=r"missing \S*k_proj.lora_A"):
        score_texts(tmp_path)


def test_an_adapter_applies_to_the_full_weights_in_its_directory(checkpoint, tmp_path):
    save_lora(transformers.AutoModelForCausalLM.from_pretrained(checkpoint), tmp_path)
    on_named_base = score_texts(tmp_path)
    tiny.save_checkpoint(tmp_path, seed=1)
    expected = compute_expected_score(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert score_texts(tmp_path) == expected != on_named_base
    add_tensors(tmp_path / "model.safetensors", {"model.norm.bias": torch.ones(32)})
    with pytest.raises(lmppl.InputError, match=r"model\.norm\.bias"):
        score_texts(tmp_path)
