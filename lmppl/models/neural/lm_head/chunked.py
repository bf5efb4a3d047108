"""A linear LM head that computes its logits one vocabulary tile at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lmppl.models.neural.engine.precision import PrecisionPolicy
from lmppl.models.neural.engine.thread_pool import get_intra_op_thread_count
from lmppl.models.neural.kernels.cpu_matmul import ONEDNN, select_matmul_backend
from lmppl.models.neural.lm_head.base import LMHead, LogitTransform

CPU_TILE = (1024, 512)  # (rows, vocabulary entries) per thread; the tile fits in the core's cache
GPU_TILE = (2048, 8192)


class ChunkedLMHead(LMHead):
    """`weight` is [vocab_size, hidden_size]. If it is offloaded, each tile is copied to `device` when it is used."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        transform: LogitTransform,
        policy: PrecisionPolicy,
        device: torch.device,
    ) -> None:
        super().__init__(transform.vocab_size)
        self.weight, self.bias, self.transform = weight, bias, transform
        self.policy, self.device = policy, device
        self.backend = select_matmul_backend(device, policy.matmul_dtype)
        self.block_size, self.tile_size = GPU_TILE
        if device.type == "cpu":
            self.block_size = CPU_TILE[0]
            self.tile_size = min(CPU_TILE[1] * get_intra_op_thread_count(), GPU_TILE[1])
        # A CPU rounds the output of a 16-bit matmul to 16 bits, with the least error near zero. Subtracting the
        # mean row from the weight, and the target's logit from each row, moves the logits near zero and changes no
        # probability.
        should_center = policy.is_mixed and device.type == "cpu" and not transform.cap
        self.weight_mean = weight.detach().mean(0, dtype=torch.float32) if should_center else None
        self.prepacked_tiles: list[Tensor] | None = None

    def prepack(self) -> None:
        """Prepack the weight tiles for oneDNN. The weight must not change afterwards."""
        self.backend = ONEDNN
        self.prepacked_tiles = list(map(ONEDNN.prepack, self._iter_weight_tiles(self.tile_size)))

    def get_tile_size(self, row_count: int) -> int:
        """Use larger tiles for fewer rows, which reduces the number of matmul calls."""
        multiplier = 1 if self.prepacked_tiles else self.block_size // max(row_count, 1)
        return min(self.tile_size * max(multiplier, 1), GPU_TILE[1])

    def iter_logit_tiles(self, hidden_states: Tensor, targets: Tensor) -> Iterator[Tensor]:
        targets = targets.to(self.device)  # a reference's head gets them on the scored model's device
        x = hidden_states.to(self.device, self.policy.matmul_dtype)
        tile_size = self.get_tile_size(len(hidden_states))
        for start, logits in zip(
            range(0, self.vocab_size, tile_size), self.iter_matmul_tiles(x, targets, tile_size), strict=True
        ):
            if self.bias is not None:
                logits.add_(self.bias[start : start + logits.shape[1]].to(self.device))
            yield self.transform(logits).to(hidden_states.device)

    def iter_matmul_tiles(self, x: Tensor, targets: Tensor, tile_size: int) -> Iterator[Tensor]:
        """Yield `x @ weight.T` in float32, `tile_size` columns at a time. Each row may be shifted by a constant."""
        shift = None
        if self.weight_mean is not None and self.policy.is_mixed:
            shift = ((self.weight_mean - self.weight[targets]) * x).sum(1, keepdim=True)
            shift = shift.to(x.dtype).repeat(1, min(tile_size, self.vocab_size))
        for weight in self.prepacked_tiles or self._iter_weight_tiles(tile_size):
            if shift is not None:
                yield self.backend.add_linear(x, weight, shift[:, : len(weight)].contiguous()).float()
            elif x.is_cuda and self.policy.is_mixed:
                yield torch.mm(x, weight.T, out_dtype=torch.float32)
            else:
                yield self.backend.apply_linear(x, weight).float()

    def _iter_weight_tiles(self, tile_size: int) -> Iterator[Tensor]:
        for tile in self.weight.detach()[: self.vocab_size].split(tile_size):
            yield (tile if self.weight_mean is None else tile - self.weight_mean).to(
                self.device, self.policy.matmul_dtype
            )
