"""Tiny configs of the kinds of causal model, and texts that share prefixes."""

import tiny

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 24,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
# For each: its config, and whether it uses packed rows.
ARCHITECTURES = {
    "gpt2": ({}, True),
    "llama": ({}, True),
    "qwen3": ({"head_dim": 8}, True),
    "gpt_neox": ({}, True),
    "opt": ({"ffn_dim": 48, "word_embed_proj_dim": 16}, True),
    "phi": ({}, True),  # a biased head
    "gptj": ({"rotary_dim": 4}, True),
    "cohere": ({"logit_scale": 0.3}, True),
    "granite": ({"logits_scaling": 3.0}, True),
    "gemma2": ({"head_dim": 8, "final_logit_softcapping": 2.0, "sliding_window": 8}, True),
    "gemma3_text": ({"head_dim": 8, "sliding_window": 8}, True),
    "mistral": ({"sliding_window": 12}, True),
    "gpt_neo": ({"attention_types": [[["global", "local"], 1]], "window_size": 8}, False),
    "mixtral": (EXPERTS, True),
    "gpt_oss": ({**EXPERTS, "head_dim": 8, "sliding_window": 8}, True),
    "bloom": ({}, False),  # ALiBi
    "mpt": ({}, False),
    "falcon": ({"alibi": True}, False),
    "mamba": ({"state_size": 4}, False),
    "rwkv": ({"attention_hidden_size": 32, "context_length": 256, "rescale_every": 1}, False),
    "recurrent_gemma": ({"num_hidden_layers": 3, "lru_width": 32, "logits_soft_cap": 3.0}, False),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, False),
    "bamba": ({**MAMBA, "attn_layer_indices": [1]}, False),
    "phi3": ({"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 24}, False),
    "roberta": ({"is_decoder": True, "pad_token_id": 1}, False),  # a dense and norm before the head
}
ENDINGS = [f"{tiny.SENTENCES[0]} {ending[:40]}" for ending in tiny.SENTENCES[1:20]]
TEXTS = [tiny.TEST[:500], "A", *(sentence[:50] for sentence in tiny.SENTENCES[:12]), *ENDINGS, ENDINGS[0]]
