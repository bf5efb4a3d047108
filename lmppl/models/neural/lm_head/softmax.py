"""An online softmax over vocabulary tiles. The summation order is fixed, so results are deterministic."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

import torch
from torch import Tensor

LOG2_E = 1 / math.log(2)  # exp2 is up to four times as fast as exp on a CPU

Outputs = dict[str, Tensor]  # keyed by the field names of `TokenScores`


@dataclass(frozen=True)
class OutputOptions:
    """The outputs to compute besides each target's log-probability. Disabled outputs cost nothing."""

    accuracy: bool = False
    entropy: bool = False
    top_k: int = 0
    word_start_mask: Tensor | None = None  # [vocab_size]: 1 for tokens that start a word, else 0

    @property
    def needs_logits(self) -> bool:
        """Whether some output needs more than the sums and maxima of each tile."""
        return bool(self.top_k) or self.word_start_mask is not None


@dataclass
class SoftmaxStatistics:
    """Softmax statistics for each tile of `tile_size` vocabulary entries, as [row_count, tile_count]."""

    tile_size: int
    target_logits: Tensor  # [row_count]
    max_logits: Tensor
    sum_exp: Tensor  # sum of exp(logit - max_logit)
    # Column within the tile; valid at least in the tile with the row's maximum.
    argmax_ids: Tensor | None = None
    entropy_sums: Tensor | None = None  # sum of e * log2(e), where e = exp(logit - max_logit)
    word_start_sums: Tensor | None = None  # the part of `sum_exp` from tokens that start a word

    @cached_property
    def max_log_probs(self) -> Tensor:
        """The log-probability of each tile's maximum logit, as [row_count, tile_count]."""
        shifted = self.max_logits - self.max_logits.amax(1, keepdim=True)
        return shifted - (self.sum_exp * shifted.exp()).sum(1, keepdim=True).log()

    def compute_argmax(self) -> Tensor:
        assert self.argmax_ids is not None
        tile_index = self.max_logits.argmax(1, keepdim=True)
        return (tile_index * self.tile_size + self.argmax_ids.gather(1, tile_index))[:, 0]

    def compute_outputs(self, targets: Tensor, accuracy: bool) -> Outputs:
        max_log_probs, tile_indices = self.max_log_probs, (targets // self.tile_size)[:, None]
        max_logits, log_probs = (
            table.gather(1, tile_indices)[:, 0] for table in (self.max_logits, max_log_probs)
        )
        outputs = {"log_probs": self.target_logits - max_logits + log_probs}
        if accuracy:
            outputs["correct"] = self.compute_argmax() == targets
        if self.entropy_sums is not None:
            tile_terms = self.entropy_sums / LOG2_E + self.sum_exp * max_log_probs
            outputs["entropy"] = (tile_terms * max_log_probs.exp()).sum(1).neg_().clamp_(min=0)
        if self.word_start_sums is not None:
            outputs["boundary"] = (self.word_start_sums.log() + max_log_probs).logsumexp(1)
        return outputs


class _TileAccumulator:
    """Store one column of statistics per tile in preallocated tables.

    Keeping a small tensor from each tile would stop glibc from reusing the tile's memory, and the heap would grow
    to the size of the full logits.
    """

    def __init__(self, tile_count: int) -> None:
        self.count, self._tile_count = 0, tile_count
        self._tables: Outputs = {}

    def append(self, **columns: Tensor) -> None:
        for name, column in columns.items():
            if name not in self._tables:
                self._tables[name] = column.new_empty(self._tile_count, len(column))
            self._tables[name][self.count] = column
        self.count += 1

    def get_tables(self) -> Outputs:
        """Return each table as [row_count, tile_count]."""
        return {name: table[: self.count].T.contiguous() for name, table in self._tables.items()}


class OnlineSoftmax:
    """Accumulate softmax statistics for `targets`. `row_indices` maps each to a logits row, by default one to one."""

    def __init__(
        self,
        targets: Tensor,
        vocab_size: int,
        tile_size: int,
        options: OutputOptions,
        row_indices: Tensor | None = None,
    ) -> None:
        """`vocab_size` is an upper bound on the total number of columns in the tiles."""
        self.targets = targets
        self.tile_size = tile_size
        self.options = options
        self._target_columns = targets % tile_size
        self.row_indices = (
            torch.arange(len(targets), device=targets.device) if row_indices is None else row_indices
        )
        self._accumulator = _TileAccumulator(math.ceil(vocab_size / tile_size))
        self._running_max: Tensor | None = None  # each row's maximum logit so far
        self._top_k: tuple[Tensor, Tensor] | None = None  # the top-k logits so far, and their token IDs

    def add_tile(self, logits: Tensor, keep_log2: bool = False) -> tuple[Tensor, Tensor]:
        """Consume and overwrite `logits` [row_count, tile_size].

        Return their exponentials and, with `keep_log2`, the base-2 logarithms of those.
        """
        options, start, column_count = self.options, self._accumulator.count * self.tile_size, logits.shape[1]
        # The target's logit comes from the same matmul as the sum, so that their rounding errors cancel.
        target_logits = logits[
            self.row_indices,
            self._target_columns if column_count == self.tile_size else self._target_columns % column_count,
        ]
        tile_stats = {"max_logits": logits.amax(1).clamp_(min=-3e38)}
        if options.accuracy:
            tile_stats["argmax_ids"] = self._compute_tile_argmax(logits, tile_stats["max_logits"])
        if options.top_k:
            self._update_top_k(logits, start)
        log2_values = logits.sub_(tile_stats["max_logits"][:, None]).mul_(LOG2_E)
        exponentials = log2_values.exp2() if keep_log2 or options.entropy else log2_values.exp2_()
        tile_stats["sum_exp"] = exponentials.sum(1)
        if options.entropy:
            # Zero probabilities contribute nothing.
            tile_stats["entropy_sums"] = (exponentials * log2_values).nansum(1)
        if options.word_start_mask is not None:
            word_start_mask = options.word_start_mask[start : start + column_count].to(logits.device)
            tile_stats["word_start_sums"] = exponentials @ word_start_mask
        self._accumulator.append(target_logits=target_logits, **tile_stats)
        return exponentials, log2_values

    def _compute_tile_argmax(self, logits: Tensor, max_logits: Tensor) -> Tensor:
        """Return `logits.argmax(1)`, which is slow on a CPU, only for rows whose running maximum is in this tile."""
        previous_max = self._running_max
        self._running_max = max_logits if self._running_max is None else max_logits.maximum(self._running_max)
        if previous_max is None or logits.device.type != "cpu":  # selecting rows would synchronize a GPU
            return logits.argmax(1)
        row_indices = (max_logits > previous_max).nonzero()[:, 0]
        return torch.zeros_like(max_logits, dtype=torch.long).index_copy_(
            0, row_indices, logits[row_indices].argmax(1)
        )

    def _update_top_k(self, logits: Tensor, start: int) -> None:
        values, token_ids = logits.topk(min(self.options.top_k, logits.shape[1]))
        token_ids += start
        if self._top_k:
            values = torch.cat([self._top_k[0], values], 1)
            token_ids = torch.cat([self._top_k[1], token_ids], 1)
            values, indices = values.topk(min(self.options.top_k, values.shape[1]))
            token_ids = token_ids.gather(1, indices)
        self._top_k = values, token_ids

    def get_statistics(self) -> SoftmaxStatistics:
        tables = self._accumulator.get_tables()
        target_logits = tables.pop("target_logits").gather(1, (self.targets // self.tile_size)[:, None])[:, 0]
        return SoftmaxStatistics(
            self.tile_size, target_logits, **{name: table[self.row_indices] for name, table in tables.items()}
        )

    def compute_outputs(self, statistics: SoftmaxStatistics, accuracy: bool) -> Outputs:
        outputs = statistics.compute_outputs(self.targets, accuracy)
        if self._top_k:
            values, token_ids = (part[self.row_indices] for part in self._top_k)
            max_log_prob = statistics.max_log_probs.amax(1, keepdim=True)
            outputs |= {"top_ids": token_ids, "top_log_probs": values - values[:, :1] + max_log_prob}
        return outputs


def score_with_reference(
    tiles: Iterable[Tensor],
    reference_tiles: Iterable[Tensor],
    targets: Tensor,
    vocab_size: int,
    tile_size: int,
    options: OutputOptions,
) -> Outputs:
    """Return the outputs for `tiles`, plus `(p * (p.log() - q.log())).sum(1)`.

    q is the softmax of `tiles`, and p that of `reference_tiles`.
    """
    softmaxes = [
        OnlineSoftmax(targets, vocab_size, tile_size, softmax_options)
        for softmax_options in (replace(options, accuracy=True), OutputOptions(True))
    ]
    kl_accumulator = _TileAccumulator(math.ceil(vocab_size / tile_size))
    tile_pairs = zip_longest(
        (softmaxes[0].add_tile(tile, keep_log2=True) for tile in tiles),
        (softmaxes[1].add_tile(tile.to(targets.device), keep_log2=True) for tile in reference_tiles),
    )
    # Either head may be padded beyond the vocabulary.
    for model_tile, reference_tile in filter(all, tile_pairs):
        column_count = min(model_tile[0].shape[1], reference_tile[0].shape[1])
        weights, reference_log2, model_log2 = (
            tile[:, :column_count] for tile in (*reference_tile, model_tile[1])
        )
        # Zero probabilities contribute nothing.
        kl_accumulator.append(
            masses=weights.sum(1), log_ratio_sums=reference_log2.sub_(model_log2).mul_(weights).nansum(1)
        )
    model_stats, reference_stats = (softmax.get_statistics() for softmax in softmaxes)
    masses, log_ratio_sums = kl_accumulator.get_tables().values()
    kl_outputs = compute_kl_outputs(model_stats, reference_stats, masses, log_ratio_sums, targets)
    return softmaxes[0].compute_outputs(model_stats, options.accuracy) | kl_outputs


def compute_kl_outputs(
    model: SoftmaxStatistics,
    reference: SoftmaxStatistics,
    masses: Tensor,
    log_ratio_sums: Tensor,
    targets: Tensor,
) -> Outputs:
    """Compare two softmaxes. `masses` and `log_ratio_sums` are [row_count, tile_count], over their common entries.

    `masses` sums the reference's exponentials r, and `log_ratio_sums` sums r * log2(r / m) for the model's m.
    """
    model_log_probs, reference_log_probs = (
        stats.max_log_probs[:, : masses.shape[1]] for stats in (model, reference)
    )
    tile_terms = log_ratio_sums / LOG2_E + masses * (reference_log_probs - model_log_probs)
    return {
        "kl": (tile_terms * reference_log_probs.exp()).sum(1).clamp_(min=0),
        "agreed": model.compute_argmax() == reference.compute_argmax(),
        "reference_log_probs": reference.compute_outputs(targets, False)["log_probs"],
    }
