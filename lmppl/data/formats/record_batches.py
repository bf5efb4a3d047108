"""Arrow record batches, as the Parquet and Arrow formats read and write them. pyarrow is imported on first use."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np

from lmppl.data.formats.base import AddedFields, InputFile, SelectedRecords, reject_field_conflicts
from lmppl.errors import InputError, summarize_error
from lmppl.utils.columns import Ints

READ_BATCH_ROWS = 512


@contextmanager
def translate_read_errors(name: str, format_name: str) -> Iterator[None]:
    """Convert Arrow's errors to InputError. Only reading may take place in this context."""
    import pyarrow as pa

    try:
        yield
    except InputError:
        raise
    except pa.ArrowNotImplementedError as error:
        raise InputError(
            f"{name} uses a feature that pyarrow can't read ({summarize_error(error)}). Export it again."
        ) from None
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None):  # not caused by the content
            raise
        raise InputError(f"{name} is not a valid {format_name} file: {summarize_error(error)}") from None


def convert_rows(batch: Any, first_number: int, column_names: list[str]) -> Iterator[tuple[int, Any]]:
    """Yield the numbered rows of `batch`. Row 1 has every unread column as None, so that errors can list them."""
    for start in range(0, len(batch), READ_BATCH_ROWS):
        rows = batch[start : start + READ_BATCH_ROWS].to_pylist()
        if first_number + start == 1:
            rows[0] = dict.fromkeys(column_names) | rows[0]
        yield from enumerate(rows, first_number + start)


def extend_schema(file: InputFile, schema: Any, added_fields: AddedFields) -> Any:
    """Return `schema` with a nullable 64-bit column for each of `added_fields`."""
    import pyarrow as pa

    reject_field_conflicts(file, schema.names, added_fields)
    for name, field_type in added_fields.items():
        schema = schema.append(pa.field(name, pa.int64() if field_type is int else pa.float64()))
    return schema


def select_rows(batches: Iterable[Any], selected: SelectedRecords, schema: Any) -> Iterator[Any]:
    """Yield a batch with `schema` for the selected rows of each batch. The added values are its last columns."""
    import pyarrow as pa

    offset, pending = 0, next(selected, None)
    for batch in batches if pending else ():
        rows = []
        while pending and pending[0] < offset + len(batch):
            rows.append((pending[0] - offset, *pending[1]))
            pending = next(selected, None)
        offset += len(batch)
        if rows:
            indices, *columns = zip(*rows, strict=True)
            added_columns = map(_to_arrow_array, columns, schema.types[batch.num_columns :])
            kept = _take_rows(batch, np.array(indices))
            yield pa.RecordBatch.from_arrays([*kept.columns, *added_columns], schema=schema)
        if not pending:
            return


def _to_arrow_array(values: tuple[float | None, ...], data_type: Any) -> Any:
    from lmppl.utils.arrow import from_numpy

    array = np.array(values, float)  # None becomes NaN
    is_valid = ~np.isnan(array)
    return from_numpy(np.where(is_valid, array, 0), is_valid).cast(data_type)


def _take_rows(batch: Any, indices: Ints) -> Any:
    import pyarrow as pa

    from lmppl.utils.arrow import from_numpy

    if len(indices) == len(batch):
        return batch
    try:
        return batch.take(from_numpy(indices))
    except pa.ArrowNotImplementedError:  # `take` lacks some types, such as string_view
        run_bounds = [0, *(np.flatnonzero(np.diff(indices) > 1) + 1), len(indices)]
        return pa.concat_batches(
            [batch.slice(indices[start], end - start) for start, end in pairwise(run_bounds)]
        )
