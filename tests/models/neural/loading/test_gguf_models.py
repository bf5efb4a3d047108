"""A float32 GGUF file gives the logits of its source model. What lmppl can't apply is an error."""

import gguf_writer
import pytest
import reference
import tiny
import torch
import transformers

import lmppl
from lmppl.models.neural.loading.checkpoint import Checkpoint

TEXTS = [tiny.TEST[:400]]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "yarn": YARN,
    "yarn with options": YARN | {"attention_factor": 1.25, "beta_fast": 2.0, "truncate": False},
    "llama 3.2": LLAMA3 | {"original_max_position_embeddings": 8192},
    "llama3 with other bands": LLAMA3 | {"original_max_position_embeddings": 64},
    "longrope": {
        "rope_type": "longrope",
        "short_factor": [1.0, 1.5, 2.0, 3.0],
        "long_factor": [2.0, 3.0, 4.0, 8.0],
        "original_max_position_embeddings": 64,
    },
}
SCALED = {"rope_parameters": {"rope_theta": 5e4, **YARN}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 9, "final_logit_softcapping": 7.0}
GEMMA3_ROPE = {
    "full_attention": {"rope_theta": 5e4, **SCALINGS["linear"]},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
QWEN35 = {
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": {"rope_theta": 5e4, "partial_rotary_factor": 0.5, "mrope_section": [1, 1, 2], **YARN},
}
QWEN35_METADATA = {
    "full_attention_interval": 2,
    "rope.dimension_count": 8,
    "rope.dimension_sections": [1, 1, 2, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 8,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 6,
    "ssm.inner_size": 24,
}
RMS_EPSILON = {"attention.layer_norm_rms_epsilon": 1e-5, "attention.layer_norm_epsilon": None}
NO_GROUPS = {"num_key_value_heads": ...}
# The architecture, the model type and its options, and the metadata that the writer does not derive.
ARCHITECTURES = [
    ("llama", "llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}, {}),
    ("llama", "mixtral", LOCAL_EXPERTS | SCALED, {}),
    ("qwen2", "qwen2", SCALED, {}),
    ("qwen2moe", "qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 24}, {}),
    ("qwen3", "qwen3", {"head_dim": 16} | SCALED, {}),
    ("qwen3moe", "qwen3_moe", EXPERTS | {"norm_topk_prob": True}, {}),
    ("qwen35", "qwen3_5_text", QWEN35, QWEN35_METADATA),
    ("qwen35moe", "qwen3_5_moe_text", QWEN35 | EXPERTS, QWEN35_METADATA),
    ("gemma2", "gemma2", GEMMA | {"attn_logit_softcapping": 5.0}, {}),
    ("gemma3", "gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE}, {}),
    ("gpt-oss", "gpt_oss", LOCAL_EXPERTS | {"sliding_window": 9}, {}),
    ("phi3", "phi3", {"sliding_window": 20, "partial_rotary_factor": 0.5}, {"rope.dimension_count": 4}),
    ("minimax-m2", "minimax_m2", LOCAL_EXPERTS | {"rotary_dim": 4}, {"rope.dimension_count": 4}),
    (
        "lfm2",
        "lfm2",
        {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
        RMS_EPSILON | {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3},
    ),
    ("stablelm", "stablelm", {"use_qkv_bias": True}, {"rope.dimension_count": 2}),
    ("nemotron", "nemotron", {}, {"rope.dimension_count": 4, "attention.layer_norm_epsilon": 1e-5}),
    ("starcoder2", "starcoder2", SCALED, {}),
    ("falcon", "falcon", NO_GROUPS | {"num_kv_heads": 1}, {}),
    ("falcon", "falcon", NO_GROUPS | {"num_kv_heads": 2, "new_decoder_architecture": True}, {}),
    ("gpt2", "gpt2", NO_GROUPS | {"n_inner": 48}, {}),
    ("bloom", "bloom", NO_GROUPS, {}),
    (
        "mamba",
        "mamba",
        NO_GROUPS | {"intermediate_size": ...},
        RMS_EPSILON
        | {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.time_step_rank": 2, "ssm.inner_size": 64},
    ),
    (
        "t5",
        "t5",
        NO_GROUPS | {"auto": transformers.AutoModelForSeq2SeqLM, "d_kv": 8, "d_ff": 48, "num_layers": 2},
        {"attention.relative_buckets_count": 32},
    ),
]


def write_model(path, model, architecture="llama", metadata=None, tensors=None, **options):
    converted_metadata, converted_tensors = gguf_writer.convert_model(model, architecture)
    tensors = {
        name: value for name, value in (converted_tensors | (tensors or {})).items() if value is not None
    }
    return gguf_writer.write_file(
        path, architecture, converted_metadata | (metadata or {}), tensors, **options
    )


@torch.no_grad()
def assert_same_logits(path, model):
    loaded = Checkpoint(str(path), trust_remote_code=False).load(torch.device("cpu"), torch.float32)
    for length in (40, 100):  # on each side of the original context length
        ids = torch.arange(3, 3 + length)[None]
        inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
        torch.testing.assert_close(loaded(**inputs).logits, model(**inputs).logits, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "model_type", "options", "metadata"),
    ARCHITECTURES,
    ids=[case[1] for case in ARCHITECTURES],
)
def test_each_architecture_equals_its_source(tmp_path, architecture, model_type, options, metadata):
    model = tiny.create_model(model_type, **options)
    assert_same_logits(write_model(tmp_path / "a.gguf", model, architecture, metadata), model)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_each_rope_scaling_equals_its_source(tmp_path, scaling):
    model = tiny.create_model(rope_parameters={"rope_theta": 5e5, **SCALINGS[scaling]})
    assert_same_logits(write_model(tmp_path / "a.gguf", model), model)


def test_gemma4_equals_its_source(tmp_path):
    layer_types = ["sliding_attention", "full_attention"]
    options = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 9, "hidden_size_per_layer_input": 0}
    model = tiny.create_model("gemma4_text", layer_types=layer_types, **options)
    metadata = {
        "attention.key_length": 16,
        "attention.key_length_swa": 8,
        "attention.sliding_window_pattern": [True, False],
    }
    tensors = {f"blk.{index}.layer_output_scale.weight": torch.ones(1) for index in range(2)}
    tensors["rope_freqs.weight"] = torch.tensor([1.0] * 2 + [1e30] * 6)  # a quarter of each head rotates
    assert_same_logits(write_model(tmp_path / "a.gguf", model, "gemma4", metadata, tensors), model)


def test_a_llama_3_file_has_no_divergence_from_its_source(tmp_path):
    model = tiny.create_model(rope_parameters={"rope_theta": 5e5, **SCALINGS["llama 3.2"]})
    path = write_model(tmp_path / "a.gguf", model)
    result = lmppl.evaluate(
        path, TEXTS, reference=tiny.save_checkpoint(tmp_path / "source", model), device="cpu"
    )
    expected = sum(reference.score_texts(model, tiny.create_tokenizer(), TEXTS))
    assert (result.log_likelihood, result.kl_divergence) == (
        pytest.approx(expected),
        pytest.approx(0, abs=1e-7),
    )
    assert Checkpoint(str(path), False).config.rope_parameters["rope_type"] == "llama3"  # which can be packed


def test_fused_projections_and_a_multi_token_head_are_supported(tmp_path):
    model = tiny.create_model()
    _, tensors = gguf_writer.convert_model(model, "llama")
    names = [f"blk.0.attn_{part}.weight" for part in "qkv"]
    changes = dict.fromkeys(names) | {
        "blk.0.attn_qkv.weight": torch.cat([tensors[name] for name in names]),
        "blk.2.nextn.eh_proj.weight": torch.ones(2),
    }
    metadata = {"block_count": 3, "nextn_predict_layers": 1}
    assert_same_logits(write_model(tmp_path / "a.gguf", model, metadata=metadata, tensors=changes), model)


def test_a_split_file_is_read_from_its_first_part(tmp_path):
    write_model(tmp_path / "a.gguf", model := tiny.create_model(), split_max_tensors=11)
    assert_same_logits(tmp_path / "a-00001-of-00002.gguf", model)
    with pytest.raises(lmppl.InputError, match="Name the first"):
        lmppl.load(tmp_path / "a-00002-of-00002.gguf")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"logit_scale": 0.5}}, "llama.logit_scale=0.5"),
        ({"metadata": {"attention.causal": False}}, "llama.attention.causal=False"),
        ({"metadata": {"rope.dimension_count": 4}}, "llama.rope.dimension_count=4"),
        ({"metadata": {"rope.scaling.type": "longrope"}}, "rope.scaling.type=longrope"),
        ({"metadata": {"block_count": None}}, "no metadata key llama.block_count"),
        ({"tensors": {"blk.1.attn_q_norm.weight": torch.ones(8)}}, "blk.1.attn_q_norm.weight"),
        ({"tensors": {"blk.0.ffn_up.scale": torch.ones(1)}}, "blk.0.ffn_up.scale"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "no trained weights for model.layers.1.mlp.up_proj"),
        ({"metadata": {"feed_forward_length": 64}}, r"down_proj.weight \(\[32, 48\], expected \[32, 64\]"),
        ({"other_keys": {"prism.hadamard.version": 1}}, "prism.hadamard.version"),
        ({"architecture": "granite"}, "architecture 'granite'"),
    ],
)
def test_what_is_not_applied_is_rejected_by_name(tmp_path, changes, message):
    with pytest.raises(lmppl.InputError, match=message):
        lmppl.evaluate(write_model(tmp_path / "a.gguf", tiny.create_model(), **changes), TEXTS)


@pytest.mark.parametrize("size", [0, 10, 3000, -100])
def test_a_truncated_file_is_rejected(tmp_path, size):
    path = write_model(tmp_path / "a.gguf", tiny.create_model())
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(lmppl.InputError, match="not a valid GGUF file"):
        lmppl.load(path)


def test_an_unknown_pre_tokenizer_needs_the_tokenizer_setting(checkpoint, tmp_path):
    path = write_model(tmp_path / "a.gguf", model := tiny.create_model(), vocabulary={"pre": "future"})
    with pytest.raises(lmppl.InputError, match=r"tokenizer\.ggml\.pre=future.*--tokenizer"):
        lmppl.load(path)
    result = lmppl.evaluate(path, TEXTS, tokenizer=str(checkpoint), device="cpu")
    assert result.log_likelihood == pytest.approx(
        sum(reference.score_texts(model, tiny.create_tokenizer(), TEXTS))
    )


def test_a_file_is_compared_with_its_reference_per_token(cli, tmp_path):
    path = write_model(tmp_path / "a.gguf", tiny.create_model(seed=1))
    command = [
        "score",
        "--text",
        tiny.TEST[:200],
        "-m",
        path,
        "--reference",
        tiny.save_checkpoint(tmp_path / "base"),
    ]
    base, variant = cli(*command, "--json").results
    assert base["resolved"]["tokenizer"] != variant["resolved"]["tokenizer"]
    assert variant["comparison"]["difference"] == pytest.approx(
        variant["cross_entropy"] - base["cross_entropy"]
    )
    assert "tokenizers differ" not in cli(*command).out
