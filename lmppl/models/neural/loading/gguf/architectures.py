"""The transformers config of each supported GGUF architecture. A key's default is the one in llama.cpp."""

from collections.abc import Callable
from typing import Any

from lmppl.errors import InputError
from lmppl.models.neural.loading.gguf.file import GgufFile
from lmppl.models.neural.loading.gguf.hyperparameters import Hyperparameters
from lmppl.models.neural.loading.gguf.rope import read_rope_parameters

Fields = dict[str, Any]
_RMS_EPSILON, _EPSILON = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
_QKV_BIAS = ("attn_q.bias", "attn_qkv.bias")
_SOFTMAX_GATING, _SIGMOID_GATING = 1, 2


def read_config_fields(file: GgufFile) -> Fields:
    """Return the arguments of `AutoConfig.for_model`. Raise `InputError` for metadata that they do not express."""
    if file.architecture not in CONFIG_READERS:
        raise InputError(
            f"{file.name} has the GGUF architecture {file.architecture!r}. lmppl reads {', '.join(CONFIG_READERS)}. "
            "Score the checkpoint that it was converted from."
        )
    values = Hyperparameters(file)
    fields = {
        "vocab_size": values.get_shape("token_embd.weight")[0],
        "hidden_size": values.read_value("embedding_length"),
        "num_hidden_layers": _read_layer_count(values),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "bos_token_id": file.metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": file.metadata.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": None,
    } | CONFIG_READERS[file.architecture](values)
    values.check_all_applied()
    return fields


def _read_layer_count(values: Hyperparameters) -> int:
    return values.read_value("block_count") - values.read_value("nextn_predict_layers", 0)


def _read_decoder(values: Hyperparameters, model_type: str, has_partial_rope: bool = False) -> Fields:
    """Read the fields that all decoders with RoPE share."""
    head_count = values.read_value("attention.head_count")
    head_dim = values.read_value("attention.key_length", values.read_value("embedding_length") // head_count)
    rope = read_rope_parameters(values, 1e6 if model_type == "gemma3_text" else 1e4)
    if has_partial_rope:
        rope["partial_rotary_factor"] = values.read_value("rope.dimension_count", head_dim) / head_dim
    values.accept_value("rope.dimension_count", head_dim)
    return {
        "model_type": model_type,
        "max_position_embeddings": values.read_value("context_length"),
        "intermediate_size": values.read_value("feed_forward_length", 0),
        "num_attention_heads": head_count,
        "num_key_value_heads": values.read_value("attention.head_count_kv", head_count),
        "head_dim": head_dim,
        "rope_parameters": rope,
    }


def _read_rms_decoder(values: Hyperparameters, model_type: str, has_partial_rope: bool = False) -> Fields:
    return _read_decoder(values, model_type, has_partial_rope) | {
        "rms_norm_eps": values.read_value(_RMS_EPSILON)
    }


def _read_experts(
    values: Hyperparameters, count_field: str, size_field: str, gating: int = _SOFTMAX_GATING
) -> Fields:
    values.accept_value("expert_gating_func", gating)
    expert_count, _, intermediate_size = values.get_shape("ffn_down_exps.weight")
    return {
        count_field: expert_count,
        size_field: intermediate_size,
        "num_experts_per_tok": values.read_value("expert_used_count"),
    }


def _read_sliding_layers(values: Hyperparameters, period: int, default_window: int = 0) -> Fields:
    """Read which layers have a sliding window. By default, all but every `period`-th."""
    window = values.read_value("attention.sliding_window", default_window)
    pattern = values.read_value("attention.sliding_window_pattern", period)
    if not isinstance(pattern, list):
        pattern = [not pattern or (index + 1) % pattern for index in range(_read_layer_count(values))]
    return {
        "sliding_window": window or values.read_value("context_length"),
        "layer_types": ["sliding_attention" if window and flag else "full_attention" for flag in pattern],
    }


def _read_llama(values: Hyperparameters) -> Fields:
    if values.has_tensor("ffn_gate_inp.weight"):
        return _read_rms_decoder(values, "mixtral") | _read_experts(
            values, "num_local_experts", "intermediate_size"
        )
    biases = {"attention_bias": values.has_tensor(*_QKV_BIAS), "mlp_bias": values.has_tensor("ffn_down.bias")}
    return _read_rms_decoder(values, "llama") | biases


def _read_qwen2_moe(values: Hyperparameters) -> Fields:
    return {
        **_read_rms_decoder(values, "qwen2_moe"),
        **_read_experts(values, "num_experts", "moe_intermediate_size"),
        "shared_expert_intermediate_size": values.get_shape("ffn_down_shexp.weight")[1],
        "norm_topk_prob": values.read_value("expert_weights_norm", False),
    }


def _read_qwen3_moe(values: Hyperparameters) -> Fields:
    return {
        **_read_rms_decoder(values, "qwen3_moe"),
        **_read_experts(values, "num_experts", "moe_intermediate_size"),
        "norm_topk_prob": values.read_value("expert_weights_norm", True),
    }


def _read_qwen35(values: Hyperparameters) -> Fields:
    fields = _read_rms_decoder(values, "qwen3_5_text", has_partial_rope=True)
    sections = values.read_value("rope.dimension_sections")[:3]
    fields["rope_parameters"] |= {"mrope_section": sections, "mrope_interleaved": True}
    layer_count, interval = _read_layer_count(values), values.read_value("full_attention_interval", 4)
    is_recurrent = values.read_value(
        "attention.recurrent_layers", [(n + 1) % interval for n in range(layer_count)]
    )
    value_head_count = values.read_value("ssm.time_step_rank")
    return fields | {
        "layer_types": [
            "linear_attention" if flag else "full_attention" for flag in is_recurrent[:layer_count]
        ],
        "linear_conv_kernel_dim": values.read_value("ssm.conv_kernel"),
        "linear_key_head_dim": values.read_value("ssm.state_size"),
        "linear_num_key_heads": values.read_value("ssm.group_count"),
        "linear_num_value_heads": value_head_count,
        "linear_value_head_dim": values.read_value("ssm.inner_size") // value_head_count,
    }


def _read_qwen35_moe(values: Hyperparameters) -> Fields:
    return {
        **_read_qwen35(values),
        **_read_experts(values, "num_experts", "moe_intermediate_size"),
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": values.get_shape("ffn_down_shexp.weight")[1],
    }


def _read_gemma(values: Hyperparameters, model_type: str, layer_count_of_27b: int) -> Fields:
    fields = _read_rms_decoder(values, model_type)
    # The file has no key for the attention scale. llama.cpp recognizes the 27B model, which differs, by its depth.
    is_27b = _read_layer_count(values) == layer_count_of_27b
    query_size = values.read_value("embedding_length") // fields["num_attention_heads"]
    return fields | {"query_pre_attn_scalar": query_size if is_27b else fields["head_dim"]}


def _read_gemma2(values: Hyperparameters) -> Fields:
    return {
        **_read_gemma(values, "gemma2", 46),
        **_read_sliding_layers(values, 2, 4096),
        "attn_logit_softcapping": values.read_value("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": values.read_value("final_logit_softcapping", 30.0),
    }


def _read_gemma_layer_types(values: Hyperparameters, full_rope: Fields) -> Fields:
    sliding_rope = {"rope_type": "default", "rope_theta": values.read_value("rope.freq_base_swa", 1e4)}
    return _read_sliding_layers(values, 6) | {
        "rope_parameters": {"full_attention": full_rope, "sliding_attention": sliding_rope},
        "final_logit_softcapping": values.read_value("final_logit_softcapping", None) or None,
    }


def _read_gemma3(values: Hyperparameters) -> Fields:
    fields = _read_gemma(values, "gemma3_text", 62)
    return fields | _read_gemma_layer_types(values, fields["rope_parameters"])


def _read_gemma4(values: Hyperparameters) -> Fields:
    fields = _read_rms_decoder(values, "gemma4_text")
    # The file disables RoPE in the last dimensions of a head with huge frequency divisors.
    divisors = fields["rope_parameters"].get("long_factor", [1])
    if not all(divisor == 1 or divisor > 1e20 for divisor in divisors):
        raise InputError(f"{values.file.name} has rope_freqs.weight values that lmppl can't apply to gemma4.")
    full_rope = {
        "rope_type": "proportional",
        "rope_theta": fields["rope_parameters"]["rope_theta"],
        "partial_rotary_factor": divisors.count(1) / len(divisors),
    }
    fields |= _read_gemma_layer_types(values, full_rope)
    sliding_head_dim = values.read_value("attention.key_length_swa")
    values.accept_value("rope.dimension_count_swa", sliding_head_dim)
    full_layer, head_counts = fields["layer_types"].index("full_attention"), fields["num_key_value_heads"]
    if isinstance(head_counts, list):
        fields["num_key_value_heads"] = head_counts[fields["layer_types"].index("sliding_attention")]
        fields["num_global_key_value_heads"] = head_counts[full_layer]
    if has_double_wide_mlp := isinstance(sizes := fields["intermediate_size"], list):
        fields["intermediate_size"] = sizes[0]
    if has_experts := values.has_tensor("ffn_down_exps.weight"):
        fields |= _read_experts(values, "num_experts", "moe_intermediate_size")
        fields["top_k_experts"] = fields.pop("num_experts_per_tok")
    if per_layer_size := values.read_value("embedding_length_per_layer_input", 0):
        fields["vocab_size_per_layer_input"] = values.get_shape("per_layer_token_embd.weight")[0]
    return fields | {
        "global_head_dim": fields["head_dim"],
        "head_dim": sliding_head_dim,
        "attention_k_eq_v": not values.has_tensor(
            f"blk.{full_layer}.attn_v.weight", f"blk.{full_layer}.attn_qkv.weight"
        ),
        "num_kv_shared_layers": values.read_value("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": per_layer_size,
        "use_double_wide_mlp": has_double_wide_mlp,
        "enable_moe_block": has_experts,
    }


def _read_gpt_oss(values: Hyperparameters) -> Fields:
    fields = _read_rms_decoder(values, "gpt_oss")
    if fields["rope_parameters"]["rope_type"] == "yarn":  # older files have no key for this
        fields["rope_parameters"].setdefault("truncate", False)
    experts = _read_experts(values, "num_local_experts", "intermediate_size")
    return fields | experts | _read_sliding_layers(values, 2)


def _read_phi3(values: Hyperparameters) -> Fields:
    fields = _read_rms_decoder(values, "phi3", has_partial_rope=True)
    length = fields["rope_parameters"].get(
        "original_max_position_embeddings", fields["max_position_embeddings"]
    )
    window = values.read_value("attention.sliding_window", 0)
    return fields | {"original_max_position_embeddings": length, "sliding_window": window or None}


def _read_minimax_m2(values: Hyperparameters) -> Fields:
    experts = _read_experts(values, "num_local_experts", "intermediate_size", _SIGMOID_GATING)
    return _read_rms_decoder(values, "minimax_m2", has_partial_rope=True) | experts


def _read_lfm2(values: Hyperparameters) -> Fields:
    fields = _read_decoder(values, "lfm2")
    head_counts = fields["num_key_value_heads"]  # one per layer, and 0 for a convolution
    return fields | {
        "num_key_value_heads": max(head_counts),
        "layer_types": ["full_attention" if count else "conv" for count in head_counts],
        "norm_eps": values.read_value(_RMS_EPSILON),
        "conv_L_cache": values.read_value("shortconv.l_cache"),
        "conv_bias": values.has_tensor("shortconv.in_proj.bias"),
        "block_auto_adjust_ff_dim": False,
    }


def _read_stablelm(values: Hyperparameters) -> Fields:
    values.read_value("use_parallel_residual", None)  # llama.cpp infers it from the tensors
    return _read_decoder(values, "stablelm", has_partial_rope=True) | {
        "layer_norm_eps": values.read_value(_EPSILON),
        "use_qkv_bias": values.has_tensor(*_QKV_BIAS),
        "use_parallel_residual": not values.has_tensor("ffn_norm.weight"),
    }


def _read_nemotron(values: Hyperparameters) -> Fields:
    values.accept_value(_RMS_EPSILON, epsilon := values.read_value(_EPSILON))
    return _read_decoder(values, "nemotron", has_partial_rope=True) | {"norm_eps": epsilon}


def _read_starcoder2(values: Hyperparameters) -> Fields:
    return _read_decoder(values, "starcoder2") | {
        "norm_epsilon": values.read_value(_EPSILON),
        "use_bias": values.has_tensor(*_QKV_BIAS),
        "sliding_window": values.read_value("attention.sliding_window", 0) or None,
    }


def _read_falcon(values: Hyperparameters) -> Fields:
    fields = _read_decoder(values, "falcon")
    del fields["head_dim"]  # a read-only property
    key_value_head_count = fields.pop("num_key_value_heads")
    return fields | {
        "ffn_hidden_size": fields.pop("intermediate_size"),
        "layer_norm_epsilon": values.read_value(_EPSILON),
        "num_kv_heads": key_value_head_count,
        "new_decoder_architecture": True,  # which includes the old one, as the case of one norm and one head
        "num_ln_in_parallel_attn": 2 if values.has_tensor("attn_norm_2.weight") else 1,
    }


def _read_gpt2(values: Hyperparameters) -> Fields:
    return {
        "model_type": "gpt2",
        "n_positions": values.read_value("context_length"),
        "n_head": values.read_value("attention.head_count"),
        "n_inner": values.read_value("feed_forward_length"),
        "layer_norm_epsilon": values.read_value(_EPSILON),
    }


def _read_bloom(values: Hyperparameters) -> Fields:
    values.read_value("context_length", None)  # ALiBi has no limit
    values.accept_value("attention.head_count_kv", head_count := values.read_value("attention.head_count"))
    return {"model_type": "bloom", "n_head": head_count, "layer_norm_epsilon": values.read_value(_EPSILON)}


def _read_mamba(values: Hyperparameters) -> Fields:
    values.read_value("context_length", None)  # a recurrent model has no limit
    return {
        "model_type": "falcon_mamba" if values.read_value("ssm.dt_b_c_rms", False) else "mamba",
        "layer_norm_epsilon": values.read_value(_RMS_EPSILON),
        "conv_kernel": values.read_value("ssm.conv_kernel"),
        "state_size": values.read_value("ssm.state_size"),
        "time_step_rank": values.read_value("ssm.time_step_rank"),
        "expand": values.read_value("ssm.inner_size") // values.read_value("embedding_length"),
    }


def _read_t5(values: Hyperparameters) -> Fields:
    values.accept_value(_RMS_EPSILON, epsilon := values.read_value(_EPSILON))
    has_bias_per_layer = values.has_tensor("enc.blk.1.attn_rel_b.weight")
    return {
        "model_type": "umt5" if has_bias_per_layer else "t5",
        "n_positions": values.read_value("context_length"),
        "num_layers": _read_layer_count(values),
        "num_decoder_layers": values.read_value("decoder_block_count", _read_layer_count(values)),
        "num_heads": values.read_value("attention.head_count"),
        "d_kv": values.read_value("attention.key_length"),
        "d_ff": values.read_value("feed_forward_length"),
        "feed_forward_proj": "gated-gelu" if values.has_tensor("ffn_gate.weight") else "relu",
        "layer_norm_epsilon": epsilon,
        "relative_attention_num_buckets": values.read_value("attention.relative_buckets_count"),
        "decoder_start_token_id": values.read_value("decoder_start_token_id", 0),
        "pad_token_id": values.file.metadata.get("tokenizer.ggml.padding_token_id", 0),
    }


CONFIG_READERS: dict[str, Callable[[Hyperparameters], Fields]] = {
    "bloom": _read_bloom,
    "falcon": _read_falcon,
    "gemma2": _read_gemma2,
    "gemma3": _read_gemma3,
    "gemma4": _read_gemma4,
    "gpt-oss": _read_gpt_oss,
    "gpt2": _read_gpt2,
    "lfm2": _read_lfm2,
    "llama": _read_llama,
    "mamba": _read_mamba,
    "minimax-m2": _read_minimax_m2,
    "nemotron": _read_nemotron,
    "phi3": _read_phi3,
    "qwen2": lambda values: _read_rms_decoder(values, "qwen2"),
    "qwen2moe": _read_qwen2_moe,
    "qwen3": lambda values: _read_rms_decoder(values, "qwen3"),
    "qwen35": _read_qwen35,
    "qwen35moe": _read_qwen35_moe,
    "qwen3moe": _read_qwen3_moe,
    "stablelm": _read_stablelm,
    "starcoder2": _read_starcoder2,
    "t5": _read_t5,
}
