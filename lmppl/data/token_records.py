"""A trainer's record: token ids with their labels, masks and document boundaries."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from lmppl.data.companions import iter_scopes, normalize_name, select_fields
from lmppl.data.documents import BadValueError, Document, TokenIds
from lmppl.data.field_paths import FieldPath
from lmppl.data.formats.token_ids import as_integer_array
from lmppl.utils.columns import Bools, Ints, mark_run_starts

IGNORE_INDEX = -100  # the label of a token that is context only
MASK_FIELDS = ("completion_mask", "assistant_masks", "assistant_mask", "label_mask", "labels_mask")
# Some trainers align these with the ids and others with the shifted labels, so they cannot be interpreted.
AMBIGUOUS_MASK_FIELDS = ("loss_mask", "loss_masks", "loss_weights")
LENGTH_FIELDS = ("seq_lengths", "seq_lens", "doc_lens")
OFFSET_FIELDS = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seq_lens")
PER_TOKEN_FIELDS = (
    "labels",
    "shift_labels",
    "attention_mask",
    "position_ids",
    "seq_idx",
    *MASK_FIELDS,
    *AMBIGUOUS_MASK_FIELDS,
)
COMPANION_FIELDS = (*PER_TOKEN_FIELDS, *LENGTH_FIELDS, *OFFSET_FIELDS)
_INPUT_IDS = normalize_name("input_ids")


def is_input_ids_field(name: Any) -> bool:
    """Return True for `input_ids`, and for a qualified name such as `chosen_input_ids`."""
    return _INPUT_IDS in normalize_name(name)


def extract_token_ids(ids: Ints, record: Mapping[str, Any], path: FieldPath) -> TokenIds:
    """Apply the companion fields of `path` in `record` to `ids`, of shape [length] or [batch_size, length]."""
    if ids.ndim > 2:
        raise BadValueError(f"the token ids have the shape {ids.shape}. Give a flat list or a batch of rows.")
    fields = {
        name: _parse_field(name, value, ids)
        for name, value in (_find_token_companions(record, path) if record else {}).items()
        if name != "labels" or _is_array(value)  # a scalar label is a class
    }
    if not fields and ids.ndim == 1:
        return TokenIds([(ids, None)])
    target_mask = _compute_target_mask(ids, fields)
    is_token = fields["attention_mask"] != 0 if "attention_mask" in fields else np.ones(ids.shape, bool)
    document_ends = _find_document_ends(fields, is_token)
    return TokenIds.from_arrays(
        ids[is_token], None if target_mask is None else target_mask[is_token], document_ends=document_ends
    )


def has_partial_targets(record: Mapping[str, Any], key: Any) -> bool:
    """Return True if the ids at `key` have companion fields that exclude some targets or separate documents."""
    if (ids := as_integer_array(record.get(key), is_batch_allowed=True)) is None:
        return False
    try:
        token_ids = extract_token_ids(ids, record, (key,))
    except BadValueError:  # such as the labels of another task
        return False
    return token_ids.has_context or bool(token_ids.document_ends)


def unpack_documents(document: Document, packed: TokenIds) -> Iterator[Document]:
    """Yield the documents of a packed record. Each has the record's fields and location."""
    ((ids, target_mask),) = packed.blocks
    for start, end in pairwise([0, *packed.document_ends]):
        mask = None if target_mask is None else target_mask[start:end]
        yield replace(document, text=TokenIds.from_arrays(ids[start:end], mask, offset=start))


def _find_token_companions(record: Mapping[str, Any], path: FieldPath) -> dict[str, Any]:
    """Return the companions of the ids at `path`. A qualified name and an inner object take precedence."""
    companions: dict[str, Any] = {}
    for depth, (scope, key) in enumerate(iter_scopes(record, path)):
        fields = select_fields(scope, COMPANION_FIELDS)
        if normalize_name(key) != _INPUT_IDS:
            if fields and select_fields(scope, ["input_ids"]):  # the unqualified fields belong to those ids
                fields = {}
            names = _qualify_names(key)
            fields |= {names[name]: value for name, value in select_fields(scope, names).items()}
        if depth == 0 and isinstance(path[-1], int) and key == path[-2]:  # one row of a batch
            fields = {name: _select_row(value, path[-1]) for name, value in fields.items()}
        companions = fields | companions
    return companions


@lru_cache(maxsize=64)
def _qualify_names(ids_name: Any) -> dict[str, str]:
    """Map qualified names to `COMPANION_FIELDS`: `chosen_labels` belongs to `chosen_input_ids` or `chosen_ids`."""
    prefix, input_ids, suffix = normalize_name(ids_name).partition(_INPUT_IDS)
    prefix = prefix if input_ids else prefix.removesuffix("ids")
    return {f"{prefix}{name}{suffix}": name for name in COMPANION_FIELDS}


def _select_row(value: Any, index: int) -> Any:
    return value[index] if _is_array(value) and index < len(value) else value


def _is_array(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith("[")
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0


def _parse_field(name: str, value: Any, ids: Ints) -> Ints:
    """Convert a companion field to integers, and validate its shape."""
    if isinstance(value, str):  # a cell of a table
        value = value.strip("[]").replace(",", " ").lower().replace("true", "1").replace("false", "0").split()
    try:
        values = np.asarray(value.tolist() if hasattr(value, "detach") else value)
        if values.dtype.kind not in "biu" and not (np.isfinite(values := values.astype(float))).all():
            raise ValueError
        if values.dtype.kind == "f" and (values % 1).any():
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise BadValueError(f"{name} must be a list of integers. Fix or remove it.") from None
    values = values.astype(np.int64, copy=False)
    if name not in PER_TOKEN_FIELDS:
        return values.ravel()
    if values.size != ids.size or values.shape[-1:] != ids.shape[-1:]:
        raise BadValueError(
            f"{name} has {values.size:,} values for {ids.size:,} token ids. Give one for each id."
        )
    return values.reshape(ids.shape)


def _compute_target_mask(ids: Ints, fields: dict[str, Ints]) -> Bools | None:
    """Return the ids that every label and mask field selects, or None if there is no such field."""
    masks = [fields[name] != 0 for name in MASK_FIELDS if name in fields]
    if "labels" in fields:
        masks.append(_validate_labels(fields["labels"], ids, "as transformers expects them, not shifted"))
    if "shift_labels" in fields:
        labels = np.roll(fields["shift_labels"], 1, axis=-1)
        labels[..., :1] = IGNORE_INDEX
        masks.append(_validate_labels(labels, ids, "in shift_labels shifted left by one position"))
    for name in AMBIGUOUS_MASK_FIELDS:
        if name in fields and (fields[name] != 1).any():
            raise BadValueError(
                f"{name} is ambiguous: some trainers align it with the ids, and others with the shifted labels. "
                "Replace it with completion_mask, which is 1 for each id to score."
            )
    return np.logical_and.reduce(masks) if masks else None


def _validate_labels(labels: Ints, ids: Ints, expected_alignment: str) -> Bools:
    """Return the mask of the labels that are targets. Raise if one differs from its id."""
    is_target = labels != IGNORE_INDEX
    if len(mismatches := np.flatnonzero(is_target & (labels != ids))):
        index = mismatches[0]
        raise BadValueError(
            f"at position {index}, the label {labels.flat[index]} is neither the id {ids.flat[index]} nor "
            f"{IGNORE_INDEX}. Pass labels {expected_alignment}."
        )
    return is_target


def _find_document_ends(fields: dict[str, Ints], is_token: Bools) -> list[int]:
    """Return the end of each document among the ids that are not padding, or [] for a single document."""
    starts = {
        name: _convert_offsets(name, fields[name], is_token)
        for name in (*LENGTH_FIELDS, *OFFSET_FIELDS)
        if name in fields
    }
    if "position_ids" in fields:
        starts["position_ids"] = _convert_positions(fields["position_ids"][is_token])
    if "seq_idx" in fields:
        starts["seq_idx"] = mark_run_starts(fields["seq_idx"][is_token])
    if "attention_mask" in fields and fields["attention_mask"].max(initial=0) > 1:  # it numbers the documents
        starts["attention_mask"] = mark_run_starts(fields["attention_mask"][is_token])
    if not starts and is_token.ndim == 1:
        return []
    is_row_start = mark_run_starts(np.atleast_2d(is_token).nonzero()[0])
    first_name, *other_names = starts or [""]
    is_start = is_row_start | starts.get(first_name, False)
    for name in other_names:
        if len(mismatches := np.flatnonzero((starts[name] | is_row_start) != is_start)):
            raise BadValueError(
                f"{first_name} and {name} disagree on a document boundary at position {mismatches[0]}. "
                "Fix or remove one of them."
            )
    ends = np.flatnonzero(is_start)[1:].tolist()
    return ends and [*ends, len(is_start)]


def _convert_offsets(name: str, values: Ints, is_token: Bools) -> Bools:
    """Convert lengths or cumulative lengths, with or without the padding, to a mask of document starts."""
    lengths = values if name in LENGTH_FIELDS else np.diff(values, prepend=0)
    token_count, total = int(is_token.sum()), sum(lengths.tolist())
    if lengths.min(initial=0) < 0:
        raise BadValueError(f"{name} gives a document the length {lengths.min()}. Fix or remove it.")
    if total not in (token_count, is_token.size):
        raise BadValueError(
            f"{name} covers {total:,} token ids, but the record has {token_count:,}. Fix or remove it."
        )
    document_indices = np.repeat(np.arange(len(lengths)), lengths)
    return mark_run_starts(document_indices if total == token_count else document_indices[is_token.ravel()])


def _convert_positions(positions: Ints) -> Bools:
    """Return the mask of document starts. lmppl numbers each document from 0, so other positions are invalid."""
    is_start = positions == 0
    if len(invalid := np.flatnonzero(~is_start & (np.diff(positions, prepend=positions[:1]) != 1))):
        raise BadValueError(
            f"position_ids has {positions[invalid[0]]} at position {invalid[0]}, but must count from 0 in each "
            "document. Fix it, or give the documents' lengths as seq_lengths instead."
        )
    return is_start
