"""An int8 linear LM head, for CPUs whose int8 dot products are four times as fast as float32 ones.

Quantizing hidden states and weights directly gives large logit errors, because a few directions hold most of their
norm. So both are transformed to a basis that spreads the norm evenly, and the principal components of the hidden
states stay in float32.

The target's logit is quantized like any other: an exact one would halve the per-token error but bias the
perplexity.
"""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from lmppl.models.neural import compat
from lmppl.models.neural.lm_head.chunked import ChunkedLMHead

FLOAT32_COMPONENT_COUNT = 16
# The lowest token IDs are so frequent that their quantization errors would not average out.
FLOAT32_VOCAB_SIZE = 1024
# Limit on the expected error of a row's logits. A row unlike the calibration data may exceed it, and is then
# computed in float32.
MAX_LOGIT_ERROR = 0.08
SAMPLED_VOCAB_SIZE = 8192  # weight rows from which the basis is estimated


class Int8LMHead(ChunkedLMHead):
    def __init__(self, lm_head: ChunkedLMHead, calibration_states: Tensor) -> None:
        """Quantize `lm_head`, whose weight must not change afterwards. `calibration_states` is [n, hidden_size]."""
        super().__init__(lm_head.weight, lm_head.bias, lm_head.transform, lm_head.policy, lm_head.device)
        weight = self.weight.detach()[: self.vocab_size]
        if not self.transform.cap:
            self.weight_mean = weight.mean(0, dtype=torch.float32)
        sampled_weights = weight[:: -(-self.vocab_size // SAMPLED_VOCAB_SIZE)].float()
        self.basis, dual_basis = _compute_balanced_bases(
            sampled_weights if self.weight_mean is None else sampled_weights - self.weight_mean
        )
        components = torch.linalg.svd(calibration_states @ self.basis, full_matrices=False).Vh
        self.components = components[:FLOAT32_COMPONENT_COUNT]
        self.quantized_tiles = [
            self._quantize(tile @ dual_basis) for tile in self._iter_weight_tiles(self.tile_size)
        ]
        # A logit's error sums rounding errors from both operands, each uniform within one quantization step.
        squared_norm = sum(
            (scales * quantized).square().sum() for _, quantized, scales in self.quantized_tiles
        )
        self.error_per_scale = (float(squared_norm) / self.vocab_size / 6) ** 0.5

    def get_tile_size(self, row_count: int) -> int:
        return self.tile_size

    def iter_matmul_tiles(self, x: Tensor, targets: Tensor, tile_size: int) -> Iterator[Tensor]:
        projection, quantized, scales = self._quantize(x @ self.basis)
        projection /= scales
        fallback_rows = (scales[:, 0] * self.error_per_scale > MAX_LOGIT_ERROR).nonzero()[:, 0]
        float32_tile_count = -(-FLOAT32_VOCAB_SIZE // tile_size)
        float32_tiles = islice(
            super().iter_matmul_tiles(x[fallback_rows], targets[fallback_rows], tile_size),
            float32_tile_count,
            None,
        )
        yield from islice(super().iter_matmul_tiles(x, targets, tile_size), float32_tile_count)
        for weight_projection, weight_quantized, weight_scales in self.quantized_tiles[float32_tile_count:]:
            logits = compat.multiply_int8(quantized, weight_quantized.T).float().mul_(weight_scales.T)
            logits.addmm_(projection, weight_projection.T).mul_(scales)
            if len(fallback_rows):
                logits[fallback_rows] = next(float32_tiles)
            yield logits

    def _quantize(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each row's projection on the principal components, its int8 residual, and the residual's scale."""
        projection = rows @ self.components.T
        residual = rows.addmm_(projection, self.components, alpha=-1)
        scales = residual.abs().amax(1, keepdim=True).div_(127).clamp_(min=1e-20)
        return projection, residual.div_(scales).round_().to(torch.int8), scales


def _compute_balanced_bases(sampled_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return A and B with `(x @ A) @ (w @ B).T == x @ w.T`, for rows w distributed like `sampled_weights`.

    They move half of the weights' anisotropy to the hidden states, and spread the rest by a random rotation.
    """
    variances, eigenvectors = torch.linalg.eigh((sampled_weights.T @ sampled_weights).double())
    scales = (variances / variances[-1]).clamp_(min=1e-8) ** 0.25
    noise = torch.randn(eigenvectors.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    rotation = torch.linalg.qr(noise).Q
    basis = (eigenvectors * scales) @ eigenvectors.T @ rotation
    dual_basis = (eigenvectors / scales) @ eigenvectors.T @ rotation
    return basis.float(), dual_basis.float()
