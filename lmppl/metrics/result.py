"""Define the result of scoring one corpus with one model."""

import html
import math
from dataclasses import dataclass, field
from typing import Any

from lmppl.metrics.confidence_intervals import BootstrapSample, Interval
from lmppl.metrics.functional import get_nats_per_unit
from lmppl.metrics.statistics import NATS_PER_UNIT
from lmppl.metrics.tables import Row

UNSERIALIZED_FIELDS = ("rows", "sample", "group_samples")
# These depend on the other results of a run or a report, so they are not stored.
COMPARISON_FIELDS = ("comparison", "macro_comparison", "choice_comparison", "choice_norm_comparison")
_CHOICE_REPR_FIELDS = ("choice_accuracy", "choice_accuracy_norm")
_REPR_FIELDS = ("model", "data", "measure", "perplexity", "perplexity_interval", "bits_per_byte", "tokens")


@dataclass(kw_only=True, repr=False)
class Result:
    """Hold the metrics of a corpus. None marks a metric that is undefined or was not requested."""

    model: str
    data: str
    read: Row | None = None  # the formats, fields and files that were read, and the files that were ignored
    measure: str  # likelihood, conditional likelihood, pseudo-likelihood, or a topic model's estimator
    perplexity: float | None
    perplexity_interval: Interval | None  # 95%
    loss: float | None  # the cross-entropy in nats
    base: str  # of the cross-entropy in `to_dict`
    log_likelihood: float  # nats
    bits_per_byte: float | None
    bits_per_byte_interval: Interval | None
    word_perplexity: float | None
    word_perplexity_interval: Interval | None
    bits_per_document: float
    tokens: int  # scored
    documents: int
    bytes: int | None  # None for token ids that cannot be decoded to their text
    words: int | None
    skipped_records: int = 0  # invalid records, with `skip_bad`
    left_out_tokens: int  # that the protocol or the model does not score
    zero_probability_tokens: int
    unknown_tokens: int
    unknown_share: float | None
    known_perplexity: float | None  # without the unknown tokens
    mean_perplexity: float | None = None  # of the documents, under the `evaluate` protocol
    accuracy: float | None = None
    choice_accuracy: float | None = None  # lm-eval's `acc`
    choice_accuracy_interval: Interval | None = None
    choice_accuracy_norm: float | None = None  # lm-eval's `acc_norm`
    choice_accuracy_norm_interval: Interval | None = None
    choice_ties: int | None = None  # records whose correct choice shares the highest log-likelihood
    choice_comparison: Row | None = None
    choice_norm_comparison: Row | None = None
    kl_divergence: float | None = None  # nats per token
    kl_divergence_interval: Interval | None = None
    kl_percentiles: dict[str, float] | None = None
    kl_max: float | None = None
    perplexity_ratio: float | None = None  # to that of the reference
    probability_change: dict[str, float] | None = None  # of the target, from the reference's
    top1_agreement: float | None = None
    interval_unit: str | None  # the resampling unit: documents or blocks
    groups: list[Row] | None = None
    macro_cross_entropy: float | None = None  # the unweighted mean over the groups, in the unit of `base`
    macro_cross_entropy_interval: Interval | None = None
    macro_comparison: Row | None = None
    mix_weights: list[Row] | None = None  # of a mixture: each model and its weight
    topic_words: list[list[str]] | None = None  # of a topic model: the most probable words of each topic
    by_context: list[Row] | None = None
    comparison: Row | None = None  # with the first model on the same corpus
    window_set_by: str | None = None  # another model of the run, whose limit shortened the default window
    precision: str
    precision_drift: float | None
    seconds: float  # from text to metrics, excluding model loading
    tokens_per_second: float
    notes: list[str]
    resolved: dict[str, Any]  # the fields of the signature
    signature: str
    rows: list[Row] = field(default_factory=list)  # with `per`
    sample: BootstrapSample = field(default_factory=BootstrapSample, compare=False)
    group_samples: list[BootstrapSample] | None = field(default=None, compare=False)

    def cross_entropy(self, base: float | str | None = None) -> float | None:
        """Return the mean loss per token: in bits for `base` 2, in nats for "e". The default is `self.base`."""
        return (
            None if self.loss is None else self.loss / get_nats_per_unit(self.base if base is None else base)
        )

    def format_window_note(self) -> str | None:
        return self.window_set_by and (
            f"the window is reduced to {self.resolved['window']:,} tokens, the limit of {self.window_set_by}, "
            "so that all models get the same context. Scored alone, this model gets a longer window"
        )

    def to_dict(self) -> Row:
        """Return the entry that `--json` prints."""
        interval = self.perplexity_interval
        entry: Row = {}
        for name, value in vars(self).items():
            if name == "loss":
                entry["cross_entropy"] = self.cross_entropy()
                entry["cross_entropy_interval"] = interval and [
                    math.log(bound) / NATS_PER_UNIT[self.base] for bound in interval
                ]
            elif name not in UNSERIALIZED_FIELDS:
                entry[name] = value
        return entry | {"base": self.base if self.base == "e" else int(self.base)}

    def _get_repr_values(self) -> Row:
        choice_names = () if self.choice_accuracy is None else _CHOICE_REPR_FIELDS
        return {name: getattr(self, name) for name in (*_REPR_FIELDS, *choice_names)}

    def __repr__(self) -> str:
        return f"Result({', '.join(f'{name}={value!r}' for name, value in self._get_repr_values().items())})"

    def _repr_html_(self) -> str:
        cells = self._get_repr_values()
        cells |= {name: f"{cells[name]:.1%}" for name in _CHOICE_REPR_FIELDS if name in cells}
        cells |= {
            name: f"{cells[name]:.2f}" for name in ("perplexity", "bits_per_byte") if cells[name] is not None
        }
        if self.perplexity_interval:
            cells["perplexity_interval"] = "{:.2f} to {:.2f}".format(*self.perplexity_interval)
        escaped_cells = {
            name.replace("_", " "): html.escape(str(cell)) for name, cell in cells.items() if cell is not None
        }
        rows = (
            "".join(f"<{tag}>{text}</{tag}>" for text in texts)
            for tag, texts in (("th", escaped_cells), ("td", escaped_cells.values()))
        )
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"
