"""One operation for each variant of each Triton kernel."""

import torch
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

from lmppl.models.neural.engine.precision import MIXED_BFLOAT16, MIXED_FLOAT16
from lmppl.models.neural.kernels.cuda.attention import Attention
from lmppl.models.neural.kernels.cuda.gated_mlp import GatedMatmul
from lmppl.models.neural.kernels.cuda.norm import Norm
from lmppl.models.neural.kernels.cuda.rope import Rope
from lmppl.models.neural.lm_head.triton_head import HeadScores, HeadShape


def create_operations(device, large):
    """With `large`, the sizes are those of real models that need the most shared memory."""
    half, bfloat = torch.float16, torch.bfloat16
    hidden_size, head_dim = (1024, 128) if large else (80, 24)
    plain_head = HeadShape(hidden_size, MIXED_FLOAT16, False, False, False)
    capped_head = HeadShape(hidden_size, MIXED_BFLOAT16, True, True, True)
    return {
        "attention": Attention(device, half, 4, 2, head_dim, head_dim, False, False, False, "rectangle"),
        "attention with options": Attention(
            device, bfloat, 2, 1, 2 * head_dim, 2 * head_dim, True, True, True, "deep"
        ),
        "RMSNorm": Norm(device, half, hidden_size, torch.float32, bfloat, False, False, True),
        "LayerNorm": Norm(device, bfloat, hidden_size, torch.float32, torch.float32, True, True, False),
        "partial RoPE": Rope(device, half, apply_rotary_pos_emb, "neox", 4, 2, head_dim, head_dim // 2, half),
        "gated MLP": GatedMatmul(device, half, hidden_size, 2 * hidden_size + 8, True),
        "LM head": HeadScores(device, half, (plain_head,), False, False),
        "LM head with KL": HeadScores(device, bfloat, (capped_head, plain_head), True, True),
    }
