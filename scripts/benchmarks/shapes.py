"""Models of well-known shapes with random weights, for the benchmarks that must need no network."""

from typing import Any

import tokenizers
import torch
import transformers

_SIZE_NAMES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
_SIZE_NAMES += ("num_attention_heads", "num_key_value_heads", "head_dim")
_TIED = {"tie_word_embeddings": True}
_GEMMA = {"sliding_window": 512, "query_pre_attn_scalar": 256}
_LINEAR_HEADS = {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
# For each: its type, the sizes of `_SIZE_NAMES`, and other options of its config.
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "135m": ("llama", (49152, 576, 1536, 30, 9, 3, 64), _TIED),
    "1b": ("llama", (128256, 2048, 8192, 16, 32, 8, 64), _TIED),
    "8b": ("llama", (128256, 4096, 14336, 32, 32, 8, 128), {}),
    "gemma3-1b": ("gemma3_text", (262144, 1152, 6912, 26, 4, 1, 256), _GEMMA),
    "gpt-oss-20b": ("gpt_oss", (201088, 2880, 2880, 24, 64, 8, 64), {"num_local_experts": 32}),
    "olmoe-7b": (
        "olmoe",
        (50304, 2048, 1024, 16, 16, 16, 128),
        {"num_experts": 64, "num_experts_per_tok": 8},
    ),
    "qwen3.5-0.8b": ("qwen3_5_text", (248320, 1024, 3584, 24, 8, 2, 256), _TIED | _LINEAR_HEADS),
    "tiny": ("llama", (32000, 64, 96, 2, 4, 2, 16), {}),  # to try the benchmark itself out
}


def create_model(shape: str, device: torch.device, seed: int = 0) -> Any:
    model_type, sizes, options = SHAPES[shape]
    options = options | dict(zip(_SIZE_NAMES, sizes, strict=True)) | {"max_position_embeddings": 131072}
    config = transformers.AutoConfig.for_model(model_type, **options, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(seed)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def train_tokenizer(text: str, vocab_size: int = 32_000) -> Any:
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(
        text.splitlines(), vocab_size, 2, special_tokens=["<|endoftext|>"], show_progress=False
    )
    return transformers.TokenizersBackend(tokenizer_object=backend._tokenizer, eos_token="<|endoftext|>")
