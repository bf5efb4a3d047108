"""Statistics of one pass over a corpus or a shard."""

from dataclasses import dataclass, field
from typing import Any, Self

from lmppl.data.corpus import Corpus
from lmppl.errors import BadRecordError

MAX_LISTED_ITEMS = 20  # file names and bad records listed in a result


@dataclass
class ReadStats:
    """`formats` and `fields` are insertion-ordered sets."""

    formats: dict[str, None] = field(default_factory=dict)
    fields: dict[str, None] = field(default_factory=dict)
    skipped_records: list[BadRecordError] = field(default_factory=list)
    unlisted_count: int = 0  # bad records that are not in `skipped_records`
    # Counts within a byte range, from which the next range's line numbers and record indices follow.
    line_count: int = 0
    record_count: int = 0

    def merge(self, other: Self) -> None:
        self.formats |= other.formats
        self.fields |= other.fields
        self.skipped_records += other.skipped_records
        self.unlisted_count += len(self.skipped_records[MAX_LISTED_ITEMS:])
        del self.skipped_records[MAX_LISTED_ITEMS:]

    @property
    def skipped_count(self) -> int:
        return len(self.skipped_records) + self.unlisted_count

    def format_skipped_note(self) -> str | None:
        if not (count := self.skipped_count):
            return None
        return f"{count:,} bad record{'s were' if count > 1 else ' was'} skipped. {self.skipped_records[0]}"

    def to_summary(self, corpus: Corpus) -> dict[str, Any]:
        """Return the value of a result's `read` key."""
        return {
            "formats": list(self.formats),
            "fields": list(self.fields),
            "split": corpus.split,
            "files": len(corpus.files),
            "passed_over": len(corpus.ignored_files),
            "first_files": [file.relative_path for file in corpus.files[:MAX_LISTED_ITEMS]],
            "first_passed_over": corpus.ignored_files[:MAX_LISTED_ITEMS],
            "first_skipped": [error.to_dict() for error in self.skipped_records[:MAX_LISTED_ITEMS]],
        }
