"""Map the tensors of a GGUF file to the state dict of a transformers model."""

import re
from functools import partial
from typing import Any

import gguf
import torch
from torch import Tensor

from lmppl.errors import ModelError, format_names
from lmppl.models.neural.loading.gguf.file import GgufFile
from lmppl.models.neural.loading.gguf.layouts import restore_layout
from lmppl.models.neural.loading.gguf.rope import ROPE_TENSORS
from lmppl.models.neural.loading.lazy_tensor import LazyTensor

# The names that `gguf.TensorNameMap` lacks, by their part after the layer index.
_LAYER_TENSOR_NAMES = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "e_score_correction_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "linear_attn.dt_bias": "ssm_dt.bias",
}
_LAYER_KEY = re.compile(r"model\.layers\.(\d+)\.(?:mlp\.)?(.*)")
# The converter may concatenate the rows of these tensors.
_FUSED_TENSORS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
# Tensors that are in the file but never read: an old buffer, and a position bias that T5's cross-attention ignores.
_IRRELEVANT_SUFFIXES = (*ROPE_TENSORS, "attn_rot_embd.weight", "attn_rot_embd", "cross_attn_rel_b.weight")

Source = tuple[list[str], slice]  # the tensors to concatenate along dimension 1, and the rows to take


def read_state_dict(file: GgufFile, meta_model: Any) -> dict[str, LazyTensor]:
    """Return the entries of the model's state dict that `file` has. Raise `ModelError` for an unused tensor."""
    config, shapes = meta_model.config, {key: value.shape for key, value in meta_model.state_dict().items()}
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == file.architecture)
    layer_count = max(config.num_hidden_layers, getattr(config, "num_decoder_layers", 0))
    name_map = gguf.get_tensor_name_map(architecture, layer_count)
    names = {key: name for key in shapes if (name := _get_tensor_name(key, name_map, file))}
    row_counts = {name: shapes[key][0] for key, name in names.items()}
    sources = {key: source for key, name in names.items() if (source := _find_source(name, file, row_counts))}

    used = {name for source_names, _ in sources.values() for name in source_names}
    # The blocks after the last layer are a multi-token head, or were dropped on request.
    block_count = file.metadata[f"{file.architecture}.block_count"]
    extra_blocks = tuple(f"blk.{index}." for index in range(layer_count, block_count))
    if unused := [
        name
        for name in file.tensors.keys() - used
        if not (name.endswith(_IRRELEVANT_SUFFIXES) or name.startswith(extra_blocks))
    ]:
        raise ModelError(
            f"{file.name} has tensors that lmppl can't apply, so the score would be another model's: "
            f"{format_names(sorted(unused))}. Score the checkpoint that it was converted from."
        )

    def read_weight(key: str) -> Tensor:
        source_names, rows = sources[key]
        parts = list(map(file.read_tensor, source_names))
        tensor = (torch.cat(parts, 1) if len(parts) > 1 else parts[0])[rows]
        tensor = restore_layout(file.architecture, key, tensor, config).contiguous()
        is_squeezed = tensor.squeeze().shape == tuple(size for size in shapes[key] if size != 1)
        return tensor.view(shapes[key]) if is_squeezed else tensor  # transformers reports any other mismatch

    return {key: LazyTensor(partial(read_weight, key)) for key in sources}


def _get_tensor_name(key: str, name_map: gguf.TensorNameMap, file: GgufFile) -> str | None:
    if (match := _LAYER_KEY.fullmatch(key)) and match[2] in _LAYER_TENSOR_NAMES:
        return f"blk.{match[1]}.{_LAYER_TENSOR_NAMES[match[2]]}"
    # Some architectures are listed without the prefix of their base model.
    for candidate in (key, key.removeprefix("transformer.")):
        if name := name_map.get_name(candidate, try_suffixes=(".weight", ".bias")):
            return f"{name}.weight" if f"{name}.weight" in file.tensors else name
    return None


def _find_source(name: str, file: GgufFile, row_counts: dict[str, int]) -> Source | None:
    """Return the location of the tensor `name`, which the file may store in two tensors, or within a fused one."""
    if name in file.tensors:
        return [name], slice(None)
    halves = [name.replace("ffn_gate_up_exps", half) for half in ("ffn_gate_exps", "ffn_up_exps")]
    if all(half in file.tensors for half in halves):
        return halves, slice(None)
    for fused, parts in _FUSED_TENSORS.items():
        for index, part in enumerate(parts):
            if (fused_name := name.replace(f".{part}.", f".{fused}.")) in file.tensors:
                earlier_names = (name.replace(f".{part}.", f".{earlier}.") for earlier in parts[:index])
                start = sum(row_counts.get(earlier_name, 0) for earlier_name in earlier_names)
                return [fused_name], slice(start, start + row_counts[name])
    return None
