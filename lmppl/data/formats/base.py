"""Types and helpers that the readers and writers of all formats share.

A reader is a function from an `InputFile` to `Records`. A writer is a function of an `InputFile`, its
`SelectedRecords`, the `AddedFields` and a binary output stream. It copies the source of each selected record,
and never serializes a parsed one. `source_text.py` and `record_batches.py` have the writers' common code.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from typing import Any, BinaryIO

from lmppl.errors import InputError
from lmppl.utils.text_decoding import split_lines

# Pairs of a line or row number and a record. A `BadValueError` replaces a record that cannot be parsed.
Records = Iterator[tuple[int, Any]]
FieldValues = Sequence[float | int | None]
# Pairs of an index into the reader's `Records`, in ascending order, and the values of the added fields.
SelectedRecords = Iterator[tuple[int, FieldValues]]
AddedFields = dict[str, type]  # the name and type (float or int) of each new field


@dataclass
class InputFile:
    """An open file and its read options. A reader consumes either `stream` or `blocks`."""

    name: str
    stream: BinaryIO  # decompressed
    blocks: Iterator[str]  # `stream`, decoded lazily
    id_dtype: str | None = None
    is_column_needed: Callable[[str], bool] = lambda column: True
    row_fractions: tuple[Fraction, Fraction] | None = None  # the bounds of a partition of the rows
    encoding: str = "utf-8"  # of `stream`, unless it has a byte-order mark
    may_drop_records: bool = False  # if True, the Parquet writer stores a pandas `RangeIndex` as a column

    def iter_lines(self) -> Iterator[str]:
        return split_lines(self.blocks, self.name)

    def peek_text(self) -> str:
        """Return the start of the text without consuming it."""
        head, self.blocks = peek_blocks(self.blocks)
        return head


def peek_blocks(blocks: Iterator[str]) -> tuple[str, Iterator[str]]:
    """Return the text up to and including the first non-blank block, and an iterator over all the text."""
    head = ""
    for block in blocks:
        if (head := head + block).strip():
            break
    return head, chain(filter(None, [head]), blocks)


def reject_field_conflicts(file: InputFile, field_names: Iterable[str], added_fields: AddedFields) -> None:
    """Raise InputError if one of a record's `field_names` is among `added_fields`."""
    if conflicts := added_fields.keys() & field_names:
        raise InputError(
            f"{file.name} has a field {min(conflicts)!r}, which would be overwritten. "
            "Rename the new fields, as with --prefix lm_."
        )
