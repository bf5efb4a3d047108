"""Score targets from blocks of logits, and model the transform that follows an LM head."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lmppl.models.neural.lm_head.softmax import OnlineSoftmax, OutputOptions, Outputs, score_with_reference

MAX_LOGITS_BYTES = 1 << 25  # per float32 block of full-vocabulary rows; a few are live at once


@dataclass(frozen=True)
class LogitTransform:
    """The transform that a model applies to its LM head's output: `cap * tanh(scale * logits[:vocab_size] / cap)`."""

    vocab_size: int
    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        """Transform `logits` in place. They are already truncated to `vocab_size`."""
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


class LMHead(nn.Module):
    """Score hidden states in blocks of `block_size` rows, computing the logits in vocabulary tiles.

    In this base class the inputs are already logits, and one tile covers the whole vocabulary.
    """

    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self.block_size = _get_untiled_block_size(vocab_size)

    def get_tile_size(self, row_count: int) -> int:
        """Return the vocabulary entries per tile for a block of `row_count` rows."""
        return self.vocab_size

    def iter_logit_tiles(self, hidden_states: Tensor, targets: Tensor) -> Iterator[Tensor]:
        """Yield float32 logits [row_count, tile_size]. Each row may be shifted by a constant."""
        yield hidden_states.float()

    def score(self, hidden_states: Tensor, targets: Tensor, options: OutputOptions) -> Outputs:
        """Compute `logits.log_softmax(-1)[range(row_count), targets]` and the outputs that `options` requests.

        `hidden_states` is [row_count, hidden_size] and `targets` is [row_count].
        """
        blocks = zip(
            hidden_states.split(self.block_size),
            targets.to(hidden_states.device).split(self.block_size),
            strict=True,
        )
        return concatenate_outputs(
            [self._score_block(x, block_targets, options) for x, block_targets in blocks]
        )

    def _score_block(self, x: Tensor, targets: Tensor, options: OutputOptions) -> Outputs:
        # Where a prefix tree branches, adjacent targets follow the same position and share its logits.
        # Deduplicating them would synchronize a GPU, so there each target keeps its row.
        row_indices, unique_targets = None, targets
        if x.device.type == "cpu":
            is_new_row = torch.cat([torch.tensor([True]), (x[1:] != x[:-1]).any(1)])
            x, row_indices, unique_targets = x[is_new_row], is_new_row.cumsum(0) - 1, targets[is_new_row]
        softmax = OnlineSoftmax(targets, self.vocab_size, self.get_tile_size(len(x)), options, row_indices)
        for tile in self.iter_logit_tiles(x, unique_targets):
            softmax.add_tile(tile)
        return softmax.compute_outputs(softmax.get_statistics(), options.accuracy)

    def score_with_reference(
        self,
        hidden_states: Tensor,
        targets: Tensor,
        options: OutputOptions,
        reference: "LMHead",
        reference_hidden_states: Tensor,
    ) -> Outputs:
        """Return the outputs of `score`, plus KL(reference || self) and whether the two argmaxes agree."""
        block_size = min(self.block_size, reference.block_size)
        vocab_size = max(self.vocab_size, reference.vocab_size)
        if self.get_tile_size(block_size) != reference.get_tile_size(block_size):
            block_size = _get_untiled_block_size(vocab_size)

        def score_block(x: Tensor, reference_x: Tensor, block_targets: Tensor) -> Outputs:
            tiles = [
                self.iter_logit_tiles(x, block_targets),
                reference.iter_logit_tiles(reference_x, block_targets),
            ]
            tile_size = self.get_tile_size(len(x))
            if tile_size != reference.get_tile_size(len(x)):  # both heads must use the same tiling
                tiles = [iter([torch.cat(list(parts), 1)]) for parts in tiles]
                tile_size = vocab_size
            return score_with_reference(tiles[0], tiles[1], block_targets, vocab_size, tile_size, options)

        parts = (
            part.split(block_size)
            for part in (hidden_states, reference_hidden_states, targets.to(hidden_states.device))
        )
        return concatenate_outputs(list(map(score_block, *parts)))


def _get_untiled_block_size(vocab_size: int) -> int:
    return max(1, MAX_LOGITS_BYTES // (4 * vocab_size))


def concatenate_outputs(parts: list[Outputs]) -> Outputs:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
