"""Write a tiny model as a float32 GGUF file, in the layout of llama.cpp's converter. It shares no code with lmppl."""

import json
import re
from functools import cache

import gguf
import tiny
import torch

# The config field of each metadata key. The first that a config has is written.
METADATA_FIELDS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "n_inner d_ff ffn_hidden_size intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_kv_heads num_key_value_heads",
    "attention.key_length": "d_kv head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_used_count": "num_experts_per_tok",
}
ROPE_FIELDS = {
    "freq_base": "rope_theta",
    "scaling.type": "rope_type",
    "scaling.factor": "factor",
    "scaling.original_context_length": "original_max_position_embeddings",
    "scaling.yarn_attn_factor": "attention_factor",
    "scaling.yarn_beta_fast": "beta_fast",
    "scaling.yarn_truncate": "truncate",
}


@cache
def get_vocabulary():
    model = json.loads(tiny.create_tokenizer().backend_tokenizer.to_str())["model"]
    return {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": list(model["vocab"]),
        "token_type": [3] * 3 + [1] * (tiny.VOCABULARY - 3),
        "merges": [" ".join(pair) for pair in model["merges"]],
        "eos_token_id": 0,
    }


def write_file(path, architecture, metadata, tensors, vocabulary=None, other_keys=None, **writer_options):
    """Write the keys of `metadata` under the architecture, and those of `vocabulary` over the tiny tokenizer's."""
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    values = {f"{architecture}.{key}": value for key, value in metadata.items()}
    values |= {
        f"tokenizer.ggml.{key}": value for key, value in (get_vocabulary() | (vocabulary or {})).items()
    }
    for key, value in (values | (other_keys or {})).items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert_model(model, architecture):
    """Return the metadata and the tensors of `model`."""
    config = model.config
    fields = config.to_dict()
    fields |= {alias: fields.get(name) for alias, name in config.attribute_map.items()}
    metadata = {
        key: next((fields[name] for name in names.split() if fields.get(name)), None)
        for key, names in METADATA_FIELDS.items()
    }
    tensors = {}
    rope = fields.get("rope_parameters") or {}
    rope = rope.get("full_attention", rope)
    metadata["rope.freq_base"] = rope.get("rope_theta")
    if rope.get("rope_type") in ("linear", "yarn"):
        metadata |= {f"rope.{key}": rope.get(name) for key, name in ROPE_FIELDS.items()}
    elif rope.get("rope_type") == "llama3":
        frequencies = model.model.rotary_emb.inv_freq
        unscaled = rope["rope_theta"] ** -(torch.arange(len(frequencies)) / len(frequencies))
        tensors["rope_freqs.weight"] = unscaled / frequencies
    elif rope.get("rope_type") == "longrope":
        metadata["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        metadata["rope.scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
        tensors |= {f"rope_factors_{n}.weight": torch.tensor(rope[f"{n}_factor"]) for n in ("short", "long")}

    arch = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    name_map = gguf.get_tensor_name_map(arch, config.num_hidden_layers)
    parameters = dict(model.named_parameters()) | {
        k: v for k, v in model.state_dict().items() if "e_score" in k
    }
    for key, tensor in parameters.items():
        tensor = convert_tensor(architecture, key, tensor.detach(), config)
        if match := re.search(r"\.(\d+)\.mlp\.experts\.(gate_up|down)_proj(_bias)?", key):
            suffix = "bias" if match[3] else "weight"
            roles = match[2].split("_")
            is_interleaved = architecture == "gpt-oss"
            parts = (
                [tensor[:, n :: len(roles)] for n in range(2)]
                if is_interleaved
                else tensor.chunk(len(roles), 1)
            )
            tensors |= {
                f"blk.{match[1]}.ffn_{r}_exps.{suffix}": t for r, t in zip(roles, parts, strict=False)
            }
            continue
        key = key.replace("mlp.e_score_correction_bias", "block_sparse_moe.e_score_correction.bias")
        key = key.replace("dt_bias", "dt_proj.bias")
        key = key.removeprefix("transformer.") if architecture in ("bloom", "gpt2") else key
        tensors[name_map.get_name(key, try_suffixes=(".weight", ".bias"))] = tensor
    return metadata, tensors


def convert_tensor(architecture, key, tensor, config):
    if architecture == "llama" and re.search("[qk]_proj", key):
        heads = tensor.split(config.hidden_size // config.num_attention_heads)
        tensor = torch.cat([torch.stack(head.chunk(2), 1).flatten(0, 1) for head in heads])
    has_norm_offset = architecture in ("gemma2", "gemma3", "nemotron", "qwen35", "qwen35moe")
    if has_norm_offset and key.endswith("norm.weight") and "linear_attn" not in key:
        tensor = tensor + 1
    if (architecture, tensor.dim()) == ("gpt-oss", 3) or (
        architecture == "gpt2" and re.search(r"c_\w+.weight", key)
    ):
        tensor = tensor.mT
    if "query_key_value" in key:
        group_count = getattr(config, "num_kv_heads", config.num_attention_heads)
        head_dim = config.hidden_size // config.num_attention_heads
        groups = tensor.chunk(group_count)
        rows = (slice(-2 * head_dim), slice(-2 * head_dim, -head_dim), slice(-head_dim, None))
        tensor = torch.cat([group[part] for part in rows for group in groups])
    if key.endswith("A_log"):
        tensor = -tensor.exp()
    if "linear_attn" in key and "norm" not in key:
        dim, has_keys = int("out_proj" in key), "qkv" in key or "conv1d" in key
        start = 2 * config.linear_num_key_heads * config.linear_key_head_dim * has_keys
        others, values = tensor.tensor_split([start], dim)
        heads = values.chunk(config.linear_num_value_heads, dim)
        step = config.linear_num_value_heads // config.linear_num_key_heads
        tensor = torch.cat([others, *(head for offset in range(step) for head in heads[offset::step])], dim)
    return tensor.squeeze()
