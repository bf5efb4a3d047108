"""Write the notes under a table of metrics: what was read, and what qualifies a result."""

from typing import Any

from lmppl.errors import format_names
from lmppl.metrics.comparison import NO_INTERVAL, has_same_vocabulary
from lmppl.metrics.result import Result
from lmppl.reporting.text_table import format_number, format_percent
from lmppl.reporting.topic_sweep import describe_best_topic_count

FORMAT_NAMES = {
    "text": "plain text",
    "parquet": "Parquet",
    "ldac": "LDA-C",
    "npy": "token ids",
    "bin": "token ids",
    "megatron": "token ids with a Megatron index",
    "datatrove": "datatrove token ids",
    "olmo": "token ids with a label mask",
}


def build_metric_notes(results: list[Result]) -> list[str]:
    """Return the notes for `results`, which share a corpus and a measure."""
    notes: list[str] = []
    models_by_note: dict[str, list[str]] = {}
    for result in results:
        for note in _collect_notes(result):
            models_by_note.setdefault(note, []).append(result.model)
    for note, models in models_by_note.items():
        notes.append(f"{'All' if len(models) == len(results) > 1 else ', '.join(models)}: {note}.")
    if results[0].measure == "bound":
        notes.append("The bound has no interval, and favors few topics. Choose their number by completion.")
    elif any(result.comparison and result.comparison["reason"] == NO_INTERVAL for result in results):
        notes.append("Differences are unresolved: an interval needs 20 documents, or 20 kB of text.")
    notes += filter(None, [describe_best_topic_count(results)])
    if not all(has_same_vocabulary(results[0], result) for result in results):
        notes.append("The tokenizers differ, so compare bits per byte, not perplexities.")
    return notes


def describe_input(read: dict[str, Any] | None) -> str | None:
    if not read or not (read["files"] or read["fields"]):
        return None

    fields = list(map(repr, read["fields"]))
    parts = [f"the field{'s' * (len(fields) > 1)} {' and '.join(fields)} of"] if fields else []
    parts.append(format_names(read["first_files"], read["files"]) or "each record")
    if read["formats"]:
        parts[-1] += f", as {' and '.join(FORMAT_NAMES.get(name, name.upper()) for name in read['formats'])}"
    description = f"Read {' '.join(parts)}."
    if read["passed_over"]:
        description += f" Ignored {format_names(read['first_passed_over'], read['passed_over'])}."
    return description


def _collect_notes(result: Result) -> list[str]:
    notes = list(filter(None, [result.format_window_note()]))
    if result.mix_weights:
        notes.append(
            " + ".join(f"{component['weight']:.3f} {component['model']}" for component in result.mix_weights)
        )
    if result.mean_perplexity is not None:
        notes.append(f"mean_perplexity {format_number(result.mean_perplexity)}")
    if result.resolved.get("protocol") == "lm-eval-wikitext":
        notes.append(f"word perplexity {format_number(result.word_perplexity)}")
    if result.unknown_tokens:
        effect = ", and not scored"
        if result.left_out_tokens < result.unknown_tokens:
            effect = f"; perplexity {format_number(result.known_perplexity)} without them"
        notes.append(f"{format_percent(result.unknown_share)} of tokens are unknown{effect}")
    if result.skipped_records:
        notes.append(f"{result.skipped_records:,} bad record{'s' * (result.skipped_records > 1)} skipped")
    if result.left_out_tokens:
        notes.append(f"{result.left_out_tokens:,} tokens left out")
    if result.zero_probability_tokens:
        notes.append(f"{result.zero_probability_tokens:,} tokens have probability zero")
    if result.precision_drift:
        notes.append(f"{result.precision}, {result.precision_drift:+.3%} from float32 in validation")
    return notes
