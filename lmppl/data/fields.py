"""Conversion of records to documents: the scored field, its context and the retained fields."""

import string
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import Any

from lmppl.config.settings import DataSettings, SettingError
from lmppl.data import conversations, token_records
from lmppl.data.companions import normalize_name
from lmppl.data.documents import BadValueError, BagOfWords, Document, TokenIds, validate_text
from lmppl.data.field_paths import (
    FieldPath,
    find_path,
    format_path,
    get_value,
    get_value_or_none,
    iter_field_names,
)
from lmppl.data.formats.bag_of_words import parse_bag_of_words
from lmppl.data.formats.base import Records
from lmppl.data.formats.token_ids import as_integer_array
from lmppl.errors import InputError, suggest_name
from lmppl.utils.columns import Ints

LIST_FIELDS = ("messages", "conversations", "conversation", "input_ids")
# The default `--column` is the first of these that the records have. No other field is selected implicitly.
DEFAULT_TEXT_FIELDS = ("text", *LIST_FIELDS, "sentence", "content", "raw_content", "body")
# Stored with each document, to join it to its record.
ID_FIELDS = ("id", "_id", "idx", "uid", "uuid", "doc_id")
SAMPLE_RECORDS = 64
MAX_SAMPLE_RECORDS = 10_000  # searched for a requested field


def get_requested_fields(settings: DataSettings, extra_fields: Sequence[str]) -> list[str]:
    """Return every field that `settings` or `extra_fields` names."""
    context = [name for _, name in _parse_context_template(settings)]
    return [name for name in (settings.column, *context, settings.join_by, *extra_fields) if name is not None]


def is_column_needed(column: str, requested_fields: Sequence[str]) -> bool:
    """Return True if a top-level column can affect a document. Other columns need not be read."""
    normalized = normalize_name(column)
    if normalized in map(normalize_name, (*conversations.COMPANION_FIELDS, "input_ids")) or any(
        normalize_name(name) in normalized for name in token_records.COMPANION_FIELDS
    ):
        return True
    return any(
        f"{name.casefold()}.".startswith(f"{column.casefold()}.")
        for name in chain(DEFAULT_TEXT_FIELDS, ID_FIELDS, requested_fields)
    )


def read_head(
    records: Records, requested_fields: Sequence[str], has_fixed_schema: bool
) -> list[tuple[int, Any]]:
    """Return the first records. Unless `has_fixed_schema`, read on until each requested field has appeared."""
    head = batch = list(islice(records, SAMPLE_RECORDS))
    missing = [] if has_fixed_schema else [name for name in requested_fields if name != "file"]
    while sample := _filter_mappings(batch):
        missing = [name for name in missing if not find_path(name, sample)]
        batch = list(islice(records, SAMPLE_RECORDS if missing and len(head) < MAX_SAMPLE_RECORDS else 0))
        head = head + batch
    return head


class RecordParser:
    """Converts the records of one source to documents. Field paths are resolved on `head`, its first records."""

    def __init__(
        self,
        head: list[tuple[int, Any]],
        source: str,
        settings: DataSettings,
        extra_fields: Sequence[str],
        is_table: bool,
    ) -> None:
        self._sample, self._source, self._is_table = _filter_mappings(head), source, is_table
        self._separator = settings.separator or ""
        self._context = [
            (text, name and self._resolve_path(name)) for text, name in _parse_context_template(settings)
        ]
        self._context_path = self._context[0][1] if settings.context_column else None
        self._column: FieldPath = ("text",)
        if self._sample or settings.column not in (None, "text"):
            self._column = (
                self._resolve_path(settings.column) if settings.column else self._resolve_default_path()
            )
        self.scored_fields = [format_path(self._column)] if self._sample else []
        self._is_ids_column = token_records.is_input_ids_field(self._column[-1])
        self._is_list_column = self._is_ids_column or str(self._column[-1]).casefold() in LIST_FIELDS
        present = dict.fromkeys(key for record in self._sample[:SAMPLE_RECORDS] for key in record)
        self._retained_paths: dict[Any, FieldPath] = {
            key: (key,) for key in present if str(key).lower() in ID_FIELDS
        }
        for name in filter(None, [*extra_fields, settings.join_by]):
            if name == "text" and not self._sample:
                self._retained_paths[name] = ()
            elif name != "file" or name in present:
                self._retained_paths[name] = self._resolve_path(name)
        # `parse_record` has a fast path for the common case: a string, or a flat mapping with a text field.
        paths = [self._column, *self._retained_paths.values()]
        is_flat = all(len(path) == 1 for path in paths) and not (self._context or self._is_list_column)
        self._flat_fields = (
            [(name, path[0]) for name, path in self._retained_paths.items()] if is_flat else None
        )
        del self._sample

    def parse_record(self, record: Any, file: str | None, location: str, number: int, index: int) -> Document:
        """Convert `record` to a document, or raise `BadValueError` if it cannot be scored."""
        if self._flat_fields is not None:
            is_dict = type(record) is dict
            text = record.get(self._column[0]) if is_dict else record
            if type(text) is str and (is_dict or not self._flat_fields):
                # Avoid an empty dict, which the garbage collector would have to track.
                fields = (
                    {name: record.get(key) for name, key in self._flat_fields} if self._flat_fields else None
                )
                return Document(validate_text(text), fields, file, location, number, index)
            if type(record) is TokenIds and not self._flat_fields:
                return Document(record, None, file, location, number, index)
        retained = (
            {name: get_value_or_none(record, path) for name, path in self._retained_paths.items()}
            if self._retained_paths
            else None
        )
        try:
            if type(record) is dict or isinstance(record, Mapping):
                value = get_value(record, self._column)
            elif isinstance(record, BadValueError):
                raise record
            elif isinstance(record, int | float) and record == record:
                raise BadValueError(
                    f"a bare number, {record}, is not a record. Use one list of token ids per document."
                )
            else:
                value, record = record, {}
            document = Document("", retained, file, location, number, index)
            if self._context or self._is_list_column or type(value) is not str:
                self._fill_document(document, value, record)
            else:
                document.text = validate_text(value)
        except KeyError as error:
            raise BadValueError(f"the record has no field {error}. Add it, or null.") from None
        return document

    def _fill_document(self, document: Document, value: Any, record: Mapping[str, Any]) -> None:
        if self._is_list_column and isinstance(value, str) and value.startswith("["):  # JSON in a CSV cell
            value = conversations.parse_json(value, f"the field {format_path(self._column)!r}")
        context = self._get_context(record)
        if conversations.is_conversation(value) or conversations.is_conversation(context):
            companions = conversations.find_conversation_companions(record, self._column)
            document.messages = conversations.read_conversation(value, companions, context)
            document.tools = conversations.read_tools(companions)
            document.template_variables = conversations.read_template_variables(companions)
        elif isinstance(value, TokenIds):
            document.text = value
        elif (array := self._as_token_ids(value)) is not None:
            if self._context:
                raise BadValueError(
                    "token ids take no context field. Put it among the ids, with labels of -100."
                )
            document.text = token_records.extract_token_ids(array, record, self._column)
        else:
            document.text = _parse_text_or_bag(value, document)
            if self._context:
                document.context = (text := validate_text(context)) and text + self._separator

    def _as_token_ids(self, value: Any) -> Ints | None:
        """Return `value` as an array of ids. Outside `input_ids`, [n, 2] is pairs of a word id and a count."""
        array = as_integer_array(value, is_batch_allowed=self._is_ids_column)
        return array if array is None or self._is_ids_column or array.shape[1:] != (2,) else None

    def _get_context(self, record: Mapping[str, Any]) -> Any:
        if self._context_path:
            return get_value(record, self._context_path)
        parts = (
            text + (validate_text(get_value(record, path)) if path else "") for text, path in self._context
        )
        return "".join(parts) if self._context else None

    def _resolve_path(self, name: str) -> FieldPath:
        if path := find_path(name, self._sample):
            return path
        if not self._sample:
            raise create_plain_text_error(self._source, name)
        searched = f" in its first {len(self._sample):,} records" * (len(self._sample) >= MAX_SAMPLE_RECORDS)
        hint = (
            " A flag takes one field; repeat --keep or --choices for more."
            if "," in name
            else suggest_name(name, self._list_field_names())
        )
        raise InputError(f"{self._source} has no field {name!r}{searched}.{hint} {self._describe_fields()}")

    def _resolve_default_path(self) -> FieldPath:
        keys = {key for record in self._sample for key in record} - {
            path[0] for _, path in self._context if path
        }
        # A lowercase key sorts last, so it takes precedence.
        folded = {str(key).casefold(): key for key in sorted(keys, key=str)}
        if default_name := next((name for name in DEFAULT_TEXT_FIELDS if name in folded), None):
            key, ids_key = folded[default_name], folded.get("input_ids")
            if ids_key not in (None, key) and any(
                token_records.has_partial_targets(record, ids_key) for record in self._sample[:SAMPLE_RECORDS]
            ):
                raise InputError(
                    f"{self._source} has both {key!r} and {ids_key!r}, whose labels or boundaries do not apply to "
                    f"{key!r}. Add --column {ids_key} to score what a trainer does, or --column {key}."
                )
            return (key,)
        answer = next((name for name in ("completion", "chosen") if name in keys and "prompt" in keys), None)
        example = f", as in --column {answer} --context-column prompt" if answer else ""
        raise InputError(
            f"Name the field of {self._source} to score with --column{example}. {self._describe_fields()}"
        )

    def _list_field_names(self) -> list[str]:
        sample = self._sample[: 1 if self._is_table else SAMPLE_RECORDS]
        return list(islice(dict.fromkeys(chain.from_iterable(map(iter_field_names, sample))), 30))

    def _describe_fields(self) -> str:
        listing = f"Its fields are {', '.join(repr(name[:60]) for name in self._list_field_names())}."
        return listing + " A table's first line must be its header, with no title above it." * self._is_table


def create_plain_text_error(source: str, field: str) -> InputError:
    return InputError(
        f"{source} is read as plain text or token ids, so it has no field {field!r}. If it contains records, set "
        "--format. For --group-by and --keep, the field `file` is always available."
    )


def _parse_text_or_bag(value: Any, document: Document) -> str | BagOfWords:
    if not isinstance(value, str) and (
        bag := parse_bag_of_words(value, f"{document.location} {document.number}")
    ):
        return bag if len(bag.terms) else ""
    return validate_text(value)


def _filter_mappings(head: list[tuple[int, Any]]) -> list[Mapping[str, Any]]:
    return [record for _, record in head if isinstance(record, Mapping)]


def _parse_context_template(settings: DataSettings) -> list[tuple[str, str | None]]:
    """Parse the context into pairs of literal text and the name of the following field."""
    if settings.context_template is None:
        return [] if settings.context_column is None else [("", settings.context_column)]
    try:
        parts = list(string.Formatter().parse(settings.context_template))
        if not any(name == "" or format_spec or conversion for _, name, format_spec, conversion in parts):
            return [(text, name) for text, name, _, _ in parts]
    except ValueError:
        pass
    raise SettingError(
        "context_template",
        "--context-template takes a field's name in each pair of braces. Double any other brace.",
    )
