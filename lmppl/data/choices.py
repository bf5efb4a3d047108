"""Parse multiple-choice records: the candidates of each record, and the index of the correct one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from string import ascii_uppercase
from typing import Any, cast

import numpy as np

from lmppl.config.settings import DataSettings
from lmppl.data import conversations
from lmppl.data.documents import BadValueError, Document, is_null, validate_text
from lmppl.data.field_paths import FieldPath, find_path, format_path, get_value
from lmppl.data.fields import RecordParser
from lmppl.errors import InputError

_CANDIDATE_KEY = "<candidate>"  # the field under which `RecordParser` is given each candidate
_HELLASWAG_FIELDS = ("activity_label", "ctx_a", "ctx_b", "endings")
_DOCUMENT_FIELDS = [field.name for field in fields(Document)]


@dataclass(slots=True, kw_only=True)
class Candidate(Document):
    """One choice of a record, with the record's context."""

    choice_index: int
    choice_count: int  # of its record
    label: int  # the index of its record's correct choice
    char_count: int  # of the choice without its separator; `choice_accuracy_norm` divides by it


@dataclass(slots=True, kw_only=True)
class ChoiceRecord(Document):
    """A record with its candidates. As a document, it is the correct candidate."""

    candidates: list[Candidate]


def get_choice_fields(settings: DataSettings) -> list[str]:
    """Return the fields that `choices`, `label_column` and `preprocess` read."""
    preprocessed_fields = _HELLASWAG_FIELDS if settings.preprocess else ()
    return [*(settings.choices or ()), *filter(None, [settings.label_column]), *preprocessed_fields]


class ChoiceRecordParser:
    """Converts the records of one source to `ChoiceRecord`s. It takes the arguments of `RecordParser`."""

    def __init__(
        self,
        head: list[tuple[int, Any]],
        source: str,
        settings: DataSettings,
        extra_fields: Sequence[str],
        is_table: bool,
    ) -> None:
        assert settings.choices
        # This raises the standard error for a missing field.
        first_choice_settings = settings.model_copy(update={"column": settings.choices[0]})
        RecordParser(
            head, source, first_choice_settings, [*get_choice_fields(settings), *extra_fields], is_table
        )
        sample = [record for _, record in head if isinstance(record, Mapping)]
        self._choice_paths = [cast(FieldPath, find_path(name, sample)) for name in settings.choices]
        self._label_path = find_path(settings.label_column, sample) if settings.label_column else None
        self._separator, self._is_hellaswag = settings.separator or "", settings.preprocess == "hellaswag"
        self._candidate_parser = RecordParser(
            [(0, {**record, _CANDIDATE_KEY: ""}) for record in sample],
            source,
            settings.model_copy(update={"column": _CANDIDATE_KEY}),
            extra_fields,
            is_table,
        )
        self.scored_fields = list(map(format_path, self._choice_paths))

    def parse_record(self, record: Any, file: str | None, location: str, number: int, index: int) -> Document:
        """Convert `record` to a `ChoiceRecord`, or raise `BadValueError` if it cannot be scored."""
        if isinstance(record, BadValueError):
            raise record
        if not isinstance(record, Mapping):
            raise BadValueError(f"--choices needs a record with fields, but found {str(record)[:40]!r}.")
        try:
            record = _preprocess_hellaswag(record) if self._is_hellaswag else record
            choices, names = self._read_choices(record)
            label = (
                _parse_label(get_value(record, self._label_path), choices, names, f"{location} {number}")
                if self._label_path
                else 0
            )
        except KeyError as error:
            raise BadValueError(f"the record has no field {error}. Add it.") from None
        candidates = []
        for choice_index, choice in enumerate(choices):
            document = self._candidate_parser.parse_record(
                {**record, _CANDIDATE_KEY: choice}, file, location, number, index
            )
            if document.messages is None:
                _move_separator_to_text(document, self._separator)
                if not document.text:
                    raise BadValueError(
                        f"choice {choice_index} is empty, so it has no likelihood. Remove it."
                    )
            candidates.append(
                Candidate(
                    **_get_document_fields(document),
                    choice_index=choice_index,
                    choice_count=len(choices),
                    label=label,
                    char_count=len(document.messages[-1]["content"] if document.messages else choice),
                )
            )
        return ChoiceRecord(**_get_document_fields(candidates[label]), candidates=candidates)

    def _read_choices(self, record: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
        """Return the choices, and the names that the record gives them, if any."""
        if len(self._choice_paths) == 1:
            choices, names = _read_choice_list(record, self._choice_paths[0])
        else:
            choices, names = [get_value(record, path) for path in self._choice_paths], []
            choices = [None if isinstance(choice, str) and not choice else choice for choice in choices]
            # A table has a column for each choice of its longest record.
            while len(choices) > 2 and is_null(choices[-1]):
                choices.pop()
        if len(choices) < 2:
            description = "1 choice" if choices else "no choices"
            raise BadValueError(f"the field {self.scored_fields[0]!r} has {description}. Give at least 2.")
        return [_validate_choice(choice, index) for index, choice in enumerate(choices)], names


def _read_choice_list(record: Mapping[str, Any], path: FieldPath) -> tuple[list[Any], list[Any]]:
    """Return the choices at `path` and their names. Datasets such as ARC pair each `text` with a `label`."""
    value, parent = get_value(record, path), get_value(record, path[:-1])
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):  # JSON in a CSV cell
        value = conversations.parse_json(value, f"the field {format_path(path)!r}")
    if isinstance(value, Mapping) and "text" in value:
        value, parent = value["text"], value
    if is_null(value):
        return [], []
    if not _is_list(value):
        raise BadValueError(
            f"the field {format_path(path)!r} is {str(value)[:40]!r}, not a list of choices. "
            "If each choice has its own field, repeat --choices."
        )
    if all(isinstance(item, Mapping) and "text" in item for item in value):
        return [item["text"] for item in value], [item["label"] for item in value if "label" in item]
    names = parent.get("label") if isinstance(parent, Mapping) and parent is not record else None
    return list(value), list(cast(Any, names)) if _is_list(names) else []


def _validate_choice(choice: Any, index: int) -> Any:
    """Return `choice` as text, or as a conversation."""
    if is_null(choice):
        raise BadValueError(f"choice {index} is missing. Give its text.")
    if conversations.is_conversation(choice):
        return choice
    if not isinstance(choice, str | Real) or isinstance(choice, bool):
        raise BadValueError(f"choice {index} is {str(choice)[:40]}, not text. Give text or a conversation.")
    return validate_text(choice if isinstance(choice, str) else str(choice))


def _parse_label(label: Any, choices: list[Any], names: list[Any], record_location: str) -> int:
    """Return the index of the correct choice. `label` is one of `names`, an index, or a capital letter."""
    if is_null(label) or not (text := str(label).strip()):
        raise BadValueError(
            "the label is missing. Give the index of the correct choice, or use a labeled split."
        )
    if len(names) == len(choices) and all(isinstance(name, str) for name in names):
        if text not in names:  # ARC names some choices "1" to "4", so such a label is not an index
            raise BadValueError(f"the label {text[:40]!r} names no choice. Use one of {', '.join(names)}.")
        return names.index(text)
    if match := re.fullmatch(r"(-?[0-9]{1,9})(\.0*)?", text):  # pandas makes floats of a column with nulls
        index = int(match[1])
        if index == len(choices):  # skipping such records would leave all others with the wrong label
            raise InputError(
                f"{record_location}: the label is {index} for {len(choices)} choices, so labels may count from 1. "
                "Subtract 1 from each, or use letters from A."
            )
    elif len(text) == 1 and text in ascii_uppercase:
        index = ascii_uppercase.index(text)
        if text in (texts := [str(choice).strip() for choice in choices]) and texts.index(text) != index:
            raise BadValueError(f"the label {text!r} is also the text of another choice. Use an index.")
    else:
        raise BadValueError(
            f"the label {text[:40]!r} is not an index. Use 0 to {len(choices) - 1}, or a letter from A."
        )
    if not 0 <= index < len(choices):
        raise BadValueError(
            f"the label {text} is out of range for {len(choices)} choices. Use 0 to {len(choices) - 1}."
        )
    return index


def _move_separator_to_text(document: Document, separator: str) -> None:
    """Score the whitespace before a choice with that choice, as lm-eval does.

    Otherwise only a choice whose first token includes the whitespace would have it in its log-likelihood.
    """
    if not document.context:
        document.text = f"{separator}{document.text}"
        return
    context = document.context.rstrip()
    document.context, document.text = context, f"{document.context[len(context) :]}{document.text}"


def _preprocess_hellaswag(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return `record` with lm-eval's prompt as `ctx`, and without WikiHow's markup."""

    def remove_markup(text: Any) -> str:
        text = validate_text(text).strip().replace(" [title]", ". ")
        return re.sub(r"\[[^\]\n]*\]", "", text).replace("  ", " ")

    activity, first_part, second_part = (validate_text(record[name]) for name in _HELLASWAG_FIELDS[:3])
    return {
        **record,
        "ctx": remove_markup(f"{activity}: {first_part} {second_part.capitalize()}"),
        "endings": list(map(remove_markup, _read_choice_list(record, ("endings",))[0])),
    }


def _get_document_fields(document: Document) -> dict[str, Any]:
    return {name: getattr(document, name) for name in _DOCUMENT_FIELDS}


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
