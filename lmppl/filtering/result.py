"""The summary of a run of `lmppl filter`."""

from dataclasses import dataclass, field
from typing import Any

from lmppl.data.read_stats import MAX_LISTED_ITEMS
from lmppl.reporting.text_table import format_group_name


@dataclass
class FilterResult:
    """What `lmppl.filter` returns. Its `str` is the command's summary, and its fields are the keys of `--json`."""

    output: str
    files: int  # input files that were read
    records: int = 0  # valid records
    kept: int = 0
    dropped: int = 0
    unscored: int = 0  # records with no score, which any selection drops
    skipped_records: int = 0  # invalid records
    skipped_file: str | None = None  # lists those
    cutoff: float | None = None  # with `lowest` and no `group_by`, the highest value within that share
    unknown_records: int = 0  # records with a score but over `max_unknown_share`, which any selection drops
    max_unknown_share: float = 0.5
    ranked_by: str = "perplexity"  # the metric of `cutoff`, `percentiles` and `kept_range`
    percentiles: dict[str, float] = field(default_factory=dict)  # of all ranked records, kept or not
    kept_range: tuple[float, float] | None = None
    groups: list[dict[str, Any]] = field(default_factory=list)  # `group`, `records`, `kept` and `kept_range`
    limit: int | None = None
    ignored_files: list[str] = field(default_factory=list)  # in an input directory, and not read
    removed_files: list[str] = field(default_factory=list)  # outputs of the previous run that this one lacks
    # The first files in `output` that lmppl did not write.
    other_files: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [
            f"Kept {self.kept:,} of {self.records:,} records ({self.kept / max(1, self.records):.1%}) "
            f"and dropped {self.dropped:,}, in {self.output}."
        ]
        if self.limit:
            lines.append(f"Only the first {self.records:,} records were read (--limit {self.limit}).")
        if self.cutoff is not None:
            lines.append(f"The cutoff was {self.cutoff:.6g}.")
        elif self.dropped and self.kept_range:
            lines.append(f"The kept records have {self.ranked_by} {_format_range(self.kept_range)}.")
        if self.unscored:
            lines.append(f"Records with no score: {self.unscored:,}.")
        if self.unknown_records:
            lines.append(
                f"Records with over {self.max_unknown_share * 100:g}% unknown words: {self.unknown_records:,}. "
                "They are not ranked, and any selection drops them (--max-unknown-share)."
            )
        if self.skipped_records:
            lines.append(f"Bad records skipped: {self.skipped_records:,}, listed in {self.skipped_file}.")
        for description, names in [
            (f"Input files ignored: {len(self.ignored_files):,}", self.ignored_files),
            (f"Output files of the previous run removed: {len(self.removed_files):,}", self.removed_files),
            ("The output directory also has files that lmppl did not write", self.other_files),
        ]:
            if names:
                lines.append(f"{description} ({', '.join(names[:5])}{', ...' * (len(names) > 5)}).")
        return "\n".join([*lines, *self._format_percentiles(), *self._format_groups()])

    def _format_percentiles(self) -> list[str]:
        rows = [(f"{percent}%", f"{value:.6g}") for percent, value in self.percentiles.items()]
        return _format_table(("percentile", self.ranked_by), rows)

    def _format_groups(self) -> list[str]:
        largest = sorted(self.groups, key=lambda group: -group["records"])[:MAX_LISTED_ITEMS]
        rows = [
            (
                " ".join(format_group_name(group)[:40].splitlines()),
                f"{group['records']:,}",
                f"{group['kept']:,}",
                _format_range(group["kept_range"]) if group["kept_range"] else "",
            )
            for group in largest
        ]
        lines = _format_table(("group", "records", "kept", f"kept {self.ranked_by}"), rows)
        if omitted_count := len(self.groups) - len(largest):
            lines.append(f"Smaller groups, which --json lists: {omitted_count:,}.")
        return lines


def _format_range(bounds: tuple[float, float]) -> str:
    return f"{bounds[0]:.6g} to {bounds[1]:.6g}"


def _format_table(header: tuple[str, ...], rows: list[Any]) -> list[str]:
    """Return a blank line and the right-aligned table, or nothing if it has no rows."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return ["", *("  ".join(map(str.rjust, row, widths)).rstrip() for row in (header, *rows))] if rows else []
