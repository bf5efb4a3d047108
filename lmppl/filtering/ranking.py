"""Join the passes over a corpus into one table, with the value that each record is ranked by."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from lmppl.filtering.spool import PositionLookup, Spool, create_rows
from lmppl.metrics.statistics import NATS_PER_UNIT, divide_or_nan, exp_or_inf
from lmppl.utils.columns import Floats

# Each is also the name of an added field.
RankMetric = Literal["perplexity", "bits_per_byte_difference", "ifd"]
RECORD_DTYPE = np.dtype(
    [
        ("position", np.int64),
        ("perplexity", float),
        ("log_likelihood", float),
        ("tokens", np.int64),
        ("rank", float),  # the `RankMetric`; NaN for a record with no score
        # The lowest under any model. NaN if the record has no words, or if a model has no unknown token.
        ("unknown_share", float),
        ("group", np.int64),
        ("bucket", float),  # set by the selection; NaN for a record that is not ranked
    ]
)


def rank_records(metric: RankMetric, scores: list[Spool], groups: Spool | None, directory: Path) -> Spool:
    """Return a spool of `RECORD_DTYPE`, with a row for each row of `scores[0]`.

    `scores[1]` is of the second model for `bits_per_byte_difference`, and of the pass without context for `ifd`.
    """
    second_lookup = PositionLookup(scores[1]) if len(scores) > 1 else None
    group_lookup = PositionLookup(groups) if groups else None

    def iter_blocks() -> Iterator[np.ndarray]:
        for first in scores[0].iter_blocks():
            perplexity, positions = exp_or_inf(_compute_loss(first)), first["position"]
            rank, unknown_share = perplexity, _compute_unknown_share(first)
            if second_lookup:
                second, has_row = second_lookup.find_rows(positions)  # only one model may reject a record
                rank = np.where(
                    has_row & (second["tokens"] > 0), _compare_scores(metric, first, second), np.nan
                )
                unknown_share = np.minimum(unknown_share, _compute_unknown_share(second))
            yield create_rows(
                RECORD_DTYPE,
                position=positions,
                perplexity=perplexity,
                log_likelihood=np.where(first["tokens"] > 0, first["log_likelihood"] + 0.0, np.nan),
                tokens=first["tokens"],
                rank=rank + 0.0,  # adding 0 turns -0 into 0
                unknown_share=unknown_share,
                group=group_lookup.find_rows(positions)[0]["group"] if group_lookup else 0,
            )

    return Spool.write(directory, RECORD_DTYPE, iter_blocks())


def _compute_loss(scores: np.ndarray) -> Floats:
    return divide_or_nan(-scores["log_likelihood"], scores["tokens"])


def _compute_unknown_share(scores: np.ndarray) -> Floats:
    return divide_or_nan(scores["unknown_words"], scores["words"])


def _compare_scores(metric: RankMetric, first: np.ndarray, second: np.ndarray) -> Floats:
    if metric == "ifd":
        return divide_or_nan(_compute_loss(first), _compute_loss(second))
    with np.errstate(invalid="ignore"):  # both may be infinite
        bits = (second["log_likelihood"] - first["log_likelihood"]) / NATS_PER_UNIT["2"]
    return divide_or_nan(bits, first["num_bytes"])
